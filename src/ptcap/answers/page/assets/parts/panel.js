// The chosen function: its figures, its callers and its callees, within the zoom.
import {$, element, fill, makeList, option} from "../dom.js";
import {amount, change, changeClass, count, NOUNS, percent, plural, signed} from "../format.js";
import {functions, isDiff} from "../model/data.js";
import {SCOPE, shown} from "../model/shown.js";
import {setView, view, watch} from "../model/state.js";
import {neighbours} from "../model/sums.js";
import {drawSource} from "./source.js";
import {addTips, figuresOf} from "./tip.js";

const LISTED = 300;

const weightOf = (edge) => isDiff ? Math.abs(edge.instructions - edge.old) : edge[view.measure];

function rowOf(edge) {
  const whole = shown.sums.total[view.measure][view.selected];
  const difference = edge.instructions - edge.old;
  const figure = isDiff ? element("span", `figure ${changeClass(difference)}`, signed(difference))
      : element("span", "figure", edge.isFolded ? "folded" : percent(edge[view.measure], whole));
  const calls = isDiff && edge.oldCalls !== edge.calls
      ? `${count(edge.oldCalls)} \u2192 ${plural(edge.calls, "call")}` : plural(edge.calls, "call");
  const row = option(element("span", "name", functions[edge.other].brief),
                     element("span", "faint", calls), figure);
  row.className = "share";
  if (!isDiff) row.style.setProperty("--share", `${100 * edge[view.measure] / (whole || 1)}%`);
  return Object.assign(row, {edge});
}

function drawList(list, edges) {
  edges.sort((a, b) => weightOf(b) - weightOf(a));
  fill(list, edges.slice(0, LISTED).map(rowOf));
  list.previousElementSibling.textContent = `${list.getAttribute("aria-label")}: ` +
      (edges.length > LISTED ? `the largest ${LISTED} of ` : "") + count(edges.length) +
      (shown.forest.leftOut ? " in the graph" : "");
  list.scrollTop = 0;
}

function describe(row) {
  if (!row?.edge) return null;
  const {edge} = row, {measure} = view;
  const facts = isDiff ? [["Inclusive", change(edge.old, edge.instructions)],
                          ["Calls", change(edge.oldCalls, edge.calls)]]
                       : [[`Inclusive ${NOUNS[measure]}`, amount(measure, edge[measure])],
                          ["Calls", count(edge.calls)]];
  return [functions[edge.other].full, facts];
}

watch([...SCOPE, "measure", "selected"], () => {
  const id = view.selected, {tree, sums} = shown;
  if (id <= 0 && $("panel").contains(document.activeElement))
    $("functions").focus({preventScroll: true});
  $("panel").hidden = id <= 0;
  if (id <= 0) return;
  const name = functions[id].full, [, facts] = figuresOf(id, sums, id, view.zoom);
  const isHere = sums.listed.includes(id);
  if ($("function-name").textContent !== name) $("function-name").textContent = name;
  const factOf = ([term, text]) => element("span", "", element("span", "faint", `${term} `), text);
  fill($("function-facts"), isHere ? facts.map(factOf) : ["It is not in this view."]);
  $("merge").hidden = !isHere;
  const {callers, callees} = neighbours(tree, view.zoom, id);
  drawList($("callers"), callers);
  drawList($("callees"), callees);
});

watch(["selected"], () => view.selected > 0 && drawSource(view.selected));

for (const list of [$("callers"), $("callees")]) {
  makeList(list, list, (index) => {
    const {other} = list.children[index].edge, {callee, parent} = shown.tree;
    // The caller of the zoomed call lies outside the zoom.
    const isAbove = list === $("callers") && callee[view.zoom] === view.selected &&
        callee[parent[view.zoom]] === other;
    setView({selected: other, zoom: isAbove ? parent[view.zoom] : view.zoom});
  });
  addTips(list, (target) => describe(target.closest("[role=option]")));
}
$("merge").onclick = () => setView({focus: view.selected, zoom: 0});
$("close").onclick = () => setView({selected: -1});
