"""The runs behind `fixtures/format-*.npz`, which hold state that every later release must open.

`python -m tests.saved.saved_states` writes the files of a new format. It never replaces one.
"""

from pathlib import Path

import jax
import numpy as np

import dosa_optax as dosa
from dosa_optax._layout.blueprint import FORMAT_VERSION
from tests.saved.cases import Case, only
from tests.support import gradient_stream, moments, run

FOLDER = Path(__file__).parents[1] / "fixtures"
SHAPES = {"rows": (48, 48), "stack": (2, 33, 40), "bias": (8,)}
SAVED_STEPS = 5
EVERY_OTHER = dosa.Promotion(interval=2)

# Formats 1 and 2 were saved with the options, and format 3 with their upgrade.
CASES = {
    "pool": Case(
        {
            "budget": "90%",
            "alpha": "per_tensor",
            "widths": 200,
            "stacked": only("stack"),
            "pins": dosa.Pins(int8=only("stack")),
            "promotion": EVERY_OTHER,
        },
        SHAPES,
        upgrade={
            "momentum": "bfloat16",
            "sketch": dosa.Sketch(backend="fold"),
            "promotion": dosa.Promotion(interval=2, tiers=("v",)),
        },
    ),
    "striped": Case(
        {
            "budget": "90%",
            "anchor": "8bit",
            "alpha": "lcb",
            "sketch": dosa.Sketch(backend="scatter", share=0.2, seed=7),
            "pins": dosa.Pins(bfloat16=only("stack")),
            "promotion": dosa.Promotion(directions="sketch", interval=2),
            "sharding": dosa.Sharding({"rows": jax.P(None, "x"), "stack": None, "bias": None}),
        },
        SHAPES,
        upgrade={"momentum": None, "widths": {"rows": 272, "stack": 312, "bias": 1}},
    ),
    "subspace": Case({"budget": "25%", "momentum": "rank2", "promotion": EVERY_OTHER}, SHAPES),
    "default": Case({"budget": "25%", "stacked": only("stack"), "promotion": EVERY_OTHER}, SHAPES),
}


def keyed(tree):
    return {jax.tree_util.keystr(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def optimizer(name, **changes):
    return dosa.scale_by_dosa(**CASES[name].options | CASES[name].upgrade | changes)


if __name__ == "__main__":
    for name in CASES:
        tx, grads = optimizer(name), gradient_stream(SHAPES, SAVED_STEPS + 1)
        _, state = run(tx, grads[:-1])
        (updates,), _ = run(tx, grads[-1:], state=state)
        arrays = keyed({"state": state, "grads": grads[-1], "updates": updates})
        for tensor, known in moments(state).items():
            arrays |= {f"{tensor}/v": known.v, f"{tensor}/momentum": known.momentum}
        # NumPy's format has no bfloat16, so such arrays are kept as their bits.
        arrays = {
            k: np.asarray(x).view("u2") if x.dtype == "bfloat16" else x for k, x in arrays.items()
        }
        with (FOLDER / f"format-{FORMAT_VERSION}-{name}.npz").open("xb") as file:
            np.savez_compressed(file, **arrays)
