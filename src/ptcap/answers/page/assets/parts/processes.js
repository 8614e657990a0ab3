// The tree of processes and threads, from which the reader chooses what is counted.
import {$, element, fill, makeList, option} from "../dom.js";
import {count, plural, shareCell} from "../format.js";
import {data, forests} from "../model/data.js";
import {partsOf, partsText, reshape} from "../model/shown.js";
import {view, watch} from "../model/state.js";
import {addTips} from "./tip.js";

const DEEPEST_INDENT = 12;

const entries = data.parts ?? [], list = $("process-rows");
const {starts, own} = forests.native;
const weights = starts.map((start, part) =>
    own.instructions.subarray(start, starts[part + 1]).reduce((a, b) => a + b, 0));
const sumOf = (trees) => trees.reduce((sum, part) => sum + weights[part], 0);
const whole = sumOf([...starts.keys()]);
const chosen = () => new Set(partsOf(view.parts) ?? starts.keys());

function rowOf({label, command, id, depth, trees, status, failed}) {
  const box = Object.assign(element("input"), {type: "checkbox", tabIndex: -1});
  box.setAttribute("aria-label", `Count ${id}`);
  box.style.marginLeft = `${18 * Math.min(depth, DEEPEST_INDENT)}px`;
  box.disabled = !trees.length;
  const figure = shareCell("span", "instructions", sumOf(trees), whole);
  figure.classList.add("figure");
  return option(box, Object.assign(element("span", "name", label), {command}),
                element("span", failed ? "failed" : "faint", status ?? ""),
                element("span", "faint", id), figure);
}

function withDescendants(index) {
  const after = entries.findIndex((entry, at) => at > index && entry.depth <= entries[index].depth);
  return entries.slice(index, after < 0 ? entries.length : after);
}

// A box or Space adds or removes. A click on the only one that is chosen brings all back.
function choose(index, event) {
  const rows = event.shiftKey ? withDescendants(index) : [entries[index]];
  const trees = rows.flatMap((row) => row.trees);
  if (!trees.length) return;
  let parts = chosen();
  const hasAll = trees.every((part) => parts.has(part));
  if (event.key === " " || event.target.type === "checkbox") {
    for (const part of trees) parts[hasAll ? "delete" : "add"](part);
  } else {
    parts = new Set(hasAll && parts.size === new Set(trees).size ? starts.keys() : trees);
  }
  reshape({parts: parts.size === starts.length ? "" : partsText(parts)});
}

// In words, for what is not all of them.
export function chosenThreads() {
  const parts = chosen();
  const only = entries.find(({trees}) => trees.length && trees.length === parts.size &&
                                         trees.every((part) => parts.has(part)));
  return only ? `${only.label.slice(0, 80)} (${only.id})`
              : `${count(parts.size)} of ${plural(starts.length, "thread")}`;
}

if (entries.length > 1) {
  const processes = entries.filter((entry) => "status" in entry).length;
  $("processes").hidden = false;
  $("process-count").textContent =
      `${plural(processes, "process")}, ${plural(starts.length, "thread")} counted`;
  fill(list, entries.map(rowOf));
  makeList(list, list, choose);
  addTips(list, ({command}) => command && [command, []]);
  watch(["parts"], () => {
    const parts = chosen();
    entries.forEach(({trees}, index) => {
      const row = list.children[index], found = trees.filter((part) => parts.has(part)).length;
      row.setAttribute("aria-selected", found > 0);
      row.firstChild.checked = found > 0;
      row.firstChild.indeterminate = found > 0 && found < trees.length;
    });
  });
}
