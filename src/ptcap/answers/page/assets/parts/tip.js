// The card that gives the figures of what the pointer or the keyboard is on.
import {$, element} from "../dom.js";
import {amount, change, count, NOUNS, percent} from "../format.js";
import {data, functions, isDiff} from "../model/data.js";
import {shown} from "../model/shown.js";
import {view} from "../model/state.js";

const MARGIN = 8, DISTANCE = 14; // pixels
const LONGEST_NAME = 240;

export function showTip(name, facts, {x, y}) {
  const tip = $("tip");
  const rows = facts.flatMap(([term, text]) => [element("dt", "", term), element("dd", "", text)]);
  tip.replaceChildren(element("div", "name", name), element("dl", "", ...rows));
  tip.hidden = false;
  const {offsetWidth: width, offsetHeight: height} = tip;
  const top = y + DISTANCE + height > innerHeight ? y - DISTANCE - height - MARGIN : y + DISTANCE;
  const room = document.documentElement.clientWidth - width - MARGIN;
  tip.style.left = `${Math.max(MARGIN, Math.min(x + DISTANCE, room))}px`;
  tip.style.top = `${Math.max(MARGIN, top)}px`;
}

export function hideTip() {
  $("tip").hidden = true;
}

export function below(item) {
  const {left, bottom} = item.getBoundingClientRect();
  return {x: left, y: bottom - MARGIN};
}

// `describe` gives the name and the facts of the element under the pointer, or nothing.
export function addTips(owner, describe) {
  owner.addEventListener("mousemove", (event) => {
    const found = describe(event.target);
    if (found) showTip(...found, event);
    else hideTip();
  });
  for (const kind of ["mouseleave", "click", "blur", "wheel"])
    owner.addEventListener(kind, hideTip, {passive: true});
}

// For entry `index` of a tree or of sums, which is of the function `id`, as shares of `node`.
export function figuresOf(id, {own, total}, index, node) {
  const facts = [], of = node === view.zoom ? "" : " of all";
  if (isDiff) {
    facts.push(["Inclusive", change(total.old[index], total.instructions[index])],
               ["Own", change(own.old[index], own.instructions[index])]);
  }
  for (const measure of isDiff ? [] : data.measures) {
    for (const [word, column] of [["Inclusive", total[measure]], ["Own", own[measure]]]) {
      const share = percent(column[index], shown.tree.total[measure][node]) + of;
      facts.push([`${word} ${NOUNS[measure]}`, `${amount(measure, column[index])} (${share})`]);
    }
  }
  const calls = own.calls[index];
  if (id) facts.push(["Calls", isDiff ? change(own.oldCalls[index], calls) : count(calls)]);
  const {name, full, image, kind} = functions[id];
  if (image) facts.push([kind === "python" ? "File" : "Image", image]);
  return [full.length > LONGEST_NAME ? name : full, facts];
}
