// Draws the overlays of a slice: the mask, the contours of an evolution step, and boxes.

import { getElement } from "./page.js";
import { classes, getClassColour, getLabelRgb, getSelectedClass, isLabelVisible } from "./shared.js";

const DASH_BY_ORIGIN = { found: [], yours: [], gap: [3, 4], filled: [8, 5] };
const CAPTION_BY_ORIGIN = { yours: "user", filled: "interpolated", gap: "gap" };

// Returns an area and a border path for each label index. They follow pixel edges, to show exactly what is saved.
export function buildMaskPaths(mask, columns) {
  const shapes = new Map();
  for (let offset = 0; offset < mask.length; offset++) {
    const labelIndex = mask[offset];
    if (!labelIndex) continue;
    if (!shapes.has(labelIndex)) shapes.set(labelIndex, { area: new Path2D(), border: new Path2D() });
    const { area, border } = shapes.get(labelIndex);
    const [x, y] = [offset % columns, Math.floor(offset / columns)];
    const addLine = (x0, y0, x1, y1) => {
      border.moveTo(x0, y0);
      border.lineTo(x1, y1);
    };
    let length = 0;
    for (; x + length < columns && mask[offset + length] === labelIndex; length++) {
      if (mask[offset + length - columns] !== labelIndex) addLine(x + length, y, x + length + 1, y);
      if (mask[offset + length + columns] !== labelIndex) addLine(x + length, y + 1, x + length + 1, y + 1);
    }
    for (const edgeX of [x, x + length]) addLine(edgeX, y, edgeX, y + 1);
    area.rect(x, y, length, 1);
    offset += length - 1;
  }
  return shapes;
}

function transformPath(path, transform) {
  const screenPath = new Path2D();
  screenPath.addPath(path, transform);
  return screenPath;
}

// `shapes` has the pixels that an edit would add (1) and erase (2).
export function drawEditPreview(context, shapes, transform) {
  for (const [kind, { area, border }] of shapes) {
    const colour = kind === 1 ? "#ffffff" : "#ff2d95";
    Object.assign(context, { fillStyle: `${colour}70`, strokeStyle: colour, lineWidth: 1.5 });
    context.fill(transformPath(area, transform));
    context.stroke(transformPath(border, transform));
  }
}

export function drawMask(context, shapes, transform) {
  const style = getElement("style").value;
  for (const [labelIndex, { area, border }] of shapes) {
    if (style === "hidden" || !isLabelVisible(labelIndex)) continue;
    const { colour } = classes[labelIndex - 1];
    Object.assign(context, {
      fillStyle: `rgb(${getLabelRgb(labelIndex).join(" ")} / ${getElement("opacity").value}%)`,
      strokeStyle: colour,
      lineWidth: style === "filled" ? 0.7 : 1.3,
    });
    if (style === "filled") context.fill(transformPath(area, transform));
    context.stroke(transformPath(border, transform));
  }
}

export function tracePath(context, points) {
  context.beginPath();
  for (let offset = 0; offset < points.length; offset += 2) context.lineTo(points[offset], points[offset + 1]);
}

// The contours are dashed, so that they are not mistaken for the mask.
export function drawContours(context, view, contours) {
  context.setLineDash([5, 3]);
  for (const { label, points } of contours) {
    Object.assign(context, { strokeStyle: getClassColour(label), lineWidth: 1.6 });
    tracePath(context, view.toScreen(points));
    context.stroke();
  }
  context.setLineDash([]);
}

export function drawText(context, text, x, y, colour) {
  Object.assign(context, { strokeStyle: "black", lineWidth: 3, lineJoin: "round", fillStyle: colour });
  context.strokeText(text, x, y);
  context.fillText(text, x, y);
}

// A caption goes above its box, else below it, and is omitted if both overlap another. The selected class has priority.
export function drawBoxes(context, view, boxes) {
  const isSelectedClass = (box) => box.label === getSelectedClass().label;
  const captions = [];
  context.font = "12px system-ui, sans-serif";
  for (const box of [
    ...boxes.filter(isSelectedClass),
    ...boxes.filter((box) => !isSelectedClass(box) && !getElement("only-selected").checked),
  ]) {
    const [[x0, y0, x1, y1], colour] = [view.toScreen(box.corners), getClassColour(box.label)];
    Object.assign(context, { strokeStyle: colour, fillStyle: colour, lineWidth: box.origin === "yours" ? 2 : 1 });
    context.setLineDash(DASH_BY_ORIGIN[box.origin]);
    context.strokeRect(x0, y0, x1 - x0, y1 - y0);
    context.setLineDash([]);
    if (box.isSelected) for (const x of [x0, x1]) for (const y of [y0, y1]) context.fillRect(x - 4, y - 4, 8, 8);
    const text = `${box.label} (${CAPTION_BY_ORIGIN[box.origin] ?? box.confidence.toFixed(2)})`;
    const right = x0 + context.measureText(text).width;
    const isFree = (y) =>
      captions.every((other) => Math.abs(other.y - y) > 13 || other.right < x0 || other.left > right);
    const y = [y0 - 5, y1 + 13].find(isFree);
    if (y === undefined) continue;
    captions.push({ left: x0, right, y });
    drawText(context, text, x0, y, colour);
  }
}
