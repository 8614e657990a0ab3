// One call tree, merged from those of a forest. Nodes are numbers, in depth-first order, so the
// subtree of `node` is all from it up to `end[node]`. Nothing recurses: a tree may be very deep.
import {data, functions} from "./data.js";

const HIDDEN = 1, FOLDED = 2;

// Where each node of the forest goes, or -1. With `focus`, only what ran within that function.
function merge(forest, {parts, hidesInline, fold, focus}) {
  const {up, callee, starts, size} = forest;
  const parent = new Int32Array(size + 1), called = new Int32Array(size + 1);
  const homes = new Int32Array(size).fill(-1), roles = new Uint8Array(size);
  const isHidden = Uint8Array.from(functions, ({kind}) => hidesInline && kind === "inline");
  const bits = 32 - Math.clz32(1.5 * size | 1), hashed = 1 << bits;
  const slots = new Int32Array(hashed + size + 1);
  let length = 1;
  for (const part of parts ?? starts.keys()) {
    const start = starts[part], end = starts[part + 1] ?? size;
    if (focus < 0) homes[start] = 0;
    for (let node = start + 1; node < end; node++) {
      const own = callee[node];
      let home = homes[node - up[node]];
      if (home < 0 && own !== focus) continue;
      home = Math.max(home, 0);
      if (isHidden[own] || (fold && called[home] === own)) {
        roles[node] = isHidden[own] ? HIDDEN : FOLDED;
        homes[node] = home;
        continue;
      }
      // Most nodes are first children. Those have slots in order, which is kinder to the cache.
      let slot = hashed + home;
      if (slots[slot] && called[slots[slot]] !== own) {
        slot = Math.imul(Math.imul(home, 0x85ebca6b) ^ own, 0x9e3779b1) >>> 32 - bits;
        while (slots[slot] && (parent[slots[slot]] !== home || called[slots[slot]] !== own))
          slot = (slot + 1) % hashed;
      }
      if (!slots[slot]) {
        parent[length] = home;
        called[length] = own;
        slots[slot] = length++;
      }
      homes[node] = slots[slot];
    }
  }
  return {length, parent, called, homes, roles};
}

function depthFirst({length, parent}) {
  const sizes = new Int32Array(length).fill(1);
  const places = new Int32Array(length), next = new Int32Array(length).fill(1);
  for (let node = length - 1; node > 0; node--) sizes[parent[node]] += sizes[node];
  for (let node = 1; node < length; node++) {
    places[node] = next[parent[node]];
    next[parent[node]] += sizes[node];
    next[node] = places[node] + 1;
  }
  return {sizes, places};
}

// `own` has a node's own figures, and `total` adds its callees'. Of the calls in `own`, `again`
// has those that were folded into their caller.
export function treeOf(forest, options) {
  const merged = merge(forest, options), {length, homes, roles} = merged;
  const {sizes, places} = depthFirst(merged);
  const [parent, callee, end, depth] = [0, 0, 0, 0].map(() => new Int32Array(length));
  const has = new Uint8Array(functions.length);
  for (let node = 0; node < length; node++) {
    const place = places[node];
    parent[place] = places[merged.parent[node]];
    callee[place] = merged.called[node];
    has[callee[place]] = 1;
    end[place] = place + sizes[node];
    depth[place] = node && depth[parent[place]] + 1;
  }
  const own = {}, total = {}, again = {};
  for (const [name, column] of Object.entries(forest.own)) {
    const isCount = !data.measures.includes(name), sums = own[name] = new Float64Array(length);
    if (isCount && options.fold) again[name] = new Float64Array(length);
    for (let node = 0; node < homes.length; node++) {
      if (homes[node] < 0 || (isCount && roles[node] === HIDDEN)) continue;
      sums[places[homes[node]]] += column[node];
      if (isCount && roles[node] === FOLDED) again[name][places[homes[node]]] += column[node];
    }
    if (isCount) continue;
    const inclusive = total[name] = sums.slice();
    for (let node = length - 1; node > 0; node--) inclusive[parent[node]] += inclusive[node];
  }
  return {length, parent, callee, end, depth, has, own, total, again};
}

export function childrenOf({end}, node) {
  const children = [];
  for (let child = node + 1; child < end[node]; child = end[child]) children.push(child);
  return children;
}

// The functions that lead to a node, outermost first.
export function pathOf({parent, callee}, node) {
  const path = [];
  for (; node; node = parent[node]) path.push(callee[node]);
  return path.reverse();
}

// The node nearest to a path that may come from another view, with more frames or fewer.
export function findPath(tree, path) {
  const {callee, end, depth} = tree, weights = tree.total[data.measures[0]];
  let node = 0;
  for (const wanted of path) {
    if (!tree.has[wanted]) continue;
    let best = childrenOf(tree, node).find((child) => callee[child] === wanted);
    if (best === undefined && callee[node] !== wanted) {
      for (let below = node + 1; below < end[node]; below++) {
        if (callee[below] !== wanted) continue;
        const gain = weights[below] - weights[best] || depth[best] - depth[below];
        if (best === undefined || gain > 0) best = below;
      }
    }
    node = best ?? node;
  }
  return node;
}
