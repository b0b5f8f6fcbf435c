// The review status of the open case: its state, warnings and uncertain slices, and the save and approve buttons.

import { postChange, showStatus } from "./changes.js";
import { createElement, findLongestRunCentre, getElement, onSingleClick, showMessage } from "./page.js";
import { createSwatch, revealMask } from "./panel.js";
import { classes, getClassColour, onEvent, selectLabelIndex, shared } from "./shared.js";
import { enlargeSection, getMainView, goToSlice, views } from "./views.js";

const getRangeKey = ({ label, first, last }) => `${first} ${last} ${label}`;
// Ranges are identified by key, because their list indices shift when one is resolved.
const visitedKeys = new Set();
let currentKey = null;
// The slices of the last change from elsewhere that the user asked to see.
let shownSlices = [];

function goToRange(range) {
  currentKey = getRangeKey(range);
  visitedKeys.add(currentKey);
  showUncertainRanges();
  selectLabelIndex(classes.findIndex((entry) => entry.label === range.label) + 1);
  goToSlice(getMainView(), Math.floor((range.first + range.last) / 2));
}

export function goToNextRange() {
  const { doubts } = shared.status;
  if (doubts.every((range) => visitedKeys.has(getRangeKey(range)))) visitedKeys.clear();
  const next = doubts.find((range) => !visitedKeys.has(getRangeKey(range)));
  if (next) goToRange(next);
}

const dismissRange = ({ label, first, last }) => postChange("fine", { label, first, last });

export function dismissCurrentRange() {
  const range = shared.status.doubts.find((other) => getRangeKey(other) === currentKey);
  if (range) dismissRange(range);
}

function showUncertainRanges() {
  const entries = shared.status.doubts.map((range) => {
    const slices = [...new Set([range.first, range.last].map((index) => getMainView().flipIndex(0, index)))];
    const text = `${slices.sort((a, b) => a - b).join("–")} ${range.label}: ${range.reason}`;
    const goToButton = createElement(
      "button",
      { onclick: () => goToRange(range) },
      createSwatch(getClassColour(range.label)),
      text,
    );
    const dismissButton = onSingleClick(createElement("button", {}, "Dismiss"), () => dismissRange(range));
    return createElement("li", { ariaCurrent: getRangeKey(range) === currentKey }, goToButton, dismissButton);
  });
  getElement("uncertain-slices").replaceChildren(...entries);
}

function showSliceMarkers() {
  const { doubts, edited, approved, unseen } = shared.status;
  const fillSlices = (view, colour, indices) => {
    const context = Object.assign(view.markerCanvas.getContext("2d"), { fillStyle: colour });
    for (const index of indices) context.fillRect(index, 0, 1, 1);
  };
  for (const view of Object.values(views)) view.markerCanvas.width = view.geometry?.shape[0] ?? 1;
  const uncertain = doubts.flatMap(({ first, last }) => Array.from({ length: last - first + 1 }, (_, n) => first + n));
  fillSlices(getMainView(), "white", uncertain);
  fillSlices(getMainView(), "#e69f00", edited);
  fillSlices(getMainView(), "#00c08b", approved);
  fillSlices(getMainView(), "#56b4e9", [...shownSlices, ...unseen]);
  if (shared.preview) fillSlices(views[shared.preview.edit.plane], "#ff2d95", shared.preview.slices);
}

function showUnseenNotice() {
  getElement("unseen-notice").hidden = !shared.status.unseen.length;
  getElement("unseen-text").textContent = shared.status.unseenMessage;
}

// Goes to what another tab or program has changed. Only this advances the revision that approval refers to.
function showUnseenChanges() {
  const { unseen, unseenMessage, latestRevision } = shared.status;
  shownSlices = unseen;
  revealMask({ allClasses: true });
  enlargeSection(getMainView().section);
  Object.assign(getMainView(), { zoom: 1, pan: [0, 0] }).setCursor(0, findLongestRunCentre(unseen));
  showMessage(`${unseenMessage} The changed slices are marked in blue above the slider.`);
  showStatus({ ...shared.status, revision: latestRevision, unseen: [], unseenMessage: "" });
}

function showWarnings() {
  const { missing, warnings } = shared.status;
  const isEmpty = classes.every(({ label }) => missing.includes(label));
  const missingNames =
    missing.length > 5 ? `${missing.slice(0, 4).join(", ")} and ${missing.length - 4} more` : missing.join(", ");
  const emptyMessage = shared.model ? "Nothing was found: the mask is empty." : "The mask is empty.";
  const messages = isEmpty ? [emptyMessage] : missing.length ? [`Missing from the mask: ${missingNames}.`] : [];
  getElement("warnings").textContent = [...messages, ...new Set(warnings)].join("\n");
  classes.forEach(({ label }, index) =>
    getElement("classes").children[index].classList.toggle("absent", missing.includes(label)),
  );
}

// The plane under the pointer, or else the enlarged one. It is undefined if the 3D view is enlarged.
const getViewedPlane = () => shared.activeView ?? Object.values(views).find((view) => view.section.matches(".large"));
const isSliceApproved = (view) => view === getMainView() && shared.status.approved.includes(view.index);

export function showButtons() {
  if (!shared.status) return;
  const { state, hasUnsaved, canUndo, canRedo, approved } = shared.status;
  const slices =
    approved.length && state !== "approved"
      ? `, ${approved.length} approved slice${approved.length > 1 ? "s" : ""}`
      : "";
  getElement("state").textContent = `${state}${slices}${hasUnsaved ? ", not saved" : ""}`;
  getElement("state").className = `state ${state}`;
  getElement("undo").disabled = !canUndo;
  getElement("redo").disabled = !canRedo;
  getElement("save").disabled = !hasUnsaved && !getElement("outputs").querySelector(":checked");
  getElement("approve").textContent = state === "approved" ? "Withdraw approval" : "Approve scan";
  getElement("approve-slice").textContent = isSliceApproved(getViewedPlane()) ? "Withdraw slice" : "Approve slice";
  getElement("approve-slice").disabled = state === "approved" || getMainView().geometry.shape[0] === 1;
}

function postSavingChange(action, content) {
  showMessage("Saving…");
  postChange(action, content);
}

export const saveCase = () => postSavingChange("save");

function postApproval(content) {
  if (!getMainView().loaded) return showMessage("Nothing was approved: the scan is still loading.", true);
  if (shared.preview) return showMessage("Apply or cancel the previewed edit first.", true);
  if (content.is_approved && revealMask({ allClasses: true })) {
    return showMessage(
      "Nothing was approved, because the mask was not fully shown. Check it, and approve again.",
      true,
    );
  }
  postSavingChange("approve", content);
}

function toggleSliceApproval() {
  const view = getViewedPlane();
  if (!view) return showMessage(`Nothing was approved. Enlarge the ${shared.scan.mainPlane} view first.`, true);
  if (view.loaded?.index !== view.index) return showMessage("Nothing was approved: the slice is still loading.", true);
  postApproval({ plane: view.plane, index: view.index, is_approved: !isSliceApproved(view) });
}

for (const id of ["undo", "redo"]) getElement(id).onclick = () => postChange(id);
onSingleClick(getElement("save"), saveCase);
onSingleClick(getElement("approve"), () => postApproval({ is_approved: shared.status.state !== "approved" }));
onSingleClick(getElement("approve-slice"), toggleSliceApproval);
onSingleClick(getElement("show-unseen"), showUnseenChanges);
onEvent("cursor", () => [showButtons, showSliceMarkers].forEach((show) => show()));
onEvent("opened", () => {
  visitedKeys.clear();
  [currentKey, shownSlices] = [null, []];
});
onEvent("status", () => [showUncertainRanges, showUnseenNotice, showWarnings].forEach((show) => show()));
