// The three linked planes: the enlarged view, the shared cursor, and the state that survives a reload.

import { getElement } from "./page.js";
import { PlaneView } from "./plane_view.js";
import { emitEvent, onEvent, shared } from "./shared.js";

export const views = Object.fromEntries(["axial", "coronal", "sagittal"].map((plane) => [plane, new PlaneView(plane)]));
const allViews = Object.values(views);
getElement("views").prepend(...allViews.map((view) => view.section));

export const getMainView = () => views[shared.scan.mainPlane];
export const getLargeView = () => allViews.find((view) => view.section.matches(".large")) ?? getMainView();
export const getActiveView = () => shared.activeView ?? getLargeView();

export function drawViews() {
  for (const view of allViews) view.draw();
}

export async function loadViews() {
  emitEvent("cursor");
  await Promise.all(allViews.map((view) => view.load()));
}

export function goToSlice(view, index) {
  view.setCursor(0, index);
  return loadViews();
}

export function setInPlaneCursor(view, [x, y]) {
  view.setCursor(2, x);
  view.setCursor(1, y);
}

export function enlargeSection(section) {
  for (const other of getElement("views").children) other.classList.toggle("large", other === section);
  emitEvent("cursor");
}

export function initializeViews(savedState) {
  for (const view of allViews) {
    view.section.hidden = !view.geometry;
    Object.assign(view, { loaded: null, pointer: null, zoom: 1, pan: [0, 0] }, savedState?.[view.plane]);
    view.slider.max = (view.geometry?.shape[0] ?? 1) - 1;
    view.section.querySelector("footer").hidden = view.slider.max === "0";
  }
  const is2d = Object.keys(shared.scan.planes).length === 1;
  getElement("surface").hidden = is2d;
  getElement("views").classList.toggle("image-2d", is2d);
  shared.activeView = null;
  enlargeSection(views[savedState?.large ?? shared.scan.mainPlane].section);
}

export function getViewsState() {
  return {
    large: getLargeView().plane,
    ...Object.fromEntries(allViews.map(({ plane, zoom, pan }) => [plane, { zoom, pan }])),
  };
}

for (const section of getElement("views").children)
  section.querySelector(".enlarge").onclick = () => enlargeSection(section);
for (const view of allViews) view.slider.oninput = () => goToSlice(view, view.slider.valueAsNumber);
onEvent("display", drawViews);
