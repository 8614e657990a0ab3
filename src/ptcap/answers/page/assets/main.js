// The heading and the switches. Each part that is imported here draws itself.
import {$, fill} from "./dom.js";
import {change, count, joined, NOUNS, plural} from "./format.js";
import {data, forests, isDiff} from "./model/data.js";
import {reshape} from "./model/shown.js";
import {setView, view, watch} from "./model/state.js";
import {} from "./parts/alerts.js";
import {} from "./parts/panel.js";
import {} from "./parts/scope.js";
import {} from "./parts/search.js";
import {} from "./parts/table.js";
import {hideTip} from "./parts/tip.js";

const sumOf = (name) => forests.native.own[name].reduce((a, b) => a + b, 0);

function totals() {
  if (data.calls) return [data.unlisted && `the list leaves out ${count(data.unlisted)}`];
  if (!isDiff) return [plural(sumOf("instructions"), "instruction")];
  return [`instructions ${change(sumOf("old"), sumOf("instructions"))}`,
          data.systemCalls && `system calls ${change(...data.systemCalls)}`];
}

document.title = `${data.title} - ptcap ${data.kind}`;
$("title").textContent = data.title;
$("summary").textContent = joined([...totals(), ...data.facts]);

const switches = {python: "python" in forests, inline: data.hasInline, fold: true};
for (const [key, isOffered] of Object.entries(switches)) {
  $(key).parentElement.hidden = !isOffered;
  $(key).onchange = () => reshape({[key]: $(key).checked});
  watch([key], () => $(key).checked = view[key]);
}

const widths = isDiff ? {both: "old and new", instructions: "new", old: "old"} : NOUNS;
fill($("measure"), data.measures.map(
    (value) => new Option(`${data.calls ? "By" : "Width:"} ${widths[value]}`, value)));
$("measure").hidden = data.measures.length < 2;
$("measure").onchange = () => setView({measure: $("measure").value});
watch(["measure"], () => $("measure").value = view.measure);

document.addEventListener("keydown", (event) => {
  if (event.key !== "Escape") return;
  event.preventDefault();
  hideTip();
  setView(view.query ? {query: ""} : {zoom: 0, focus: -1, selected: -1});
});
document.body.setAttribute("aria-busy", false);
