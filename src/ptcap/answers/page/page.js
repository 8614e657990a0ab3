// Names come from the traced program: they are only ever set as text.
"use strict";

const ROW_HEIGHT = 20;
const NARROWEST = 1.5; // pixels
const ROWS_AT_ONCE = 200;
const HUES = [28, 205, 140, 48, 270, 350, 175, 90];

const $ = (id) => document.getElementById(id);
const data = JSON.parse($("data").textContent);

const functions = data.functions.map(
    ([name, image, calls, own, inclusive, time, inclusiveTime]) =>
        ({name, image, calls, own, inclusive, time, inclusiveTime, matches: false}));
const images = [...new Set(functions.map((entry) => entry.image))];

const root = {entry: {name: "all", image: ""}, depth: 0, instructions: 0, time: 0, children: []};
const nodes = [];
for (const [parentIndex, entry, calls, instructions, time] of data.nodes) {
  const parent = nodes[parentIndex] ?? root;
  const node = {entry: functions[entry], parent, depth: parent.depth + 1, calls, instructions, time,
                children: []};
  nodes.push(node);
  parent.children.push(node);
  if (parent === root) root.time += time;
}
root.instructions = data.instructions;

const view = {zoom: root, measure: "instructions", query: "", order: "own", descending: true,
              rows: ROWS_AT_ONCE};

const count = (number) => number.toLocaleString("en-US");
const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
const percent = (part, whole) => `${(100 * part / (whole || 1)).toFixed(1)}%`;

function duration(nanoseconds) {
  for (const [scale, unit] of [[1e9, "s"], [1e6, "ms"], [1e3, "\u00b5s"]]) {
    if (nanoseconds >= scale) return `${(nanoseconds / scale).toFixed(2)} ${unit}`;
  }
  return `${nanoseconds} ns`;
}

function element(tag, text = "", className = "") {
  return Object.assign(document.createElement(tag), {textContent: text, className});
}

// One hue for each image, and a steady shade of it for each function.
function colour({name, image}) {
  if (!image) return "hsl(220 14% 82%)";
  let hash = 0;
  for (const letter of name.slice(0, 64)) hash = (hash * 31 + letter.codePointAt(0)) % 997;
  const hue = HUES[images.indexOf(image) % HUES.length] + hash % 13 - 6;
  return `hsl(${hue} ${72 + hash % 17}% ${68 + hash % 11}%)`;
}

function describe(node) {
  const facts = [
    `${plural(node.instructions, "instruction")} (${percent(node.instructions, root.instructions)})`
  ];
  if (data.timed) facts.push(duration(node.time));
  if (node !== root) facts.push(plural(node.calls, "call"), node.entry.image);
  $("detail").replaceChildren(element("b", node.entry.name), ` \u2002${facts.join(" \u00b7 ")}`);
}

function flame(node, left, width, pixels) {
  const box = element("button", width * pixels > 24 ? node.entry.name : "", "flame");
  box.title = node.entry.name;
  box.classList.toggle("match", Boolean(node.entry.matches));
  box.classList.toggle("ancestor", node.depth < view.zoom.depth);
  Object.assign(box.style, {left: `${100 * left}%`, width: `${100 * width}%`,
                            top: `${node.depth * ROW_HEIGHT}px`, background: colour(node.entry)});
  box.onclick = () => zoom(node);
  box.onmouseenter = box.onfocus = () => describe(node);
  return box;
}

function drawFlames() {
  const pixels = $("flames").clientWidth;
  const whole = view.zoom[view.measure] || 1;
  const boxes = document.createDocumentFragment();
  let deepest = 0;
  for (let node = view.zoom.parent; node; node = node.parent)
    boxes.prepend(flame(node, 0, 1, pixels));
  for (const pending = [[view.zoom, 0]]; pending.length;) {
    let [node, left] = pending.pop();
    boxes.append(flame(node, left, node === view.zoom ? 1 : node[view.measure] / whole, pixels));
    deepest = Math.max(deepest, node.depth);
    for (const child of node.children.toSorted((a, b) => b[view.measure] - a[view.measure])) {
      const width = child[view.measure] / whole;
      if (width * pixels < NARROWEST) break;
      pending.push([child, left]);
      left += width;
    }
  }
  $("flames").style.height = `${(deepest + 1) * ROW_HEIGHT}px`;
  $("flames").classList.toggle("searching", Boolean(view.query));
  $("flames").replaceChildren(boxes);
  $("reset").disabled = view.zoom === root;
}

function zoom(node) {
  view.zoom = node;
  drawFlames();
  describe(node);
}

const COLUMNS = [
  ["name", "Function", "name"],
  ["image", "Image", "image"],
  ["calls", "Calls", "number"],
  ["own", "Own instructions", "share"],
  ["inclusive", "Inclusive", "share"],
  ...(data.timed ? [["time", "Own time", "number"], ["inclusiveTime", "Inclusive time", "number"]]
                 : []),
];

function cell(entry, key, kind) {
  const value = entry[key];
  if (typeof value === "string") return Object.assign(element("td", value, kind), {title: value});
  const box = element("td", /time/i.test(key) ? duration(value) : count(value), kind);
  if (kind === "share") {
    box.style.setProperty("--share", percent(value, root.instructions));
    box.append(element("small", percent(value, root.instructions)));
  }
  return box;
}

function drawColumns() {
  $("columns").replaceChildren(...COLUMNS.map(([key, label, kind]) => {
    const heading = element("th", "", kind);
    heading.appendChild(element("button", label)).onclick = () => {
      view.descending = key === view.order ? !view.descending : key !== kind;
      view.order = key;
      drawTable();
    };
    if (key === view.order)
      heading.setAttribute("aria-sort", view.descending ? "descending" : "ascending");
    return heading;
  }));
}

function drawTable() {
  const {order} = view, sign = view.descending ? -1 : 1;
  const listed = functions.filter((entry) => entry.matches || !view.query)
    .sort((a, b) => sign * ((a[order] > b[order]) - (a[order] < b[order])));
  drawColumns();
  $("rows").replaceChildren(...listed.slice(0, view.rows).map((entry) => {
    const row = element("tr");
    row.append(...COLUMNS.map(([key, , kind]) => cell(entry, key, kind)));
    row.onclick = () => search($("search").value = entry.name);
    return row;
  }));
  $("more").hidden = listed.length <= view.rows;
  $("more").textContent = `Show more (${count(listed.length - view.rows)} left)`;
}

// The weight under the matching functions, with nested matches counted once.
function matchedWeight() {
  let weight = 0;
  for (const node of nodes) {
    node.covered = node.entry.matches || node.parent.covered;
    if (node.entry.matches && !node.parent.covered) weight += node[view.measure];
  }
  return weight;
}

function search(text) {
  const query = view.query = text.trim().toLowerCase();
  for (const entry of functions) {
    entry.matches = Boolean(query) && `${entry.name}\n${entry.image}`.toLowerCase().includes(query);
  }
  const found = functions.filter((entry) => entry.matches).length;
  const share = percent(matchedWeight(), root[view.measure]);
  $("matches").textContent =
      query && `${plural(found, "function")}, ${share} of the ${view.measure}`;
  view.rows = ROWS_AT_ONCE;
  drawFlames();
  drawTable();
}

document.title = `${data.title} - ptcap report`;
$("title").textContent = $("title").title = data.title;
$("summary").textContent = [
  plural(data.instructions, "instruction"), plural(functions.length, "function"),
  plural(data.threads, "thread"), data.source
].join(" \u00b7 ");
$("missing").append(...data.missing.map((line) => element("li", line)));
$("detail").textContent = "Point at a call for its figures, and click it to zoom.";
$("measure").hidden = !data.timed;
$("measure").onchange = () => { view.measure = $("measure").value; search($("search").value); };
$("search").oninput = () => search($("search").value);
$("reset").onclick = () => zoom(root);
$("more").onclick = () => { view.rows += 5 * ROWS_AT_ONCE; drawTable(); };
window.onresize = drawFlames;
document.onkeydown = (event) => {
  if (event.key === "Escape") {
    search($("search").value = "");
    zoom(root);
  } else if (event.key === "/" && event.target !== $("search")) {
    event.preventDefault();
    $("search").focus();
  }
};
search("");
