// The slowest calls with their causes. The graph and the table are of the one that is chosen.
import {$, element, fill, makeList} from "../dom.js";
import {amount, count} from "../format.js";
import {data, functions} from "../model/data.js";
import {setView, view, watch} from "../model/state.js";
import {drawHistogram, onBars} from "./histogram.js";

const HEADINGS = {instructions: "Instructions", waited: "Waited", time: "Time"};

const chosen = () => data.calls.find((call) => String(call.tree) === view.parts);
const choose = (call, measure = view.measure) =>
    setView({parts: String(call?.tree ?? 0), zoom: 0, focus: -1, measure});

function causeOf({cause, causeOf}) {
  if (cause.length) return cause.map((id) => functions[id].brief).join(" > ");
  if (!causeOf) return "(nothing unusual)";
  return causeOf === "waited" ? "(its own system calls)" : "(its own code)";
}

const nameOf = (call) =>
    `${call.number ? count(call.number) : "found running"}${call.isCutShort ? ", cut short" : ""}`;

export const chosenCall = () => !chosen() ? "all calls"
    : `call ${nameOf(chosen())}${data.areCallsFolded ? ", with its recursion folded" : ""}`;

function draw() {
  const has = (key) => new Set(data.calls.map((call) => call[key])).size > 1;
  const columns = [
    ["Call", "", nameOf],
    ...has("thread") ? [["Thread", "", (call) => call.thread]] : [],
    ...data.measures.map((measure) => [HEADINGS[measure], "", (call) =>
        call[measure] || measure === "instructions" ? amount(measure, call[measure]) : "-"]),
    ["Because of", "name", causeOf],
    ...data.calls.some((call) => call.values) ? [["Values", "name", (call) => call.values]] : [],
  ];
  const table = $("calls"), rows = table.tBodies[0];
  fill(table.tHead.rows[0], columns.map(([label, kind]) => element("th", kind, label)));
  const all = element("tr", "", element("td", "", "all"),
                      Object.assign(element("td"), {colSpan: columns.length - 1}));
  fill(rows, [all, ...data.calls.map((call) => element(
      "tr", "", ...columns.map(([, kind, text]) => element("td", kind, text(call)))))]);
  makeList(table, rows, (index) => {
    const call = data.calls[index - 1];
    choose(call, call?.causeOf ?? view.measure);
  });
  onBars(choose);
  watch(["parts", "measure"], () => {
    const at = data.calls.indexOf(chosen()) + 1;
    [...rows.children].forEach((row, index) => row.setAttribute("aria-selected", index === at));
    drawHistogram(chosen());
  });
  $("distribution").hidden = false;
}

if (data.calls) draw();
