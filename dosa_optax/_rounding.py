"""Stochastic rounding, so that 16-bit weights need no float32 master copy (our extension)."""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from dosa_optax import _xla
from dosa_optax._checks import require_integer
from dosa_optax._maths import hashing

# Between the seeds of neighbouring tensors. `hashing.noise` uses the next few after each.
_STRIDE = 1024
# Momentum's seeds are derived from a tensor's index and the step. This keeps ours apart from them.
_WEIGHTS = 0x57454947


def apply_updates(params: optax.Params, updates: optax.Updates, key: jax.Array) -> optax.Params:
    """`optax.apply_updates`, rounding 16-bit parameters up or down at random, without bias.

    Rounded to nearest, an update below half a unit in the last place is lost: a bfloat16 weight
    of 1.0 ignores steps of 0.001. Wider parameters are updated as Optax does it.

    Args:
      params: the parameters.
      updates: a tree like `params`; None leaves a parameter as it is.
      key: a PRNG key. Pass a new one at every step, and the same one on every replica.

    Examples:
      >>> import dosa_optax as dosa, jax, jax.numpy as jnp
      >>> weights, step = jnp.ones(100_000, jnp.bfloat16), jnp.full(100_000, -1e-3)
      >>> moved = dosa.apply_updates(weights, step, jax.random.key(0))
      >>> round(float(moved.mean(dtype=jnp.float32)), 4)
      0.999
    """
    return _apply(params, updates, jax.random.bits(key, dtype=jnp.uint32))


class StochasticRoundState(NamedTuple):
    count: jax.Array  # type: ignore[assignment]


def stochastic_round(seed: int = 0) -> optax.GradientTransformation:
    """The last link of any chain: makes `optax.apply_updates` round 16-bit parameters at random.

    Each update becomes the float32 distance from its parameter to the rounded result, so
    `nnx.Optimizer` and `TrainState` need no key. Wider parameters' updates pass unchanged.

    Args:
      seed: selects the noise, with the step and each element's place.

    Examples:
      >>> import dosa_optax as dosa, jax.numpy as jnp, optax
      >>> tx = optax.chain(optax.sgd(1e-3), dosa.stochastic_round())
      >>> weights = jnp.ones(100_000, jnp.bfloat16)
      >>> updates, _ = tx.update(weights, tx.init(weights), weights)
      >>> round(float(optax.apply_updates(weights, updates).mean(dtype=jnp.float32)), 4)
      0.999
    """
    require_integer("seed", seed, 0, 2**32 - 1)

    def init(params: Any) -> StochasticRoundState:
        return StochasticRoundState(jnp.zeros((), jnp.int32))

    def update(updates: Any, state: StochasticRoundState, params: Any = None) -> tuple[Any, Any]:
        if params is None:
            raise ValueError("stochastic_round needs the parameters. Pass them to `update`.")

        def distance(param: Any, update: Any, seed: jax.Array) -> Any:
            if not _is_narrow(param) or update is None:
                return update
            return _rounded_sum(param, update, seed) - param.astype(jnp.float32)

        updates = _map(distance, params, updates, hashing.derive_seed(_WEIGHTS, seed, state.count))
        # It may wrap around, which only the noise sees.
        return updates, StochasticRoundState(state.count + 1)

    return optax.GradientTransformation(init, update)


def apply_at_step(params: Any, updates: Any, count: jax.Array) -> Any:
    """What `optax.apply_updates` gives after `stochastic_round()` has counted that many steps."""
    return _apply(params, updates, hashing.derive_seed(_WEIGHTS, 0, count))


def fingerprint(params: Any) -> jax.Array:
    """A uint32 that changes when any 16-bit parameter does."""
    total = jnp.uint32(0)
    for index, param in enumerate(filter(_is_narrow, jax.tree.leaves(params))):
        words = hashing.noise(param.shape, jnp.uint32(index * _STRIDE % 2**32))
        bits = jax.lax.bitcast_convert_type(param, jnp.uint16).astype(jnp.uint32)
        total += hashing.scramble(sum(words, bits)).sum(dtype=jnp.uint32)
    return total


def _apply(params: Any, updates: Any, seed: jax.Array) -> Any:
    def apply(param: Any, update: Any, seed: jax.Array) -> Any:
        if param is None or update is None:
            return param
        if not _is_narrow(param):
            return optax.apply_updates(param, update)
        return _rounded_sum(param, update, seed).astype(param.dtype)

    return _map(apply, params, updates, seed)


def _map(function: Callable[..., Any], params: Any, updates: Any, seed: jax.Array) -> Any:
    indices = itertools.count()

    def seeded(param: Any, update: Any) -> Any:
        offset = np.uint32(next(indices) * _STRIDE % 2**32)
        return update if _is_masked(param) else function(param, update, seed + offset)

    # Gaps are counted, so that the groups of `optax.partition` do not share noise.
    return jax.tree.map(seeded, params, updates, is_leaf=lambda x: x is None or _is_masked(x))


def _is_masked(node: Any) -> bool:
    return isinstance(node, optax.MaskedNode)


def _is_narrow(param: Any) -> bool:
    return param is not None and jnp.result_type(param) in (jnp.bfloat16, jnp.float16)


@jax.jit
def _rounded_sum(param: jax.Array, update: jax.Array, seed: jax.Array) -> jax.Array:
    """In float32, one of the two values of the parameter's dtype that lie around the sum."""
    exact = param.astype(jnp.float32) + jnp.asarray(update, jnp.float32)
    words = _xla.computed_once(hashing.noise(exact.shape, seed))
    noise, bits = sum(words[1:], words[0]), jax.lax.bitcast_convert_type(exact, jnp.uint32)
    if param.dtype == jnp.bfloat16:
        # A carry out of the lower half rounds up, as often as that half is large.
        rounded = jax.lax.bitcast_convert_type((bits + (noise >> 16)) >> 16 << 16, jnp.float32)
    else:
        # Below float16's smallest normal number its spacing no longer shrinks.
        exponent = jnp.clip(bits << 1 >> 24, np.uint32(127 - 14), np.uint32(127 + 16)) - 10
        spacing, inverse = (
            jax.lax.bitcast_convert_type(e << 23, jnp.float32) for e in (exponent, 254 - exponent)
        )
        dither = (noise >> 20).astype(jnp.float32) / 2**12
        rounded = jnp.floor(exact * inverse + dither) * spacing
    return jnp.where(jnp.isfinite(exact), rounded, exact)
