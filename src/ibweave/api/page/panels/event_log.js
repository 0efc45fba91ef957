// The active alarms, and the event log with the newest event first.

import { updateChildren, findElement, createElement } from "../dom.js";
import { stripGuids, formatTime } from "../text.js";
import { showToast } from "./header.js";

const MAX_EVENTS = 200;

export class EventLogPanel {
  lastSerial = 0; // the serial of the newest event

  /** `onSelectPorts` is called with the port indexes of a clicked entry. */
  constructor(onSelectPorts) {
    this.onSelectPorts = onSelectPorts;
  }

  render(status, { events, last }) {
    this.#renderAlarms(status);
    const list = findElement("#events ul");
    for (const event of events.slice(-MAX_EVENTS)) {
      const children = [
        createElement("time", {}, formatTime(event.time)),
        createElement("span", {}, event.code && `${event.code} `, stripGuids(event.text)),
      ];
      list.prepend(this.#createRow(event, event.severity === "info" ? "" : event.severity, children));
      if (this.lastSerial && event.text.startsWith("Rerouted")) showToast(event.text, "good");
    }
    while (list.children.length > MAX_EVENTS) list.lastChild.remove();
    this.lastSerial = last;
  }

  /** An SM restart invalidates the serial numbers and port indexes. */
  clearEvents() {
    this.lastSerial = 0;
    findElement("#events ul").replaceChildren();
  }

  #renderAlarms({ findings: alarms, unlistedAlarmCount, left_out, healthy }) {
    const rows = alarms.map((alarm) => {
      const startTime = createElement("small", {}, `${alarm.code} · since ${formatTime(alarm.time)}`);
      return this.#createRow(alarm, alarm.severity, [
        createElement("strong", {}, alarm.title),
        stripGuids(alarm.text),
        startTime,
      ]);
    });
    updateChildren(findElement("#alarms ul"), [
      ...rows,
      ...left_out.map((text) => createElement("li.note", {}, `Unmanaged: ${stripGuids(text)}`)),
      unlistedAlarmCount && createElement("li.note", {}, `And ${unlistedAlarmCount} more.`),
      healthy && !rows.length && createElement("li.note", {}, "No active alarms."),
    ]);
  }

  #createRow({ text, advice, ports }, severityClass, children) {
    const title = [text, advice].filter(Boolean).join(". ");
    const properties = ports.length ? { title, value: ports, onclick: () => this.onSelectPorts(ports) } : { title };
    return createElement(
      "li",
      {},
      createElement(`${ports.length ? "button" : "div"}.row.${severityClass}`, properties, ...children),
    );
  }
}
