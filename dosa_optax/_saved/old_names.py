"""Where released pickles look for the package's classes. Importing this module registers them."""

import importlib
import sys

# The stages' modules kept their names, and import the classes of their states.
_MOVED = {
    "_choose": "_paper.choose",
    "_maths": "_step",
    "_maths.anchors": "_step.anchors",
    "_maths.evidence": "_pool.evidence",
    "_maths.lcb": "_pool.lcb",
    "_maths.matrix": "_step.matrix",
    "_maths.tiers": "_pool.tiers",
    "_promotion": "_pool",
    "_promotion.candidates": "_pool.candidates",
    "_promotion.decision": "_pool.decision",
    "_promotion.design": "_pool.design",
    "_promotion.horizon": "_pool.horizon",
    "_promotion.one_step": "_paper.one_step",
    "_promotion.rules": "_pool.rules",
    "_rounding": "_weights.rounding",
    "_stages.alpha_rules": "_paper.alpha_rules",
    "_storage": "_state",
    "_storage.blueprint": "_state.blueprint",
    "_storage.layout": "_state.layout",
    "_storage.pool": "_pool.pages",
    "_storage.striping": "_state.striping",
    "_storage.tiling": "_pool.tiling",
}

for _old, _new in _MOVED.items():
    sys.modules[f"dosa_optax.{_old}"] = importlib.import_module(f"dosa_optax.{_new}")
