"""The optimizers that DOSA is compared with, all under one weight decay."""

import bisect
from typing import Any

import jax
import jax.numpy as jnp
import optax

from benchmarks.harness.training import Factory, state_bytes
from benchmarks.quality.workload import Workload

WEIGHT_DECAY = 1e-4


def adamw(b1: float = 0.9) -> Factory:
    return lambda rate, shapes: optax.adamw(rate, b1=b1, weight_decay=WEIGHT_DECAY)


def adafactor(*, parameter_scale: bool, momentum: float | None = None) -> Factory:
    def factory(rate: optax.Schedule, shapes: Any) -> optax.GradientTransformation:
        # Adafactor's own weight decay ignores the rate. Applying both outside it gives AdamW's.
        descent = optax.adafactor(
            min_dim_size_to_factor=2,
            multiply_by_parameter_scale=parameter_scale,
            momentum=momentum,
            dtype_momentum=jnp.bfloat16,
        )
        return optax.chain(
            descent,
            optax.add_decayed_weights(-WEIGHT_DECAY),
            optax.scale_by_learning_rate(rate, flip_sign=False),
        )

    return factory


def lion(rate: optax.Schedule, shapes: Any) -> optax.GradientTransformation:
    return optax.lion(rate, weight_decay=WEIGHT_DECAY)


def galore(share: float | None = None) -> Factory:
    """At the highest rank within `share` of AdamW's state, or a quarter of the largest matrix's."""

    def at(rank: int, rate: optax.Schedule) -> optax.GradientTransformation:
        # Projectors are renewed often, because the runs are short.
        return optax.contrib.galore(rate, rank=rank, update_proj_gap=50, weight_decay=WEIGHT_DECAY)

    def factory(rate: optax.Schedule, shapes: Any) -> optax.GradientTransformation:
        full = min(max(jax.tree.leaves(shapes), key=lambda shape: shape.size).shape)
        if share is None:
            return at(full // 4, rate)

        def size(rank: int) -> int:
            return state_bytes(jax.eval_shape(at(rank, rate).init, shapes))

        limit = share * 2 * state_bytes(shapes)
        return at(max(bisect.bisect(range(1, full), limit, key=size), 1), rate)

    return factory


def muon(workload: Workload) -> Factory:
    """Muon on the hidden matrices and AdamW on the rest, scaled to share a rate."""
    matrix = optax.contrib.MuonDimensionNumbers()
    return lambda rate, shapes: optax.contrib.muon(
        rate,
        weight_decay=WEIGHT_DECAY,
        adam_weight_decay=WEIGHT_DECAY,
        consistent_rms=0.2,
        muon_weight_dimension_numbers=jax.tree.map(
            lambda hidden: matrix if hidden else None, workload.hidden
        ),
    )


def scale(workload: Workload) -> Factory:
    """SCALE (Glentis et al., arXiv 2506.16659).

    Each output unit's gradient is normalised, after momentum on the output layer alone. Vectors
    follow Adam.
    """

    def normalise(axis: int) -> optax.GradientTransformation:
        return optax.stateless_with_tree_map(
            lambda g, _: g * jax.lax.rsqrt(jnp.mean(g * g, axis, keepdims=True) + 1e-16)
        )

    def label(path: Any, shape: Any) -> str:
        if shape.ndim < 2:
            return "vector"
        if path[0].key != workload.output_layer:
            return "matrix"
        return "tied" if path[-1].key == "embedding" else "output"

    rules = {
        "vector": optax.scale_by_adam(),
        "matrix": normalise(0),
        "output": optax.chain(optax.trace(0.9), normalise(0)),
        "tied": optax.chain(optax.trace(0.9), normalise(1)),
    }
    return lambda rate, shapes: optax.chain(
        optax.partition(rules, jax.tree.map_with_path(label, shapes)),
        optax.add_decayed_weights(WEIGHT_DECAY),
        optax.scale_by_learning_rate(rate),
    )
