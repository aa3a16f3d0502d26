site_name: dosa-optax
theme: readthedocs
exclude_docs: make_api.py
nav:
  - index.md
  - Start:
      - finetuning.md
      - flax.md
      - fit.md
      - examples.md
  - How to:
      - memory.md
      - budget.md
      - packing.md
      - tensors.md
      - optax.md
      - sharding.md
      - checkpoints.md
      - libraries.md
  - Reference:
      - api.md
      - glossary.md
      - quality.md
      - performance.md
  - Background:
      - design.md
      - paper.md
      - reproduction.md
validation:
  links:
    # Some lead to source files, for readers on a Git host. The tests follow every link.
    not_found: info
