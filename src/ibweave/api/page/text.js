// Formatting and ordering of names, numbers and times.

const naturalCollator = new Intl.Collator("en", { numeric: true });

export const compareByName = (first, second) =>
  naturalCollator.compare(first.label, second.label) || first.id - second.id;

export function formatCount(count, noun) {
  const number = count.toLocaleString("en");
  return noun ? `${number} ${noun}${count === 1 ? "" : "s"}` : number;
}

/** The time of day, with the date unless that is today. */
export function formatTime(seconds) {
  const time = new Date(seconds * 1000);
  const isToday = time.toDateString() === new Date().toDateString();
  return time.toLocaleString(
    "en-GB",
    isToday ? { timeStyle: "medium" } : { month: "short", day: "numeric", hour: "2-digit", minute: "2-digit" },
  );
}

/** The NodeDescription of a managed switch is MF0;NAME:MODEL/U1. */
export const shortenName = (name) => name.replace(/^MF0;([^:]+):\S*$/, "$1");

/** Returns a log message without the GUIDs that follow its node names. */
export const stripGuids = (text) => text.replace(/"(.*?)" \(0x[0-9a-f]{16}\)/g, (_, name) => shortenName(name));
