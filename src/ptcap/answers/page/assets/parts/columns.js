// The columns of the table of functions. Each has a `value` to sort by, and draws a `cell`.
import {element} from "../dom.js";
import {changeClass, count, isTime, NOUNS, shareCell, signed} from "../format.js";
import {data, functions, isDiff} from "../model/data.js";
import {shown} from "../model/shown.js";
import {view} from "../model/state.js";

const NAME_ROOM = 240, LETTER = 7.8; // pixels

const own = (name) => (id) => shown.sums.own[name][id];
const total = (name) => (id) => shown.sums.total[name][id];
const plain = (key, label, width, value) =>
    ({key, label, width, value, cell: (id) => element("td", "", count(value(id)))});

function nameCell(id, pixels) {
  const {name, brief} = functions[id];
  const cell = element("td", "name", name.length * LETTER > pixels ? brief : name);
  const ran = (calls, measure) => own(calls)(id) + total(measure)(id) > 0;
  if (isDiff && ran("calls", "instructions") !== ran("oldCalls", "old")) {
    const status = ran("oldCalls", "old") ? "vanished" : "new";
    cell.prepend(element("span", "faint", `(${status}${shown.areSumsGiven ? "" : " here"}) `));
  }
  return cell;
}

const NAME = {key: "name", label: "Function", isText: true, width: 0, cell: nameCell,
              value: (id) => functions[id].name};
const IMAGE = {key: "image", label: "Image", isText: true, width: 170,
               value: (id) => functions[id].image,
               cell: (id) => element("td", "image", functions[id].image)};

// Room for the largest figure of a measure, with so many more pixels.
const roomFor = (measure, more) =>
    (isTime(measure) ? 9 : count(shown.tree.total[measure][0]).length) * 8 + more;

// Those of the measure that the graph shows have keys of their own, so that a sort follows it.
function shares(measure) {
  return [["own", "Own", own], ["inclusive", "Inclusive", total]].map(([key, word, sums]) => ({
    key: measure === view.measure ? key : `${key}-${measure}`,
    label: isTime(measure) ? `${word} ${NOUNS[measure]}` : word,
    width: Math.max(roomFor(measure, 66), 130),
    value: sums(measure),
    cell: (id) => shareCell("td", measure, sums(measure)(id), shown.tree.total[measure][view.zoom]),
  }));
}

function changeColumn(key, label, sums) {
  const difference = (id) => sums("instructions")(id) - sums("old")(id);
  return {key, label, width: Math.max(roomFor("both", 26), 116),
          value: (id) => Math.abs(difference(id)),
          cell: (id) => element("td", changeClass(difference(id)), signed(difference(id)))};
}

// All of them from left to right, and those that go first when there is no room.
function allColumns() {
  if (!isDiff) {
    const calls = plain("calls", "Calls", 96, own("calls")), figures = data.measures.map(shares);
    const current = figures[data.measures.indexOf(view.measure)];
    const others = figures.filter((pair) => pair !== current).flat();
    return [[NAME, IMAGE, calls, ...figures.flat()], [IMAGE, ...others, calls, ...current]];
  }
  const both = (id) => new Set([own("oldCalls")(id), own("calls")(id)].map(count));
  const calls = {key: "calls", label: "Calls", width: 170, value: own("calls"),
                 cell: (id) => element("td", "", [...both(id)].join(" \u2192 "))};
  const width = Math.max(roomFor("both", 18), 90);
  const sides = [plain("old", "Own, old", width, own("old")),
                 plain("new", "Own, new", width, own("instructions"))];
  const changes = [changeColumn("change", "Own change", own),
                   changeColumn("inclusive", "Incl. change", total)];
  return [[NAME, IMAGE, calls, ...sides, ...changes], [IMAGE, ...sides, calls, changes[1]]];
}

// Those that leave the names room to be read, and the one to sort by.
export function columnsFor(pixels) {
  let [columns, spare] = allColumns();
  const keyed = (key) => columns.find((column) => column.key === key);
  const sorted = keyed(view.sort) ?? keyed(view.sort.split("-")[0]) ?? keyed("own") ?? NAME;
  for (const column of spare.filter((column) => column !== sorted)) {
    if (columns.reduce((sum, {width}) => sum + width, NAME_ROOM) > pixels)
      columns = columns.filter((other) => other !== column);
  }
  return {columns, sorted, nameWidth: columns.reduce((left, {width}) => left - width, pixels)};
}
