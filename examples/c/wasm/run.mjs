// Stream float32 frames through model.wasm. `open` works unchanged in a browser's AudioWorklet.
import { readFileSync, writeFileSync } from "node:fs";

const BLOCK = 128;

function open(bytes, inputs, outputs) {
  const model = new WebAssembly.Instance(new WebAssembly.Module(bytes)).exports;
  model._initialize();
  const sizes = [model.model_state_size(), 4 * BLOCK * inputs, 4 * BLOCK * outputs];
  const [state, x, y] = sizes.map((size) => model.malloc(size));
  const input = new Float32Array(model.memory.buffer, x, BLOCK * inputs);
  const output = new Float32Array(model.memory.buffer, y, BLOCK * outputs);
  model.model_reset(state);
  // Takes up to BLOCK frames. Its answer holds until the next call.
  return (frames) => {
    input.set(frames);
    model.model_process(state, x, y, frames.length / inputs);
    return output.subarray(0, (frames.length / inputs) * outputs);
  };
}

const widths = readFileSync("model.h", "ascii").matchAll(/#define MODEL_(?:IN|OUT)PUTS (\d+)/g);
const [inputs, outputs] = [...widths].map((match) => Number(match[1]));
const advance = open(readFileSync("model.wasm"), inputs, outputs);
const x = new Float32Array(Uint8Array.from(readFileSync(process.argv[2])).buffer);
const y = new Float32Array((x.length / inputs) * outputs);
for (let t = 0; t * inputs < x.length; t += BLOCK) {
  y.set(advance(x.subarray(t * inputs, (t + BLOCK) * inputs)), t * outputs);
}
writeFileSync(process.argv[3], y);
