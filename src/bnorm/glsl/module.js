// Batch normalization on WebGL2, written by `bnorm shader`. It depends on nothing.
//
//     const norm = create(gl);
//     const y = norm.run({ x });  // Flat arrays, in C order.

export const vertex = `@@vertex@@`;

export const fragment = `@@fragment@@`;

export const description = @@description@@;

/** Calls `copy(start in the array, start in the texels, count)` for each run of values. */
function eachRun({ rows, length, components }, copy) {
  const padded = Math.ceil(length / components) * components;
  if (padded === length) return copy(0, 0, rows * length);
  for (let row = 0; row < rows; row++) copy(row * length, row * padded, length);
}

function layoutOfInput(name) {
  if (!Object.hasOwn(description.textures, name)) {
    throw new RangeError(`there is no input ${name}, only ${Object.keys(description.textures).join(", ")}`);
  }
  return description.textures[name];
}

/** A flat array as the texels of `description.textures[name]`. */
export function pack(name, values) {
  const layout = layoutOfInput(name);
  const size = layout.rows * layout.length;
  if (!(Array.isArray(values) || ArrayBuffer.isView(values)) || values.length === undefined) {
    const kind = values?.constructor?.name ?? values;
    throw new TypeError(`${name} is ${kind}, but must be a flat array of ${size} numbers`);
  }
  if (Array.isArray(values) && values.some((value) => typeof value === "object")) {
    throw new TypeError(`${name} holds other things than numbers; flatten a nested array with flat(Infinity)`);
  }
  if (values.length !== size) {
    throw new RangeError(`${name} has ${values.length} values, but [${layout.shape}] takes ${size}`);
  }
  const texels = new Float32Array(layout.width * layout.height * layout.components);
  eachRun(layout, (from, to, count) => {
    for (let i = 0; i < count; i++) texels[to + i] = values[from + i];
  });
  return texels;
}

/** The output as a flat array, from RGBA texels: WebGL reads no others from a float target. */
export function unpack(texels) {
  const layout = description.output;
  if (texels?.length !== layout.width * layout.height * 4) {
    throw new RangeError(`texels has ${texels?.length} values, but the output takes ${layout.width * layout.height * 4}`);
  }
  const values = new Float32Array(layout.rows * layout.length);
  const step = 4 / layout.components;
  eachRun(layout, (to, from, count) => {
    for (let i = 0; i < count; i++) values[to + i] = texels[(from + i) * step];
  });
  return values;
}

const LOST = "the WebGL context was lost; call create again, on a context that is restored or new";

function link(gl) {
  const program = gl.createProgram();
  let log = "";
  for (const [type, source] of [[gl.VERTEX_SHADER, vertex], [gl.FRAGMENT_SHADER, fragment]]) {
    const shader = gl.createShader(type);
    gl.shaderSource(shader, source);
    gl.compileShader(shader);
    log += gl.getShaderInfoLog(shader);
    gl.attachShader(program, shader);
    gl.deleteShader(shader);
  }
  gl.linkProgram(program);
  if (!gl.getProgramParameter(program, gl.LINK_STATUS)) {
    log += gl.getProgramInfoLog(program);
    gl.deleteProgram(program);
    throw new Error(gl.isContextLost() ? LOST : `the shader does not compile: ${log}`);
  }
  return program;
}

// Modules recognize each other's outputs, and share one default context: browsers allow only a few.
const LAYOUT = Symbol.for("bnorm.layout");
const DISPOSED = Symbol.for("bnorm.disposed");
const CONTEXT = Symbol.for("bnorm.context");
const layoutOf = ({ rows, length, components, width }) =>
  `${length % components ? `${rows} rows of ${length}` : rows * length} values, ${components} a texel, width ${width}`;

function sharedContext() {
  if (!globalThis.OffscreenCanvas) throw new Error("there is no OffscreenCanvas here; in a browser, pass create a WebGL2 context");
  if (globalThis[CONTEXT]?.isContextLost() ?? true) globalThis[CONTEXT] = new OffscreenCanvas(1, 1).getContext("webgl2");
  return globalThis[CONTEXT];
}

/**
 * The norm on a WebGL2 context, or on the shared one. Its calls change the context's bindings, viewport,
 * colour mask and pixel storage, and turn off blending, culling and the scissor test.
 */
export function create(gl = sharedContext()) {
  if (!gl?.texStorage2D) throw new Error("this needs a WebGL2 context");
  if (gl.isContextLost()) throw new Error(LOST);
  if (!gl.getExtension("EXT_color_buffer_float")) {
    throw new Error("this device cannot draw floats: it lacks EXT_color_buffer_float");
  }
  const { width, height } = description.output;
  const limit = Math.min(gl.getParameter(gl.MAX_TEXTURE_SIZE), ...gl.getParameter(gl.MAX_VIEWPORT_DIMS));
  if (width > limit) throw new RangeError(`x needs textures of ${width} texels, but the limit is ${limit}`);

  function allocate(layout) {
    const texture = gl.createTexture();
    gl.bindTexture(gl.TEXTURE_2D, texture);
    const format = layout.components === 4 ? gl.RGBA32F : gl.R32F;
    gl.texStorage2D(gl.TEXTURE_2D, 1, format, layout.width, layout.height);
    gl.texParameteri(gl.TEXTURE_2D, gl.TEXTURE_MIN_FILTER, gl.NEAREST);
    gl.texParameteri(gl.TEXTURE_2D, gl.TEXTURE_MAG_FILTER, gl.NEAREST);
    return texture;
  }

  const program = link(gl);
  const triangle = gl.createVertexArray();
  const output = allocate(description.output);
  output[LAYOUT] = layoutOf(description.output);
  const sampler = gl.createSampler();
  gl.samplerParameteri(sampler, gl.TEXTURE_MIN_FILTER, gl.NEAREST);
  gl.samplerParameteri(sampler, gl.TEXTURE_MAG_FILTER, gl.NEAREST);
  const framebuffer = gl.createFramebuffer();
  gl.bindFramebuffer(gl.FRAMEBUFFER, framebuffer);
  gl.framebufferTexture2D(gl.FRAMEBUFFER, gl.COLOR_ATTACHMENT0, gl.TEXTURE_2D, output, 0);
  const names = [...Object.keys(description.textures), ...Object.keys(description.uniforms)];
  const locations = Object.fromEntries(names.map((name) => [name, gl.getUniformLocation(program, name)]));
  const uniforms = { ...description.uniforms };
  const own = {};
  const bound = {};
  let disposed = false;
  let hasDrawn = false;
  // A context that is restored has none of its earlier textures and programs.
  let wasLost = false;
  const noteLoss = () => (wasLost = true);
  gl.canvas.addEventListener("webglcontextlost", noteLoss);

  function checkAlive() {
    if (disposed) throw new Error("this norm has been disposed of");
    if (wasLost || gl.isContextLost()) throw new Error(LOST);
  }

  /** Give inputs by name: flat arrays, or your own textures in the layout of `description`. */
  function set(inputs) {
    checkAlive();
    if (typeof inputs !== "object" || inputs === null || Symbol.iterator in inputs) {
      throw new TypeError("the inputs must be given by name, as in { x }");
    }
    const prepared = Object.entries(inputs).map(([name, value]) => {
      if (!(value instanceof WebGLTexture)) return [name, pack(name, value)];
      const expected = layoutOf(layoutOfInput(name));
      if (value === output) throw new Error(`${name} is this norm's own output, which a draw cannot read`);
      if (!gl.isTexture(value)) throw new Error(`${name} is deleted, or belongs to another context`);
      if ((value[LAYOUT] ?? expected) !== expected) throw new RangeError(`${name} has ${value[LAYOUT]}, but needs ${expected}`);
      return [name, value];
    });
    gl.bindBuffer(gl.PIXEL_UNPACK_BUFFER, null);
    gl.pixelStorei(gl.UNPACK_ALIGNMENT, 4);
    for (const setting of ["FLIP_Y_WEBGL", "PREMULTIPLY_ALPHA_WEBGL", "ROW_LENGTH", "SKIP_ROWS", "SKIP_PIXELS"]) {
      gl.pixelStorei(gl[`UNPACK_${setting}`], 0);
    }
    for (const [name, value] of prepared) {
      const layout = description.textures[name];
      bound[name] = value instanceof WebGLTexture ? value : (own[name] ??= allocate(layout));
      if (bound[name] === value) continue;
      gl.bindTexture(gl.TEXTURE_2D, own[name]);
      const format = layout.components === 4 ? gl.RGBA : gl.RED;
      gl.texSubImage2D(gl.TEXTURE_2D, 0, 0, 0, layout.width, layout.height, format, gl.FLOAT, value);
    }
  }

  /** Normalize into the texture `output`, without waiting for it. */
  function draw() {
    checkAlive();
    gl.useProgram(program);
    Object.keys(description.textures).forEach((name, unit) => {
      if (!bound[name]) throw new Error(`${name} has not been given`);
      if (bound[name][DISPOSED]) throw new Error(`${name} is the output of a norm that has been disposed of`);
      gl.activeTexture(gl.TEXTURE0 + unit);
      gl.bindTexture(gl.TEXTURE_2D, bound[name]);
      gl.bindSampler(unit, sampler);
      gl.uniform1i(locations[name], unit);
    });
    for (const name in description.uniforms) gl.uniform1f(locations[name], uniforms[name]);
    for (const feature of [gl.BLEND, gl.CULL_FACE, gl.SCISSOR_TEST, gl.RASTERIZER_DISCARD]) gl.disable(feature);
    gl.colorMask(true, true, true, true);
    gl.bindFramebuffer(gl.FRAMEBUFFER, framebuffer);
    gl.bindVertexArray(triangle);
    gl.viewport(0, 0, width, height);
    gl.drawArrays(gl.TRIANGLES, 0, 3);
    Object.keys(description.textures).forEach((_, unit) => gl.bindSampler(unit, null));
    hasDrawn = true;
    return output;
  }

  /** Wait for `output`, and return it as a flat array. */
  function read() {
    checkAlive();
    if (!hasDrawn) throw new Error("there is nothing to read before draw or run");
    const texels = new Float32Array(width * height * 4);
    gl.bindFramebuffer(gl.FRAMEBUFFER, framebuffer);
    gl.bindBuffer(gl.PIXEL_PACK_BUFFER, null);
    for (const setting of ["ROW_LENGTH", "SKIP_ROWS", "SKIP_PIXELS"]) gl.pixelStorei(gl[`PACK_${setting}`], 0);
    gl.readPixels(0, 0, width, height, gl.RGBA, gl.FLOAT, texels);
    checkAlive();
    return unpack(texels);
  }

  function run(inputs = {}) {
    set(inputs);
    draw();
    return read();
  }

  function dispose() {
    disposed = output[DISPOSED] = true;
    gl.canvas.removeEventListener("webglcontextlost", noteLoss);
    if (wasLost) return;
    for (const texture of [output, ...Object.values(own)]) gl.deleteTexture(texture);
    gl.deleteSampler(sampler);
    gl.deleteFramebuffer(framebuffer);
    gl.deleteVertexArray(triangle);
    gl.deleteProgram(program);
  }

  set(description.values);
  return { gl, uniforms, output, set, draw, read, run, dispose };
}
