"""The runs behind `fixtures/`, which hold state that every later release must restore.

`python -m tests.saved_states` writes the files of a new format version. It never replaces one.
"""

from pathlib import Path

import jax
import numpy as np

import dosa_optax as dosa
from tests.support import gradient_stream, run

FOLDER = Path(__file__).parents[1] / "fixtures"
SHAPES = {"rows": (48, 48), "stack": (2, 33, 40), "bias": (8,)}
SAVED_STEPS = 5


def only(name):
    return {key: key == name for key in SHAPES}


OPTIONS = {
    "pool": dict(
        budget="90%",
        alpha="per_tensor",
        widths=200,
        stacked=only("stack"),
        pins=dosa.Pins(int8=only("stack")),
        promotion=dosa.Promotion(interval=2),
    ),
    "striped": dict(
        budget="90%",
        anchor="8bit",
        alpha="lcb",
        sketch=dosa.Sketch(backend="scatter", share=0.2, seed=7),
        pins=dosa.Pins(bfloat16=only("stack")),
        promotion=dosa.Promotion(directions="sketch", interval=2),
        sharding=dosa.Sharding({"rows": jax.P(None, "x"), "stack": None, "bias": None}),
    ),
    "subspace": dict(budget="25%", momentum="rank2", promotion=dosa.Promotion(interval=2)),
    "default": dict(budget="25%", stacked=only("stack"), promotion=dosa.Promotion(interval=2)),
}


def keyed(tree):
    return {jax.tree_util.keystr(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


if __name__ == "__main__":
    for name, options in OPTIONS.items():
        tx = dosa.scale_by_dosa(**options)
        grads = gradient_stream(SHAPES, SAVED_STEPS + 1)
        _, state = run(tx, grads[:-1])
        (updates,), after = run(tx, grads[-1:], state=state)
        arrays = keyed({"state": state, "grads": grads[-1], "updates": updates})
        arrays["scores"] = after[2].record.bounds.score
        # NumPy's format has no bfloat16, so such arrays are kept as their bits.
        arrays = {
            k: np.asarray(x).view("u2") if x.dtype == "bfloat16" else x for k, x in arrays.items()
        }
        with (FOLDER / f"format-{state[0].header[0]}-{name}.npz").open("xb") as file:
            np.savez_compressed(file, **arrays)
