// A crash, a failure or lost trace: what it was, where, and the stack, which leads into the graph.
import {$, element, fill, makeList, option} from "../dom.js";
import {baseName, joined, plural} from "../format.js";
import {data, functions} from "../model/data.js";
import {reshape, shown} from "../model/shown.js";
import {findPath} from "../model/tree.js";
import {reveal} from "./graph.js";
import {showLine} from "./source.js";

const RUNTIME = /^(libc|libpthread|libstdc\+\+|libgcc_s|ld)[.-]|^$|^\[/;

const sourceOf = ({file, line}) => file ? `${baseName(file)}:${line}` : "";
const placeOf = (frame) =>
    element("span", "name", `${functions[frame.function].brief} ${sourceOf(frame)}`.trim());

function rowOf(frame, index, stack) {
  const {name, image} = functions[frame.function];
  const before = stack[index - 1], skipped = before && frame.depth - before.depth - before.times;
  const note = joined([frame.times > 1 && plural(frame.times, "time"),
                       skipped && `after ${plural(skipped, "frame")} left out`]);
  return option(element("span", "faint", `#${frame.depth}`), element("span", "name", name),
                element("span", "place", sourceOf(frame)),
                element("span", "image", `${image} ${frame.address} `, element("b", "", note)));
}

function show(stack, index) {
  const frame = stack[index], path = stack.slice(index).map((outer) => outer.function).reverse();
  if (functions[frame.function].kind === "inline" && data.hasInline) reshape({inline: true});
  reveal(findPath(shown.tree, path), {selected: frame.function});
  showLine(frame.file, frame.line);
}

function alertOf({title, isLoss, thread, stack = [], notes = []}, index) {
  const kind = isLoss ? "alert" : "alert fatal";
  const remarks = notes.map((note) => element("p", "", note));
  if (!stack.length)
    return element("div", kind, element("p", "", element("b", "", title)), ...remarks);
  const own = stack.find((frame) => !RUNTIME.test(functions[frame.function].image)) ?? stack[0];
  const under = own === stack[0] ? [] : [" under ", placeOf(own)];
  const summary = element("summary", "", element("b", "", title), " \u00b7 in ", placeOf(stack[0]),
                          ...under, `, thread ${thread}`);
  const list = Object.assign(element("div", "list", ...stack.map(rowOf)), {tabIndex: 0});
  list.setAttribute("role", "listbox");
  list.setAttribute("aria-label", "The stack, innermost first");
  makeList(list, list, (frame) => show(stack, frame));
  return Object.assign(element("details", kind, summary, ...remarks, list), {open: !index});
}

fill($("alerts"), (data.alerts ?? []).map(alertOf));
fill($("missing"), data.missing.map((line) => element("li", "", line)));
