// The upper canvas: faults, the path, and the selected and hovered entities. These keep their size at any zoom.
// Lines are drawn immediately. Rings, badges and tags are collected, and then drawn on top.

import { getSeverityClass } from "../fabric.js";
import { drawBox, hasLabel } from "./static_layer.js";

const MAX_TAGGED_FAULTS = 12;
const MAX_BADGED_FAULTS = 80;
const MAX_TAGS = 60;
const TAG_HEIGHT = 20;

export function drawOverlays(canvas, map) {
  const markers = { rings: [], badges: [] };
  const {
    faulty = [],
    drained = [],
    inactive = [],
  } = Object.groupBy(map.highlightedLinks, (link) =>
    link.fault ? "faulty" : link.state === "drained" ? "drained" : "inactive",
  );
  canvas.drawLines(
    inactive.map((link) => map.getPolyline(link)),
    canvas.palette.muted,
    { dash: [3, 4] },
  );
  canvas.drawLines(
    drained.map((link) => map.getPolyline(link)),
    canvas.palette.drained,
    { width: 2, dash: [2, 3] },
  );
  for (const entity of new Set([map.selected, map.hovered])) if (entity) drawHighlight(canvas, map, entity, markers);
  drawPath(canvas, map, markers);
  for (const link of faulty) drawFault(canvas, map, link, faulty.length, markers);
  for (const node of map.fabric.faultyNodes) {
    for (const rectangle of map.getRectangles(node))
      markers.rings.push({ rectangle, colour: canvas.palette[node.fault], text: node.label });
  }

  const tags = markers.badges.filter(({ text }) => text).map((badge) => ({ ...badge, clearance: 12 }));
  for (const { rectangle, colour, text } of markers.rings) {
    drawRing(canvas, rectangle, colour);
    if (text && !hasLabel(rectangle))
      tags.push({ text, colour, x: rectangle.x, y: rectangle.y, clearance: rectangle.width / 2 + 7 });
  }
  for (const { x, y, glyph, colour } of markers.badges) canvas.drawBadge(x, y, glyph, colour);
  canvas.context.clearRect(0, 0, map.layout.gutter, canvas.height);
  drawTags(canvas, tags.slice(0, MAX_TAGS), map.layout.gutter);
}

function drawHighlight(canvas, map, entity, { rings }) {
  const colour = canvas.palette.selected;
  const box = map.layout.boxes.get(entity);
  const links = box ? box.isls.filter((link) => link.isUp) : (entity.links ?? [entity]).filter((link) => !link.fault);
  canvas.drawLines(
    links.map((link) => map.getPolyline(link)),
    colour,
    box ? { alpha: 0.75, width: 1 } : { width: 2.5 },
  );
  if (entity.ends && entity.fault)
    canvas.drawLines([map.getPolyline(entity)], canvas.palette[getSeverityClass(entity)], { width: 12, alpha: 0.25 });
  for (const rectangle of map.getRectangles(entity)) rings.push({ rectangle, colour });
}

function drawPath(canvas, map, { rings, badges }) {
  const colour = canvas.palette.path;
  canvas.drawLines(
    map.previousPath.map((hop) => map.getPolyline(hop.link)),
    colour,
    { width: 1.5, alpha: 0.6, dash: [2, 4] },
  );
  map.path.forEach(({ link, from }, index) => {
    const points = map.getPolyline(link);
    canvas.drawLines([points], canvas.palette.background, { width: 6, alpha: 0.7 });
    canvas.drawLines([points], colour, { width: 2.5 });
    for (const end of index ? [link.getOppositeEnd(from)] : link.ends)
      rings.push({ rectangle: map.getEndRectangle(end), colour, text: end.node.label });
    const [x, y] = interpolatePolyline(points, map.layout.zoomsVertically ? 0.5 : 0.3);
    if (map.isIsl(link)) badges.push({ x, y, colour, glyph: String(index + 1) });
  });
}

/** A down link is red and dashed, with a cross. A degraded link is solid, with an exclamation mark. */
function drawFault(canvas, map, link, faultCount, { rings, badges }) {
  const isBadged = faultCount <= MAX_BADGED_FAULTS;
  const colour = canvas.palette[getSeverityClass(link)];
  const points = map.getPolyline(link);
  const rectangles = map.getRectangles(link);
  const cell = rectangles.find((rectangle) => !rectangle.node);
  if (!cell && isBadged) canvas.drawLines([points], colour, { width: 9, alpha: 0.16 });
  if (!cell) canvas.drawLines([points], colour, { width: isBadged ? 2.5 : 1.5, dash: link.isUp ? [] : [7, 5] });
  for (const rectangle of cell ? [cell] : isBadged ? rectangles : []) rings.push({ rectangle, colour });
  if (!isBadged) return;
  const [x, y] = cell ? [cell.x + (hasLabel(cell) ? cell.width / 2 : 0), cell.y] : getVisibleMidpoint(points, canvas);
  const isTagged = faultCount <= MAX_TAGGED_FAULTS || link === map.selected;
  badges.push({ x, y, colour, glyph: link.isUp ? "!" : "×", text: isTagged && `${link.name}, ${link.state}` });
}

/** A rectangle with no label is filled. A labelled box is redrawn, over the lines that end in it. */
function drawRing(canvas, rectangle, colour) {
  if (rectangle.node && hasLabel(rectangle)) drawBox(canvas, rectangle);
  const ring = {
    x: rectangle.x,
    y: rectangle.y,
    width: Math.max(rectangle.width, 6),
    height: Math.max(rectangle.height, 6),
  };
  canvas.drawRectangle(ring, hasLabel(rectangle) ? null : colour, colour, 2);
}

/** Each tag takes the first free position around its anchor, or is omitted. */
function drawTags(canvas, tags, left) {
  const occupiedRectangles = tags.map(({ x, y, clearance }) => ({ x, y, width: 2 * clearance - 4, height: 16 }));
  const isOverlapping = (first, second) =>
    Math.abs(first.x - second.x) < (first.width + second.width) / 2 &&
    Math.abs(first.y - second.y) < (first.height + second.height) / 2 + 1;
  for (const { text, x, y, clearance, colour } of tags) {
    if (x < left || x > canvas.width || y < 0 || y > canvas.height) continue;
    const width = Math.min(canvas.measureText(text, 600, 11), 300) + 14;
    const position = [0, -22, 22, -44, 44]
      .flatMap((offsetY) =>
        [1, -1].map((side) => ({ x: x + side * (clearance + width / 2), y: y + offsetY, width, height: TAG_HEIGHT })),
      )
      .find(
        (box) =>
          box.x > left + width / 2 &&
          box.x < canvas.width - 4 - width / 2 &&
          !occupiedRectangles.some((occupied) => isOverlapping(box, occupied)),
      );
    if (!position) continue;
    occupiedRectangles.push(position);
    canvas.drawRectangle(position, canvas.palette.panel, colour);
    canvas.drawText(text, position.x, position.y, canvas.palette.foreground, { weight: 600, maxWidth: 300 });
  }
}

function interpolatePolyline(points, fraction) {
  const position = fraction * (points.length / 2 - 1);
  const [index, remainder] = [2 * Math.floor(position), position % 1];
  return [0, 1].map((axis) => points[index + axis] + remainder * (points[index + 2 + axis] - points[index + axis]));
}

/** Returns the midpoint of the on-screen part of a polyline. */
function getVisibleMidpoint(points, { width, height }) {
  const samples = Array.from({ length: 99 }, (_, step) => interpolatePolyline(points, (step + 1) / 100));
  const visibleSamples = samples.filter(([x, y]) => x > 0 && x < width && y > 0 && y < height);
  return visibleSamples[visibleSamples.length >> 1] ?? samples[49];
}
