// How many calls took how much. Heights are logarithmic, so that one slow call in a million shows.
import {$, element, fill, makeList, option} from "../dom.js";
import {amount, isTime, NOUNS, percent, plural} from "../format.js";
import {data} from "../model/data.js";
import {view} from "../model/state.js";
import {addTips, below, showTip} from "./tip.js";

const TICKS = 5;

function describe([, calls, least, most], bins) {
  const range = [...new Set([least, most].map((value) => amount(view.measure, value)))];
  const all = bins.reduce((sum, bin) => sum + bin[1], 0);
  const unit = isTime(view.measure) ? "" : " instructions";
  return [range.join(" to ") + unit, [[plural(calls, "call"), percent(calls, all)]]];
}

function barOf(bin, bins, tallest) {
  const bar = Object.assign(option(), {className: "bin", bin, tip: bin[1] && describe(bin, bins)});
  bar.style.setProperty("--height", `${100 * Math.log(1 + bin[1]) / Math.log(1 + tallest)}%`);
  bar.setAttribute("aria-label", bar.tip ? `${bar.tip[0]}: ${bar.tip[1][0][0]}` : "no calls");
  return bar;
}

function axisOf(bins, isLogarithmic) {
  const step = Math.ceil(bins.length / TICKS), ticks = element("div", "ticks");
  for (let index = 0; index <= bins.length - step; index += step) {
    const tick = ticks.appendChild(element("span", "", amount(view.measure, bins[index][0])));
    tick.style.left = `${100 * index / bins.length}%`;
  }
  const scales = isLogarithmic ? "Both axes are logarithmic." : "Heights are logarithmic.";
  return [ticks, `Calls by their ${NOUNS[view.measure]}. ${scales}`];
}

const figureOf = ([name, value]) => element("span", "", element("span", "faint", `${name} `),
                                            element("b", "", amount(view.measure, value)));

// The bar that holds the `chosen` call stands out.
export function drawHistogram(chosen) {
  const histogram = data.histograms[view.measure];
  $("histogram").parentElement.hidden = !histogram;
  if (!histogram) return;
  const {bins, figures, isLogarithmic} = histogram;
  const tallest = Math.max(...bins.map((bin) => bin[1]));
  fill($("percentiles"), Object.entries(figures).map(figureOf));
  fill($("histogram"), bins.map((bin) => barOf(bin, bins, tallest)));
  fill($("axis"), axisOf(bins, isLogarithmic));
  for (const bar of $("histogram").children) bar.classList.toggle("chosen", holds(bar, chosen));
}

const holds = ({bin: [, , least, most]}, call) =>
    Boolean(call) && !call.isCutShort && least <= call[view.measure] && call[view.measure] <= most;

// `choose` gets the first listed call that lies in a bar which is clicked.
export function onBars(choose) {
  const bars = $("histogram");
  makeList(bars, bars, (index) => {
    const call = data.calls.find((call) => holds(bars.children[index], call));
    if (call) choose(call);
  }, (bar) => bar.tip && showTip(...bar.tip, below(bar)));
  addTips(bars, (bar) => bar.tip);
}
