"""The runs behind `fixtures/0.1.0/`, which release 0.1.0 made in format 2.

Each has its state after `STEPS` updates as a pickle and in Flax's msgpack. Its `.npz` has that
release's own reading of the moments, the sum of its updates until then, and the one that it took
next. Those from "complex" on lack the sum. `orbax/` holds the case "pool" as a checkpoint, and
`training.pickle` a step, packed weights and the state of `TRAINING` for them. The case "nnx" is
the `nnx.state` of an `nnx.Optimizer`'s `opt_state`.
"""

from pathlib import Path

import jax
import numpy as np
import optax
from flax import linen, nnx

import dosa_optax as dosa
from tests.saved.cases import Case

FOLDER = Path(__file__).parents[1] / "fixtures" / "0.1.0"
SHAPES = {"a": (96, 128), "b": (128, 72), "bias": (64,)}
KERNELS = {"stack": (3, 64, 96), "query": (64, 4, 16), "conv": (3, 3, 16, 64), "norms": (3, 64)}
EXPERTS = {"experts": (40, 2, 3, 64), "query": (64, 2, 4, 16), "bias": (64, 2)}
EVERY_FIFTH = dosa.Promotion(interval=5)
SMALL = {"a": (40, 48), "b": (2, 33, 40), "c": (36, 40), "d": (32, 40), "bias": (8,)}
ONE = {"w": (48, 64), "bias": (8,)}
LOGICAL = {"a": ("embed", "mlp"), "b": ("layers", "heads", "embed"), "bias": ("mlp",)}
TRAINING = dosa.dosa(0.1)


def in_linen_boxes(arrays):
    boxes = {name: linen.LogicallyPartitioned(x, LOGICAL[name]) for name, x in arrays.items()}
    return {"params": boxes}


class Layers(nnx.Module):
    """So many that "10" comes before "2" as text, and one that is named like a box's contents."""

    def __init__(self, arrays):
        self.value = nnx.Param(arrays["value"])
        self.layers = nnx.List([nnx.Param(arrays[f"layers/{k}"]) for k in range(11)])


def in_every_wrapper(tx):
    chosen = dosa.choose_step_size(tx, scales=(1, 2), interval=3)
    groups = {"idle": dosa.dosa(0.1), "rest": optax.inject_hyperparams(dosa.dosa)(0.1), "w": chosen}
    parts = optax.partition(groups, {"w": "w", "bias": "rest"})
    return dosa.with_norms(optax.chain(parts, optax.ema(0.5), dosa.stochastic_round()))


def three_stages(_):
    labels = {"a": "pair", "b": True, "c": "pair", "d": False, "bias": False}
    promotion = dosa.Promotion(score=lambda name, _: 1.0, tiers=("v",), candidates=labels, seed=3)
    stages = dosa.factored_anchor(), dosa.lcb_select("45%", promotion=promotion)
    return optax.chain(*stages, dosa.anchored_blend())


CASES = {
    "no-pool": Case({}, SHAPES),
    "pool": Case({"budget": "11%", "promotion": EVERY_FIFTH}, SHAPES),
    "subspace": Case({"budget": "6%", "momentum": "rank4", "promotion": False}, SHAPES),
    "two-bits": Case({"budget": "5%", "momentum": "int2", "promotion": False}, SHAPES),
    "fold": Case(
        {"budget": "15%", "alpha": 0.5, "momentum": None, "promotion": False},
        SHAPES,
        upgrade={
            "budget": "16%",
            "sketch": dosa.Sketch(backend="fold"),
            "widths": {"a": 3328, "b": 2520, "bias": 1},
        },
    ),
    "pooled-momentum": Case(
        {"budget": "30%", "momentum": None, "promotion": EVERY_FIFTH},
        SHAPES,
        upgrade={"momentum": "int8"},
    ),
    # Each layer now has factors, and tiles no longer join a convolution's positions.
    "unmarked-stack": Case(
        {"budget": "12%", "promotion": EVERY_FIFTH}, KERNELS, upgrade={"budget": "14%"}
    ),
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
    "complex": Case(
        {"budget": "25%", "promotion": EVERY_FIFTH},
        {"w": (40, 48), "bias": (8,)},
        dtype=np.complex64,
    ),
    "mesh": Case(
        {
            "budget": "45%",
            "momentum": "int8",
            "promotion": dosa.Promotion(interval=5, tiers=("v16",)),
            "alpha": "per_tensor",
            "widths": 256,
            "sketch": dosa.Sketch(backend="fold", seed=5),
            "stacked": "b",
            "sharding": dosa.Sharding(
                {"a": jax.P("x", "y"), "b": jax.P(None, "y", "x"), "c": jax.P("y")},
                stripes={"x": 4, "y": 2},
            ),
        },
        {"a": (42, 48), "b": (2, 33, 40), "c": (36, 40)},
    ),
    "pins": Case(
        {
            "budget": "70%",
            "momentum": None,
            "promotion": False,
            "alpha": "lcb",
            "widths": 80,
            "sketch": dosa.Sketch(backend="fold"),
            "stacked": "b",
            "pins": dosa.Pins(v="a", bfloat16="a", floor="c", exact="d"),
        },
        SMALL,
    ),
    "linen": Case(
        {
            "budget": "35%",
            "promotion": EVERY_FIFTH,
            "stacked": "*/b",
            "sharding": dosa.Sharding(stripes=2),
        },
        {"a": (40, 96), "b": (2, 32, 40), "bias": (96,)},
        as_model=in_linen_boxes,
    ),
    "nnx": Case(
        {"budget": "30%", "momentum": "int4", "promotion": EVERY_FIFTH},
        {"value": (48, 64)}
        | {f"layers/{k}": (33, 32) if k in (2, 10) else (4,) for k in range(11)},
        as_model=lambda arrays: nnx.state(Layers(arrays)),
    ),
    "wrappers": Case({}, ONE, in_every_wrapper, {"momentum": "int4"}),
    "three-stages": Case({}, SMALL, three_stages),
}
