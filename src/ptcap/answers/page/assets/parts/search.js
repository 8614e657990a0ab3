// The search box, its total, and the way from one match to the next, the largest first.
import {$, hasModifier} from "../dom.js";
import {count, NOUNS, percent, plural} from "../format.js";
import {functions} from "../model/data.js";
import {isSearching, MARKS, shown} from "../model/shown.js";
import {setView, view, watch} from "../model/state.js";
import {reveal} from "./graph.js";

let position = -1, found = 0, counted;

function drawTotal() {
  const {marks, tree, forest} = shown;
  $("steps").hidden = !marks?.outermost.length;
  if (!marks) return $("matches").replaceChildren();
  const places = marks.outermost.length;
  const share = percent(marks.held[0], tree.total[view.measure][0]);
  const what = isSearching() ? plural(found, "function") : functions[view.selected].brief;
  const where = position < 0 ? plural(places, "place")
                             : `${count(position + 1)} of ${count(places)}`;
  const total = `${forest.leftOut ? "at least " : ""}${share} of the ${NOUNS[view.measure]}`;
  const none = isSearching() ? `No match${forest.leftOut ? " in the graph" : ""}` : "";
  $("matches").textContent = places ? `${what}, ${total} \u00b7 ${where}` : none;
}

function step(by) {
  const places = shown.marks?.outermost, weights = shown.tree.total[view.measure];
  if (!places?.length) return;
  if (position < 0) places.sort((a, b) => weights[b] - weights[a]);
  position = position < 0 && by < 0 ? places.length - 1
                                    : (position + by + places.length) % places.length;
  reveal(places[position], {}, "matches");
  drawTotal();
}

watch(MARKS, () => {
  if ($("search").value !== view.query) $("search").value = view.query;
  const {marks, tree} = shown;
  if (marks === counted) return;
  counted = marks;
  found = marks ? tree.has.reduce((sum, has, id) => sum + (has && marks.wanted[id]), 0) : 0;
  position = -1;
  drawTotal();
});

$("search").oninput = () => setView({query: $("search").value}, "typing");
$("search").onkeydown = (event) => {
  if (event.key === "Enter") step(event.shiftKey ? -1 : 1);
};
$("next").onclick = () => step(1);
$("previous").onclick = () => step(-1);
document.addEventListener("keydown", (event) => {
  if (event.target === $("search") || hasModifier(event)) return;
  if (event.key === "n" || event.key === "N") step(event.key === "n" ? 1 : -1);
  if (event.key !== "/") return;
  event.preventDefault();
  $("search").focus();
  $("search").select();
});
