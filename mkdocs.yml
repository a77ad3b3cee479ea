site_name: bnorm
site_description: "Batch normalization at the speed of memory: fused, exact and reproducible."
site_dir: build/site
theme: readthedocs

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            show_root_heading: true
            show_source: false
            members_order: source
            docstring_options: {warnings: false}

nav:
  - index.md
  - Speed up a model:
      - PyTorch: pytorch.md
      - Recipes: recipes.md
      - JAX and Flax: jax.md
      - Keras: keras.md
      - Regions: regions.md
      - GPUs: gpu.md
  - Change how it trains:
      - Batches of awkward sizes: batches.md
      - Synchronize, mask, freeze, fold: pytorch-tools.md
  - Without a framework:
      - NumPy: numpy.md
      - Files and the command line: files.md
      - In a browser: glsl.md
      - The tape: tape.md
  - Look it up:
      - Symptoms and remedies: symptoms.md
      - API reference: api.md
      - Accuracy and limits: accuracy.md
      - Systems and threads: systems.md
      - Changes: changes.md
      - The tape's format: tape-format.md
      - Architecture: architecture.md
  - Measurements:
      - Method: benchmarks.md
      - Whole models: results.md
      - Layers: results-layers.md
      - Tapes, files, shaders and GPU code: results-other.md
