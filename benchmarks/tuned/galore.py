"""GaLore as its authors describe it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax


class GaLoreState(NamedTuple):
    projectors: Any
    adam: Any


def scale_by_galore(
    rank: int, projected: Any, scale: float, b2: Any, gap: int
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
