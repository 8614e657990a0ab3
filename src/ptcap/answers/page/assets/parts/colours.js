// The colours of the graph, and their legend: by image, or in a diff by change.
import {$, element, fill} from "../dom.js";
import {percent} from "../format.js";
import {forests, functions, isDiff} from "../model/data.js";
import {isSearching, SCOPE, shown} from "../model/shown.js";
import {view, watch} from "../model/state.js";

const HUES = [30, 208, 135, 52, 262, 178, 4, 85];
const GREY = {hue: 220, strength: 0.15};
const GREW = 2, SHRANK = 214; // hues

const groupOf = (entry) => entry.kind === "python" ? "Python" : entry.image;

function byGroup(weights) {
  const sums = new Map();
  functions.forEach((entry, id) => {
    if (weights[id]) sums.set(groupOf(entry), (sums.get(groupOf(entry)) ?? 0) + weights[id]);
  });
  return [...sums].sort((a, b) => b[1] - a[1]);
}

// The busiest images of the whole run have hues, so that no colour changes with the view.
function chooseHues() {
  const {size, callee, own} = forests.native, weights = new Float64Array(functions.length);
  for (let node = 0; node < size; node++) weights[callee[node]] += own.instructions[node];
  const groups = new Set(byGroup(weights).map(([group]) => group).filter(Boolean));
  const ordered = groups.delete("Python") ? [...groups].toSpliced(2, 0, "Python") : [...groups];
  return new Map(ordered.slice(0, HUES.length).map((group, rank) => [group, HUES[rank]]));
}

const hues = chooseHues();

function ofFunction(entry) {
  if (!hues.has(groupOf(entry))) return GREY;
  let hash = 0;
  for (const letter of entry.brief.slice(0, 64)) hash = (hash * 31 + letter.codePointAt(0)) % 997;
  return {hue: hues.get(groupOf(entry)) + hash % 11 - 5, shade: hash % 9 - 4,
          strength: entry.kind === "inline" ? 0.6 : 1};
}

// Any change has a tint, and one of half or more has the full colour.
function ofChange(before, after) {
  if (before === after) return {...GREY, shade: 10};
  const size = Math.min(1, 2 * Math.abs(after - before) / Math.max(before, after)) ** 0.5;
  return {hue: after > before ? GREW : SHRANK, strength: 0.15 + 1.1 * size, shade: 10 - 11 * size};
}

function paint(box, {hue, strength = 1, shade = 0}) {
  box.style.cssText += `--hue:${hue};--strength:${strength.toFixed(2)};--shade:${shade.toFixed(1)}`;
  return box;
}

export function colour(box, node) {
  const {total, callee} = shown.tree;
  paint(box, isDiff ? ofChange(total.old[node], total.instructions[node])
                    : ofFunction(functions[callee[node]]));
}

const entry = (swatch, ...words) => element("li", "", swatch, ...words);
const swatch = (look) => paint(element("span", "swatch"), look);

function imageEntries() {
  const groups = byGroup(shown.sums.own[view.measure]);
  const whole = shown.tree.total[view.measure][view.zoom];
  const share = (weight) => element("span", "faint", percent(weight, whole));
  const rest = groups.reduce((sum, [group, weight]) => sum + (hues.has(group) ? 0 : weight), 0);
  const entries = groups.filter(([group]) => hues.has(group)).map(
      ([group, weight]) => entry(swatch({hue: hues.get(group)}), group, share(weight)));
  return rest ? [...entries, entry(swatch(GREY), "others", share(rest))] : entries;
}

function changeEntries() {
  const steps = [[1, 0, "halved or gone"], [20, 19, "-5%"], [1, 1, "no change"], [20, 21, "+5%"],
                 [0, 1, "doubled or new"]];
  return steps.map(([before, after, words]) => entry(swatch(ofChange(before, after)), words));
}

watch([...SCOPE, "measure", "query", "selected"], () => {
  const colours = isSearching() ? [entry(element("span", "swatch match"), "matches")]
                                : isDiff ? changeEntries() : imageEntries();
  const held = isSearching() ? "share in matches below" : "share in the chosen function";
  fill($("legend"), shown.marks ? [...colours, entry(element("span", "swatch holds"), held)]
                                : colours);
});
