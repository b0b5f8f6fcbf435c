// Pointer input on a plane. A gesture has `move` and `end` handlers, and lasts while a button is down.

import { getBoxCursor, startBoxGesture } from "./boxes.js";
import { removeComponent } from "./bulk_edits.js";
import { postEdit } from "./changes.js";
import { tracePath } from "./overlays.js";
import { clamp, getElement, showMessage } from "./page.js";
import { setWindow, showMaskInsteadOfStep } from "./panel.js";
import { getSelectedClass, getSelectedTool, selectLabelIndex, shared } from "./shared.js";
import { drawViews, goToSlice, loadViews, setInPlaneCursor, views } from "./views.js";

// A wheel notch scrolls one slice. A trackpad sends many small deltas, which add up to one slice at this distance.
const SCROLL_PX_PER_SLICE = 40;
// A slowly turned wheel on macOS sends single events of 4 pixels.
const [MIN_NOTCH_PX, SCROLL_PAUSE_MS] = [4, 250];
let [isSpaceDown, scrolledPx, lastScrollMs] = [false, 0, -Infinity];

function scrollSlices(view, deltaPx, timeMs) {
  const hasPaused = timeMs - lastScrollMs > SCROLL_PAUSE_MS;
  lastScrollMs = timeMs;
  if (deltaPx * scrolledPx < 0) scrolledPx = 0;
  scrolledPx += deltaPx;
  if (Math.abs(scrolledPx) < SCROLL_PX_PER_SLICE && !(hasPaused && Math.abs(deltaPx) >= MIN_NOTCH_PX)) return;
  scrolledPx = 0;
  goToSlice(view, view.index - Math.sign(deltaPx));
}

function startDrawGesture(view, startEvent) {
  const [tool, { name, colour }, { index }] = [getSelectedTool(), getSelectedClass(), view.loaded];
  const [erase, radiusMm] = [getElement("erase").checked !== startEvent.shiftKey, getElement("radius").valueAsNumber];
  if (!(radiusMm > 0)) return showMessage("The radius must be greater than 0.", true);
  const points = [view.toSlicePoint(startEvent)];
  const drawShape = (context) => {
    if (view.loaded.index !== index) return;
    const shapeColour = erase ? "#ffffff" : colour;
    const lineWidth = tool === "lasso" ? 1.5 : 2 * radiusMm * view.viewport.pxPerMm;
    Object.assign(context, {
      strokeStyle: `${shapeColour}a0`,
      fillStyle: `${shapeColour}30`,
      lineWidth,
      lineCap: "round",
      lineJoin: "round",
    });
    tracePath(context, view.toScreen([points[0].map((value) => value + 0.01), ...points].flat()));
    context.stroke();
    if (tool === "lasso") context.fill();
  };
  view.pendingShapes.add(drawShape);
  return {
    move(event) {
      const point = view.toSlicePoint(event);
      if (Math.hypot(...point.map((value, axis) => value - points.at(-1)[axis])) >= 0.5) points.push(point);
    },
    cancel: () => view.pendingShapes.delete(drawShape),
    async end() {
      // Move the other planes to the scribble, to show how far it propagated.
      if (tool === "stroke") setInPlaneCursor(view, points[Math.floor(points.length / 2)]);
      const rounded = points.map((point) => point.map((value) => Number(value.toFixed(2))));
      await postEdit(view, index, { tool, label: name, erase, points: rounded, radius_mm: radiusMm }).finally(
        this.cancel,
      );
      view.draw();
    },
  };
}

function startLocateGesture(view, startEvent) {
  const move = (event) => {
    setInPlaneCursor(view, view.toSlicePoint(event));
    loadViews();
  };
  move(startEvent);
  return { move };
}

function startGesture(view, event) {
  if (event.button === 1 || (event.button === 0 && isSpaceDown)) {
    return { move: ({ movementX, movementY }) => (view.pan = [view.pan[0] + movementX, view.pan[1] + movementY]) };
  }
  if (event.button === 2) {
    const [level, width] = [getElement("level").valueAsNumber, getElement("width").valueAsNumber];
    const move = ({ clientX, clientY }) =>
      setWindow(level + ((clientY - event.clientY) * width) / 400, width * Math.exp((clientX - event.clientX) / 200));
    return { move };
  }
  if (event.button !== 0) return null;
  if (event.altKey) selectLabelIndex(view.getLabelIndexAt(view.toSlicePoint(event)));
  if (event.altKey || getSelectedTool() === "locate") return startLocateGesture(view, event);
  // The user must see the mask that a tool changes.
  if (showMaskInsteadOfStep() && getSelectedTool() === "remove_piece") return null;
  if (getSelectedTool() === "box") return startBoxGesture(view, event);
  if (getSelectedTool() !== "remove_piece") return startDrawGesture(view, event);
  return { end: () => removeComponent(view, view.toSlicePoint(event)) };
}

export function cancelGesture() {
  shared.gesture?.cancel?.();
  shared.gesture = null;
  drawViews();
}

// A notice closes at the first click of a double click, and the second must not draw on the view under it.
let noticeClick = null;
getElement("notices").onclick = (event) => (noticeClick = event);

function isRepeatedNoticeClick({ clientX, clientY }) {
  const isRepeated = noticeClick && Math.hypot(clientX - noticeClick.clientX, clientY - noticeClick.clientY) < 5;
  noticeClick = null;
  return isRepeated;
}

for (const view of Object.values(views)) {
  Object.assign(view.canvas, {
    oncontextmenu: (event) => event.preventDefault(),
    onpointerdown(event) {
      event.preventDefault();
      document.activeElement.blur();
      if (!view.loaded || shared.gesture || isRepeatedNoticeClick(event)) return;
      view.canvas.setPointerCapture(event.pointerId);
      shared.gesture = startGesture(view, event);
      view.draw();
    },
    // Over a view, the arrow keys scroll it, unless the user is typing.
    onpointerenter() {
      if (!["number", "search"].includes(document.activeElement.type)) document.activeElement.blur();
    },
    onpointercancel: cancelGesture,
    onpointermove(event) {
      if (!view.loaded) return;
      shared.activeView = view;
      shared.gesture?.move?.(event);
      view.pointer = view.toSlicePoint(event);
      if (!shared.gesture) view.canvas.style.cursor = getSelectedTool() === "box" ? getBoxCursor(view, event) : "";
      view.draw();
    },
    onpointerleave() {
      shared.activeView = view.pointer = null;
      view.draw();
    },
    onlostpointercapture() {
      const gesture = shared.gesture;
      shared.gesture = null;
      gesture?.end?.();
    },
    onwheel(event) {
      event.preventDefault();
      if (shared.gesture || !view.loaded) return;
      const deltaPx = event.deltaY * (event.deltaMode === WheelEvent.DOM_DELTA_PIXEL ? 1 : SCROLL_PX_PER_SLICE);
      if (Math.abs(event.deltaX) >= Math.abs(event.deltaY)) return;
      if (!event.ctrlKey) return scrollSlices(view, deltaPx, event.timeStamp);
      view.zoomAt(event, Math.exp(-clamp(deltaPx, -20, 20) / 100));
      view.draw();
    },
  });
}

addEventListener("keydown", (event) => {
  if (event.key !== " " || !shared.activeView || event.target.type === "search") return;
  isSpaceDown = true;
  document.activeElement.blur();
  event.preventDefault();
});
addEventListener("keyup", (event) => (isSpaceDown &&= event.key !== " "));
addEventListener("blur", () => (isSpaceDown = false));
