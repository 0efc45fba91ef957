// The visible part of the layout. At zoom 1 the whole layout fits the screen.

const ANIMATION_MS = 450;
const clamp = (value, minimum, maximum) => Math.min(Math.max(value, minimum), maximum);

export class Camera {
  u = 0.5; // the centre of the screen, in layout coordinates
  v = 0.5;
  zoom = 1;
  width = 0;
  height = 0;
  layout = null;
  #animation = null;

  get innerWidth() {
    return Math.max(1, this.width - this.layout.margin.left - this.layout.margin.right);
  }

  get innerHeight() {
    return Math.max(1, this.height - this.layout.margin.top - this.layout.margin.bottom);
  }

  toScreenX(u) {
    return this.layout.margin.left + ((u - this.u) * this.zoom + 0.5) * this.innerWidth;
  }

  toScreenY(v) {
    return this.layout.margin.top + ((v - this.v) * this.zoom + 0.5) * this.innerHeight;
  }

  pan(dx, dy) {
    this.#animation = null;
    this.#setView(this.u - dx / this.innerWidth / this.zoom, this.v - dy / this.innerHeight / this.zoom, this.zoom);
  }

  /** Zooms about the screen point (`x`, `y`). */
  zoomAt(factor, x, y) {
    this.#animation = null;
    const zoom = clamp(this.zoom * factor, 1, this.layout.getMaxZoom(this));
    const shift = 1 / this.zoom - 1 / zoom;
    const u = this.u + ((x - this.toScreenX(this.u)) / this.innerWidth) * shift;
    this.#setView(u, this.v + ((y - this.toScreenY(this.v)) / this.innerHeight) * shift, zoom);
  }

  /** Animates to the highest zoom that shows all of `boxes`, up to `maxZoom`. */
  frameBoxes(boxes, maxZoom) {
    const getCentreAndSize = (values) => [
      (Math.min(...values) + Math.max(...values)) / 2,
      Math.max(...values) - Math.min(...values),
    ];
    const [u, spanU] = getCentreAndSize(boxes.map((box) => box.u));
    const [v, spanV] = getCentreAndSize(boxes.map((box) => box.v));
    const zoom = Math.min(0.75 / Math.max(spanU, spanV), maxZoom);
    this.animateTo(u, v, zoom < 1.5 ? 1 : zoom); // a slight zoom is not worth losing the overview
  }

  animateTo(u, v, zoom) {
    const duration = matchMedia("(prefers-reduced-motion: reduce)").matches ? 0 : ANIMATION_MS;
    const to = { u, v, zoom: clamp(zoom, 1, this.layout.getMaxZoom(this)) };
    this.#animation = { from: { u: this.u, v: this.v, zoom: this.zoom }, to, duration, start: performance.now() };
  }

  /** Updates the view for the current time, and returns whether an animation was running. */
  advanceAnimation() {
    if (!this.#animation) {
      this.#setView(this.u, this.v, this.zoom); // the window or the fabric may have changed
      return false;
    }
    const { from, to, duration, start } = this.#animation;
    const progress = duration ? Math.min(1, (performance.now() - start) / duration) : 1;
    const interpolate = (first, second) => first + (second - first) * progress * progress * (3 - 2 * progress);
    this.#setView(interpolate(from.u, to.u), interpolate(from.v, to.v), 1 / interpolate(1 / from.zoom, 1 / to.zoom));
    if (progress === 1) this.#animation = null;
    return true;
  }

  #setView(u, v, zoom) {
    this.zoom = clamp(zoom, 1, this.layout.getMaxZoom(this));
    const halfSpan = 0.5 / this.zoom;
    this.u = clamp(u, halfSpan, 1 - halfSpan);
    this.v = this.layout.zoomsVertically ? clamp(v, halfSpan, 1 - halfSpan) : 0.5;
  }
}
