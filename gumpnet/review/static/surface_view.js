// The mask in 3D, as a shaded mesh. Dragging rotates it, and clicking moves the planes to that point.
// It is rasterized in software, because remote desktops and virtual machines often have no WebGL.

import { drawText } from "./overlays.js";
import { clamp, coalesceCalls, fetchFromServer, getElement } from "./page.js";
import { classes, getLabelRgb, isLabelVisible, onEvent, shared } from "./shared.js";
import { loadViews } from "./views.js";

const ROW_LENGTH = 10;
const [POSITION, NORMAL, LABEL_INDEX] = [3, 6, 9];
const MAX_SIZE_PX = 1000;
const DEBOUNCE_MS = 700;
const LETTERS_BY_AXIS = ["LR", "PA", "IS"];
const canvas = getElement("surface").querySelector("canvas");
let [vertices, triangles, vertexAtPixel] = [new Float32Array(), new Uint32Array(), new Int32Array()];
let [centre, radius, azimuth, elevation] = [[0, 0, 0], 1, 0, 0];
let [version, timer, dragDistance, isFrameRequested] = [null, null, 0, false];

const getVersion = () => `${shared.path} ${shared.status.latestRevision}`;

const loadSurface = coalesceCalls(async () => {
  const [requestedVersion, { path }] = [getVersion(), shared];
  if (getElement("surface").hidden || requestedVersion === version) return;
  getElement("surface").setAttribute("aria-busy", true);
  const bytes = await fetchFromServer(`${path}/surface`);
  if (path !== shared.path) return;
  vertices = new Float32Array(bytes, 4, ROW_LENGTH * new Uint32Array(bytes, 0, 1)[0]);
  triangles = new Uint32Array(bytes, 4 + vertices.byteLength);
  version = requestedVersion;
  const [low, high] = [Array(3).fill(Infinity), Array(3).fill(-Infinity)];
  for (let row = 0; row < vertices.length; row += ROW_LENGTH) {
    for (let axis = 0; axis < 3; axis++) {
      low[axis] = Math.min(low[axis], vertices[row + POSITION + axis]);
      high[axis] = Math.max(high[axis], vertices[row + POSITION + axis]);
    }
  }
  centre = low.map((value, axis) => (value + high[axis]) / 2);
  radius = 0.5 * Math.hypot(...low.map((value, axis) => high[axis] - value));
  drawSurface();
  getElement("surface").setAttribute("aria-busy", false);
});

// Returns x, y, depth and brightness for each vertex. `axes` are the RAS directions of right, down and the viewer.
function projectVertices(axes, size) {
  const project = (axis, offset) =>
    axis[0] * vertices[offset] + axis[1] * vertices[offset + 1] + axis[2] * vertices[offset + 2];
  const origins = axes.map((axis) => axis.reduce((sum, component, n) => sum + component * centre[n], 0));
  const light = axes[2].map((component, n) => 0.87 * component - 0.3 * axes[0][n] - 0.39 * axes[1][n]);
  const projected = new Float32Array((4 * vertices.length) / ROW_LENGTH);
  for (let row = 0, offset = 0; row < vertices.length; row += ROW_LENGTH, offset += 4) {
    for (let axis = 0; axis < 3; axis++) {
      projected[offset + axis] = (((project(axes[axis], row + POSITION) - origins[axis]) / radius + 1) * size) / 2;
    }
    projected[offset + 3] = 0.25 + 0.75 * Math.max(project(light, row + NORMAL), 0);
  }
  return projected;
}

// Fills the triangles with a depth buffer, interpolating the brightness between their vertices.
function rasterizeTriangles(projected, size) {
  const colours = [0, ...classes].map(
    (_, labelIndex) => labelIndex && isLabelVisible(labelIndex) && getLabelRgb(labelIndex),
  );
  const [image, depths] = [new ImageData(size, size), new Float32Array(size * size).fill(-Infinity)];
  const bytes = image.data;
  vertexAtPixel = new Int32Array(size * size).fill(-1);
  for (let corner = 0; corner < triangles.length; corner += 3) {
    const colour = colours[vertices[triangles[corner] * ROW_LENGTH + LABEL_INDEX]];
    if (!colour) continue;
    const a = 4 * triangles[corner];
    const b = 4 * triangles[corner + 1];
    const c = 4 * triangles[corner + 2];
    const [ax, ay] = [projected[a], projected[a + 1]];
    const [bx, by, cx, cy] = [projected[b] - ax, projected[b + 1] - ay, projected[c] - ax, projected[c + 1] - ay];
    const area = bx * cy - by * cx;
    const left = Math.max(Math.ceil(ax + Math.min(0, bx, cx)), 0);
    const right = Math.min(ax + Math.max(0, bx, cx), size - 1);
    const bottom = Math.min(ay + Math.max(0, by, cy), size - 1);
    for (let y = Math.max(Math.ceil(ay + Math.min(0, by, cy)), 0); area && y <= bottom; y++) {
      for (let x = left; x <= right; x++) {
        const v = ((x - ax) * cy - (y - ay) * cx) / area;
        const w = (bx * (y - ay) - by * (x - ax)) / area;
        const u = 1 - v - w;
        if (Math.min(u, v, w) < -1e-4) continue;
        const depth = u * projected[a + 2] + v * projected[b + 2] + w * projected[c + 2];
        const pixel = y * size + x;
        if (depth <= depths[pixel]) continue;
        depths[pixel] = depth;
        vertexAtPixel[pixel] = triangles[corner];
        const brightness = u * projected[a + 3] + v * projected[b + 3] + w * projected[c + 3];
        for (let component = 0; component < 3; component++)
          bytes[4 * pixel + component] = colour[component] * brightness;
        bytes[4 * pixel + 3] = 255;
      }
    }
  }
  return image;
}

// Labels the ends of the patient axes that do not point at the viewer, and returns the letters.
function drawSideLetters(context, [right, down], sizeCssPx) {
  Object.assign(context, { font: "bold 14px system-ui, sans-serif", textAlign: "center", textBaseline: "middle" });
  const visibleAxes = [0, 1, 2].filter((axis) => Math.hypot(right[axis], down[axis]) > 0.6);
  for (const axis of visibleAxes) {
    const scale = (sizeCssPx / 2 - 10) / Math.max(Math.abs(right[axis]), Math.abs(down[axis]));
    [-scale, scale].forEach((distance, side) => {
      const [x, y] = [right, down].map((direction) => sizeCssPx / 2 + distance * direction[axis]);
      drawText(context, LETTERS_BY_AXIS[axis][side], x, y, "white");
    });
  }
  return visibleAxes.flatMap((axis) => [...LETTERS_BY_AXIS[axis]]);
}

function drawSurface() {
  const sizeCssPx = Math.min(canvas.clientWidth, canvas.clientHeight);
  if (!sizeCssPx) return;
  // Rendering above the displayed resolution smooths the silhouette.
  const size = (canvas.width = canvas.height = Math.min(2 * sizeCssPx, MAX_SIZE_PX));
  // Initially the patient faces the viewer, head up.
  const [cos, sin] = [Math.cos(azimuth), Math.sin(azimuth)];
  const axes = [
    [-cos, sin, 0],
    [sin * Math.sin(elevation), cos * Math.sin(elevation), -Math.cos(elevation)],
    [sin * Math.cos(elevation), cos * Math.cos(elevation), Math.sin(elevation)],
  ];
  const context = canvas.getContext("2d");
  context.putImageData(rasterizeTriangles(projectVertices(axes, size), size), 0, 0);
  context.scale(size / sizeCssPx, size / sizeCssPx);
  const letters = vertices.length && shared.scan.voxelToRasMm ? drawSideLetters(context, axes, sizeCssPx) : [];
  canvas.setAttribute("aria-label", ["The mask in 3D", ...letters].join(", "));
}

function requestFrame() {
  if (isFrameRequested) return;
  isFrameRequested = true;
  requestAnimationFrame(() => {
    isFrameRequested = false;
    drawSurface();
  });
}

Object.assign(canvas, {
  onpointerdown(event) {
    canvas.setPointerCapture(event.pointerId);
    dragDistance = 0;
  },
  onpointermove(event) {
    if (!event.buttons) return;
    dragDistance += Math.hypot(event.movementX, event.movementY);
    azimuth += event.movementX / 100;
    elevation = clamp(elevation + event.movementY / 100, -Math.PI / 2, Math.PI / 2);
    requestFrame();
  },
  onclick(event) {
    const [sizes, size] = [[canvas.clientWidth, canvas.clientHeight], canvas.width];
    const toPixel = (offset, axis) => Math.floor(((offset - sizes[axis] / 2) / Math.min(...sizes) + 0.5) * size);
    const [x, y] = [event.offsetX, event.offsetY].map(toPixel);
    const vertex = x >= 0 && x < size ? vertexAtPixel[y * size + x] : -1;
    if (dragDistance > 3 || !(vertex >= 0)) return;
    shared.cursor = [...vertices.subarray(vertex * ROW_LENGTH, vertex * ROW_LENGTH + POSITION)];
    loadViews();
  },
});

new ResizeObserver(drawSurface).observe(canvas);
onEvent("display", requestFrame);
onEvent("opened", () => {
  [vertices, triangles, version] = [new Float32Array(), new Uint32Array(), null];
  getElement("surface").setAttribute("aria-busy", true);
  drawSurface();
});
// Loading is debounced, so that it does not delay the next edit.
onEvent("status", () => {
  clearTimeout(timer);
  timer = setTimeout(loadSurface, DEBOUNCE_MS);
});
