// The flame graph. Only the rows in sight are in the document, and a search only restyles them.
import {$, element, hasModifier, isSelecting, setCursor} from "../dom.js";
import {amount, NOUNS, percent, plural} from "../format.js";
import {functions, isDiff} from "../model/data.js";
import {layOut} from "../model/layout.js";
import {isSearching, MARKS, SCOPE, shown, TREE} from "../model/shown.js";
import {setView, view, watch} from "../model/state.js";
import {childrenOf} from "../model/tree.js";
import {colour} from "./colours.js";
import {addTips, below, figuresOf, hideTip, showTip} from "./tip.js";

const ROW = 20, LETTER = 6.6, LABELLED = 22, READABLE = 90; // pixels
const SPARE_ROWS = 8;

const viewport = $("viewport"), flames = $("flames");
const drawn = new Map(); // elements, by their box
let rows = [], pixels = 0, cursor = 0;

const boxOf = (node) => rows[shown.tree.depth[node]]?.find((box) => box.node === node);
const sumOver = (box, column) => (box.rest ?? [box.node]).reduce((sum, n) => sum + column[n], 0);

function mark(flame) {
  const {box} = flame, {marks, tree} = shown;
  const isMatch = Boolean(marks?.wanted[tree.callee[box.node]]) && !box.rest;
  const holds = Boolean(marks) && !isMatch && sumOver(box, marks.holds) > 0;
  flame.classList.toggle("match", isMatch);
  flame.classList.toggle("holds", holds);
  if (!holds) return;
  const share = sumOver(box, marks.held) / (sumOver(box, tree.total[view.measure]) || 1);
  flame.style.setProperty("--held", `${100 * share}%`);
}

function flameOf(box, depth) {
  const entry = functions[shown.tree.callee[box.node]];
  const flame = Object.assign(element("div", `flame ${box.rest ? "rest" : entry.kind}`), {box});
  flame.style.cssText = `left:${box.left}px;width:${box.width}px;top:${depth * ROW}px;`;
  flame.setAttribute("role", "treeitem");
  flame.setAttribute("aria-level", depth + 1);
  flame.setAttribute("aria-label", box.rest ? "smaller calls" : entry.name);
  if (!box.rest) {
    if (box.width >= LABELLED)
      flame.textContent = entry.name.length * LETTER > box.width ? entry.brief : entry.name;
    flame.classList.toggle("ancestor", box.node < view.zoom);
    colour(flame, box.node);
  }
  mark(flame);
  return flame;
}

function drawRowsInSight() {
  const first = Math.max(0, Math.floor(viewport.scrollTop / ROW) - SPARE_ROWS);
  const last = first + Math.ceil(viewport.clientHeight / ROW) + 2 * SPARE_ROWS;
  const wanted = new Set(rows.slice(first, last).flat());
  for (const [box, flame] of drawn) {
    if (wanted.delete(box)) continue;
    flame.remove();
    drawn.delete(box);
  }
  for (const box of wanted)
    drawn.set(box, flames.appendChild(flameOf(box, shown.tree.depth[box.node])));
  setCursor(viewport, drawn.get(boxOf(cursor)));
}

function draw() {
  pixels = flames.clientWidth;
  rows = layOut(shown.tree, view.zoom, view.measure, pixels);
  drawn.clear();
  flames.replaceChildren();
  flames.style.height = `${rows.length * ROW}px`;
  hideTip();
}

// Scrolls as little as puts a node in sight, with some rows on each side.
function scrollTo(node, above, under) {
  const top = shown.tree.depth[node] * ROW;
  const least = top + (under + 1) * ROW - viewport.clientHeight;
  viewport.scrollTop = Math.min(top - above * ROW, Math.max(viewport.scrollTop, least));
  drawRowsInSight();
}

// Puts the cursor on a node, and zooms as little as makes its name readable.
export function reveal(node, changes = {}, run = null) {
  const {parent, total} = shown.tree, weights = total[view.measure], box = boxOf(node);
  let zoom = node;
  while (zoom && weights[node] * pixels >= READABLE * weights[parent[zoom]] && weights[node])
    zoom = parent[zoom];
  const isReadable = box && !box.rest && box.width >= READABLE && node >= view.zoom;
  setView({...changes, zoom: isReadable ? view.zoom : zoom}, run);
  scrollTo(cursor = node, 3, 4);
}

function enter(box) {
  if (box.rest) reveal(box.node);
  else setView({zoom: cursor = box.node, selected: shown.tree.callee[box.node] || -1});
}

function describe(box) {
  const {tree, marks} = shown, {measure} = view, weight = sumOver(box, tree.total[measure]);
  const [name, facts] = box.rest
      ? [`${plural(box.rest.length, "callee")}, too thin to draw`,
         [[`Inclusive ${NOUNS[measure]}`, amount(measure, weight)]]]
      : figuresOf(tree.callee[box.node], tree, box.node, 0);
  if (drawn.get(box)?.classList.contains("holds") && !isDiff) {
    const held = sumOver(box, marks.held);
    const term = isSearching() ? "In matches" : `In ${functions[view.selected].brief}`;
    facts.push([term, `${amount(measure, held)} (${percent(held, weight)} of this)`]);
  }
  return [name, facts];
}

function move(key) {
  const {tree} = shown, row = rows[tree.depth[cursor]], at = row.indexOf(boxOf(cursor));
  const weights = tree.total[view.measure];
  const next = {
    ArrowUp: () => tree.parent[cursor],
    ArrowDown: () => cursor < view.zoom ? rows[tree.depth[cursor] + 1][0].node
        : childrenOf(tree, cursor).sort((a, b) => weights[b] - weights[a])[0],
    ArrowLeft: () => row[at - 1]?.node,
    ArrowRight: () => row[at + 1]?.node,
    Home: () => row[0].node,
    End: () => row.at(-1).node,
  }[key];
  if (!next) return false;
  const node = next() ?? cursor;
  if (boxOf(node)) scrollTo(cursor = node, 1, 1);
  else reveal(node, {}, "arrows");
  return true;
}

viewport.addEventListener("keydown", (event) => {
  if (hasModifier(event)) return;
  if (event.key === "Enter" || event.key === " ") enter(boxOf(cursor));
  else if (event.key === "Backspace") setView({zoom: shown.tree.parent[view.zoom]});
  else if (!move(event.key)) return;
  event.preventDefault();
  const flame = drawn.get(boxOf(cursor));
  if (flame) showTip(...describe(flame.box), below(flame));
});
viewport.addEventListener("click", (event) => {
  if (event.target.box && !isSelecting(event)) enter(event.target.box);
});
viewport.addEventListener("scroll", drawRowsInSight);
addTips(viewport, ({box}) => box && describe(box));

watch(TREE, () => {
  viewport.style.setProperty("--rows", shown.tree.depth.reduce((a, b) => Math.max(a, b)) + 1);
});
watch([...SCOPE, "measure"], () => {
  draw();
  scrollTo(cursor = view.zoom, 2, 10);
});
watch(MARKS, () => {
  flames.classList.toggle("searching", isSearching());
  drawn.forEach(mark);
});
new ResizeObserver(() => {
  if (flames.clientWidth !== pixels) draw();
  if (!boxOf(cursor)) cursor = view.zoom;
  drawRowsInSight();
}).observe(viewport);
