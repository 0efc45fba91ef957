// A 2D canvas wrapper that uses CSS pixels and the style sheet's colours.

import { CHARACTER_WIDTH } from "./boxes.js";

const COLOURS =
  "background panel foreground muted line link box box-edge host error warning path drained selected".split(" ");
const LOAD_THRESHOLDS = [0.05, 0.25, 0.5, 0.8]; // the lower bounds of --load-1 to --load-4

export const getLoadStep = (load) => load && LOAD_THRESHOLDS.findLastIndex((threshold) => load >= threshold) + 1;

export function readPalette(element) {
  const readColour = (name) => {
    element.style.color = `var(--${name})`;
    return getComputedStyle(element).color;
  };
  const palette = Object.fromEntries(COLOURS.map((name) => [name, readColour(name)]));
  return {
    ...palette,
    loads: LOAD_THRESHOLDS.map((_, index) => readColour(`load-${index + 1}`)),
    font: getComputedStyle(element).fontFamily,
  };
}

export class Canvas {
  constructor(canvas) {
    this.context = canvas.getContext("2d");
  }

  beginFrame({ width, height }, palette) {
    const { canvas } = this.context;
    const size = [width, height].map((length) => Math.round(length * devicePixelRatio));
    if (canvas.width !== size[0] || canvas.height !== size[1]) [canvas.width, canvas.height] = size;
    this.context.reset();
    this.context.scale(devicePixelRatio, devicePixelRatio);
    this.context.textBaseline = "middle";
    Object.assign(this, { width, height, palette, scale: devicePixelRatio, font: "" });
  }

  /** Strokes each polyline. The default width is one device pixel, which is by far the fastest to draw. */
  drawLines(polylines, colour, { width = 1 / devicePixelRatio, alpha = 1, dash = [] } = {}) {
    const { context } = this;
    Object.assign(context, { strokeStyle: colour, lineWidth: width, globalAlpha: alpha });
    context.setLineDash(dash);
    for (const points of polylines) {
      this.#buildPath(points);
      context.stroke();
    }
    context.setLineDash([]);
    context.globalAlpha = 1;
  }

  drawPolygon(points, colour, alpha) {
    Object.assign(this.context, { fillStyle: colour, globalAlpha: alpha });
    this.#buildPath(points);
    this.context.fill();
    this.context.globalAlpha = 1;
  }

  /** Draws a rectangle centred on (`x`, `y`). */
  drawRectangle({ x, y, width, height }, fillColour, edgeColour, edgeWidth = 1) {
    const { context } = this;
    if (fillColour) context.fillStyle = fillColour;
    if (!edgeColour && (width < 16 || height < 12))
      return this.#fillSnappedRectangle(x - width / 2, y - height / 2, width, height);
    context.beginPath();
    context.roundRect(x - width / 2, y - height / 2, width, height, Math.min(4, width / 5, height / 5));
    if (fillColour) context.fill();
    if (edgeColour) {
      Object.assign(context, { strokeStyle: edgeColour, lineWidth: edgeWidth });
      context.stroke();
    }
  }

  drawBadge(x, y, glyph, colour) {
    const { context, palette } = this;
    context.beginPath();
    context.arc(x, y, 9, 0, 2 * Math.PI);
    Object.assign(context, { fillStyle: colour, strokeStyle: palette.background, lineWidth: 3 });
    context.stroke();
    context.fill();
    this.drawText(glyph, x, y, palette.background, { weight: 700, size: 12 });
  }

  /** Text wider than `maxWidth` is elided in the middle, since names differ at either end. */
  drawText(
    text,
    x,
    y,
    colour,
    { maxWidth = Infinity, align = "center", weight = 400, size = 11, isVertical = false } = {},
  ) {
    const { context } = this;
    const maxLength = Math.floor(maxWidth / CHARACTER_WIDTH + 0.01);
    if (text.length > maxLength)
      text = `${text.slice(0, Math.ceil(maxLength / 2) - 1)}…${text.slice(-Math.floor(maxLength / 2))}`;
    this.#setFont(weight, size);
    Object.assign(context, { fillStyle: colour, textAlign: align });
    if (!isVertical) return context.fillText(text, x, y + 0.5);
    context.save();
    context.translate(x + 0.5, y);
    context.rotate(-Math.PI / 2);
    context.fillText(text, 0, 0);
    context.restore();
  }

  measureText(text, weight, size) {
    this.#setFont(weight, size);
    return this.context.measureText(text).width;
  }

  /** Aligned to device pixels, so that thousands of adjacent rectangles cause no moiré. */
  #fillSnappedRectangle(x, y, width, height) {
    const snapToPixel = (coordinate) => Math.round(coordinate * this.scale) / this.scale;
    this.context.fillRect(
      snapToPixel(x),
      snapToPixel(y),
      snapToPixel(x + width) - snapToPixel(x) || 1 / this.scale,
      snapToPixel(y + height) - snapToPixel(y) || 1 / this.scale,
    );
  }

  #setFont(weight, size) {
    const font = `${weight} ${size}px ${this.palette.font}`;
    if (font !== this.font) this.context.font = this.font = font;
  }

  #buildPath(points) {
    this.context.beginPath();
    for (let index = 0; index < points.length; index += 2) this.context.lineTo(points[index], points[index + 1]);
  }
}
