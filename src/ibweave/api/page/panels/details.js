// Details of one node or link: a summary in the tooltip, and all fields in the panel once it is selected.

import { getJson } from "../api.js";
import { updateChildren, findElement, createElement } from "../dom.js";
import { formatLinkEnd, getSeverityClass } from "../fabric.js";
import { stripGuids, formatCount } from "../text.js";
import { createFaultButtons } from "./faults.js";

const TOOLTIP_OFFSET = 14;

function formatSummary(entity) {
  if (entity.ends)
    return [entity.state, ...(entity.isUp ? [`${entity.gbps} Gb/s`, `${entity.load}% load`] : [])].join(" · ");
  const location = entity.isSwitch
    ? formatCount(entity.links.length, "cable")
    : `on ${entity.links.map((link) => formatLinkEnd(link.getRemoteEnd(entity))).join(", ")}`;
  return [entity.kind, entity.present ? `LID ${entity.lid}` : "gone", location].join(" · ");
}

/** A host's cell also represents its link, so the link's alarms are included. */
const getAlarms = (entity) => [
  ...entity.alarms,
  ...(entity.kind && !entity.isSwitch ? entity.links.flatMap((link) => link.alarms) : []),
];

export function showTooltip(entity, x, y) {
  const tooltip = findElement("#tooltip");
  tooltip.hidden = !entity;
  if (!entity) return;
  const alarms = getAlarms(entity).map((alarm) => createElement(`p.alarm.${alarm.severity}`, {}, alarm.title));
  updateChildren(tooltip, [
    createElement("h3", {}, entity.name),
    createElement("p.note", {}, formatSummary(entity)),
    ...alarms,
  ]);
  tooltip.style.left = tooltip.style.top = 0;
  const getCoordinate = (point, size, containerSize) =>
    `${Math.max(0, point + TOOLTIP_OFFSET + size > containerSize ? point - TOOLTIP_OFFSET - size : point + TOOLTIP_OFFSET)}px`;
  const { clientWidth, clientHeight } = tooltip.parentElement;
  Object.assign(tooltip.style, {
    left: getCoordinate(x, tooltip.offsetWidth, clientWidth),
    top: getCoordinate(y, tooltip.offsetHeight, clientHeight),
  });
}

export class DetailsPanel {
  #key = null; // of the selected entity; it stays valid across a topology change
  #linkRecord = null; // the selected link's rate and counters
  #simulated = false;

  constructor(map, pathPanel) {
    Object.assign(this, { map, pathPanel });
  }

  selectEntity(entity) {
    [this.#key, this.#linkRecord] = [entity?.key, null];
    this.#render();
    findElement("#details").scrollIntoView({ block: "nearest" });
    this.#fetchLinkRecord();
  }

  async refresh({ simulated }) {
    this.#simulated = simulated;
    this.#render();
    await this.#fetchLinkRecord();
  }

  async #fetchLinkRecord() {
    const key = this.#key;
    if (!this.map.selected?.ends) return;
    const [linkRecord] = await getJson("links", { node: key }).catch(() => []); // the banner reports a lost connection
    if (key !== this.#key) return;
    this.#linkRecord = linkRecord;
    this.#render();
  }

  #render() {
    const entity = (this.map.selected = this.#key ? this.map.fabric.findByKey(this.#key) : null);
    this.map.redraw({ overlaysOnly: true });
    findElement("#details").hidden = !entity;
    if (!entity) return;
    const closeButton = createElement("button.quiet", { onclick: () => this.selectEntity(null) }, "Close");
    const [kind, fields, controls] = entity.ends ? this.#describeLink(entity) : this.#describeNode(entity);
    updateChildren(findElement("#details"), [
      createElement("h2", {}, kind, closeButton),
      createElement("h3", {}, entity.name),
      createElement(
        "dl",
        {},
        ...fields
          .filter(Boolean)
          .flatMap(([name, ...value]) => [createElement("dt", {}, name), createElement("dd", {}, ...value)]),
      ),
      ...getAlarms(entity).map(({ severity, text, advice }) =>
        createElement(`p.alarm.${severity}`, {}, stripGuids(text), createElement("small", {}, advice)),
      ),
      ...controls,
    ]);
  }

  #describeLink(link) {
    const linkRecord = link.isUp && this.#linkRecord;
    const fields = [
      ...link.ends.map(({ node, number }) => [
        `Port ${number} of`,
        this.#createEntityButton(node, node.label),
        createElement("small", {}, ` ${node.guid}`),
      ]),
      ["State", createElement(`span.${getSeverityClass(link)}`, {}, link.state)],
      linkRecord && ["Rate", `${linkRecord.rate}, ${linkRecord.gbps} Gb/s`],
      linkRecord && [
        "Load",
        `${linkRecord.load}%: ${linkRecord.sent_gbps.toFixed(1)} Gb/s out, ${linkRecord.received_gbps.toFixed(1)} back`,
      ],
      linkRecord && ["Errors", formatCount(linkRecord.errors)],
    ];
    return ["Cable", fields, [this.#simulated && createElement("div.actions", {}, ...createFaultButtons(link))]];
  }

  #describeNode(node) {
    const getLocalEnd = (link) => link.getOppositeEnd(link.getRemoteEnd(node));
    const formatRemoteEnd = (link) => `${formatLinkEnd(link.getRemoteEnd(node))}, ${link.state}`;
    const fields = [["GUID", node.guid], node.present ? ["LID", String(node.lid)] : ["State", "gone"]];
    const createPortButton = (link) =>
      createElement(
        `button.${getSeverityClass(link)}.${link.isUp ? "" : "down"}`,
        { title: formatRemoteEnd(link), ...this.#getSelectionProperties(link) },
        String(getLocalEnd(link).number),
      );
    if (!node.isSwitch)
      fields.push(
        ...node.links.map((link) => [
          `Port ${getLocalEnd(link).number}`,
          this.#createEntityButton(link, formatRemoteEnd(link)),
        ]),
      );
    const pathButtons = ["Path from here", "Path to here"].map((text, side) =>
      createElement("button", { value: node.key, onclick: () => this.pathPanel.setEnd(side, node) }, text),
    );
    const controls = [
      node.isSwitch && createElement("div.ports", {}, ...node.links.map(createPortButton)),
      createElement("div.actions", {}, ...pathButtons),
    ];
    return [node.kind[0].toUpperCase() + node.kind.slice(1), fields, controls];
  }

  #createEntityButton(entity, text) {
    return createElement("button.link", this.#getSelectionProperties(entity), text);
  }

  #getSelectionProperties({ key }) {
    const onclick = () => {
      this.selectEntity({ key });
      this.map.animateTo([this.map.selected]);
    };
    return { value: key, onclick };
  }
}
