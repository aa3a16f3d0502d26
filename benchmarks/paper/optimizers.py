"""The optimizers that the tables share, all under one weight decay."""

from typing import Any

import optax

import dosa_optax as dosa
from benchmarks.paper.training import Factory

WEIGHT_DECAY = 1e-4


def adamw(rate: optax.Schedule, shapes: Any) -> optax.GradientTransformation:
    return optax.adamw(rate, weight_decay=WEIGHT_DECAY)


def adafactor(rate: optax.Schedule, shapes: Any) -> optax.GradientTransformation:
    # Adafactor's own weight decay ignores the rate. Applying both outside it gives AdamW's.
    return optax.chain(
        optax.adafactor(min_dim_size_to_factor=2, multiply_by_parameter_scale=False),
        optax.add_decayed_weights(-WEIGHT_DECAY),
        optax.scale_by_learning_rate(rate, flip_sign=False),
    )


def dosa_at(budget: str, **options: Any) -> Factory:
    return lambda rate, shapes: dosa.dosa(rate, weight_decay=WEIGHT_DECAY, budget=budget, **options)
