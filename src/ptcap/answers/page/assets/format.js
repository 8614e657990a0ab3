// Figures as text.
import {element} from "./dom.js";

const NUMBERS = new Intl.NumberFormat("en-US", {maximumFractionDigits: 0});

export const count = (number) => NUMBERS.format(number);
export const plural = (number, noun) =>
    `${count(number)} ${noun}${number === 1 ? "" : noun.endsWith("s") ? "es" : "s"}`;
export const signed = (number) => `${number > 0 ? "+" : ""}${count(number)}`;
export const baseName = (path) => path.slice(path.lastIndexOf("/") + 1) || path;
export const joined = (parts) => parts.filter(Boolean).join(" \u00b7 ");

export function percent(part, whole) {
  const share = 100 * part / (whole || 1);
  return share > 0 && share < 0.05 ? "<0.1%" : `${share.toFixed(1)}%`;
}

export function duration(nanoseconds) {
  for (const [scale, unit] of [[1e9, "s"], [1e6, "ms"], [1e3, "\u00b5s"]]) {
    if (nanoseconds >= scale) return `${(nanoseconds / scale).toFixed(2)} ${unit}`;
  }
  return `${Math.floor(nanoseconds)} ns`;
}

export const NOUNS = {instructions: "instructions", time: "time", waited: "waiting",
                      old: "old instructions", both: "instructions of both"};

export const isTime = (measure) => measure === "time" || measure === "waited";
export const amount = (measure, value) => isTime(measure) ? duration(value) : count(value);

function growth(before, after) {
  if (before === after) return "no change";
  const ratio = before ? `${after > before ? "+" : ""}${(100 * (after / before - 1)).toFixed(2)}%`
                       : "new";
  return `${signed(after - before)} (${ratio})`;
}

export const change = (before, after) =>
    `${count(before)} \u2192 ${count(after)}, ${growth(before, after)}`;

export const changeClass = (difference) => difference > 0 ? "grew" : difference < 0 ? "shrank" : "";

// A figure with its percentage, over a bar.
export function shareCell(tag, measure, value, whole) {
  const cell = element(tag, "share", amount(measure, value),
                       element("small", "", percent(value, whole)));
  cell.style.setProperty("--share", `${100 * value / (whole || 1)}%`);
  return cell;
}
