// Geometry shared by both layouts. A *box* is a switch, with one *cell* below it for each host link.
// A box's `isls` are its links to other boxes.

import { compareByName } from "../text.js";

export const CHARACTER_WIDTH = 6.6; // the average width of a label character, in pixels
const MAX_LABEL_LENGTH = 18;

export class Box {
  isls = [];
  hostLinks = [];
  neighbours = new Set();
  // Normalised layout coordinates, from 0 to 1.
  u = 0.5;
  v = 0.5;
  // Screen coordinates, set for each frame.
  x = 0;
  y = 0;
  width = 0;
  height = 0;
  isVisible = false;
  label = "none"; // or "horizontal" or "vertical"
  cells = { columns: 1, width: 0, height: 0 };

  constructor(node) {
    this.node = node;
  }

  get top() {
    return this.y - this.height / 2;
  }

  get bottom() {
    return this.y + this.height / 2;
  }

  get cellsLeft() {
    return this.x - (Math.min(this.cells.columns, this.hostLinks.length) * this.cells.width) / 2;
  }

  get cellsTop() {
    return this.bottom + Math.min(4, this.cells.height / 2);
  }

  get cellsBottom() {
    return this.cellsTop + Math.ceil(this.hostLinks.length / this.cells.columns) * this.cells.height;
  }

  get outerBottom() {
    return this.hostLinks.length ? this.cellsBottom : this.bottom;
  }

  getCell(index) {
    const { columns, width, height } = this.cells;
    const x = this.cellsLeft + ((index % columns) + 0.5) * width;
    return { x, y: this.cellsTop + (Math.floor(index / columns) + 0.5) * height, width, height };
  }

  /** Returns the host link whose cell contains this point, if any. */
  getHostLinkAt(x, y) {
    const column = Math.floor((x - this.cellsLeft) / this.cells.width);
    const row = Math.floor((y - this.cellsTop) / this.cells.height);
    return column >= 0 && column < this.cells.columns ? this.hostLinks[row * this.cells.columns + column] : undefined;
  }
}

/** Returns the boxes by node, sorted by name. A host that is linked to another host is also a box. */
export function createBoxes(fabric) {
  const isBox = (node) => node.isSwitch || node.links.some((link) => !link.getRemoteEnd(node).node.isSwitch);
  const shownNodes = fabric.nodes.filter((node) => (node.present || node.links.length) && isBox(node));
  const boxes = new Map(shownNodes.sort(compareByName).map((node) => [node, new Box(node)]));
  for (const [node, box] of boxes) {
    for (const link of node.links) {
      const remoteBox = boxes.get(link.getRemoteEnd(node).node);
      (remoteBox ? box.isls : box.hostLinks).push(link);
      if (remoteBox && remoteBox !== box) box.neighbours.add(remoteBox);
    }
  }
  return boxes;
}

export const getMaximum = (items, getValue) => items.reduce((maximum, item) => Math.max(maximum, getValue(item)), 0);

export const getLabelWidth = (boxes) =>
  Math.min(
    getMaximum(boxes, (box) => box.node.label.length),
    MAX_LABEL_LENGTH,
  ) *
    CHARACTER_WIDTH +
  8;

/** Returns the grid for `count` cells in `width` by `height`, with the fewest columns that keep the rows legible. */
export function computeCellGrid(count, width, height, maxCellHeight = 18) {
  for (let columns = 1; ; columns++) {
    const rowHeight = height / Math.ceil(count / columns);
    const cellWidth = width / columns;
    if (rowHeight >= Math.min(14, cellWidth * 0.7) || columns >= count) {
      return { columns, width: cellWidth, height: Math.min(rowHeight, maxCellHeight, Math.max(cellWidth, 7)) };
    }
  }
}

/** Returns a polyline between two points, whose midpoint is displaced sideways by `bulge` pixels. */
export function createArc(x0, y0, x1, y1, bulge) {
  if (!bulge) return [x0, y0, x1, y1];
  const length = Math.hypot(x1 - x0, y1 - y0) || 1;
  const points = [];
  for (let step = 0; step <= 12; step++) {
    const t = step / 12;
    const normalOffset = (4 * t * (1 - t) * bulge) / length;
    points.push(x0 + (x1 - x0) * t + (y1 - y0) * normalOffset, y0 + (y1 - y0) * t - (x1 - x0) * normalOffset);
  }
  return points;
}
