// The functions within the zoom. Rows are added as they are scrolled to.
import {$, element, fill, makeList, setCursor} from "../dom.js";
import {isSearching, SCOPE, shown} from "../model/shown.js";
import {setView, view, watch} from "../model/state.js";
import {columnsFor} from "./columns.js";
import {addTips, below, figuresOf, showTip} from "./tip.js";

const ROWS_AT_ONCE = 60;

const pane = $("table-pane"), table = $("functions"), rows = $("rows");
let listed = [], columns = [], sorted = null, nameWidth = 0;

function rowOf(id) {
  const row = element("tr", "", ...columns.map((column) => column.cell(id, nameWidth)));
  row.setAttribute("aria-selected", id === view.selected);
  return Object.assign(row, {entry: id});
}

function addRows() {
  const {length} = rows.children;
  if (pane.scrollTop + 2 * pane.clientHeight >= pane.scrollHeight)
    rows.append(...listed.slice(length, length + ROWS_AT_ONCE).map(rowOf));
}

function headingOf({key, label, width, isText}) {
  const heading = element("th", isText ? key : "", element("button", "", label));
  if (width) heading.style.width = `${width}px`;
  heading.dataset.key = key;
  heading.firstChild.onclick = () =>
      setView({sort: key, reversed: key === sorted.key && !view.reversed});
  return heading;
}

// Headings stay as they are where they can, since one of them may have the focus.
function drawHeadings() {
  const looks = (list) => list.map(({key, label, width}) => key + label + width).join();
  const before = looks(columns), focused = document.activeElement.closest("th")?.dataset.key;
  ({columns, sorted, nameWidth} = columnsFor(pane.clientWidth));
  const hasChanged = looks(columns) !== before;
  if (hasChanged) fill($("columns"), columns.map(headingOf));
  for (const heading of $("columns").children) {
    const order = Boolean(sorted.isText) === view.reversed ? "descending" : "ascending";
    if (heading.dataset.key === sorted.key) heading.setAttribute("aria-sort", order);
    else heading.removeAttribute("aria-sort");
    if (hasChanged && heading.dataset.key === focused) heading.firstChild.focus();
  }
}

function drawRows(length) {
  const cursor = rows.querySelector(".cursor")?.entry;
  fill(rows, listed.slice(0, length).map(rowOf));
  setCursor(table, rows.children[listed.indexOf(cursor)]);
}

watch([...SCOPE, "measure", "query", "sort", "reversed"], () => {
  drawHeadings();
  const {sums, marks} = shown, sign = Boolean(sorted.isText) === view.reversed ? -1 : 1;
  listed = sums.listed.filter((id) => !isSearching() || marks.wanted[id])
      .map((id) => [sorted.value(id), id])
      .sort(([a], [b]) => sign * ((a > b) - (a < b))).map(([, id]) => id);
  drawRows(ROWS_AT_ONCE);
  table.setAttribute("aria-rowcount", listed.length + 1);
  $("no-rows").hidden = listed.length > 0;
  pane.scrollTop = 0;
});

watch(["selected"], () => {
  for (const row of rows.children) row.setAttribute("aria-selected", row.entry === view.selected);
});

const describe = (id) =>
    figuresOf(id, shown.sums, id, view.zoom);

function choose(index, event) {
  setView({selected: listed[index]});
  if (event.type === "click") $("panel").scrollIntoView({block: "nearest"});
}

makeList(table, rows, choose, (row) => {
  addRows();
  showTip(...describe(row.entry), below(row));
});
addTips(table, (target) => target.closest("td.name") && describe(target.closest("tr").entry));
pane.addEventListener("scroll", addRows);
new ResizeObserver(() => {
  const before = [nameWidth, columns.length].join();
  drawHeadings();
  if ([nameWidth, columns.length].join() !== before) drawRows(rows.children.length);
  addRows();
}).observe(pane);
