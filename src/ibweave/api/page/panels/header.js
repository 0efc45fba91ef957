// The SM's state, the fabric totals, the banner for stale data, and toast notifications.

import { ApiError } from "../api.js";
import { updateChildren, findElement, createElement } from "../dom.js";
import { formatTime, formatCount } from "../text.js";

const TOAST_DURATION_MS = 8000;

let lastResponseTime = null;
let toastTimer = 0;

export function showStatus(status, hasMap) {
  lastResponseTime = Date.now() / 1000;
  const severities = status.findings.map((alarm) => alarm.severity);
  const isSubnetUp = hasMap && !status.stage;
  const severityClass = !isSubnetUp
    ? "info"
    : status.healthy
      ? "good"
      : severities.includes("error") || status.left_out.length
        ? "error"
        : "warning";
  const alarmCount = status.findings.length + status.unlistedAlarmCount;
  showState(status.summary + (alarmCount ? ` · ${formatCount(alarmCount, "alarm")}` : ""), severityClass);
  findElement("#simulated").hidden = !status.simulated;

  const { fabric, managers, last_repair_ms: lastRepairMs } = status;
  const figures = fabric && [
    [formatCount(fabric.hosts), fabric.hosts === 1 ? "host" : "hosts"],
    [formatCount(fabric.switches), fabric.switches === 1 ? "switch" : "switches"],
    [formatCount(fabric.cables), fabric.cables === 1 ? "cable" : "cables"],
    fabric.cables_down && [formatCount(fabric.cables_down), "down"],
    managers.length > 1 && [formatCount(managers.length), "SMs"],
    lastRepairMs !== null && [`${lastRepairMs} ms`, "last repair"],
  ];
  updateChildren(
    findElement("#figures"),
    (figures ?? []).map((pair) => pair && createElement("li", {}, createElement("b", {}, pair[0]), ` ${pair[1]}`)),
  );

  if (status.state === "standby" || status.state === "not_active") {
    const role = status.state === "standby" ? "a standby" : "not active";
    showBanner(
      `This SM is ${role}. ${status.master ? `The master is at ${status.master}: open its page to see the fabric.` : ""}`,
      "warning",
    );
  } else {
    showBanner(hasMap ? "" : `${status.stage ?? status.summary}…`, "info");
  }
}

export function showRequestError(error) {
  if (error instanceof ApiError && error.status === 401) {
    showState("Not signed in", "warning");
    showBanner("Run “ibweave page” on the SM's host, and open the link that it prints.", "warning");
  } else {
    const stalenessNote = lastResponseTime ? ` This is the fabric as it was at ${formatTime(lastResponseTime)}.` : "";
    showState("Connection lost", "error");
    showBanner(
      `${error instanceof ApiError ? error.message : "The SM does not respond."}${stalenessNote} Retrying.`,
      "error",
    );
    console.warn(error);
  }
}

export function showToast(text, severityClass) {
  Object.assign(findElement("#toast"), { textContent: text, className: severityClass, hidden: false });
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => (findElement("#toast").hidden = true), TOAST_DURATION_MS);
}

function showState(text, severityClass) {
  updateChildren(findElement("#state"), [createElement(`span.${severityClass}`, {}, text)]);
  document.title = `${text} · ibweave`;
}

/** While a banner is shown, the rest of the page is stale and is greyed out. */
function showBanner(text, severityClass) {
  updateChildren(findElement("#banner"), [text && createElement(`p.${severityClass}`, {}, text)]);
  document.body.classList.toggle("stale", Boolean(text));
}
