// What a plane shows besides the image and the mask: side letters, the channel, a scale bar, and the readout.

import { drawText } from "./overlays.js";
import { getElement, roundSignificant } from "./page.js";
import { classes, getSelectedTool, isLabelVisible, shared } from "./shared.js";

// Returns the longest of 1, 2 or 5 times a power of ten that does not exceed `maxLength`.
function selectScaleLength(maxLength) {
  const power = 10 ** Math.floor(Math.log10(maxLength));
  return power * [5, 2, 1].find((factor) => factor === 1 || factor * power <= maxLength);
}

function drawScaleBar(context, { pxPerMm }, width, height) {
  const length = selectScaleLength(Math.min(width / 4, 120) / pxPerMm);
  const [value, unit] = !shared.scan.hasSpacing ? [length, "px"] : length < 1 ? [1000 * length, "µm"] : [length, "mm"];
  const [right, barWidth] = [width - 8, length * pxPerMm];
  for (const [colour, margin] of [
    ["black", 1],
    ["white", 0],
  ]) {
    context.fillStyle = colour;
    context.fillRect(right - barWidth - margin, height - 7 - margin, barWidth + 2 * margin, 2 + 2 * margin);
  }
  context.textAlign = "right";
  drawText(context, `${roundSignificant(value)} ${unit}`, right, height - 12, "white");
}

export function drawAnnotations(context, view) {
  const { clientWidth: width, clientHeight: height } = view.canvas;
  const positions = [
    [10, height / 2],
    [width - 10, height / 2],
    [width / 2, 14],
    [width / 2, height - 6],
  ];
  Object.assign(context, { font: "bold 14px system-ui, sans-serif", textAlign: "center" });
  [...view.geometry.letters].forEach((letter, side) => drawText(context, letter, ...positions[side], "white"));
  Object.assign(context, { font: "12px system-ui, sans-serif", textAlign: "left" });
  const { channels } = shared.scan;
  if (view.loaded.showsEdges) drawText(context, "Edge function", 6, 14, "white");
  else if (channels.length > 1 && view.section.matches(".large")) {
    drawText(context, channels[getElement("channel").value].name, 6, 14, "white");
  }
  drawScaleBar(context, view.viewport, width, height);
  if (!view.pointer || !["stroke", "brush"].includes(getSelectedTool())) return;
  const radiusPx = Math.abs(getElement("radius").valueAsNumber) * view.viewport.pxPerMm;
  Object.assign(context, { strokeStyle: "white", lineWidth: 1 });
  context.beginPath();
  context.arc(...view.toScreen(view.pointer), radiusPx, 0, 2 * Math.PI);
  context.stroke();
}

function describePosition(voxel) {
  const { voxelToRasMm } = shared.scan;
  if (!voxelToRasMm) return "";
  const minSpacingMm = Math.min(...Object.values(shared.scan.planes)[0].spacingMm);
  const digitCount = Math.max(1, -Math.floor(Math.log10(minSpacingMm)));
  const coordinates = voxelToRasMm.map((row) => row[3] + voxel.reduce((sum, index, n) => sum + index * row[n], 0));
  return `RAS ${coordinates.map((mm) => mm.toFixed(digitCount)).join(", ")} mm`;
}

// Describes the pixel under the pointer of `view`: its value, its voxel and patient position, and its class.
export function describePixel(view) {
  const offset = view?.loaded && view.pointer ? view.getPixelOffset(view.pointer) : null;
  if (offset === null) return "";
  const [{ index, pixels, mask, showsEdges }, { storedAxes, shape }] = [view.loaded, view.geometry];
  const voxel = [];
  [index, Math.floor(view.pointer[1]), Math.floor(view.pointer[0])].forEach((position, axis) => {
    voxel[storedAxes[axis]] = view.flipIndex(axis, position);
  });
  const unit = shared.scan.channels[getElement("channel").value].isCt ? " HU" : "";
  const value = showsEdges
    ? `g ${(pixels[offset] / 255).toFixed(2)}`
    : `Value ${roundSignificant(pixels[offset], 6)}${unit}`;
  const location =
    shape[0] === 1 && storedAxes[0] === 2 ? `Pixel ${voxel[0]}, ${voxel[1]}` : `Voxel ${voxel.join(", ")}`;
  const name = classes[mask[offset] - 1]?.name;
  const label = name ? `${name}${isLabelVisible(mask[offset]) ? "" : " (hidden)"}` : mask[offset] ? "unlabelled" : "";
  return [value, location, describePosition(voxel), label].filter(Boolean).join("  ·  ");
}
