// Connects the map and the panels, and polls the API to update them.

import { ApiError, getJson, signIn } from "./api.js";
import { findElement } from "./dom.js";
import { Fabric } from "./fabric.js";
import { FabricMap } from "./map/map.js";
import { DetailsPanel, showTooltip } from "./panels/details.js";
import { attachSearchBox } from "./panels/search.js";
import { showStatus, showRequestError, showToast } from "./panels/header.js";
import { EventLogPanel } from "./panels/event_log.js";
import { PathPanel } from "./panels/route.js";

const LONG_POLL_TIMEOUT_S = 2; // the link loads are reread after this long, even with no event
const POLL_DELAY_MS = 150; // limits the request rate during an event storm
const RETRY_DELAY_MS = 1000;

export const map = new FabricMap(findElement("#map"), {
  onHover: showTooltip,
  onClick: (entity) => detailsPanel.selectEntity(entity),
});
const pathPanel = new PathPanel(map, (link) => detailsPanel.selectEntity(link));
const detailsPanel = new DetailsPanel(map, pathPanel);
const eventLogPanel = new EventLogPanel((ports) => focusEntities(map.fabric?.getEntitiesAt(ports) ?? []));
let lastUptimeS = 0;

function focusEntities(entities) {
  detailsPanel.selectEntity(entities[0]);
  map.animateTo(entities);
}

async function refresh(wait) {
  const eventBatch = await getJson("events", { after: eventLogPanel.lastSerial, wait });
  const status = await getJson("status");
  status.unlistedAlarmCount =
    Object.values(status.finding_counts).reduce((sum, count) => sum + count, 0) - status.findings.length;
  const hasRestarted = status.uptime_s < lastUptimeS;
  lastUptimeS = status.uptime_s;
  if (hasRestarted) return eventLogPanel.clearEvents();
  const previousFabric = map.fabric;
  const hasMap = Boolean(status.fabric) && (await refreshMap(status));
  showStatus(status, hasMap);
  eventLogPanel.render(status, eventBatch);
  if (hasMap)
    await Promise.all([
      detailsPanel.refresh(status),
      (eventBatch.events.length || map.fabric !== previousFabric) && pathPanel.refresh(status),
    ]);
}

async function refreshMap(status) {
  try {
    const responseBody = await getJson("map", { layout: map.fabric?.layout ?? "" });
    const fabric = responseBody.nodes ? new Fabric(responseBody) : map.fabric;
    fabric.updateState(responseBody, status);
    map.setFabric(fabric);
    return true;
  } catch (error) {
    if (error instanceof ApiError && error.status === 503) return false; // the SM has just left MASTER
    throw error;
  }
}

async function runPollLoop() {
  for (let wait = 0; ;) {
    try {
      await refresh(wait);
      wait = LONG_POLL_TIMEOUT_S;
    } catch (error) {
      showRequestError(error);
      wait = 0;
    }
    await new Promise((resolve) => setTimeout(resolve, wait ? POLL_DELAY_MS : RETRY_DELAY_MS));
  }
}

function setTheme(theme) {
  document.documentElement.dataset.theme = theme ?? "";
  map.reloadPalette();
}

const systemIsDark = matchMedia("(prefers-color-scheme: dark)");
systemIsDark.onchange = () => map.reloadPalette();
setTheme(localStorage.getItem("theme"));
findElement("#theme").onclick = () => {
  const isDark = (localStorage.getItem("theme") ?? (systemIsDark.matches ? "dark" : "light")) === "dark";
  localStorage.setItem("theme", isDark ? "light" : "dark");
  setTheme(localStorage.getItem("theme"));
};

attachSearchBox(findElement("#search"), map, (node) => focusEntities([node]));
for (const button of findElement("#zoom").children) button.onclick = () => map.zoomBy(Number(button.dataset.factor));
document.addEventListener("keydown", (event) => {
  if (event.target.matches("input")) return;
  if (event.key === "Escape") detailsPanel.selectEntity(null);
  if (event.key === "/") {
    event.preventDefault();
    findElement("#search").focus();
  }
});

window.onhashchange = () => signIn().catch((error) => showToast(error.message, "warning"));
await window.onhashchange();
runPollLoop();
