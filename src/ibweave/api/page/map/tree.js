// The layout of a tree: one row per level. It zooms only horizontally, so that every level, and therefore every hop
// of a path, stays on the screen.

import { createArc, computeCellGrid, getLabelWidth, getMaximum } from "./boxes.js";
import { Tier } from "./tier.js";

const MARGIN = { left: 84, right: 24, top: 44, bottom: 64 };
const MAX_PITCH = 170;
const MIN_VERTICAL_LABEL_PITCH = 15; // the smallest pitch that fits a rotated label
const LEVEL_NAMES = [["Switches"], ["Leaves", "Spines"], ["Leaves", "Spines", "Cores"]];

export class TreeLayout {
  margin = MARGIN;
  gutter = MARGIN.left - 6; // reserved for the row names
  zoomsVertically = false;
  #offsetByLinkEnd = new Map(); // the position on the edge of the end's box, from -0.5 to 0.5

  constructor(boxes, levels) {
    this.boxes = boxes;
    this.rows = [];
    for (const groups of levels) this.rows.push(createRow(this.rows.length ? sortByChildPosition(groups) : groups));
    this.rows.forEach((row, level) => (row.name = LEVEL_NAMES[levels.length - 1]?.[level] ?? `Level ${level + 1}`));
    if (!this.rows[0].boxes.some((box) => box.node.isSwitch)) this.rows[0].name = "Hosts";
    this.tiers = this.rows.slice(1).map((row, lowerIndex) => new Tier(this.rows[lowerIndex], row, boxes));
    this.unbundled = [...new Set([...boxes.values()].flatMap((box) => box.isls))].filter((link) => {
      const [first, second] = link.ends.map((end) => boxes.get(end.node).level);
      return Math.abs(first - second) !== 1;
    });
    for (const box of boxes.values()) this.#assignLinkEndOffsets(box);
  }

  getMaxZoom(camera) {
    const leaves = this.rows[0];
    const widthForHostLabels = (MAX_PITCH * getLabelledColumnCount(leaves, camera)) / leaves.pitch;
    return Math.max(1, widthForHostLabels / camera.innerWidth, this.getReadableZoom(camera));
  }

  /** Returns the zoom at which switches are labelled. */
  getReadableZoom(camera) {
    return (1.8 * MIN_VERTICAL_LABEL_PITCH * getMaximum(this.rows, (row) => 1 / row.pitch)) / camera.innerWidth;
  }

  positionBoxes(camera) {
    const [leaves, ...upperRows] = this.rows;
    for (const row of this.rows) setRowSize(row, row.pitch * camera.innerWidth * camera.zoom, row === leaves, camera);
    const top = MARGIN.top + this.rows.at(-1).height / 2;
    const hostAreaHeight = Math.ceil(leaves.maxHostCount / leaves.cells.columns) * leaves.cells.height;
    const bottom = camera.height - MARGIN.bottom - hostAreaHeight - leaves.height / 2;
    this.rows.forEach((row, level) => {
      row.y = upperRows.length ? bottom + ((top - bottom) * level) / upperRows.length : (top + bottom) / 2;
      const { y, width, height, label, cells } = row;
      for (const box of row.boxes) Object.assign(box, { x: camera.toScreenX(box.u), y, width, height, label, cells });
    });
  }

  getPolyline(link) {
    let [lowerEnd, upperEnd] = link.ends;
    let [from, to] = [this.boxes.get(lowerEnd.node), this.boxes.get(upperEnd.node)];
    if (from.level > to.level || (from.level === to.level && from.u > to.u))
      [lowerEnd, upperEnd, from, to] = [upperEnd, lowerEnd, to, from];
    const x0 = from.x + this.#offsetByLinkEnd.get(lowerEnd) * from.width;
    const x1 = to.x + this.#offsetByLinkEnd.get(upperEnd) * to.width;
    if (from.level === to.level) return createArc(x0, from.top, x1, to.top, Math.min(36, 10 + (x1 - x0) / 8));
    return [x0, from.top, x1, to.outerBottom];
  }

  #assignLinkEndOffsets(box) {
    const getRemoteBox = (link) => this.boxes.get(link.getRemoteEnd(box.node).node);
    for (const side of Map.groupBy(box.isls, (link) => getRemoteBox(link).level < box.level).values()) {
      side.sort((first, second) => getRemoteBox(first).u - getRemoteBox(second).u || first.id - second.id);
      side.forEach((link, index) => {
        for (const end of link.ends) {
          if (end.node === box.node) this.#offsetByLinkEnd.set(end, 0.8 * ((index + 0.5) / side.length - 0.5));
        }
      });
    }
  }
}

const getHostAreaHeight = (row, camera) => Math.max(14, (row.isOnlyRow ? 0.7 : 0.32) * camera.innerHeight);
const getLabelledColumnCount = (row, camera) =>
  Math.ceil(row.maxHostCount / Math.floor(getHostAreaHeight(row, camera) / 14)) || 1;

function sortByChildPosition(groups) {
  const getCentre = (group) => {
    const below = group.flatMap((box) => [...box.neighbours].filter((remoteBox) => remoteBox.level < box.level));
    return below.length ? below.reduce((sum, box) => sum + box.u, 0) / below.length : 1;
  };
  // Rounded, so that groups with the same children stay sorted by name.
  const centres = new Map(groups.map((group) => [group, Math.round(getCentre(group) * groups.length)]));
  return groups.toSorted((first, second) => centres.get(first) - centres.get(second));
}

/** Distributes a level's boxes across the layout, with a gap between groups. */
function createRow(groups) {
  const boxes = groups.flat();
  const gap = groups.length > 1 ? Math.max(0.4, (0.14 * boxes.length) / groups.length) : 0;
  const pitch = 1 / (boxes.length + gap * groups.length);
  let slot = gap / 2;
  for (const group of groups) {
    for (const box of group) box.u = (slot++ + 0.5) * pitch;
    slot += gap;
  }
  const names = groups.map(getNamePattern);
  const areNamesEqual = names.length > 1 && new Set(names).size === 1;
  return {
    boxes,
    pitch,
    groups: groups.map((members, index) => ({ boxes: members, name: areNamesEqual ? "" : names[index] })),
    labelWidth: getLabelWidth(boxes),
    maxHostCount: getMaximum(boxes, (box) => box.hostLinks.length),
    isOnlyRow: boxes.every((box) => [...box.neighbours].every((remoteBox) => remoteBox.level === box.level)),
  };
}

/** `leaf3-*` for leaf3-0 to leaf3-17, and `LG*-01` for the first rail of LG01 to LG07. */
function getNamePattern(boxes) {
  const [first, ...others] = boxes.map((box) => box.node.label.split(/(\d+)/));
  if (others.some((tokens) => tokens.length !== first.length)) return "";
  const name = first.map((token, index) => (others.every((tokens) => tokens[index] === token) ? token : "*")).join("");
  return /[^*]/.test(name) ? name : "";
}

function setRowSize(row, pitch, isLeaves, camera) {
  const maxWidth = pitch < 4 ? pitch : Math.min(0.9 * pitch, pitch - 1);
  row.label = maxWidth >= row.labelWidth ? "horizontal" : pitch >= MIN_VERTICAL_LABEL_PITCH ? "vertical" : "none";
  row.height = { horizontal: 26, vertical: Math.min(row.labelWidth + 8, camera.innerHeight / 6), none: 14 }[row.label];
  row.width = Math.min(
    maxWidth,
    { horizontal: Math.max(row.labelWidth, 150), vertical: 44, none: maxWidth }[row.label],
  );
  if (isLeaves) {
    row.cells = computeCellGrid(
      row.maxHostCount,
      Math.min(maxWidth, 150 * getLabelledColumnCount(row, camera)),
      getHostAreaHeight(row, camera),
      20,
    );
    if (row.label !== "none") row.width = Math.min(maxWidth, row.cells.columns * row.cells.width);
  } else {
    const width = Math.min(10, row.width / Math.max(1, row.maxHostCount));
    row.cells = { columns: Math.max(1, row.maxHostCount), width, height: Math.max(width, 3) };
  }
}
