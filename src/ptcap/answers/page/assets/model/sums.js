// Figures by function, within one subtree. A call within another of its kind counts only once.
import {data, functions} from "./data.js";

const zeroed = (columns) => Object.fromEntries(
    Object.keys(columns).map((name) => [name, new Float64Array(functions.length)]));

export function sumsWithin(tree, root) {
  const {callee, end} = tree, first = Math.max(root, 1), last = end[root];
  const own = zeroed(tree.own), total = zeroed(tree.total);
  const until = new Int32Array(functions.length), outermost = new Uint8Array(last - first);
  for (let node = first; node < last; node++) {
    if (node < until[callee[node]]) continue;
    until[callee[node]] = end[node];
    outermost[node - first] = 1;
  }
  for (const name in own) {
    const sums = own[name], column = tree.own[name];
    for (let node = first; node < last; node++) sums[callee[node]] += column[node];
  }
  for (const name in total) {
    const sums = total[name], column = tree.total[name];
    for (let node = first; node < last; node++)
      if (outermost[node - first]) sums[callee[node]] += column[node];
  }
  return {listed: [...functions.keys()].filter((id) => until[id]), own, total};
}

// The same, from figures that ptcap worked out.
export function sumsGiven(tree, entries) {
  const sums = {listed: entries.map((entry) => entry.function), own: zeroed(tree.own),
                total: zeroed(tree.total)};
  for (const entry of entries) {
    for (const kind of ["own", "total"]) {
      const figures = {both: entry[kind].old + entry[kind].instructions, ...entry[kind]};
      for (const name in sums[kind]) sums[kind][name][entry.function] = figures[name];
    }
  }
  return sums;
}

// Who called a function and whom it called: for each, the calls and their inclusive figures.
export function neighbours(tree, root, id) {
  const {callee, parent, end} = tree, callers = new Map(), callees = new Map();
  const counts = Object.keys(tree.own).filter((name) => !data.measures.includes(name));
  const edgeOf = (edges, other) => {
    if (!edges.has(other)) {
      const figures = Object.fromEntries(Object.keys(tree.own).map((name) => [name, 0]));
      edges.set(other, {other, until: 0, ...figures});
    }
    return edges.get(other);
  };
  const add = (edge, node) => {
    for (const name of counts) edge[name] += tree.own[name][node] - (tree.again[name]?.[node] ?? 0);
    if (node < edge.until) return;
    edge.until = end[node];
    for (const name of data.measures) edge[name] += tree.total[name][node];
  };
  for (let node = Math.max(root, 1); node < end[root]; node++) {
    if (node > root && callee[parent[node]] === id) add(edgeOf(callees, callee[node]), node);
    if (callee[node] !== id) continue;
    if (parent[node]) add(edgeOf(callers, callee[parent[node]]), node);
    for (const name in tree.again) {
      for (const edges of tree.again[name][node] ? [callers, callees] : []) {
        edgeOf(edges, id)[name] += tree.again[name][node];
        edgeOf(edges, id).isFolded = true;
      }
    }
  }
  return {callers: [...callers.values()], callees: [...callees.values()]};
}

// `held` is how much of each node lies in the `wanted` functions, and `holds` whether any does.
export function marksOf(tree, wanted, measure) {
  const {callee, parent, end, length} = tree, weights = tree.total[measure];
  const held = new Float64Array(length), holds = new Uint8Array(length), outermost = [];
  for (let node = length - 1; node > 0; node--) {
    if (wanted[callee[node]]) {
      held[node] = weights[node];
      holds[node] = 1;
    }
    if (!holds[node]) continue;
    held[parent[node]] += held[node];
    holds[parent[node]] = 1;
  }
  for (let node = 1; node < length;) {
    if (wanted[callee[node]]) outermost.push(node);
    node = wanted[callee[node]] || !holds[node] ? end[node] : node + 1;
  }
  return {wanted, held, holds, outermost};
}
