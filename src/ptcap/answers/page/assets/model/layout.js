// Where the boxes of the graph go: rows by depth, each from left to right.
import {childrenOf} from "./tree.js";

const NARROWEST = 2; // pixels

// A box has a `node`, and `left` and `width` in pixels. Siblings that are too thin to draw share
// one box, which has them as its `rest`.
export function layOut(tree, zoom, measure, pixels) {
  const weights = tree.total[measure], scale = pixels / (weights[zoom] || 1), rows = [];
  for (let node = zoom; ; node = tree.parent[node]) {
    rows.push([{node, left: 0, width: pixels}]);
    if (!node) break;
  }
  rows.reverse();
  for (;;) {
    const row = [];
    for (let {node, left, rest} of rows.at(-1)) {
      if (rest) continue;
      const children = childrenOf(tree, node).sort((a, b) => weights[b] - weights[a]);
      const thin = children.filter((child) => weights[child] * scale < NARROWEST);
      for (const child of children.slice(0, children.length - thin.length)) {
        row.push({node: child, left, width: weights[child] * scale});
        left += weights[child] * scale;
      }
      const width = thin.reduce((sum, child) => sum + weights[child] * scale, 0);
      if (width >= NARROWEST) row.push({node: thin[0], left, width, rest: thin});
    }
    if (!row.length) return rows;
    rows.push(row);
  }
}
