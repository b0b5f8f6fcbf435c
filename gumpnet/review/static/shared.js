// The state that the modules of the page share, and the events that notify them of changes.

import { fetchFromServer, getElement, readSession, writeSession } from "./page.js";

export const classes = await fetchFromServer("classes");

// The id survives a reload. It is stored only while the page unloads, because a duplicated tab copies the storage.
export const tabId = readSession("tab") ?? Math.random().toString(36).slice(2);
writeSession("tab", null);
addEventListener("pagehide", () => {
  writeSession("tab", tabId);
  fetchFromServer(`close?tab=${tabId}`, {}).catch(() => {});
});

export const shared = {
  model: null,
  // The open case: its URL prefix, its fixed properties, and the status that edits change.
  path: null,
  scan: null,
  status: null,
  // The voxel at which the planes intersect, in stored coordinates.
  cursor: [0, 0, 0],
  // The view under the pointer, or null.
  activeView: null,
  gesture: null,
  // The bulk edit that awaits confirmation, or null.
  preview: null,
};

export const emitEvent = (name) => dispatchEvent(new Event(`gump-${name}`));
export const onEvent = (name, listener) => addEventListener(`gump-${name}`, listener);

export const getSelectedTool = () => getElement("tools").querySelector(":checked").value;
export const getSelectedLabelIndex = () => Number(getElement("classes").querySelector(":checked").value);
export const getSelectedClass = () => classes[getSelectedLabelIndex() - 1];
export const getClassColour = (label) => classes.find((entry) => entry.label === label)?.colour ?? "white";
export const isLabelVisible = (labelIndex) =>
  getElement("only-selected").checked ? labelIndex === getSelectedLabelIndex() : labelIndex <= classes.length;
export const getLabelRgb = (labelIndex) =>
  [1, 3, 5].map((offset) => parseInt(classes[labelIndex - 1].colour.slice(offset, offset + 2), 16));

export function selectLabelIndex(labelIndex) {
  const radio = getElement("classes").querySelector(`[value="${labelIndex}"]`);
  if (!radio) return;
  radio.checked = true;
  if (radio.parentElement.hidden) {
    getElement("filter").value = "";
    getElement("filter").oninput();
  }
  radio.parentElement.scrollIntoView({ block: "nearest" });
  emitEvent("display");
}
