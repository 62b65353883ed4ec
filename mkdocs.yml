site_name: jaxq
site_description: FP8 and FP4 for JAX, with a bridge to PyTorch
site_dir: build/site
strict: true
use_directory_urls: false  # So that the site also opens from disk.
hooks: [docs/site/layout.py]
watch: [README.md, CHANGELOG.md, CONTRIBUTING.md, jaxq, torch_bridge]
validation: {omitted_files: warn, absolute_links: warn, unrecognized_links: warn, anchors: warn}

theme:
  name: material
  font: false  # Its fonts would come from another host.
  features: [content.code.copy, navigation.footer, navigation.sections, navigation.tabs, toc.follow]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default, primary: blue grey}
    - {media: "(prefers-color-scheme: dark)", scheme: slate, primary: blue grey}
extra_css: [docs/site/style.css]

markdown_extensions:
  - admonition
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_style: google
            docstring_section_style: list
            docstring_options: {warn_missing_types: false, returns_multiple_items: false, returns_named_value: false}
            filters: ["!^_", "^__(call|getitem)__$"]
            heading_level: 3
            inherited_members: true
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_root_heading: true
            show_source: false

nav:
  - Home: README.md
  - Guides:
      - docs/guides/choosing.md
      - docs/guides/running.md
      - docs/guides/jax-models.md
      - docs/guides/pytorch.md
      - docs/guides/calibration.md
      - docs/guides/training.md
      - docs/guides/lora.md
      - docs/guides/long-contexts.md
      - docs/guides/devices.md
      - docs/guides/serving.md
      - docs/guides/extending.md
  - Reference:
      - docs/reference/formats.md
      - docs/reference/ops.md
      - docs/reference/experts.md
      - docs/reference/attention.md
      - docs/reference/rotated.md
      - docs/reference/training.md
      - docs/reference/conversion.md
      - docs/reference/checkpoints.md
      - docs/reference/cli.md
      - docs/reference/backends.md
      - docs/reference/sharding.md
      - docs/reference/bridge.md
  - API:
      - Overview: docs/api/README.md
      - docs/api/jaxq.md
      - docs/api/models.md
      - docs/api/training.md
      - docs/api/nnx.md
      - docs/api/calibration.md
      - docs/api/plan.md
      - docs/api/tile.md
      - docs/api/torch_bridge.md
      - docs/api/compat.md
  - Benchmarks: docs/benchmarks.md
  - Project:
      - CHANGELOG.md
      - CONTRIBUTING.md
      - docs/development.md
