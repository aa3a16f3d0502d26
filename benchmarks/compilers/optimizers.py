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
    "dosa": functools.partial(dosa.dosa, RATE),
    "pool": functools.partial(dosa.dosa, RATE, budget="10%", promotion=True),
    "floor": functools.partial(dosa.dosa, RATE, budget=0.0),
    "full": functools.partial(dosa.dosa, RATE, budget=1.0),
    "subspace": functools.partial(dosa.dosa, RATE, momentum="rank8"),
    "orthogonal": functools.partial(dosa.dosa, RATE, orthogonalize=_hidden),
    # The paper's blend, with B = 0.1n, and its pool of float32.
    "blend": functools.partial(dosa.dosa, RATE, momentum=None, alpha=0.75),
    "paper-pool": functools.partial(dosa.dosa, RATE, momentum=None, promotion=True, radius="paper"),
}
