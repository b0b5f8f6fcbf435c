// The entry point of the page, and its keyboard shortcuts.

import { deleteSelectedBox } from "./boxes.js";
import { applyPreview, cancelPreview } from "./bulk_edits.js";
import { postChange } from "./changes.js";
import { dismissCurrentRange, goToNextRange, saveCase } from "./checking.js";
import { cancelGesture } from "./mouse.js";
import { getElement, showMessage } from "./page.js";
import { scaleRadius } from "./panel.js";
import { selectLabelIndex, shared } from "./shared.js";
import "./surface_view.js";
import { drawViews, getActiveView, goToSlice } from "./views.js";
import { initializeWorklist, openAdjacentCase } from "./worklist.js";

const createClickAction = (id) => () => getElement(id).click();
const createScrollAction = (slices) => () => goToSlice(getActiveView(), getActiveView().index + slices);
const createToolAction = (tool) => () => getElement("tools").querySelector(`[value=${tool}]`).click();

const createStepAction = (steps) => () => {
  getElement("step").valueAsNumber += steps;
  getElement("step").oninput();
};

function cycleMaskStyle() {
  getElement("style").selectedIndex = (getElement("style").selectedIndex + 1) % getElement("style").length;
  drawViews();
}

const ACTION_BY_KEY = {
  arrowup: createScrollAction(1),
  arrowdown: createScrollAction(-1),
  pageup: createScrollAction(10),
  pagedown: createScrollAction(-10),
  arrowleft: createScrollAction(-1),
  arrowright: createScrollAction(1),
  "shift+arrowleft": createStepAction(-1),
  "shift+arrowright": createStepAction(1),
  enter: applyPreview,
  s: createToolAction("stroke"),
  p: createToolAction("brush"),
  l: createToolAction("lasso"),
  x: createToolAction("box"),
  r: createToolAction("remove_piece"),
  v: createToolAction("locate"),
  t: () => getElement(getElement("add").checked ? "erase" : "add").click(),
  "[": () => scaleRadius(1 / 1.3),
  "]": () => scaleRadius(1.3),
  delete: deleteSelectedBox,
  backspace: deleteSelectedBox,
  b: createClickAction("show-boxes"),
  e: createClickAction("show-edges"),
  c: cycleMaskStyle,
  o: createClickAction("only-selected"),
  n: goToNextRange,
  f: dismissCurrentRange,
  a: createClickAction("approve-slice"),
  "shift+a": createClickAction("approve"),
  ",": () => openAdjacentCase(-1),
  ".": () => openAdjacentCase(1),
  "ctrl+z": () => postChange("undo"),
  "ctrl+shift+z": () => postChange("redo"),
  "ctrl+y": () => postChange("redo"),
  "ctrl+s": saveCase,
  ...Object.fromEntries([...Array(9).keys()].map((index) => [index + 1, () => selectLabelIndex(index + 1)])),
};
const NAVIGATION_KEYS = /^(shift\+)?(arrow|page)/;
const NUMBER_INPUT_KEYS = /^([\d.,e]|delete|backspace|ctrl\+(shift\+)?[zy])$/;
// Holding any other key performs its action once.
const REPEATING_KEYS = /arrow|page|^[[\]]$|^ctrl.*[zy]$/;

// Returns whether `key` belongs to the focused control `target`. Any other shortcut blurs the control and runs as usual.
function isHandledByControl(target, key) {
  if (target.type === "search") return key !== "ctrl+s";
  if (target.type === "number" && NUMBER_INPUT_KEYS.test(key)) return true;
  if (key === "enter") return !shared.preview || target.matches(".notice button, summary");
  return NAVIGATION_KEYS.test(key) && target.matches("select, input:not([type=checkbox])");
}

addEventListener("keydown", (event) => {
  const { target } = event;
  if (event.key === "Escape") (shared.gesture ? cancelGesture : cancelPreview)();
  if (["Enter", "Escape"].includes(event.key) && ["number", "search"].includes(target.type)) target.blur();
  // Many keyboard layouts need AltGr or Option for the brackets.
  const isBracket = "[]".includes(event.key) && event.altKey;
  const hasControl = (event.ctrlKey || event.metaKey) && !isBracket;
  const hasShift = event.shiftKey && /^([a-z]|Arrow\w+)$/i.test(event.key);
  const key = `${hasControl ? "ctrl+" : ""}${hasShift ? "shift+" : ""}${event.key.toLowerCase()}`;
  if (!Object.hasOwn(ACTION_BY_KEY, key) || isHandledByControl(target, key) || (event.altKey && !isBracket)) return;
  if (shared.gesture || (!shared.scan && !",.".includes(key))) return;
  event.preventDefault();
  document.activeElement.blur();
  if (!event.repeat || REPEATING_KEYS.test(key)) ACTION_BY_KEY[key]();
});

addEventListener("unhandledrejection", (event) => showMessage(event.reason.message, true));
initializeWorklist();
