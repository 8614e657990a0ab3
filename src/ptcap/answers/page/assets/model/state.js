// The view. It lives in the address, so that reloading, going back and sending a link all work.
import {data, forests, functions, text} from "./data.js";

const DEEP = 1000;

// Recursion this deep would push all the work out of sight.
function recursesDeeply({size, up, callee}) {
  const runs = new Int32Array(size), frames = callee.slice();
  const isInlined = Uint8Array.from(functions, ({kind}) => kind === "inline");
  for (let node = 0; node < size; node++) {
    const parent = node - up[node];
    if (isInlined[callee[node]]) frames[node] = frames[parent];
    if (up[node] && frames[node] === frames[parent]) runs[node] = runs[parent] + 1;
    if (runs[node] > DEEP) return true;
  }
  return false;
}

const START = {
  parts: "", inline: false, python: false, fold: recursesDeeply(forests.native), focus: -1, zoom: 0,
  selected: -1, measure: data.measures[0], query: "", sort: "own", reversed: false, ...data.start,
};
// These are numbers of this page's own, which mean nothing once the file is written again.
const NUMBERED = ["parts", "focus", "zoom", "selected"];
const EDITION = (text.length * 31 + forests.native.size).toString(36);

function fromAddress() {
  const given = new URLSearchParams(location.hash.slice(1)), found = {...START};
  for (const [key, value] of given) {
    if (!Object.hasOwn(START, key) || (NUMBERED.includes(key) && given.get("of") !== EDITION))
      continue;
    if (typeof START[key] === "string") found[key] = value;
    else if (typeof START[key] === "boolean") found[key] = value === "true";
    else if (/^\d+$/.test(value)) found[key] = Number(value);
  }
  if (!data.measures.includes(found.measure)) found.measure = data.measures[0];
  for (const key of ["focus", "selected"]) if (found[key] >= functions.length) found[key] = -1;
  found.python &&= "python" in forests;
  found.inline &&= Boolean(data.hasInline);
  return found;
}

function address() {
  const changed = Object.entries(view).filter(([key, value]) => value !== START[key]);
  if (changed.some(([key]) => NUMBERED.includes(key))) changed.push(["of", EDITION]);
  return `#${new URLSearchParams(changed)}`;
}

export const view = fromAddress();

const watchers = [];
let lastRun = null;

// Calls `draw` now, and whenever one of `keys` changes. Those who watch first are called first.
export function watch(keys, draw) {
  watchers.push([keys, draw]);
  draw();
}

function apply(changes) {
  const changed = Object.keys(changes).filter((key) => view[key] !== changes[key]);
  Object.assign(view, changes);
  for (const [keys, draw] of watchers) if (keys.some((key) => changed.includes(key))) draw();
  return changed.length > 0;
}

// Changes of one `run` in a row, such as the letters of a word, are one step for Back.
export function setView(changes, run = null) {
  if (!apply(changes)) return;
  try {
    history[run && run === lastRun ? "replaceState" : "pushState"](null, "", address());
  } catch {
    // A preview in a sandboxed frame has no history, and works without it.
  }
  lastRun = run;
}

addEventListener("popstate", () => {
  lastRun = null;
  apply(fromAddress());
});
