"""The runs behind `fixtures/format-1/`, which commit 7d741ca made.

Each has its state after `STEPS` updates as a pickle and in Flax's msgpack. Its `.npz` has that
release's own reading of the moments, and the update that it took next.
"""

from pathlib import Path

import jax

import dosa_optax as dosa
from tests.saved.cases import Case, only, wrapped

FOLDER = Path(__file__).parents[1] / "fixtures" / "format-1"

# That release always had a pool, which held the momentum too.
CASES = {
    "default": Case(
        {},
        {"a": (96, 128), "b": (128, 160), "c": (3, 3, 16, 64), "bias": (64,)},
        upgrade={"budget": "10%", "promotion": True},
    ),
    "floor": Case({"budget": 0.0, "anchor": "rank2", "stacked": only("stack")}),
    "full": Case({"budget": "100%", "mu_dtype": "bfloat16"}),
    "wrapped": Case(
        {"budget": "60%", "promotion": dosa.Promotion(interval=3)},
        wrap=wrapped,
        upgrade={"momentum": None},
    ),
    "wide": Case(
        {"budget": "95%", "stacked": only("stack"), "pins": dosa.Pins(v=only("stack"))},
        upgrade={"promotion": dosa.Promotion(tiers=("v",)), "momentum": "bfloat16"},
    ),
    "blend": Case(
        {"budget": "50%", "alpha": "global", "sketch": dosa.Sketch(backend="scatter")},
        upgrade={
            "budget": "60%",
            "promotion": True,
            "momentum": "int8",
            "widths": {"rows": 1471, "stack": 1264, "bias": 1},
        },
    ),
    "striped": Case(
        {
            "budget": "30%",
            "alpha": 0.5,
            "sketch": dosa.Sketch(share=0.2),
            "sharding": dosa.Sharding({"a": jax.P("x", "y"), "b": jax.P("y")}, stripes=2),
        },
        {"a": (64, 128), "b": (70, 64)},
        upgrade={
            "promotion": True,
            "momentum": "int4",
            "sketch": dosa.Sketch(backend="fold"),
            "widths": {"a": 936, "b": 512},
        },
    ),
}
