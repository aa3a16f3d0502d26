"""Weight decay and the learning rate after DOSA, for gradients of any width."""

import jax
import jax.numpy as jnp
import optax

from dosa_optax._step import hashing, xla
from dosa_optax._step.layers import Tree
from dosa_optax._step.numerics import narrow, straight_through
from dosa_optax._step.rounding import SIXTEEN_BITS, at_random
from dosa_optax._weights.trees import unpack, unpacked_shapes

# Keeps this noise apart from momentum's and the weights'.
_UPDATES = 0x55504454


def summed_in_float32(
    dosa: optax.GradientTransformationExtraArgs, *rest: optax.GradientTransformation
) -> optax.GradientTransformationExtraArgs:
    """Their chain. A 16-bit update is rounded once, and at random.

    A small weight decay is far below its last bit, so rounding to nearest would lose most of it.
    """
    others = optax.chain(*rest)

    def init(params: Tree) -> Tree:
        return dosa.init(params), *others.init(unpacked_shapes(params))

    def update(grads: Tree, state: Tree, params: Tree = None, **extra: object) -> Tree:
        steps, own = dosa.update(grads, state[0], params, **extra)
        wide = jax.tree.map(lambda x: x.astype(jnp.promote_types(x.dtype, jnp.float32)), steps)
        wide, later = others.update(wide, tuple(state[1:]), unpack(params), **extra)
        if not any(x.dtype in SIXTEEN_BITS for x in jax.tree.leaves(steps)):
            return optax.tree.cast_like(wide, steps), (own, *later)
        seed = hashing.derive_seed(_UPDATES, *jax.tree.leaves(own[0].count))
        salts = iter(xla.salts(len(jax.tree.leaves(steps)), seed))

        def rounded(x: jax.Array, like: jax.Array) -> jax.Array:
            if like.dtype in SIXTEEN_BITS:
                noise, x = hashing.Noise(seed, None, next(salts)), x.astype(jnp.float32)
                x = straight_through(at_random(x, like.dtype, noise), x)
            return narrow(x, like.dtype)

        return jax.tree.map(rounded, wide, steps), (own, *later)

    return optax.GradientTransformationExtraArgs(init, update)
