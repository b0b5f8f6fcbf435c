// DOM and HTTP helpers. Case and class names are only ever inserted as text nodes.

export const getElement = (id) => document.getElementById(id);
export const clamp = (value, low, high) => Math.min(Math.max(value, low), high);

export const roundSignificant = (value, digitCount = 4) => Number(Number(value).toPrecision(digitCount));

// The path contains the server's token, so the state of another server on the same port is never read.
export const readSession = (key) => JSON.parse(sessionStorage.getItem(`${location.pathname} ${key}`));
export const writeSession = (key, value) =>
  sessionStorage.setItem(`${location.pathname} ${key}`, JSON.stringify(value));

// Ignores the second click of a double click, even if the first has put another button under the pointer.
export function onSingleClick(button, action) {
  button.onclick = (event) => event.detail > 1 || action();
  return button;
}

// Returns the middle of the longest run of consecutive values in the ascending `indices`.
export function findLongestRunCentre(indices) {
  const runs = Map.groupBy(indices, (index, position) => index - position).values();
  const longest = runs.reduce((best, run) => (run.length > best.length ? run : best));
  return longest[Math.floor(longest.length / 2)];
}

export function createElement(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

export function showMessage(text, isError = false) {
  Object.assign(getElement("message"), { textContent: text, className: isError ? "error" : "" });
}

let busyCount = 0;

export async function runWhileBusy(task) {
  const main = document.querySelector("main");
  busyCount += 1;
  main.setAttribute("aria-busy", true);
  try {
    return await task();
  } finally {
    busyCount -= 1;
    if (!busyCount) main.setAttribute("aria-busy", false);
  }
}

// Runs `task` one call at a time. Calls made meanwhile merge into one, so that fast scrolling builds no queue.
export function coalesceCalls(task) {
  let running = null;
  let isRequested = false;
  async function runPending() {
    try {
      while (isRequested) {
        isRequested = false;
        await task();
      }
    } finally {
      running = null;
    }
  }
  return () => {
    isRequested = true;
    return (running ??= runPending());
  };
}

// Sends a GET, or a POST if there is `content`. A small body uses keepalive, so it arrives even if the tab closes.
export async function fetchFromServer(path, content) {
  const body = content && JSON.stringify(content);
  const response = await fetch(path, body && { method: "POST", body, keepalive: body.length < 30000 }).catch(() => {
    throw new Error("gump review has stopped. Earlier edits are kept; start it again to continue.");
  });
  if ([403, 409].includes(response.status)) throw new Error(await response.text());
  if (!response.ok) throw new Error(`The server responded with HTTP status ${response.status}.`);
  return response.headers.get("Content-Type").includes("json") ? response.json() : response.arrayBuffer();
}
