"""The runs behind `fixtures/format-2/`, which commit f2b3a43 made.

Each has its state after `STEPS` updates as a pickle. Its `.npz` has that release's own reading of
the moments. The first three, whose allocation has changed since, are in Flax's msgpack too.
"""

from pathlib import Path

import dosa_optax as dosa
from tests.saved import saved_states
from tests.saved.cases import Case, wrapped

FOLDER = Path(__file__).parents[1] / "fixtures" / "format-2"
SHAPES = {"a": (96, 128), "b": (128, 160), "bias": (64,)}

# That release had a pool unless it was told not to.
CASES = {
    "default": Case({}, SHAPES, upgrade={"budget": "10%", "promotion": True}),
    "no-pool": Case(
        {"budget": "8%", "promotion": dosa.Promotion(candidates=False)},
        SHAPES,
        upgrade={"momentum": "int2"},
    ),
    # Four bits are now refused with such a `b1`.
    "long-memory": Case(
        {"budget": "10%", "b1": 0.99},
        SHAPES,
        upgrade={"budget": "17%", "momentum": "int8", "promotion": True},
    ),
    "wrapped": Case(
        {"budget": "60%", "promotion": {"gradients": "batches"}},
        wrap=wrapped,
        upgrade={"momentum": None},
    ),
    "low-rank": Case(
        {"budget": "30%", "anchor": "rank2", "momentum": "rank2"},
        upgrade={"budget": "32%", "promotion": True},
    ),
    "pool": saved_states.CASES["pool"],
    "striped": saved_states.CASES["striped"],
}
