// Saves a model of TensorFlow.js's into the current folder, and prints what its norms make of ones.
const fs = require("fs");
const tf = require("@tensorflow/tfjs-core");
const { sequential, layers } = require("@tensorflow/tfjs-layers");
require("@tensorflow/tfjs-backend-cpu");

// So small that most arrays straddle several shards.
const SHARD_BYTES = 10;

const norms = [
  layers.batchNormalization({ name: "a", inputShape: [3], epsilon: 0.25, momentum: 0.5 }),
  layers.batchNormalization({ name: "b", scale: false }),
];
const inner = sequential({ name: "inner", layers: [layers.dense({ units: 5, inputShape: [3] }), norms[1]] });
const model = sequential({ layers: [norms[0], inner] });
model.setWeights(model.getWeights().map((w, seed) => tf.randomUniform(w.shape, 0.5, 2, "float32", seed)));

model.save(tf.io.withSaveHandler(async ({ modelTopology, weightSpecs, weightData }) => {
  const bytes = Buffer.from(tf.io.CompositeArrayBuffer.join(weightData));
  const paths = [];
  for (let at = 0; at < bytes.length; at += SHARD_BYTES) {
    paths.push(`shard${at}.bin`);
    fs.writeFileSync(paths.at(-1), bytes.subarray(at, at + SHARD_BYTES));
  }
  fs.writeFileSync("model.json", JSON.stringify({ modelTopology, weightsManifest: [{ paths, weights: weightSpecs }] }));
  console.log(JSON.stringify(norms.map((norm) => norm.apply(tf.ones([1, norm.movingMean.shape[0]])).arraySync())));
}));
