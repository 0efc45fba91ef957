// The lower canvas: every switch, host and up link, at the level of detail that the zoom allows.

import { formatCount } from "../text.js";
import { CHARACTER_WIDTH } from "./boxes.js";
import { getLoadStep } from "./canvas.js";

const MAX_LINKS = 1400; // visible, per tier; more are bundled or, in a grid, subsampled while the camera moves
const MAX_LOADED_LINKS = 200; // drawn individually, on top of a tier's bundles

/** Returns the links that were drawn individually, and whether the others were drawn as bundles. */
export function drawStaticLayer(canvas, layout, isMoving) {
  const boxes = [...layout.boxes.values()];
  for (const box of boxes)
    box.isVisible =
      box.x + box.width > 0 && box.x - box.width < canvas.width && box.outerBottom > 0 && box.top < canvas.height;
  const drawn = [
    ...layout.tiers.map((tier) => drawTier(canvas, layout, tier)),
    drawUnbundled(canvas, layout, isMoving),
  ];
  const visibleBoxes = boxes.filter((box) => box.isVisible);
  for (const box of visibleBoxes) (box.cells.width < 4 ? drawStripes : drawCells)(canvas, box);
  for (const box of visibleBoxes) drawBox(canvas, box);
  for (const row of layout.rows) drawGroupNames(canvas, row, layout.gutter);
  if (layout.rows.length) drawRowNames(canvas, layout);
  return { links: drawn.flatMap(({ links }) => links), bundled: drawn.some(({ bundled }) => bundled) };
}

/** Opacity decreases as the number of links grows. */
const getOpacity = (count) => Math.max(0.1, 6 / Math.sqrt(count));

function drawTier(canvas, layout, tier) {
  let links = [];
  for (const { link, lower, upper } of tier.connections)
    if ((lower.isVisible || upper.isVisible) && link.isUp) links.push(link);
  const bundled = links.length > MAX_LINKS && tier.bundles.length < links.length / 2;
  if (bundled) {
    drawBundles(canvas, tier);
    links = links
      .filter((link) => getLoadStep(link.loadFraction) > 2)
      .sort((first, second) => second.loadFraction - first.loadFraction);
    links = links.slice(0, MAX_LOADED_LINKS);
  }
  drawLinks(canvas, layout, links, getOpacity(links.length));
  return { links, bundled };
}

function drawUnbundled(canvas, layout, isMoving) {
  const links = layout.unbundled.filter(
    (link) => link.isUp && link.ends.some((end) => layout.boxes.get(end.node).isVisible),
  );
  const { short = [], long = [] } = Object.groupBy(links, (link) =>
    layout.joinsAdjacentBoxes?.(link) ? "short" : "long",
  );
  const stride = isMoving ? Math.ceil((2 * long.length) / MAX_LINKS) : 1;
  drawLinks(
    canvas,
    layout,
    long.filter((_, index) => index % stride === 0),
    getOpacity(long.length + 4 * short.length),
  );
  drawLinks(canvas, layout, short, 1);
  return { links, bundled: false };
}

function drawLinks(canvas, layout, links, opacity) {
  const alpha = Math.min(0.75, opacity * devicePixelRatio);
  const linksByLoadStep = Map.groupBy(links, (link) => getLoadStep(link.loadFraction));
  for (const step of [...linksByLoadStep.keys()].sort()) {
    const polylines = linksByLoadStep.get(step).map((link) => layout.getPolyline(link));
    const style = step
      ? { alpha: Math.min(1, alpha + step * 0.15), width: polylines.length < 200 ? 1.5 : undefined }
      : { alpha };
    canvas.drawLines(polylines, step ? canvas.palette.loads[step - 1] : canvas.palette.link, style);
  }
}

function drawBundles(canvas, tier) {
  const isVisible = ({ boxes }) => boxes[0].x < canvas.width && boxes.at(-1).x > 0;
  for (const bundle of tier.bundles.filter(({ lower, upper }) => isVisible(lower) || isVisible(upper))) {
    const step = getLoadStep(bundle.links.reduce((sum, link) => sum + link.loadFraction, 0) / bundle.links.length);
    const colour = step ? canvas.palette.loads[step - 1] : canvas.palette.link;
    const corners = tier.getOutline(bundle);
    const [x0, y0, x1, , x2, y1, x3] = corners;
    const alpha = step ? 0.5 : 0.2;
    if (tier.hasManyBundles || Math.max(x1 - x0, x2 - x3) < 4) {
      canvas.drawLines([[(x0 + x1) / 2, y0, (x2 + x3) / 2, y1]], colour, {
        alpha: Math.min(1, alpha * devicePixelRatio),
      });
    } else {
      canvas.drawPolygon(corners, colour, alpha);
    }
  }
}

/** Takes a box or a cell. */
export const hasLabel = ({ label, width, height }) =>
  label ? label !== "none" : width >= 6 * CHARACTER_WIDTH && height >= 13;

export function drawBox(canvas, box) {
  const { palette } = canvas;
  const { present, label } = box.node;
  if (box.label === "none") return canvas.drawRectangle(box, present ? palette["box-edge"] : palette.line);
  canvas.drawRectangle(box, present ? palette.box : palette.background, present ? palette["box-edge"] : palette.line);
  const isVertical = box.label === "vertical";
  canvas.drawText(label, box.x, box.y, present ? palette.foreground : palette.muted, {
    maxWidth: (isVertical ? box.height : box.width) - 6,
    isVertical,
    weight: 500,
  });
}

/** A cell has the colour of its link's load, and is unfilled while the link is down. */
function drawCells(canvas, box) {
  const { palette } = canvas;
  const { width, height, columns } = box.cells;
  const [gapX, gapY] = [width >= 12 ? 2 : Number(columns > 1), height >= 12 ? 2 : 1];
  const isNamed = hasLabel(box.cells);
  box.hostLinks.forEach((link, index) => {
    const cell = box.getCell(index);
    cell.width -= gapX;
    cell.height -= gapY;
    const step = getLoadStep(link.loadFraction);
    if (link.isUp) canvas.drawRectangle(cell, step ? palette.loads[step - 1] : palette.host);
    else if (width >= 6) canvas.drawRectangle(cell, null, palette.line);
    if (!isNamed) return;
    const colour = !link.isUp ? palette.muted : step > 2 ? palette.background : palette.foreground;
    canvas.drawText(link.getRemoteEnd(box.node).node.label, cell.x, cell.y, colour, {
      maxWidth: width - 4,
      size: 10.5,
    });
  });
}

/** Cells too small to distinguish are drawn as one stripe, with only the loaded and down ones on top. */
function drawStripes(canvas, box) {
  const { palette } = canvas;
  const [width, height] = [
    Math.min(box.cells.columns, box.hostLinks.length) * box.cells.width,
    box.cellsBottom - box.cellsTop,
  ];
  canvas.drawRectangle({ x: box.x, y: box.cellsTop + height / 2, width, height }, palette.host);
  box.hostLinks.forEach((link, index) => {
    const step = getLoadStep(link.loadFraction);
    if (step || !link.isUp)
      canvas.drawRectangle(box.getCell(index), step ? palette.loads[step - 1] : palette.background);
  });
}

function drawGroupNames(canvas, row, left) {
  let occupiedUntilX = left;
  for (const { boxes, name } of row.label === "none" ? row.groups : []) {
    const x = (boxes[0].x + boxes.at(-1).x) / 2;
    const halfWidth = (name.length * CHARACTER_WIDTH) / 2;
    if (boxes.length < 2 || x - halfWidth < occupiedUntilX || x - halfWidth > canvas.width) continue;
    if (name) canvas.drawRectangle({ x, y: row.y - 17, width: 2 * halfWidth, height: 14 }, canvas.palette.background);
    canvas.drawText(name, x, row.y - 17, canvas.palette.muted, { size: 10.5 });
    occupiedUntilX = x + halfWidth + 8;
  }
}

function drawRowNames(canvas, { rows, gutter }) {
  const { palette } = canvas;
  canvas.context.clearRect(0, 0, gutter, canvas.height);
  const drawRowName = (text, count, y) => {
    canvas.drawText(text, 16, y - 7, palette.foreground, { align: "left", weight: 600, size: 12 });
    canvas.drawText(formatCount(count), 16, y + 8, palette.muted, { align: "left" });
  };
  for (const row of rows) drawRowName(row.name, row.boxes.filter((box) => box.node.present).length, row.y);
  const hostCount = rows
    .flatMap((row) => row.boxes)
    .reduce((sum, box) => sum + box.hostLinks.filter((link) => link.isUp).length, 0);
  if (hostCount) drawRowName("Hosts", hostCount, Math.max(rows[0].y + 40, rows[0].boxes[0].cellsTop + 24));
}
