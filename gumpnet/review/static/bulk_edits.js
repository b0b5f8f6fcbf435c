// Edits that reach beyond the displayed slice. They are previewed, and applied only when the user confirms them.

import { createEdit, hasPendingChanges, postChange } from "./changes.js";
import { findLongestRunCentre, getElement, onSingleClick, runWhileBusy, showMessage } from "./page.js";
import { revealMask } from "./panel.js";
import { getSelectedClass, isLabelVisible, onEvent, shared } from "./shared.js";
import { getLargeView, loadViews } from "./views.js";

const RANGE_INPUTS = ["first", "last"].map(getElement);
let previewCount = 0;

function applyEdit(edit, revision) {
  for (const input of RANGE_INPUTS) input.value = "";
  return postChange("edit", { edit }, revision);
}

export function applyPreview() {
  if (shared.preview) applyEdit(shared.preview.edit, shared.preview.revision);
}

export function cancelPreview() {
  if (!shared.preview) return;
  shared.preview = null;
  loadViews();
}

async function previewEdit(view, index, fields) {
  const edit = createEdit(view, index, fields);
  const response = await postChange("preview", { edit });
  if (!response || hasPendingChanges()) return;
  const [{ slices, message }, { revision }] = [response.preview, response.status];
  const isInView = edit.tool !== "fill" && slices.length === 1 && slices[0] === view.index;
  if (!slices.length || isInView) return applyEdit(edit, revision);
  previewCount += 1;
  shared.preview = { id: previewCount, edit, revision, slices, message };
  if (!slices.includes(view.index)) view.setCursor(0, findLongestRunCentre(slices));
  await loadViews();
}

const startBulkEdit = (view, index, fields) => runWhileBusy(() => previewEdit(view, index, fields));

// A click on a component whose removal is being previewed confirms it.
export function removeComponent(view, point) {
  const labelIndex = view.getLabelIndexAt(point);
  if (getElement("style").value === "hidden") {
    revealMask();
    return showMessage("Nothing was removed, because the mask was hidden. Click the component again.", true);
  }
  if (labelIndex && !isLabelVisible(labelIndex)) return showMessage("No visible class is at this point.", true);
  if (shared.preview?.edit.tool === "remove_piece" && view.isPreviewedAt(point)) return applyPreview();
  return startBulkEdit(view, view.loaded.index, { tool: "remove_piece", point });
}

// Edits a range in the large view's plane. An empty bound is the displayed slice, unless both are and `spansScan` is set.
function editSliceRange(fields, spansScan = false) {
  if (!shared.scan) return;
  const view = getLargeView();
  const lastSlice = view.geometry.shape[0] - 1;
  const isEmpty = RANGE_INPUTS.map((input) => input.value === "" && !input.validity.badInput);
  const bounds =
    spansScan && isEmpty.every(Boolean)
      ? [0, lastSlice]
      : RANGE_INPUTS.map((input, side) => (isEmpty[side] ? view.flipIndex(0, view.index) : input.valueAsNumber));
  if (!bounds.every((bound) => Number.isInteger(bound) && bound >= 0 && bound <= lastSlice)) {
    return showMessage(`Nothing changed: ${shared.scan.name} has the ${view.plane} slices 0 to ${lastSlice}.`, true);
  }
  const indices = bounds.map((bound) => view.flipIndex(0, bound));
  startBulkEdit(view, Math.min(...indices), { ...fields, last: Math.max(...indices) });
}

onSingleClick(getElement("fill"), () => editSliceRange({ tool: "fill", label: getSelectedClass().name }, true));
onSingleClick(getElement("clear"), () => editSliceRange({ tool: "clear", label: getSelectedClass().name }));
onSingleClick(getElement("revert"), () => editSliceRange({ tool: "give_back" }));
getElement("all-slices").onclick = () => {
  [RANGE_INPUTS[0].value, RANGE_INPUTS[1].value] = [0, getLargeView().geometry.shape[0] - 1];
};
for (const input of RANGE_INPUTS) input.oninput = cancelPreview;
getElement("apply-preview").onclick = applyPreview;
getElement("cancel-preview").onclick = cancelPreview;
onEvent("cursor", () => {
  getElement("preview-notice").hidden = !shared.preview;
  getElement("preview-text").textContent = shared.preview?.message ?? "";
});
