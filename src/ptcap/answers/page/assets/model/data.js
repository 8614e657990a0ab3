// What ptcap wrote into the page, unpacked.
import {$} from "../dom.js";
import {baseName} from "../format.js";

export const text = $("data").textContent;
export const data = JSON.parse(text);
export const isDiff = data.kind === "diff";

export const functions = data.functions.map(([image, kind, name, brief = name, full = name]) => {
  const path = data.images[image];
  return {name, brief, full, kind, path, image: baseName(path)};
});

export async function unpack(packed) {
  const letters = atob(packed), bytes = new Uint8Array(letters.length);
  for (let index = 0; index < bytes.length; index++) bytes[index] = letters.charCodeAt(index);
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"));
  return new Uint8Array(await new Response(stream).arrayBuffer());
}

async function columnOf(planes, size, Type, scale = 1) {
  const column = new Type(size);
  for (const plane of await Promise.all(planes.map(unpack))) {
    for (let node = 0; node < size; node++) column[node] += plane[node] * scale;
    scale *= 256;
  }
  return column;
}

// Trees one after another. `up` is how far back a node's parent is, or 0 for a root.
async function forestOf({size, columns, leftOut, totals}) {
  const own = {};
  for (const name of ["calls", "oldCalls", ...data.measures].filter((name) => name in columns))
    own[name] = await columnOf(columns[name], size, Float64Array, data.scales?.[name]);
  if (isDiff) own.both = own.old.map((old, node) => old + own.instructions[node]);
  const up = await columnOf(columns.up, size, Int32Array), starts = [];
  for (let node = 0; node < size; node++) if (!up[node]) starts.push(node);
  const callee = await columnOf(columns.function, size, Int32Array);
  return {size, up, callee, own, starts, leftOut, totals};
}

export const forests = {};
for (const name in data.forests) forests[name] = await forestOf(data.forests[name]);
