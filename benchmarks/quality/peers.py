"""The optimizers that DOSA is compared with, all under one weight decay."""

import bisect
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from benchmarks.harness.training import Factory, state_bytes
from benchmarks.quality.workload import Workload

WEIGHT_DECAY = 1e-4
# The authors renew projectors every 200 steps, which is as long as some of these runs.
_GALORE_GAP = 50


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


class GaLoreState(NamedTuple):
    projectors: Any
    adam: Any


def scale_by_galore(
    rank: int, projected: Any, scale: float, b2: Any = 0.999, gap: int = _GALORE_GAP
) -> optax.GradientTransformation:
    """Adam's moments in a subspace of each `projected` matrix's shorter side.

    That is the side of Zhao et al. (arXiv 2403.03507). `optax.contrib.galore` takes the longer.
    """
    adam = optax.scale_by_adam(b2=b2)

    def tall(x: jax.Array, like: jax.Array) -> jax.Array:
        return x if like.shape[-2] >= like.shape[-1] else x.mT

    def where_projected(function: Callable[..., Any], first: Any, *rest: Any) -> Any:
        return jax.tree.map(
            lambda chosen, x, *others: function(x, *others) if chosen else x,
            projected,
            first,
            *rest,
        )

    def down(grads: Any, projectors: Any) -> Any:
        return where_projected(lambda g, p: tall(g, g) @ p, grads, projectors)

    def init(params: Any) -> GaLoreState:
        def empty(chosen: bool, x: jax.Array) -> jax.Array:
            side = min(x.shape[-2:])
            return jnp.zeros((*x.shape[:-2], side, min(rank, side)) if chosen else (1,))

        projectors = jax.tree.map(empty, projected, params)
        return GaLoreState(projectors, adam.init(down(params, projectors)))

    def update(grads: Any, state: Any, params: Any = None) -> tuple[Any, GaLoreState]:
        def renewed(old: jax.Array, g: jax.Array) -> jax.Array:
            # The leading right singular vectors. A GPU's SVD takes many times as long.
            return jnp.linalg.eigh(tall(g, g).mT @ tall(g, g))[1][..., ::-1][..., :rank]

        projectors = jax.lax.cond(
            state.adam.count % gap == 0,
            lambda: where_projected(renewed, state.projectors, grads),
            lambda: state.projectors,
        )
        steps, moments = adam.update(down(grads, projectors), state.adam)
        steps = where_projected(lambda s, p, g: scale * tall(s @ p.mT, g), steps, projectors, grads)
        return steps, GaLoreState(projectors, moments)

    return optax.GradientTransformation(init, update)


def galore(workload: Workload, share: float | None = None, longer_side: bool = False) -> Factory:
    """The authors' recipe: the hidden matrices at a quarter of their rank, and AdamW on the rest.

    That takes more than a small `share` of AdamW's state. With one, every matrix is projected, at
    the highest rank that fits. `longer_side` takes Optax's GaLore, which is better on some tasks.
    """

    def factory(rate: optax.Schedule, shapes: Any) -> optax.GradientTransformation:
        projected = jax.tree.map(lambda shape: shape.ndim == 2, shapes)
        if share is None:
            projected = jax.tree.map(operator.and_, projected, workload.hidden)

        def at(rank: int) -> optax.GradientTransformation:
            if longer_side:
                options: dict[str, Any] = {
                    "update_proj_gap": _GALORE_GAP,
                    "weight_decay": WEIGHT_DECAY,
                }
                return optax.contrib.galore(rate, rank=rank, **options)
            return optax.chain(
                scale_by_galore(rank, projected, 0.25 if share is None else 1.0),
                optax.add_decayed_weights(WEIGHT_DECAY),
                optax.scale_by_learning_rate(rate),
            )

        def size(rank: int) -> int:
            return state_bytes(jax.eval_shape(at(rank).init, shapes))

        full = min(max(jax.tree.leaves(shapes), key=lambda shape: shape.size).shape)
        if share is None:
            return at(full // 4)
        return at(max(bisect.bisect(range(1, full), share * 2 * state_bytes(shapes), key=size), 1))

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
