site_name: a3jax
site_description: How robust is your image classifier?
use_directory_urls: false  # so that the pages also open from files

theme:
  name: zensical
  font: false  # the site loads nothing from other hosts
  features: [content.code.copy, navigation.footer, navigation.sections]

extra_css: [site.css]

nav:
  - index.md
  - usage.md
  - goals.md
  - migrating.md
  - Your model and data: [pytorch.md, recipes.md, models.md, zoo.md, hub.md, encoders.md, data.md]
  - Your defence: [training.md, extending.md]
  - At scale: [pods.md, sweeps.md]
  - Your paper: [publishing.md, robustbench.md, analyses.md]
  - Reference: [attacks.md, checks.md, reports.md, development.md]
  - Evidence: [results.md, speed.md, paper.md]
  - API:
      - api/a3jax.md
      - api/attacks.md
      - api/kernels.md
      - api/publish.md
      - api/data.md
      - api/models.md
      - api/sweep.md
      - api/robustbench.md
      - api/analyses.md
      - api/formats.md

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 2

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_section_style: list
            filters: ["!^_"]
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_root_toc_entry: false
            show_source: false
