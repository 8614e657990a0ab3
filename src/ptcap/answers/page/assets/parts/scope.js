// The line that says what the graph and the table are of, with the ways back out.
import {$, element, fill} from "../dom.js";
import {change, duration, isTime, NOUNS, percent, plural} from "../format.js";
import {data, functions, isDiff} from "../model/data.js";
import {reshape, SCOPE, shown} from "../model/shown.js";
import {setView, view, watch} from "../model/state.js";
import {chosenCall} from "./calls.js";
import {chosenThreads} from "./processes.js";

const bold = (text) => element("b", "", text);

function undoButton(id, label, undo) {
  const button = Object.assign(element("button", "", label), {id});
  button.onclick = () => {
    undo();
    $("viewport").focus({preventScroll: true});
  };
  return button;
}

function leftOutNote() {
  const {forest, tree} = shown, {measure, zoom} = view;
  let weight = 0;
  for (let node = zoom; forest.leftOut && node < tree.end[zoom]; node++)
    if (tree.callee[node] === forest.leftOut) weight += tree.own[measure][node];
  if (!weight && !(forest.leftOut && view.focus > 0)) return "";
  const table = shown.areSumsGiven ? "The table is exact." : "So the table's figures may be low.";
  if (view.focus > 0) return `. Its smallest calls may be missing from the page. ${table}`;
  return `. ${percent(weight, tree.total[measure][zoom])} is in calls too small to keep. ${table}`;
}

function words() {
  const {total, callee} = shown.tree, {measure, zoom} = view, weight = total[measure][zoom];
  const parts = data.calls ? chosenCall() : view.parts && chosenThreads();
  const steps = [parts, view.focus > 0 && `all calls of ${functions[view.focus].brief}`,
                 zoom && `within ${functions[callee[zoom]].brief}`].filter(Boolean);
  const figure = isDiff ? `instructions ${change(total.old[zoom], total.instructions[zoom])}`
      : isTime(measure) ? `${duration(weight)} of ${NOUNS[measure]}`
      : plural(weight, "instruction");
  const share = zoom && !isDiff ? ` (${percent(weight, total[measure][0])})` : "";
  const what = steps.join(" \u203a ") || "everything";
  return ["Showing ", bold(what), `: ${figure}${share}${leftOutNote()}`];
}

watch([...SCOPE, "measure"], () => {
  const hadFocus = $("undo").contains(document.activeElement);
  fill($("scope-text"), words());
  fill($("undo"), [
    view.parts && !data.calls &&
        undoButton("all-parts", "All threads", () => reshape({parts: ""})),
    view.focus > 0 && undoButton("unmerge", "Whole tree", () => setView({focus: -1, zoom: 0})),
    view.zoom && undoButton("reset", "Reset zoom", () => setView({zoom: 0})),
  ].filter(Boolean));
  if (hadFocus) $("viewport").focus({preventScroll: true});
});
