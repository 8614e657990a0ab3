// A function's source lines, each with the instructions that ran there.
import {$, element, fill} from "../dom.js";
import {baseName, shareCell} from "../format.js";
import {data, functions, unpack} from "../model/data.js";

const CONTEXT = 2; // lines

const lines = data.lines && JSON.parse(new TextDecoder().decode(await unpack(data.lines)));
const faults = data.alerts?.filter((alert) => !alert.isLoss).map((alert) => alert.stack?.[0]) ?? [];

function fileOf([file, counts], whole) {
  const [path, texts] = lines.files[file], isQuoted = typeof texts !== "string";
  const numbers = new Set(Object.keys(counts).map(Number));
  for (const number of isQuoted ? [...numbers] : []) {
    for (let near = number - CONTEXT; near <= number + CONTEXT; near++)
      if (near in texts) numbers.add(near);
  }
  const about = isQuoted ? "instructions in all its calls, inlined code included"
                         : `instructions in all its calls \u00b7 no text: ${texts}`;
  const heading = element("div", "file", element("b", "", baseName(path)), ` \u00b7 ${about}`);
  const origin = isQuoted ? `${path}, as it was when this page was made` : path;
  const section = element("section", "", heading, element("p", "hint", origin));
  for (const number of [...numbers].sort((a, b) => a - b)) {
    const figure = number in counts ? shareCell("span", "instructions", counts[number], whole)
                                    : element("span", "share");
    const line = element("div", "line", figure, element("span", "number", number),
                         element("span", "text", isQuoted ? texts[number] : ""));
    line.classList.toggle("after-gap", isQuoted && !numbers.has(number - 1));
    line.classList.toggle("fault", faults.some((at) => at?.file === path && at.line === number));
    section.append(Object.assign(line, {path, number, weight: counts[number] ?? 0}));
  }
  return section;
}

function whyNone({kind, path, image}) {
  if (kind === "python") return `A trace has no lines for Python code. This is in ${path}.`;
  return `There are no source lines for this in ${image}. Build it with -g, or add debug files ` +
      "with `ptcap debug-files`.";
}

function scrollTo(line) {
  if (line) $("source").scrollTop = line.offsetTop - $("source").clientHeight / 2;
}

export function showLine(path, number) {
  const all = [...$("source").querySelectorAll(".line")];
  scrollTo(all.find((line) => line.path === path && line.number === number));
}

export function drawSource(id) {
  $("source").hidden = !lines || !functions[id].path;
  if ($("source").hidden) return;
  const files = lines.functions[id];
  if (!files) return fill($("source"), [element("p", "hint", whyNone(functions[id]))]);
  const whole = files.flatMap(([, counts]) => Object.values(counts)).reduce((a, b) => a + b);
  fill($("source"), files.map((file) => fileOf(file, whole)));
  const all = [...$("source").querySelectorAll(".line")];
  const hottest = all.reduce((best, line) => line.weight > best.weight ? line : best);
  hottest.classList.add("hottest");
  scrollTo(hottest);
}
