// The map: selects a layout, redraws after changes, and hit-tests the pointer.
// An *entity* is a node or a link.

import { createBoxes } from "./boxes.js";
import { Camera } from "./camera.js";
import { attachGestureHandlers } from "./gestures.js";
import { GridLayout } from "./grid.js";
import { findLevels } from "./levels.js";
import { drawOverlays } from "./overlays.js";
import { Canvas, readPalette } from "./canvas.js";
import { drawStaticLayer } from "./static_layer.js";
import { TreeLayout } from "./tree.js";

const FULL_REDRAW_DELAY_MS = 150; // from the last camera movement to the redraw in full detail
const HIT_TOLERANCE = 5; // the maximum distance from the pointer to a link, in pixels

export class FabricMap {
  camera = new Camera();
  fabric = null;
  layout = null;
  hovered = null;
  selected = null;
  path = []; // hops: each has a `link`, and the end that it is entered `from`
  previousPath = [];
  highlightedLinks = []; // drawn in the overlay at any zoom
  #drawn = { links: [], bundled: false };
  #frameRequest = 0;
  #isStale = false;
  #fullRedrawTimer = 0;

  constructor(element, { onHover, onClick }) {
    Object.assign(this, { element, onHover, onClick });
    const [lower, upper] = element.querySelectorAll("canvas");
    [this.staticCanvas, this.overlayCanvas] = [new Canvas(lower), new Canvas(upper)];
    this.reloadPalette();
    attachGestureHandlers(upper, this);
    new ResizeObserver(() => this.redraw()).observe(element);
  }

  /** Recomputes the layout only if the topology has changed, so that a fault moves no box. */
  setFabric(fabric) {
    if (fabric !== this.fabric) {
      const boxes = createBoxes(fabric);
      const levels = boxes.size && findLevels([...boxes.values()]);
      this.layout = this.camera.layout = levels
        ? new TreeLayout(boxes, levels)
        : boxes.size
          ? new GridLayout(boxes)
          : null;
      Object.assign(this, { fabric, hovered: null, selected: null, path: [], previousPath: [] });
      this.#drawn = { links: [], bundled: false };
    }
    this.highlightedLinks = fabric.links.filter(
      (link) => link.fault || link.state === "drained" || (!link.isUp && this.isIsl(link)),
    );
    this.redraw();
  }

  reloadPalette() {
    this.palette = readPalette(this.staticCanvas.context.canvas);
    this.redraw();
  }

  redraw({ overlaysOnly = false } = {}) {
    this.#isStale ||= !overlaysOnly;
    this.#frameRequest ||= requestAnimationFrame(() => this.#draw());
  }

  moveCamera(updateCamera) {
    if (!this.layout) return;
    updateCamera(this.camera);
    this.handleHover();
    this.#redrawInMotion();
  }

  zoomBy(factor) {
    this.moveCamera((camera) => camera.animateTo(camera.u, camera.v, camera.zoom * factor));
  }

  animateTo(entities) {
    const nodes = entities.flatMap((entity) => entity.ends?.map((end) => end.node) ?? entity);
    const boxes = nodes.flatMap(
      (node) => this.layout?.boxes.get(node) ?? node.links.map((link) => this.#getHostBox(link)),
    );
    const zoomLimitMethod = entities.some((entity) => entity.isSwitch || (entity.ends && this.isIsl(entity)))
      ? "getReadableZoom"
      : "getMaxZoom";
    if (boxes.length) this.moveCamera((camera) => camera.frameBoxes(boxes, this.layout[zoomLimitMethod](camera)));
  }

  handleHover(x, y) {
    const entity = x === undefined ? null : this.#getEntityAt(x, y);
    if (entity !== this.hovered) this.redraw({ overlaysOnly: true });
    this.hovered = entity;
    this.element.classList.toggle("pointing", Boolean(entity));
    this.onHover(entity, x, y);
  }

  handleClick(x, y) {
    this.onClick(this.#getEntityAt(x, y));
  }

  isIsl(link) {
    return link.ends.every((end) => this.layout.boxes.has(end.node));
  }

  /** Returns the screen rectangle of a link end: a box, or a host's cell. */
  getEndRectangle({ node, link }) {
    const box = this.layout.boxes.get(node);
    return box ?? this.#getHostBox(link).getCell(this.#getHostBox(link).hostLinks.indexOf(link));
  }

  /** A host has a cell for each of its links. */
  getRectangles(entity) {
    const box = this.layout.boxes.get(entity);
    const ends = entity.ends ?? entity.links.flatMap((link) => link.ends.filter((end) => end.node === entity));
    return box ? [box] : ends.map((end) => this.getEndRectangle(end));
  }

  getPolyline(link) {
    if (this.isIsl(link)) return this.layout.getPolyline(link);
    const box = this.#getHostBox(link);
    const cell = this.getEndRectangle(link.getRemoteEnd(box.node));
    const lineX = cell.x - cell.width / 2 - 1;
    return [lineX, box.bottom, lineX, cell.y];
  }

  #getHostBox(link) {
    return this.layout.boxes.get(link.ends[0].node) ?? this.layout.boxes.get(link.ends[1].node);
  }

  #redrawInMotion() {
    clearTimeout(this.#fullRedrawTimer);
    this.#fullRedrawTimer = setTimeout(() => {
      this.#fullRedrawTimer = 0;
      this.redraw();
    }, FULL_REDRAW_DELAY_MS);
    this.redraw();
  }

  #draw() {
    const { camera, layout, palette } = this;
    const isStale = this.#isStale;
    [this.#frameRequest, this.#isStale] = [0, false];
    [camera.width, camera.height] = [this.element.clientWidth, this.element.clientHeight];
    if (isStale) this.staticCanvas.beginFrame(camera, palette);
    this.overlayCanvas.beginFrame(camera, palette);
    if (!layout) return;
    if (isStale) {
      if (camera.advanceAnimation()) this.#redrawInMotion();
      layout.positionBoxes(camera);
      this.#drawn = drawStaticLayer(this.staticCanvas, layout, Boolean(this.#fullRedrawTimer));
      this.element.classList.toggle("bundled", this.#drawn.bundled);
    }
    drawOverlays(this.overlayCanvas, this);
  }

  #getEntityAt(x, y) {
    if (!this.layout) return null;
    for (const box of this.layout.boxes.values()) {
      if (Math.abs(x - box.x) <= box.width / 2 && Math.abs(y - box.y) <= box.height / 2) return box.node;
      const hostLink = box.getHostLinkAt(x, y);
      if (hostLink) return hostLink.getRemoteEnd(box.node).node;
    }
    const findNearestLink = (links, tolerance) => {
      const candidates = links
        .map((link) => [getDistanceToPolyline(this.getPolyline(link), x, y), link])
        .filter(([distance]) => distance <= tolerance);
      return candidates.sort((first, second) => first[0] - second[0])[0]?.[1];
    };
    const overlayLinks = [
      ...this.highlightedLinks,
      ...this.path.map((hop) => hop.link),
      ...(this.layout.boxes.get(this.selected)?.isls ?? []),
    ];
    return (
      findNearestLink(overlayLinks, HIT_TOLERANCE + 2) ?? findNearestLink(this.#drawn.links, HIT_TOLERANCE) ?? null
    );
  }
}

function getDistanceToPolyline(points, x, y) {
  let minDistance = Infinity;
  for (let index = 2; index < points.length; index += 2) {
    const [x0, y0] = [points[index - 2], points[index - 1]];
    const [dx, dy] = [points[index] - x0, points[index + 1] - y0];
    const fraction = Math.min(1, Math.max(0, ((x - x0) * dx + (y - y0) * dy) / (dx * dx + dy * dy || 1)));
    minDistance = Math.min(minDistance, Math.hypot(x0 + fraction * dx - x, y0 + fraction * dy - y));
  }
  return minDistance;
}
