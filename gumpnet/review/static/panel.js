// The controls for classes and display settings.

import { createElement, getElement, readSession, roundSignificant, writeSession } from "./page.js";
import { classes, emitEvent, getSelectedLabelIndex, selectLabelIndex, shared } from "./shared.js";
import { drawViews, loadViews } from "./views.js";

const MAX_CLASSES_WITHOUT_FILTER = 8;
const SETTING_IDS = ["radius", "style", "opacity", "minutes"];
const getSettingToggles = () => [...document.querySelectorAll("aside :is([type=radio], [type=checkbox])")];

export function createSwatch(colour) {
  const square = createElement("span", { className: "swatch" });
  square.style.background = colour;
  return square;
}

export function setWindow(level, width) {
  getElement("level").value = roundSignificant(level);
  getElement("width").value = roundSignificant(width);
  drawViews();
}

export function scaleRadius(factor) {
  getElement("radius").value = Number((getElement("radius").valueAsNumber * factor).toPrecision(2));
  drawViews();
}

function showStep() {
  const step = getElement("step").valueAsNumber;
  const showsStep = step <= shared.model?.steps;
  getElement("step-number").value = !showsStep ? "Mask" : step ? `Step ${step}` : "Initial";
  getElement("step-notice").hidden = !showsStep;
  const name = step ? `step ${step} of ${shared.model?.steps}` : "initial contour";
  getElement("step-text").textContent = `The ${shared.model?.plane} view shows the model's ${name}, not your mask.`;
}

// Returns whether a step was displayed.
export function showMaskInsteadOfStep() {
  if (getElement("step-notice").hidden) return false;
  getElement("step").value = getElement("step").max;
  getElement("step").oninput();
  return true;
}

export function showModel(model) {
  const isNew = shared.model?.steps !== model?.steps;
  shared.model = model;
  getElement("model-controls").hidden = getElement("tools").querySelector("[value=box]").disabled = !model;
  if (model && isNew) Object.assign(getElement("step"), { max: model.steps + 1, value: model.steps + 1 });
  showStep();
}

function resetWindow() {
  const {
    window: [low, high],
    isCt,
  } = shared.scan.channels[getElement("channel").value];
  getElement("presets").hidden = !isCt;
  setWindow((low + high) / 2, high - low);
}

export function initializePanel(savedState) {
  const { channels, planes, mainPlane } = shared.scan;
  const channel = savedState?.channel ?? (getElement("channel").value || 0);
  getElement("channel").replaceChildren(...channels.map(({ name }, value) => createElement("option", { value }, name)));
  getElement("channel").value = channel;
  getElement("channel").parentElement.hidden = channels.length < 2;
  // The radius carries over to the next case, unless that has a very different scale.
  const [{ shape, spacingMm }, radiusMm] = [planes[mainPlane], getElement("radius").valueAsNumber];
  const isUsable = radiusMm >= spacingMm[2] / 4 && radiusMm <= (shape[2] * spacingMm[2]) / 2;
  if (!isUsable) getElement("radius").value = roundSignificant(4 * spacingMm[2], 1);
  getElement("radius-unit").textContent = shared.scan.hasSpacing ? "mm" : "px";
  getElement("first").value = getElement("last").value = "";
  showMaskInsteadOfStep();
  resetWindow();
  if (savedState) setWindow(savedState.level, savedState.width);
}

export function getPanelState() {
  return Object.fromEntries(["channel", "level", "width"].map((id) => [id, getElement(id).value]));
}

// Returns whether the mask, or some of its classes, were hidden.
export function revealMask({ allClasses = false } = {}) {
  const isHidden = getElement("style").value === "hidden";
  const hidesClasses = allClasses && getElement("only-selected").checked && classes.length > 1;
  const showsStep = showMaskInsteadOfStep();
  if (isHidden) getElement("style").value = "outlined";
  if (hidesClasses) getElement("only-selected").checked = false;
  emitEvent("display");
  return isHidden || hidesClasses || showsStep;
}

function saveSettings() {
  const values = Object.fromEntries(SETTING_IDS.map((id) => [id, getElement(id).value]));
  const checked = getSettingToggles().map((input) => input.checked);
  writeSession("settings", { values, checked });
}

function restoreSettings() {
  const settings = readSession("settings");
  if (!settings) return;
  for (const id of SETTING_IDS) getElement(id).value = settings.values[id];
  getSettingToggles().forEach((input, index) => (input.checked = settings.checked[index]));
  getElement("classes").querySelector(":checked").scrollIntoView({ block: "nearest" });
}

getElement("classes").append(
  ...classes.map(({ name, colour }, index) => {
    const radio = createElement("input", { type: "radio", name: "class", value: index + 1, checked: !index });
    const label = createElement("label", { title: name }, radio, createSwatch(colour), createElement("span", {}, name));
    if (index < 9) label.dataset.shortcut = index + 1;
    return label;
  }),
);
getElement("filter").hidden = classes.length <= MAX_CLASSES_WITHOUT_FILTER;
getElement("filter").oninput = () => {
  const query = getElement("filter").value.toLowerCase();
  for (const row of getElement("classes").children) row.hidden = !row.textContent.toLowerCase().includes(query);
};
getElement("filter").onkeydown = (event) => {
  if (event.key === "Enter") getElement("classes").querySelector("label:not([hidden])")?.click();
};
// The selected class is what the tools change, so it must be visible once the user turns to the image.
getElement("views").onpointerdown = () => {
  if (getElement("classes").querySelector("[hidden] :checked")) selectLabelIndex(getSelectedLabelIndex());
};
getElement("show-mask").onclick = showMaskInsteadOfStep;
getElement("opacity").oninput = () => {
  getElement("style").value = "filled";
  drawViews();
};
getElement("channel").onchange = () => {
  resetWindow();
  loadViews();
};
getElement("step").oninput = () => {
  showStep();
  loadViews();
};
for (const id of ["tools", "show-boxes", "show-edges"]) getElement(id).oninput = loadViews;
for (const id of ["level", "width", "style"]) getElement(id).oninput = drawViews;
for (const id of ["classes", "only-selected"]) getElement(id).oninput = () => emitEvent("display");
for (const preset of getElement("presets").children) {
  preset.onclick = () => setWindow(preset.dataset.level, preset.dataset.width);
}
restoreSettings();
addEventListener("pagehide", saveSettings);
