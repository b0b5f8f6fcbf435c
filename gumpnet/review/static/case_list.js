// The list of cases. Its rows keep their order and position until the user searches, filters or sorts.

import { createElement, getElement, readSession, writeSession } from "./page.js";

const CONTROL_IDS = ["search", "state-filter", "sort"];
const STATES = ["draft", "edited", "approved", "unreadable"];
const { compare: compareNames } = new Intl.Collator(undefined, { numeric: true });
// The server sends the rows by priority, and sorting is stable.
const COMPARATOR_BY_SORT = {
  priority: () => 0,
  name: (a, b) => compareNames(a.name, b.name),
  state: (a, b) => STATES.indexOf(getRowState(a)) - STATES.indexOf(getRowState(b)),
};

let rowByKey = new Map();
let listedKeys = [];
let currentKey = null;
let onSelect = null;
const itemByKey = new Map();

// An input that gave no case has no number.
const getRowKey = (row) => row.number ?? row.note;
const getRowState = (row) => (row.hasError ? "unreadable" : row.state);
const isPending = (row) => !row.hasError && row.state !== "approved";

function computeListedKeys() {
  const [query, state, sort] = CONTROL_IDS.map((id) => getElement(id).value);
  const words = query.toLowerCase().split(/\s+/);
  const matchesState = (row) => !state || (state === "pending" ? isPending(row) : getRowState(row) === state);
  const matchesQuery = ({ name, note }) => words.every((word) => `${name} ${note}`.toLowerCase().includes(word));
  const rows = [...rowByKey.values()].filter((row) => matchesState(row) && matchesQuery(row));
  return rows.sort(COMPARATOR_BY_SORT[sort]).map(getRowKey);
}

// Updates a row in place, so that it keeps the focus and a click in progress.
function renderRow(key) {
  if (!itemByKey.has(key)) {
    const parts = ["span", "span", "small"].map((tag) => createElement(tag, {}));
    const button = createElement("button", { onclick: () => onSelect(rowByKey.get(key)) }, ...parts);
    itemByKey.set(key, { item: createElement("li", {}, button), button, parts });
  }
  const [row, entry] = [rowByKey.get(key), itemByKey.get(key)];
  const { name, approvedSliceCount: count, hasUnsaved, note } = row;
  const progress = hasUnsaved ? "Not saved" : count && `${count} slice${count > 1 ? "s" : ""} approved`;
  // An error begins with a path, which would fill the row.
  const summary = row.hasError ? note.replace(/^.*?: /, "") : note;
  const texts = [getRowState(row), name, [progress, summary].filter(Boolean).join("; ")];
  const content = JSON.stringify([texts, key === currentKey]);
  if (entry.content !== content) {
    entry.content = content;
    entry.parts.forEach((part, index) => (part.textContent = texts[index]));
    entry.parts[0].className = `state ${texts[0]}`;
    entry.button.title = `${name}\n${texts[2]}`.trim();
    entry.item.ariaCurrent = key === currentKey;
  }
  return entry.item;
}

function setListedKeys(keys) {
  listedKeys = keys;
  getElement("cases").replaceChildren(...keys.map(renderRow));
}

function applyControls() {
  setListedKeys(computeListedKeys());
  getElement("cases").scrollTop = 0;
  getElement("reorder").disabled = true;
}

export function showRows(rows) {
  rowByKey = new Map(rows.map((row) => [getRowKey(row), row]));
  listedKeys.forEach(renderRow);
  getElement("reorder").disabled = String(computeListedKeys()) === String(listedKeys);
  const cases = rows.filter((row) => row.number !== null);
  const approvedCount = cases.filter((row) => row.state === "approved").length;
  const errorCount = rows.filter((row) => row.hasError).length;
  Object.assign(getElement("error-count"), {
    hidden: !errorCount,
    textContent: errorCount,
    title: `${errorCount} unreadable`,
  });
  getElement("approved-count").textContent = `${approvedCount} of ${cases.length} approved`;
}

export function initializeList(selectRow) {
  onSelect = selectRow;
  const saved = readSession("list");
  CONTROL_IDS.forEach((id, index) => (getElement(id).value = saved?.controls[index] ?? getElement(id).value));
  setListedKeys(saved?.keys ?? computeListedKeys());
  showRows([...rowByKey.values()]);
  getElement("cases").scrollTop = saved?.scrollTop ?? 0;
  addEventListener("pagehide", () => {
    const controls = CONTROL_IDS.map((id) => getElement(id).value);
    writeSession("list", { controls, keys: listedKeys, scrollTop: getElement("cases").scrollTop });
  });
}

export function markCurrentCase(caseIndex, scrollsToRow) {
  currentKey = caseIndex;
  listedKeys.forEach(renderRow);
  if (scrollsToRow) itemByKey.get(caseIndex)?.item.scrollIntoView({ block: "nearest" });
}

// Returns the listed case after or before `caseIndex`. Moving forwards skips approved cases while others remain.
export function findAdjacentRow(caseIndex, direction) {
  const keys = direction > 0 ? listedKeys : listedKeys.toReversed();
  const position = keys.indexOf(caseIndex);
  const others = [...keys.slice(position + 1), ...keys.slice(0, Math.max(position, 0))].map((key) => rowByKey.get(key));
  return (direction > 0 && others.find(isPending)) || others.find((row) => !row.hasError);
}

for (const id of CONTROL_IDS) getElement(id).oninput = applyControls;
getElement("reorder").onclick = applyControls;
getElement("search").onkeydown = (event) => {
  if (event.key === "Enter" && listedKeys.length) onSelect(rowByKey.get(listedKeys[0]));
};
