// The layout of tori, dragonflies and irregular fabrics: each switch has a slot in a grid.
// If the numbers in the switch names are coordinates, they select the slot. Otherwise link length is minimised.

import { createArc, computeCellGrid, getLabelWidth, getMaximum } from "./boxes.js";

const MARGIN = { left: 40, right: 40, top: 48, bottom: 64 };
const MAX_PITCH = 200;
const ASPECT_RATIO = 1.5; // of a typical screen
const MAX_ANNEALING_COST = 1e6; // attempted swaps, multiplied by links per switch

export class GridLayout {
  margin = MARGIN;
  gutter = 0;
  zoomsVertically = true;
  rows = [];
  tiers = [];
  #parallelOffsetByLink = new Map(); // a link's index among those between the same two boxes, centred on 0

  constructor(boxes) {
    this.boxes = boxes;
    const allBoxes = [...boxes.values()];
    if (!positionByNames(allBoxes)) positionByAnnealing(allBoxes);
    this.unbundled = [...new Set(allBoxes.flatMap((box) => box.isls))];
    this.columnCount = getMaximum(allBoxes, (box) => box.column) + 1;
    this.rowCount = getMaximum(allBoxes, (box) => box.row) + 1;
    this.labelWidth = getLabelWidth(allBoxes);
    this.maxHostCount = getMaximum(allBoxes, (box) => box.hostLinks.length);
    for (const box of allBoxes) {
      [box.u, box.v] = [(box.column + 0.5) / this.columnCount, (box.row + 0.5) / this.rowCount];
      for (const parallelLinks of Map.groupBy(box.isls, (link) => link.getRemoteEnd(box.node).node).values()) {
        parallelLinks.forEach((link, index) =>
          this.#parallelOffsetByLink.set(link, index - (parallelLinks.length - 1) / 2),
        );
      }
    }
  }

  getMaxZoom(camera) {
    return Math.max(1, (MAX_PITCH * Math.max(2, Math.sqrt(this.maxHostCount) / 1.5)) / this.#getPitch(camera));
  }

  getReadableZoom(camera) {
    return (1.6 * this.labelWidth) / this.#getPitch(camera);
  }

  positionBoxes(camera) {
    const [pitchX, pitchY] = [camera.innerWidth / this.columnCount, camera.innerHeight / this.rowCount].map(
      (size) => size * camera.zoom,
    );
    const label = pitchX * 0.82 >= this.labelWidth && pitchY >= 44 ? "horizontal" : "none";
    const width = Math.min(
      Math.max(pitchX * 0.56, label === "horizontal" ? this.labelWidth : 0),
      150 * Math.ceil(this.maxHostCount / 12) || 150,
    );
    const height = label === "horizontal" ? 20 : Math.min(10, pitchY * 0.25);
    const cells = computeCellGrid(this.maxHostCount, width, Math.max(pitchY * 0.55 - height, pitchY * 0.15));
    const verticalOffset = (Math.ceil(this.maxHostCount / cells.columns) * cells.height) / 2;
    for (const box of this.boxes.values()) {
      Object.assign(box, {
        x: camera.toScreenX(box.u),
        y: camera.toScreenY(box.v) - verticalOffset,
        width,
        height,
        label,
        cells,
      });
    }
  }

  /** A link that passes other switches is curved, so that it is not mistaken for several short ones. */
  getPolyline(link) {
    let [from, to] = link.ends.map((end) => this.boxes.get(end.node));
    if ((from.column - to.column || from.row - to.row) > 0) [from, to] = [to, from];
    const gridDistance = Math.max(to.column - from.column, Math.abs(to.row - from.row));
    const pitch = Math.hypot(to.x - from.x, to.y - from.y) / (gridDistance || 1);
    const bulge = gridDistance > 1.01 ? Math.min(0.5, 0.24 + 0.03 * gridDistance) * pitch : 0;
    const isDownward = from.column === to.column && from !== to; // it would cross the upper box's host cells
    return createArc(
      from.x,
      isDownward ? from.outerBottom : from.y,
      to.x,
      isDownward ? to.top : to.y,
      bulge + this.#parallelOffsetByLink.get(link) * Math.min(6, pitch / 20),
    );
  }

  joinsAdjacentBoxes(link) {
    const [first, second] = link.ends.map((end) => this.boxes.get(end.node));
    return Math.abs(first.column - second.column) + Math.abs(first.row - second.row) < 1.01;
  }

  #getPitch(camera) {
    return Math.min(camera.innerWidth / this.columnCount, camera.innerHeight / this.rowCount);
  }
}

/** Puts `sw2-0-5` in block 2, row 0, column 5. Returns whether the names are usable as coordinates. */
function positionByNames(boxes) {
  const numbers = boxes.map((box) => (box.node.label.match(/\d+/g) ?? []).map(Number));
  if (numbers.some((point) => point.length !== numbers[0].length)) return false;
  const axes = numbers[0]
    .map((_, position) => ({
      position,
      values: [...new Set(numbers.map((point) => point[position]))].sort((a, b) => a - b),
    }))
    .filter(({ values }) => values.length > 1);
  const slotCount = axes.reduce((product, { values }) => product * values.length, 1);
  const areDistinct = new Set(numbers.map(String)).size === boxes.length;
  if (!areDistinct || axes.length < 2 || axes.length > 3 || slotCount > 1.5 * boxes.length) return false;

  if (axes.length === 2 && axes[0].values.length > axes[1].values.length) axes.reverse();
  const [blocks, rows, columns] = axes.length === 3 ? axes : [{ values: [undefined] }, ...axes];
  const [blockWidth, blockHeight] = [columns.values.length + 0.7, rows.values.length + 0.7];
  const blocksPerRow = Math.ceil(
    blocks.values.length /
      Math.max(1, Math.round(Math.sqrt((blocks.values.length * blockWidth) / blockHeight / ASPECT_RATIO))),
  );
  boxes.forEach((box, index) => {
    const [block, row, column] = [blocks, rows, columns].map(({ position, values }) =>
      values.indexOf(numbers[index][position]),
    );
    box.column = (block % blocksPerRow) * blockWidth + column;
    box.row = Math.floor(block / blocksPerRow) * blockHeight + row;
  });
  return true;
}

/** Simulated annealing, with a fixed seed so that the layout is the same at every page load. */
function positionByAnnealing(boxes) {
  const columnCount = Math.ceil(Math.sqrt(boxes.length * ASPECT_RATIO));
  const slotCount = columnCount * Math.ceil(boxes.length / columnCount);
  // Indexed by item: first the boxes, then the empty slots that fill the grid.
  const itemByBox = new Map(boxes.map((box, item) => [box, item]));
  const adjacency = Array.from({ length: slotCount }, (_, item) =>
    Int32Array.from(boxes[item]?.neighbours ?? [], (neighbour) => itemByBox.get(neighbour)),
  );
  const columns = Int32Array.from(adjacency, (_, item) => item % columnCount);
  const rows = Int32Array.from(adjacency, (_, item) => item / columnCount);
  const getLinkLengthSum = (item) => {
    let sum = 0;
    for (const neighbour of adjacency[item])
      sum += Math.sqrt((columns[neighbour] - columns[item]) ** 2 + (rows[neighbour] - rows[item]) ** 2);
    return sum;
  };
  const swapItems = (first, second) => {
    for (const axis of [columns, rows]) [axis[first], axis[second]] = [axis[second], axis[first]];
  };
  let seed = 1;
  const getRandom = () => (seed = (seed * 48271) % 0x7fffffff) / 0x7fffffff;
  const swapCount = Math.min(
    2000 * slotCount,
    MAX_ANNEALING_COST / (1 + getMaximum(adjacency, (neighbours) => neighbours.length)),
  );
  for (let step = 0; step < swapCount; step++) {
    const temperature = (columnCount / 3) * 0.02 ** (step / swapCount);
    const [first, second] = [Math.floor(getRandom() * slotCount), Math.floor(getRandom() * slotCount)];
    const previousCost = getLinkLengthSum(first) + getLinkLengthSum(second);
    swapItems(first, second);
    if (getLinkLengthSum(first) + getLinkLengthSum(second) - previousCost > -temperature * Math.log(getRandom()))
      swapItems(first, second);
  }
  boxes.forEach((box, item) => Object.assign(box, { column: columns[item], row: rows[item] }));
}
