// The types of shader.js, written by `bnorm shader`.

export type InputName = @@inputs@@;
export type UniformName = @@uniforms@@;

/** How a tensor lies in a texture: in `rows` of `length` values, each padded to a whole texel. */
export interface Layout {
  readonly shape: readonly number[];
  readonly rows: number;
  readonly length: number;
  readonly components: 1 | 4;
  readonly width: number;
  readonly height: number;
}

/** Flat arrays in C order, or textures in the layout of `description`. */
export type Inputs = { readonly [name in InputName]?: ArrayLike<number> | WebGLTexture };

export interface Norm {
  readonly gl: WebGL2RenderingContext;
  readonly uniforms: Record<UniformName, number>;
  readonly output: WebGLTexture;
  /** Give inputs by name. They stay until they are given again. */
  set(inputs: Inputs): void;
  /** Normalize into `output`, without waiting for it. */
  draw(): WebGLTexture;
  /** Wait for `output`, and return it as a flat array. */
  read(): Float32Array;
  /** `set`, `draw` and `read`. */
  run(inputs?: Inputs): Float32Array;
  dispose(): void;
}

export const vertex: string;
export const fragment: string;
export const description: {
  readonly title: string;
  readonly uniforms: Readonly<Record<UniformName, number>>;
  readonly textures: Readonly<Record<InputName, Layout>>;
  readonly output: Layout;
  /** The layer's own values. Those that are not finite are spelled out, as "NaN" is. */
  readonly values: { readonly [name in InputName]?: readonly (number | string)[] };
};

/** A flat array as the texels of `description.textures[name]`. */
export function pack(name: InputName, values: ArrayLike<number>): Float32Array;
/** The output as a flat array, from RGBA texels. */
export function unpack(texels: ArrayLike<number>): Float32Array;
/** The norm on a WebGL2 context, or on the one that all such modules share. */
export function create(gl?: WebGL2RenderingContext | null): Norm;
