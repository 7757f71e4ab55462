site_name: curvext
site_description: Per-sample gradients and curvature from one backward pass, for any PyTorch model
exclude_docs: |
  *.py
  __pycache__/

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections, navigation.footer]

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - admonition
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            merge_init_into_class: true
            inherited_members: true
            members_order: source
            filters: ["!^_", "^__(init|matmul)__$"]

nav:
  - Start: index.md
  - Get per-sample quantities:
      - Extensions: extensions.md
      - Saying what a sample is: samples.md
      - Whole data sets: datasets.md
      - "Example: a text classifier": examples/text.md
      - Moving from BackPACK: backpack.md
  - Train privately:
      - Private training: privacy.md
      - Fine-tuning with TRL: trl.md
      - Adam under noise: adam.md
      - "Example: a classifier": examples/privacy.md
      - "Example: LoRA": examples/private_lora.md
  - Find influential data:
      - Influence scores: influence.md
      - A stored index: attribution.md
      - "Example: flipped labels": examples/influence.md
      - "Example: tracing a sentence": examples/attribution.md
  - Watch a training run: monitor.md
  - Use curvature:
      - Natural gradients: optimizer.md
      - Kronecker algebra: kronecker.md
      - Operators and spectra: operators.md
      - "Example: Laplace approximation": examples/laplace.md
      - "Example: Hessian spectrum": examples/spectrum.md
      - "Example: physics-informed net": examples/pinn.md
      - "Example: variational Monte Carlo": examples/vmc.md
  - Go faster and larger:
      - Compiled steps: compile.md
      - Several processes: distributed.md
      - Benchmarks: benchmarks.md
  - Check a model:
      - What is supported: support.md
      - Checking results and derivatives: checks.md
  - Extend curvext:
      - Your own extension: custom.md
      - Writing a rule: rules.md
      - How the engine works: engine.md
      - Contributing: contributing.md
  - API: api.md
