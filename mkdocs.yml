site_name: convdispatch
site_description: Neural-network convolutions on plain arrays
strict: true
use_directory_urls: false # So that site/index.html works from the disk, with no server.

nav:
  - Quick start: index.md
  - Guide:
      - filters.md
      - variants.md
      - pooling.md
      - structured.md
      - arrays.md
      - backends.md
      - coming-from.md
      - pytorch-models.md
      - pytorch.md
      - jax.md
      - keras.md
      - dask.md
      - gpu.md
  - Reference:
      - api.md
      - accuracy.md
      - performance.md
      - measurements.md
  - Development:
      - architecture.md
      - writing-a-backend.md
      - conformance.md
      - benchmarking.md
      - gpu-development.md

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

exclude_docs: hooks/
hooks: [docs/hooks/pictures.py]

theme:
  name: material
  font: false
  features: [navigation.sections, navigation.footer, content.code.copy]
extra_css: [wide.css]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true, toc_depth: 3 }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            extensions: [docs/hooks/doctests.py]
            docstring_options: { warn_missing_types: false, returns_multiple_items: false }
            docstring_section_style: list
            heading_level: 3
            line_length: 80
            separate_signature: true
            show_root_heading: true
            show_root_full_path: false
            show_source: false
