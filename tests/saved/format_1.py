"""The runs behind `fixtures/format-1/`, which commit 7d741ca made.

Each has its state after `STEPS` updates as a pickle and in Flax's msgpack. Its `.npz` has that
release's own reading of the moments, and the update that it took next.
"""

from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
import optax

import dosa_optax as dosa

FOLDER = Path(__file__).parents[1] / "fixtures" / "format-1"
STEPS = 25
SHAPES = {"rows": (48, 64), "stack": (2, 33, 40), "bias": (8,)}


def only(*names):
    return {key: key in names for key in SHAPES}


def wrapped(inner):
    groups = {"train": inner, "freeze": optax.set_to_zero()}
    labels = {"rows": "train", "stack": "train", "bias": "freeze"}
    chained = optax.chain(optax.clip_by_global_norm(1e4), optax.partition(groups, labels))
    return optax.apply_if_finite(optax.MultiSteps(chained, 2), 3)


class Case(NamedTuple):
    options: dict
    shapes: dict = SHAPES
    wrap: object = lambda tx: tx

    def optimizer(self, **changes):
        rate = optax.linear_schedule(1.0, 0.5, 100)
        return self.wrap(dosa.dosa(rate, weight_decay=0.0, **self.options | changes))


CASES = {
    "default": Case({}, {"a": (96, 128), "b": (128, 160), "c": (3, 3, 16, 64), "bias": (64,)}),
    "floor": Case({"budget": 0.0, "anchor": "rank2", "stacked": only("stack")}),
    "full": Case({"budget": "100%", "mu_dtype": "bfloat16"}),
    "wrapped": Case({"budget": "60%", "promotion": dosa.Promotion(interval=3)}, wrap=wrapped),
    "wide": Case({"budget": "95%", "stacked": only("stack"), "pins": dosa.Pins(v=only("stack"))}),
    "blend": Case({"budget": "50%", "alpha": "global", "sketch": dosa.Sketch(backend="scatter")}),
    "striped": Case(
        {
            "budget": "30%",
            "alpha": 0.5,
            "sketch": dosa.Sketch(share=0.2),
            "sharding": dosa.Sharding({"a": jax.P("x", "y"), "b": jax.P("y")}, stripes=2),
        },
        {"a": (64, 128), "b": (70, 64)},
    ),
}


def gradients(case):
    """Gradients whose variance does not factor. The last tensor's also oscillate."""
    rng = np.random.default_rng(0)
    scales = {name: np.exp(rng.normal(size=shape)) for name, shape in case.shapes.items()}
    swinging = [name for name, shape in case.shapes.items() if len(shape) > 1][-1]
    return [
        {
            name: np.float32(
                scale * (rng.normal(size=scale.shape) + (name == swinging) * (-1) ** k)
            )
            for name, scale in scales.items()
        }
        for k in range(STEPS + 1)
    ]
