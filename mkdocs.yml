site_name: dosa-optax
theme: readthedocs
nav:
  - index.md
  - finetuning.md
  - memory.md
  - packing.md
  - budget.md
  - flax.md
  - sharding.md
  - checkpoints.md
  - examples.md
  - api.md
  - quality.md
  - performance.md
  - paper.md
  - reproduction.md
  - design.md
validation:
  links:
    # Some lead to source files, for readers on a Git host. The tests follow every link.
    not_found: info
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
            docstring_section_style: list
            docstring_options: {warnings: false}
