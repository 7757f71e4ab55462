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
  - One backward pass:
      - Extensions: extensions.md
      - What is supported: support.md
      - Writing a rule: rules.md
      - Moving from BackPACK: backpack.md
  - Beyond one pass:
      - Whole data sets: datasets.md
      - Several processes: distributed.md
      - Operators and spectra: operators.md
      - Kronecker algebra: kronecker.md
      - K-FAC optimizer: optimizer.md
      - Checking derivatives: checks.md
  - Examples:
      - Flipped labels: examples/influence.md
      - A pretrained text classifier: examples/text.md
      - Private training: examples/privacy.md
      - Laplace approximation: examples/laplace.md
      - Hessian spectrum: examples/spectrum.md
      - Physics-informed net: examples/pinn.md
      - Variational Monte Carlo: examples/vmc.md
  - Reference:
      - API: api.md
      - Benchmarks: benchmarks.md
      - How the engine works: engine.md
      - Contributing: contributing.md
