"""What the runs behind the saved states have in common."""

from typing import NamedTuple

import numpy as np
import optax

import dosa_optax as dosa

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
    """`options` are those of the release that saved it, and `upgrade` changes them for today's.

    `as_model` turns a dictionary of arrays into the parameters' tree.
    """

    options: dict
    shapes: dict = SHAPES
    wrap: object = lambda tx: tx
    upgrade: dict = {}  # noqa: RUF012
    as_model: object = lambda arrays: arrays
    dtype: type = np.float32

    def optimizer(self, **changes):
        rate = optax.linear_schedule(1.0, 0.5, 100)
        return self.wrap(dosa.dosa(rate, weight_decay=0.0, **self.options | changes))

    def upgraded(self, **changes):
        return self.optimizer(**self.upgrade | changes)

    @property
    def params(self):
        return self.as_model({name: np.zeros(x, self.dtype) for name, x in self.shapes.items()})


def gradients(case):
    """Gradients whose variance does not factor. The last tensor's also oscillate."""
    rng = np.random.default_rng(0)
    scales = {name: np.exp(rng.normal(size=shape)) for name, shape in case.shapes.items()}
    swinging = [name for name, shape in case.shapes.items() if len(shape) > 1][-1]

    def gradient(name, step):
        scale = scales[name]
        x = scale * (rng.normal(size=scale.shape) + (name == swinging) * (-1) ** step)
        return (x + 1j * np.flip(x) if case.dtype == np.complex64 else x).astype(case.dtype)

    return [
        case.as_model({name: gradient(name, step) for name in scales}) for step in range(STEPS + 1)
    ]
