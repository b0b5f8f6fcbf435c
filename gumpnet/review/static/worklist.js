// Opening a case, and the background jobs.

import { findAdjacentRow, initializeList, markCurrentCase, showRows } from "./case_list.js";
import { refreshStatus, showStatus } from "./changes.js";
import { goToNextRange, showButtons } from "./checking.js";
import {
  coalesceCalls,
  fetchFromServer,
  getElement,
  onSingleClick,
  readSession,
  runWhileBusy,
  showMessage,
  writeSession,
} from "./page.js";
import { getPanelState, initializePanel, showModel } from "./panel.js";
import { emitEvent, onEvent, shared, tabId } from "./shared.js";
import { getViewsState, initializeViews } from "./views.js";

const [BUSY_POLL_MS, IDLE_POLL_MS] = [1000, 4000];
let worklist = null;
let openCaseIndex = null;
let requestedRow = null;

const showError = (error) => showMessage(error.message, true);

function saveViewState() {
  if (!shared.scan) return;
  const { cursor, status } = shared;
  writeSession(openCaseIndex, { cursor, revision: status.revision, views: getViewsState(), panel: getPanelState() });
  writeSession("case", openCaseIndex);
}

const openRequestedCase = coalesceCalls(async () => {
  const { number: caseIndex, name } = requestedRow;
  if (caseIndex === openCaseIndex) return;
  showMessage(`Opening ${name}…`);
  const savedState = readSession(caseIndex);
  const seen = savedState ? `&seen=${savedState.revision}` : "";
  const scan = await fetchFromServer(`cases/${caseIndex}/overview?tab=${tabId}${seen}`).catch(showError);
  if (!scan) return refreshWorklist();
  saveViewState();
  markCurrentCase(caseIndex, openCaseIndex !== null || !savedState);
  openCaseIndex = caseIndex;
  Object.assign(shared, {
    path: `cases/${caseIndex}`,
    scan,
    status: scan.status,
    cursor: savedState?.cursor ?? scan.centre,
    preview: null,
    gesture: null,
  });
  document.title = `${scan.name} – gump review`;
  getElement("name").textContent = getElement("name").title = scan.name;
  document.querySelector("aside").inert = document.querySelector("header").inert = false;
  initializeViews(savedState?.views);
  initializePanel(savedState?.panel);
  emitEvent("opened");
  if (!savedState) goToNextRange();
  showMessage("");
  await showStatus(scan.status);
  const next = findAdjacentRow(caseIndex, 1);
  if (next) fetchFromServer(`cases/${next.number}/prefetch`, {}).catch(() => {});
});

function openCase(row) {
  if (row.number === null) return showMessage(row.note, true);
  requestedRow = row;
  return runWhileBusy(openRequestedCase);
}

export function openAdjacentCase(direction) {
  const next = findAdjacentRow(requestedRow.number, direction);
  if (next) openCase(next);
}

function showWorklist(response) {
  worklist = response;
  const { job, model, outputs, cases } = response;
  showModel(model);
  showRows(cases);
  getElement("atlas").hidden = !["approved", "draft"].every((state) => cases.some((row) => row.state === state));
  getElement("job-controls").hidden = !job?.isRunning;
  getElement("progress").value = job?.fraction ?? 0;
  getElement("job").textContent = getElement("job").title = job?.message ? `${job.title}. ${job.message}` : "";
  getElement("job").className = job?.hasFailed ? "error" : "";
  for (const checkbox of getElement("outputs").querySelectorAll("input")) checkbox.checked = outputs[checkbox.name];
}

// Requests are serialized, so that an older list never replaces a newer one.
let lastRequest = Promise.resolve();

function requestWorklist(path, content) {
  const responsePromise = lastRequest.then(() => fetchFromServer(path, content)).then(showWorklist);
  lastRequest = responsePromise.catch(() => {});
  return responsePromise;
}

const refreshWorklist = coalesceCalls(() => requestWorklist("worklist"));

function postWorklistAction(path, content = {}) {
  showMessage("");
  return runWhileBusy(() => requestWorklist(path, content).catch(showError));
}

async function pollServer() {
  await refreshWorklist().then(refreshStatus).catch(showError);
  setTimeout(pollServer, worklist.job?.isRunning ? BUSY_POLL_MS : IDLE_POLL_MS);
}

export async function initializeWorklist() {
  await refreshWorklist().catch(showError);
  initializeList(openCase);
  setTimeout(pollServer, BUSY_POLL_MS);
  const caseIndex = readSession("case") ?? worklist.cases[0].number;
  await openCase(worklist.cases.find((row) => row.number === caseIndex));
}

onSingleClick(getElement("train"), () => postWorklistAction("learn", { minutes: getElement("minutes").valueAsNumber }));
for (const id of ["atlas", "stop"]) onSingleClick(getElement(id), () => postWorklistAction(id));
getElement("previous-case").onclick = () => openAdjacentCase(-1);
getElement("next-case").onclick = () => openAdjacentCase(1);
getElement("outputs").onchange = () => {
  const entries = [...getElement("outputs").querySelectorAll("input")].map(({ name, checked }) => [name, checked]);
  showButtons();
  postWorklistAction("outputs", { ...worklist.outputs, ...Object.fromEntries(entries) });
};
onEvent("status", () => refreshWorklist().catch(() => {}));
addEventListener("pagehide", saveViewState);
addEventListener("focus", () => refreshStatus().catch(showError));
