// Drawing, moving, resizing and deleting the boxes of the selected class. Boxes of other classes are not draggable.

import { postEdit } from "./changes.js";
import { clamp, getElement, showMessage } from "./page.js";
import { getSelectedClass, shared } from "./shared.js";
import { views } from "./views.js";

const HANDLE_RADIUS_PX = 7;
const CURSOR_BY_EDGES = {
  0: "ew",
  2: "ew",
  1: "ns",
  3: "ns",
  "0,1": "nwse",
  "2,3": "nwse",
  "2,1": "nesw",
  "0,3": "nesw",
};

const getClassBoxes = (loaded, label) => (loaded?.evolution?.boxes ?? []).filter((box) => box.label === label);

// Returns the indices into `corners` that a drag from `point` moves: the nearby edges, all four inside, none outside.
function findDraggedEdges(view, corners, point) {
  const tolerance = view.viewport.scale.map((scale) => HANDLE_RADIUS_PX / scale);
  if (
    point.some((value, axis) => value < corners[axis] - tolerance[axis] || value > corners[axis + 2] + tolerance[axis])
  ) {
    return [];
  }
  const getDistance = (edge) => Math.abs(point[edge % 2] - corners[edge]);
  const nearestEdges = [0, 1].map((axis) => (getDistance(axis) < getDistance(axis + 2) ? axis : axis + 2));
  const edges = nearestEdges.filter((edge) => getDistance(edge) <= tolerance[edge % 2]);
  return edges.length ? edges : [0, 1, 2, 3];
}

// Prefers an edge to an interior, then the selected box, then the smaller box.
function findHandle(view, event) {
  const getArea = ({ corners: [x0, y0, x1, y1] }) => (x1 - x0) * (y1 - y0);
  const getRank = ({ box, edges }) => 2 * (edges.length === 4) + !box.isSelected;
  return getClassBoxes(view.loaded, getSelectedClass().label)
    .map((box) => ({ box, edges: findDraggedEdges(view, box.corners, view.toSlicePoint(event)) }))
    .filter(({ edges }) => edges.length && !event.shiftKey)
    .sort((a, b) => getRank(a) - getRank(b) || getArea(a.box) - getArea(b.box))[0];
}

export function getBoxCursor(view, event) {
  const handle = findHandle(view, event);
  return !handle ? "" : handle.edges.length === 4 ? "move" : `${CURSOR_BY_EDGES[handle.edges]}-resize`;
}

function sendBoxes(view, loaded, label) {
  const toPixelRange = (a, b, size) => {
    const low = clamp(Math.round(Math.min(a, b)), 0, size - 1);
    return [low, clamp(Math.round(Math.max(a, b)), low + 1, size)];
  };
  const [, rows, columns] = view.geometry.shape;
  const boxes = getClassBoxes(loaded, label).map(({ corners: [x0, y0, x1, y1] }) => {
    const [[left, right], [top, bottom]] = [toPixelRange(x0, x1, columns), toPixelRange(y0, y1, rows)];
    return [left, top, right, bottom];
  });
  // Invalidate the cache: whatever the response, these boxes now differ from the server's.
  view.loaded.version = null;
  postEdit(view, loaded.index, { tool: "boxes", label, boxes }, loaded.revision);
}

export function startBoxGesture(view, startEvent) {
  const [{ loaded }, from, { label }] = [view, view.toSlicePoint(startEvent), getSelectedClass()];
  if (!loaded.evolution) {
    showMessage(
      view.showsBoxes
        ? "The model's boxes are still loading."
        : `Boxes can only be drawn on ${shared.model.plane} slices.`,
      true,
    );
    return null;
  }
  const newHandle = { box: { label, corners: [...from, ...from], origin: "yours" }, edges: [2, 3] };
  const { box, edges } = findHandle(view, startEvent) ?? newHandle;
  const [{ boxes }, { corners }] = [loaded.evolution, box];
  let hasMoved = false;
  for (const other of [...boxes, box]) other.isSelected = other === box;
  return {
    move(event) {
      hasMoved ||= Math.hypot(event.clientX - startEvent.clientX, event.clientY - startEvent.clientY) >= 3;
      if (!hasMoved) return;
      if (!boxes.includes(box)) boxes.push(box);
      const point = view.toSlicePoint(event);
      box.corners = corners.map((value, edge) => value + edges.includes(edge) * (point[edge % 2] - from[edge % 2]));
    },
    cancel() {
      box.corners = corners;
      if (box === newHandle.box && boxes.includes(box)) boxes.splice(boxes.indexOf(box), 1);
    },
    end: () => hasMoved && sendBoxes(view, loaded, label),
  };
}

export function deleteSelectedBox() {
  const view = views[shared.model?.plane];
  const selected = view?.showsBoxes && view.loaded?.evolution?.boxes?.find((box) => box.isSelected);
  if (!selected || (getElement("only-selected").checked && selected.label !== getSelectedClass().label)) return;
  view.loaded.evolution.boxes = view.loaded.evolution.boxes.filter((box) => box !== selected);
  sendBoxes(view, view.loaded, selected.label);
}
