# `make docs` builds the manual into build/site. Any warning fails the build.
site_name: softmax_lab
site_dir: build/site
strict: true
use_directory_urls: false  # So that the pages open from the disk, with no server.
hooks: [docs/site.py]
exclude_docs: |
  site.py
  requirements.txt
  __pycache__/

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Start:
      - index.md
      - tutorial.md
  - The library:
      - loss.md
      - heads.md
      - prediction.md
      - own_models.md
      - attention.md
  - The lab:
      - configs.md
      - sweeps.md
      - data.md
      - language_models.md
      - models.md
      - pretrained.md
      - translation.md
      - recommenders.md
      - formal.md
      - length.md
      - devices.md
      - extending.md
      - limits.md
  - Findings:
      - results.md
      - performance.md
      - experiments.md
      - bibliography.md
  - API reference:
      - api/heads.md
      - api/attention.md
      - api/optim.md
      - api/linen.md
      - api/formal.md
      - api/lab.md

theme:
  name: material
  font: false
  features: [navigation.sections, content.code.copy]

markdown_extensions:
  - pymdownx.magiclink
  - pymdownx.superfences
  - toc:
      permalink: true
      # GitHub's anchors, so that one link serves both.
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_section_style: list
            docstring_options: {warn_missing_types: false, returns_multiple_items: false}
            extensions: ["docs/site.py:FencedExamples"]
            filters: ["!^_"]
            members_order: source
            separate_signature: true
            show_bases: false
            show_root_toc_entry: false
            show_source: false

extra_css:
  - tables.css
