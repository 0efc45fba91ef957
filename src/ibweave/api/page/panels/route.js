// The path between two nodes, hop by hop, according to the current LFTs.

import { ApiError, getJson } from "../api.js";
import { updateChildren, findElement, createElement } from "../dom.js";
import { formatLinkEnd, getSeverityClass } from "../fabric.js";
import { formatCount } from "../text.js";
import { createFaultButton } from "./faults.js";
import { attachSearchBox } from "./search.js";

const PREVIOUS_PATH_DISPLAY_MS = 12_000; // how long the path from before a reroute stays on the map

export class PathPanel {
  #endGuids = [null, null];
  #inputs = [...document.querySelectorAll("#path input")];
  #requestSerial = 0;
  #simulated = false;
  #previousPathTimer = 0;

  /** `selectEntity` is called with the link of a clicked hop. */
  constructor(map, selectEntity) {
    Object.assign(this, { map, selectEntity });
    this.#inputs.forEach((input, side) => attachSearchBox(input, map, (node) => this.setEnd(side, node)));
    findElement("#path h2 button").onclick = () => [0, 1].forEach((side) => this.setEnd(side, null));
  }

  async setEnd(side, node) {
    [this.#endGuids[side], this.#inputs[side].value] = [node?.guid, node?.label ?? ""];
    findElement("#path h2 button").hidden = !this.#endGuids.some(Boolean);
    this.map.path = this.map.previousPath = [];
    await this.refresh();
    this.map.animateTo(this.map.path.map((hop) => hop.link));
  }

  async refresh({ simulated } = { simulated: this.#simulated }) {
    this.#simulated = simulated;
    const requestSerial = ++this.#requestSerial;
    const [hops, note] = await this.#fetchPath();
    if (requestSerial === this.#requestSerial) this.#render(hops, note);
  }

  async #fetchPath() {
    const [source, destination] = this.#endGuids;
    if (!source || !destination) return [[], this.#simulated ? "Select two hosts, then cut a link on the path." : ""];
    try {
      const { hops, arrives, sl, pkeys } = await getJson("path", { source, destination });
      const ends = hops.map((hop) => this.map.fabric.getLinkEnd(hop.near.index)).filter(Boolean);
      const partitions = pkeys.length ? `P_Key ${pkeys.join(", ")}` : "no partition in common";
      const note = arrives
        ? `${formatCount(hops.length, "hop")} · SL ${sl} · ${partitions}`
        : "Unreachable: the LFTs have no route beyond the last hop.";
      return [ends.map((from) => ({ link: from.link, from })), note];
    } catch (error) {
      return [[], error instanceof ApiError ? error.message : "The SM does not respond."];
    }
  }

  #render(path, note) {
    const { map } = this;
    const removedHops = map.path.filter((previousHop) => !path.some((hop) => hop.link === previousHop.link));
    if (removedHops.length) {
      map.previousPath = removedHops;
      clearTimeout(this.#previousPathTimer);
      this.#previousPathTimer = setTimeout(() => {
        map.previousPath = [];
        map.redraw({ overlaysOnly: true });
      }, PREVIOUS_PATH_DISPLAY_MS);
    }
    map.path = path;
    map.redraw({ overlaysOnly: true });
    updateChildren(
      findElement("#path ol"),
      path.map((hop, index) => this.#createRow(hop, index)),
    );
    findElement("#path .note").textContent = note;
  }

  #createRow({ link, from }, index) {
    const text = `${formatLinkEnd(from)} → ${formatLinkEnd(link.getOppositeEnd(from))}${link.state === "up" ? "" : `, ${link.state}`}`;
    const row = createElement(
      `button.row.${getSeverityClass(link)}`,
      { value: link.key },
      createElement("b", {}, String(index + 1)),
      createElement("span", {}, text),
    );
    return createElement(
      "li",
      { onclick: () => this.selectEntity(link) },
      row,
      this.#simulated && this.map.isIsl(link) && createFaultButton(link, "cut"),
    );
  }
}
