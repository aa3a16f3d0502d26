"""The optimizers that are compiled. Each takes `stacked` and `sharding`."""

import functools
from collections.abc import Callable
from typing import Any

import optax

import dosa_optax as dosa

RATE = 1e-3


def _hidden(params: Any) -> Any:
    return {name: name.startswith(("layers", "block")) for name in params}


OPTIMIZERS: dict[str, Callable[..., optax.GradientTransformation]] = {
    "adamw": lambda **_: optax.adamw(RATE),
    "adafactor": lambda **_: optax.adafactor(RATE),
    "dosa": functools.partial(dosa.dosa, RATE, budget="10%"),
    "floor": functools.partial(dosa.dosa, RATE, budget=0.0),
    "full": functools.partial(dosa.dosa, RATE, budget=1.0),
    "no-pool": functools.partial(dosa.dosa, RATE),
    "pool-only": functools.partial(dosa.dosa, RATE, momentum=None),
    "subspace": functools.partial(dosa.dosa, RATE, budget="3%"),
    "subspace-no-pool": functools.partial(dosa.dosa, RATE, budget="3%", promotion=False),
    "orthogonal": functools.partial(dosa.dosa, RATE, budget="10%", orthogonalize=_hidden),
    # The paper's blend: B = 0.1n, promotions suppressed.
    "blend": functools.partial(
        dosa.dosa, RATE, budget="5%", alpha=0.75, sketch=dosa.Sketch(share=1)
    ),
    "blend-and-pool": functools.partial(dosa.dosa, RATE, alpha=0.75),
}
