// One plane of the scan on a canvas. Points are (x, y) in native pixels, from the corner of the first pixel.

import { describePixel, drawAnnotations } from "./annotations.js";
import { buildMaskPaths, drawBoxes, drawContours, drawEditPreview, drawMask } from "./overlays.js";
import { clamp, coalesceCalls, fetchFromServer, getElement, runWhileBusy } from "./page.js";
import { getSelectedTool, shared, tabId } from "./shared.js";

export class PlaneView {
  zoom = 1;
  pan = [0, 0];
  pointer = null;
  // The slice data from the server. It is replaced atomically, so an image never shows another slice's mask.
  loaded = null;
  #image = document.createElement("canvas");
  #windowed = {};

  constructor(plane) {
    this.plane = plane;
    this.section = getElement("plane").content.firstElementChild.cloneNode(true);
    [this.canvas, this.markerCanvas] = this.section.querySelectorAll("canvas");
    this.slider = this.section.querySelector("input");
    this.section.dataset.plane = plane;
    this.canvas.setAttribute("aria-label", `The ${plane} slice`);
    this.slider.setAttribute("aria-label", `Slice, ${plane}`);
    this.section.querySelector(".enlarge").setAttribute("aria-label", `Enlarge the ${plane} view`);
    new ResizeObserver(() => this.draw()).observe(this.canvas);
  }

  get geometry() {
    return shared.scan?.planes[this.plane];
  }

  // Converts between canonical and stored indices along `axis`: 0 for slices, 1 for rows, 2 for columns.
  flipIndex(axis, position) {
    return this.geometry.flipped[axis] ? this.geometry.shape[axis] - 1 - position : position;
  }

  getCursor(axis) {
    return this.flipIndex(axis, shared.cursor[this.geometry.storedAxes[axis]]);
  }

  setCursor(axis, position) {
    const clamped = clamp(Math.floor(position), 0, this.geometry.shape[axis] - 1);
    shared.cursor[this.geometry.storedAxes[axis]] = this.flipIndex(axis, clamped);
  }

  get index() {
    return this.getCursor(0);
  }

  get showsBoxes() {
    return this.plane === shared.model?.plane && (getElement("show-boxes").checked || getSelectedTool() === "box");
  }

  get #step() {
    const step = getElement("step").valueAsNumber;
    return this.plane === shared.model?.plane && step <= shared.model.steps ? step : null;
  }

  // Returns the offset of a point in the slice's arrays, or null if it is outside the slice.
  getPixelOffset([x, y]) {
    const [, rows, columns] = this.geometry.shape;
    return x >= 0 && x < columns && y >= 0 && y < rows ? Math.floor(y) * columns + Math.floor(x) : null;
  }

  getLabelIndexAt(point) {
    return this.loaded.mask[this.getPixelOffset(point)] ?? 0;
  }

  isPreviewedAt(point) {
    return Boolean(this.loaded.preview?.pixels[this.getPixelOffset(point)]);
  }

  // For x and y: `scale` is screen pixels per slice pixel, and `origin` is the screen position of the slice.
  get viewport() {
    const { shape, spacingMm } = this.geometry;
    const size = [this.canvas.clientWidth, this.canvas.clientHeight];
    const pxPerMm = this.zoom * Math.min(...size.map((px, axis) => px / (shape[2 - axis] * spacingMm[2 - axis])));
    const scale = [pxPerMm * spacingMm[2], pxPerMm * spacingMm[1]];
    const origin = size.map((px, axis) => (px - shape[2 - axis] * scale[axis]) / 2 + this.pan[axis]);
    return { pxPerMm, scale, origin };
  }

  toScreen(values) {
    const { scale, origin } = this.viewport;
    return values.map((value, offset) => value * scale[offset % 2] + origin[offset % 2]);
  }

  toSlicePoint(event) {
    const { scale, origin } = this.viewport;
    const { left, top } = this.canvas.getBoundingClientRect();
    return [event.clientX - left, event.clientY - top].map((value, axis) => (value - origin[axis]) / scale[axis]);
  }

  zoomAt(event, factor) {
    const before = this.toSlicePoint(event);
    this.zoom = clamp(this.zoom * factor, 1, 32);
    const [after, { scale }] = [this.toSlicePoint(event), this.viewport];
    this.pan = this.pan.map((px, axis) => (this.zoom === 1 ? 0 : px + (after[axis] - before[axis]) * scale[axis]));
  }

  load = coalesceCalls(() => runWhileBusy(() => this.#load()));

  async #load() {
    if (!this.geometry) return;
    const [{ scan, status }, index, previous] = [shared, this.index, this.loaded];
    const slicePath = `${shared.path}/${this.plane}/${index}`;
    const showsEdges = this.plane === shared.model?.plane && getElement("show-edges").checked;
    const version = `${slicePath} ${status.latestRevision}`;
    const source = showsEdges
      ? `${slicePath}/edges?${status.latestRevision}`
      : `${slicePath}/pixels/${getElement("channel").value}`;
    const isCurrent = previous?.version === version;
    const [pixels, mask, evolution, preview] = await Promise.all([
      previous?.source === source
        ? previous.pixels
        : fetchFromServer(source).then((bytes) => new (showsEdges ? Uint8Array : Float32Array)(bytes)),
      isCurrent ? previous.mask : fetchFromServer(`${slicePath}/mask`).then((bytes) => new Uint8Array(bytes)),
      (isCurrent && previous.evolution) ||
        ((this.showsBoxes || this.#step !== null) && fetchFromServer(`${slicePath}/evolution`)),
      this.#loadPreview(slicePath),
    ]);
    if (scan !== shared.scan) return;
    const shapes = isCurrent ? previous.shapes : buildMaskPaths(mask, this.geometry.shape[2]);
    const { revision } = status;
    this.loaded = { index, version, revision, source, showsEdges, pixels, mask, shapes, evolution, preview };
    this.slider.value = this.index;
    this.section.querySelector("output").value = `${this.plane} ${this.flipIndex(0, index)}`;
    this.draw();
  }

  async #loadPreview(slicePath) {
    if (!shared.preview) return null;
    const [key, columns] = [`${slicePath} ${shared.preview.id}`, this.geometry.shape[2]];
    if (this.loaded?.preview?.key === key) return this.loaded.preview;
    // The server discards the preview when the edit is applied, which can happen during this request.
    const bytes = await fetchFromServer(`${slicePath}/preview?tab=${tabId}`).catch(() => []);
    const pixels = new Uint8Array(bytes);
    return { key, pixels, shapes: buildMaskPaths(pixels, columns) };
  }

  #getWindowedImage() {
    const { pixels, showsEdges } = this.loaded;
    const width = showsEdges ? 255 : Math.abs(getElement("width").valueAsNumber) || 1;
    const low = showsEdges ? 0 : getElement("level").valueAsNumber - width / 2;
    if (this.#windowed.pixels === pixels && this.#windowed.low === low && this.#windowed.width === width) {
      return this.#image;
    }
    this.#windowed = { pixels, low, width };
    [, this.#image.height, this.#image.width] = this.geometry.shape;
    const image = new ImageData(this.#image.width, this.#image.height);
    const [bytes, gain] = [image.data, 255 / width];
    for (let offset = 0; offset < pixels.length; offset++) {
      bytes[4 * offset] = bytes[4 * offset + 1] = bytes[4 * offset + 2] = (pixels[offset] - low) * gain;
      bytes[4 * offset + 3] = 255;
    }
    this.#image.getContext("2d").putImageData(image, 0, 0);
    return this.#image;
  }

  draw() {
    const { canvas, loaded } = this;
    canvas.width = canvas.clientWidth * devicePixelRatio;
    canvas.height = canvas.clientHeight * devicePixelRatio;
    if (!loaded || !this.geometry || !canvas.width || !canvas.height) return;
    const [context, { scale, origin }, image] = [canvas.getContext("2d"), this.viewport, this.#getWindowedImage()];
    context.scale(devicePixelRatio, devicePixelRatio);
    context.drawImage(image, ...origin, image.width * scale[0], image.height * scale[1]);
    const transform = new DOMMatrix([scale[0], 0, 0, scale[1], ...origin]);
    if (this.#step !== null && loaded.evolution) drawContours(context, this, loaded.evolution.steps[this.#step]);
    else drawMask(context, loaded.shapes, transform);
    if (shared.preview && loaded.preview) drawEditPreview(context, loaded.preview.shapes, transform);
    if (this.showsBoxes && loaded.evolution) drawBoxes(context, this, loaded.evolution.boxes);
    if (Object.keys(shared.scan.planes).length > 1) this.#drawCursor(context);
    for (const drawShape of this.pendingShapes) drawShape(context);
    drawAnnotations(context, this);
    getElement("readout").textContent = describePixel(shared.activeView);
  }

  // Callbacks that draw the shapes that are in progress or await the server's response.
  pendingShapes = new Set();

  #drawCursor(context) {
    const [x, y] = this.toScreen([this.getCursor(2) + 0.5, this.getCursor(1) + 0.5]);
    context.fillStyle = "#ffffff60";
    for (const offset of [-22, 10]) {
      context.fillRect(x + offset, y - 0.5, 12, 1);
      context.fillRect(x - 0.5, y + offset, 1, 12);
    }
  }
}
