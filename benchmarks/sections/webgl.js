// Times `modules` and TensorFlow.js in turns, on inputs that are already textures.
// `shape`, `axis` and `rounds` come from webgl.py.
const size = shape.reduce((a, b) => a * b);
const channels = shape.at(axis);
const filled = (n, low, spread) => Float32Array.from({ length: n }, () => low + spread * Math.random());
const inputs = { x: filled(size, 998, 4), mean: filled(channels, 999.5, 1) };
for (const name of ["var", "weight", "bias"]) inputs[name] = filled(channels, 0.5, 1);

function error(y) {
  const inner = axis === -1 ? 1 : size / shape[0] / channels;
  let largest = 0;
  for (let i = 0; i < size; i++) {
    const c = Math.floor(i / inner) % channels;
    const z = ((inputs.x[i] - inputs.mean[c]) / Math.sqrt(inputs.var[c] + 1e-5)) * inputs.weight[c];
    largest = Math.max(largest, Math.abs(y[i] - Math.max(z + inputs.bias[c], 0)));
  }
  return largest;
}

const contenders = {};
const errors = {};
for (const [name, { create }] of Object.entries(modules)) {
  const norm = create(new OffscreenCanvas(1, 1).getContext("webgl2"));
  errors[name] = error(norm.run(inputs));
  contenders[name] = { gl: norm.gl, draw: norm.draw };
}
if (globalThis.tf) {
  tf.env().set("SOFTWARE_WEBGL_ENABLED", true);
  tf.env().set("WEBGL_CPU_FORWARD", false);
  tf.setBackend("webgl");
  const along = axis === -1 ? [channels] : [1, channels, 1, 1];
  const t = Object.fromEntries(
    Object.entries(inputs).map(([name, values]) => [name, tf.tensor(values, name === "x" ? shape : along)]),
  );
  const layer = () => tf.tidy(() => tf.relu(tf.batchNorm(t.x, t.mean, t.var, t.bias, t.weight, 1e-5)));
  errors.tfjs = error(layer().dataSync());
  contenders.tfjs = { gl: tf.backend().gpgpu.gl, draw: () => layer().dispose() };
}

function turn({ gl, draw }, calls) {
  // Reading a texel waits for every draw before it.
  const wait = () => gl.readPixels(0, 0, 1, 1, gl.RGBA, gl.FLOAT, new Float32Array(4));
  draw();
  wait();
  const start = performance.now();
  for (let i = 0; i < calls; i++) draw();
  wait();
  if (gl.getError()) throw new Error("a draw or a read failed");
  return (performance.now() - start) / 1000 / calls;
}

const seconds = Object.fromEntries(Object.keys(contenders).map((name) => [name, []]));
for (let round = 0; round < rounds; round++) {
  for (const name in contenders) seconds[name].push(turn(contenders[name], 4));
}
const { gl } = contenders.bnorm;
const renderer = gl.getParameter(gl.getExtension("WEBGL_debug_renderer_info").UNMASKED_RENDERER_WEBGL);
report({ seconds, errors, renderer, tfjs: globalThis.tf?.version_core });
