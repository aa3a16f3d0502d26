"""The runs behind `fixtures/0.1.0/`, which release 0.1.0 made in format 2.

Each has its state after `STEPS` updates as a pickle and in Flax's msgpack. Its `.npz` has that
release's own reading of the moments, the sum of its updates until then, and the one that it took
next. `orbax/` holds the case "pool" as a checkpoint.
"""

from pathlib import Path

import jax
import optax

import dosa_optax as dosa
from tests.saved.format_1 import Case

FOLDER = Path(__file__).parents[1] / "fixtures" / "0.1.0"
SHAPES = {"a": (96, 128), "b": (128, 72), "bias": (64,)}
KERNELS = {"stack": (3, 64, 96), "query": (64, 4, 16), "conv": (3, 3, 16, 64), "norms": (3, 64)}
EXPERTS = {"experts": (40, 2, 3, 64), "query": (64, 2, 4, 16), "bias": (64, 2)}
EVERY_FIFTH = dosa.Promotion(interval=5)

CASES = {
    "no-pool": Case({}, SHAPES),
    "pool": Case({"budget": "11%", "promotion": EVERY_FIFTH}, SHAPES),
    "subspace": Case({"budget": "6%", "momentum": "rank4", "promotion": False}, SHAPES),
    "two-bits": Case({"budget": "5%", "momentum": "int2", "promotion": False}, SHAPES),
    "fold": Case({"budget": "15%", "alpha": 0.5, "momentum": None, "promotion": False}, SHAPES),
    "pooled-momentum": Case({"budget": "30%", "momentum": None, "promotion": EVERY_FIFTH}, SHAPES),
    "unmarked-stack": Case({"budget": "12%", "promotion": EVERY_FIFTH}, KERNELS),
    "moved-axes": Case(
        {
            "budget": "25%",
            "promotion": EVERY_FIFTH,
            "stacked": dosa.Stacked("*", axis=1),
            "kernel_axes": {"experts": (0, 3)},
        },
        EXPERTS,
    ),
    "striped": Case(
        {
            "budget": "12%",
            "promotion": EVERY_FIFTH,
            "sharding": dosa.Sharding({"a": jax.P("x"), "b": jax.P(None, "x"), "bias": None}),
        },
        SHAPES,
    ),
    "chained": Case(
        {"budget": "10%", "promotion": False},
        SHAPES,
        lambda tx: dosa.with_norms(optax.chain(tx, dosa.stochastic_round())),
    ),
}
