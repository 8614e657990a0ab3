// What the view shows. Each part is worked out again only when what it depends on changes.
import {data, forests, functions} from "./data.js";
import {setView, view, watch} from "./state.js";
import {marksOf, sumsGiven, sumsWithin} from "./sums.js";
import {findPath, pathOf, treeOf} from "./tree.js";

export const TREE = ["parts", "inline", "python", "fold", "focus"];
export const SCOPE = [...TREE, "zoom"];
export const MARKS = [...TREE, "measure", "query", "selected"];

export const shown = {forest: null, tree: null, sums: null, areSumsGiven: false, marks: null};

// The trees that `parts` names, as in "0-3,7", or null for all.
export function partsOf(parts) {
  if (!parts) return null;
  const ranges = parts.split(",").map((range) => range.split("-").map(Number));
  return [...forests.native.starts.keys()].filter(
      (part) => ranges.some(([first, last = first]) => first <= part && part <= last));
}

export function partsText(parts) {
  const ranges = [];
  for (const part of [...parts].sort((a, b) => a - b)) {
    if (ranges.at(-1)?.at(-1) === part - 1) ranges.at(-1)[1] = part;
    else ranges.push([part]);
  }
  return ranges.map((range) => range.join("-")).join() || "none";
}

let latest = {key: null};

function treeFor(wanted) {
  const key = JSON.stringify(TREE.map((name) => wanted[name]));
  if (key !== latest.key) {
    const forest = forests[wanted.python ? "python" : "native"];
    const hidesInline = Boolean(data.hasInline) && !wanted.inline;
    const tree = treeOf(forest, {...wanted, parts: partsOf(wanted.parts), hidesInline});
    latest = {key, forest, tree};
  }
  return latest;
}

// Changes the tree, and stays as near to the zoom as the new one allows.
export function reshape(changes) {
  const path = pathOf(shown.tree, view.zoom);
  setView({...changes, zoom: findPath(treeFor({...view, ...changes}).tree, path)});
}

function matching(query) {
  const words = query.trim().toLowerCase();
  return Uint8Array.from(functions, (entry, id) => id > 0 && words !== "" &&
      (entry.searched ??= `${entry.full}\n${entry.name}\n${entry.image}`.toLowerCase())
          .includes(words));
}

export const isSearching = () => view.query.trim() !== "";

watch(SCOPE, () => {
  const {forest, tree} = treeFor(view);
  if (view.zoom >= tree.length) view.zoom = 0;
  const isWhole = !view.zoom && !view.parts && view.focus < 0;
  const given = isWhole && forest.totals?.[Number(view.inline)];
  const sums = given ? sumsGiven(tree, given) : sumsWithin(tree, view.zoom);
  Object.assign(shown, {forest, tree, sums, areSumsGiven: Boolean(given)});
});

// A search has the marks, and without one the chosen function has.
watch(MARKS, () => {
  const subject = isSearching() ? view.query : view.selected;
  const key = JSON.stringify([latest.key, view.measure, subject]);
  if (key === shown.marks?.key) return;
  const wanted = matching(view.query);
  if (!isSearching() && view.selected > 0) wanted[view.selected] = 1;
  const hasAny = isSearching() || view.selected > 0;
  shown.marks = hasAny ? {key, ...marksOf(shown.tree, wanted, view.measure)} : null;
});
