// Sends each change to the server immediately and in order. The page stores no edits.

import { fetchFromServer, getElement, runWhileBusy, showMessage } from "./page.js";
import { showMaskInsteadOfStep } from "./panel.js";
import { emitEvent, getSelectedClass, shared, tabId } from "./shared.js";
import { loadViews, views } from "./views.js";

let lastChange = Promise.resolve();
let pendingCount = 0;

export const hasPendingChanges = () => pendingCount > 0;
const fetchStatus = (path, revision) => fetchFromServer(`${path}/status?tab=${tabId}&seen=${revision}`);

export async function showStatus(status) {
  if (status.latestRevision !== shared.status.latestRevision) shared.preview = null;
  shared.status = status;
  emitEvent("status");
  await loadViews();
}

// Displays what other tabs and programs have changed. The status keeps its revision until the user presses Show.
export async function refreshStatus() {
  const { path, status } = shared;
  if (!status || pendingCount || shared.gesture) return;
  const latest = await fetchStatus(path, status.revision);
  if (shared.status !== status || pendingCount || shared.gesture) return;
  if (JSON.stringify(latest) !== JSON.stringify(status)) await showStatus(latest);
}

// `revision` is the last one that the user has seen. Resolves to the response, or to null if the change failed.
export function postChange(action, content = {}, revision = shared.status.revision) {
  const { path } = shared;
  const sendRequest = async () => {
    let response = null;
    let status;
    try {
      response = await fetchFromServer(`${path}/${action}?tab=${tabId}&seen=${revision}`, content);
      ({ status } = response);
      showMessage(response.message ?? "");
    } catch (error) {
      showMessage(error.message, true);
      status = await fetchStatus(path, revision).catch(() => null);
    }
    pendingCount -= 1;
    if (!status || path !== shared.path) return {};
    views[response?.plane]?.setCursor(0, response.index);
    return { response, status };
  };
  pendingCount += 1;
  shared.preview = null;
  showMaskInsteadOfStep();
  const resultPromise = (lastChange = lastChange.then(sendRequest));
  return runWhileBusy(async () => {
    const { response, status } = await resultPromise;
    if (status) await showStatus(status);
    return path === shared.path ? response : null;
  });
}

export function createEdit(view, index, fields) {
  const visibleLabel = getElement("only-selected").checked ? getSelectedClass().name : null;
  return { plane: view.plane, index, visible_label: visibleLabel, ...fields };
}

export function postEdit(view, index, fields, revision) {
  return postChange("edit", { edit: createEdit(view, index, fields) }, revision);
}

addEventListener("beforeunload", (event) => pendingCount > 0 && event.preventDefault());
