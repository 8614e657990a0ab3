// Runs the WebAssembly build of Perfetto's trace processor, as its web page would.
// Usage: node trace_processor.js FOLDER < requests > replies, both TraceProcessorRpcStream.
const fs = require("fs");
const path = require("path");
const vm = require("vm");

const folder = process.argv[2];
const read = (name) => fs.readFileSync(path.join(folder, path.basename(name)));

class XMLHttpRequest {
  open(method, url) {
    this.response = new Uint8Array(read(url)).buffer;
  }
  send() {}
}

const worker = {
  XMLHttpRequest,
  WorkerGlobalScope: class {},
  location: { href: "file:///engine_bundle.js" },
  console: { log: console.error, warn: console.error, error: console.error },
  ...{ TextDecoder, TextEncoder, Uint8Array, performance, setTimeout, clearTimeout, crypto },
};
worker.self = worker;
vm.runInNewContext(read("engine_bundle.js").toString(), worker);

const port = { postMessage: (reply) => process.stdout.write(reply) };
worker.onmessage({ data: port });
setImmediate(() => port.onmessage({ data: new Uint8Array(fs.readFileSync(0)) }));
