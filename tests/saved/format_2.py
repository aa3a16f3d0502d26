"""The runs behind `fixtures/format-2/`, which commit f2b3a43 made.

Each has its state after `STEPS` updates as a pickle. Its `.npz` has that release's own reading of
the moments. The first three, whose allocation has changed since, are in Flax's msgpack too.
"""

from pathlib import Path

import dosa_optax as dosa
from tests.saved import saved_states
from tests.saved.format_1 import Case, wrapped

FOLDER = Path(__file__).parents[1] / "fixtures" / "format-2"
SHAPES = {"a": (96, 128), "b": (128, 160), "bias": (64,)}

CASES = {
    "default": Case({}, SHAPES),
    "no-pool": Case({"budget": "8%", "promotion": dosa.Promotion(candidates=False)}, SHAPES),
    "long-memory": Case({"budget": "10%", "b1": 0.99}, SHAPES),
    "wrapped": Case({"budget": "60%", "promotion": {"gradients": "batches"}}, wrap=wrapped),
    "low-rank": Case({"budget": "30%", "anchor": "rank2", "momentum": "rank2"}),
    "pool": Case(saved_states.OPTIONS["pool"], saved_states.SHAPES),
    "striped": Case(saved_states.OPTIONS["striped"], saved_states.SHAPES),
}
