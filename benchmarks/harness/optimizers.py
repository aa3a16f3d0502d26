"""The optimizers whose steps are timed or compiled. Each takes `stacked` and `sharding`."""

import functools
from collections.abc import Callable

import optax

import dosa_optax as dosa

RATE = 1e-5

OPTIMIZERS: dict[str, Callable[..., optax.GradientTransformation]] = {
    "sgd": lambda **_: optax.sgd(RATE),
    "adamw": lambda **_: optax.adamw(RATE),
    "adafactor": lambda **_: optax.adafactor(RATE),
    "dosa": functools.partial(dosa.dosa, RATE),
    "pool": functools.partial(dosa.dosa, RATE, budget="10%", promotion=True),
    "floor": functools.partial(dosa.dosa, RATE, budget=0.0),
    "subspace": functools.partial(dosa.dosa, RATE, momentum="rank8"),
    "orthogonal": functools.partial(dosa.dosa, RATE, orthogonalize="auto"),
    # The paper's blend, with B = 0.1n.
    "blend": functools.partial(dosa.dosa, RATE, momentum=None, alpha=0.75),
}
