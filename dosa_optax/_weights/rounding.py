"""Stochastic rounding, so that 16-bit weights need no float32 master copy (our extension)."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from dosa_optax._core.checks import require_integer
from dosa_optax._core.noise import (
    SIXTEEN_BITS,
    Keys,
    Noise,
    ScrambledNoise,
    at_random,
    derive_seed,
    keys,
    salt,
    scramble,
)
from dosa_optax._weights.tensor import Packed, added, is_packed
from dosa_optax._weights.trees import has_packed

_Tensor = jax.Array | Packed | None
# Keeps the weights' noise apart from momentum's and the updates'.
_WEIGHTS = 0x57454947


def apply_updates(params: optax.Params, updates: optax.Updates, key: jax.Array) -> optax.Params:
    """`optax.apply_updates`, rounding 16-bit parameters up or down at random, without bias.

    Rounded to nearest, an update below half a unit in the last place is lost: a bfloat16 weight
    of 1.0 ignores steps of 0.001. Wider parameters are updated as Optax does it.

    Args:
      params: the parameters. Those from `pack` stay packed, and are rounded at random too.
      updates: a tree like the unpacked `params`; None leaves a parameter as it is.
      key: a PRNG key. Pass a new one at every step, and the same one on every replica.

    Examples:
      >>> import dosa_optax as dosa, jax, jax.numpy as jnp
      >>> weights, step = jnp.ones(100_000, jnp.bfloat16), jnp.full(100_000, -1e-3)
      >>> moved = dosa.apply_updates(weights, step, jax.random.key(0))
      >>> round(float(moved.mean(dtype=jnp.float32)), 4)
      0.999
    """
    return _apply(params, updates, _keys(jax.random.bits(key, dtype=jnp.uint32)))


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

    def init(params: optax.Params) -> StochasticRoundState:
        return StochasticRoundState(jnp.zeros((), jnp.int32))

    def update(
        updates: optax.Updates, state: StochasticRoundState, params: optax.Params | None = None
    ) -> tuple[optax.Updates, StochasticRoundState]:
        if params is None:
            raise ValueError("stochastic_round needs the parameters. Pass them to `update`.")
        if has_packed(params):
            raise TypeError(
                "stochastic_round cannot round packed `params`. Leave it out, and use "
                "dosa.apply_updates or dosa.value_and_step."
            )

        def distance(param: jax.Array, update: jax.Array | None, noise: Noise) -> jax.Array | None:
            if not _is_narrow(param) or update is None:
                return update
            return _rounded_sum(param, update, noise) - param.astype(jnp.float32)

        updates = _map(distance, params, updates, _keys(state.count, seed))
        # It may wrap around, which only the noise sees.
        return updates, StochasticRoundState(state.count + 1)

    return optax.GradientTransformation(init, update)


def apply_at_step(params: optax.Params, updates: optax.Updates, count: jax.Array) -> optax.Params:
    """What `optax.apply_updates` gives after `stochastic_round()` has counted that many steps."""
    return _apply(params, updates, _keys(count))


def apply_without_a_count(
    params: optax.Params, updates: optax.Updates, loss: jax.Array
) -> optax.Params:
    """For an optimizer such as plain SGD. A 16-bit loss often repeats, but then a weight has moved.

    A step that moved none would repeat for ever, so the noise must make such a step rare.
    """
    number = scramble(_fingerprint(params)) + loss.astype("float32").view("uint32")
    return _apply(params, updates, _keys(number), ScrambledNoise)


def _keys(step: jax.Array, seed: int = 0) -> Keys:
    return keys(step, derive_seed(_WEIGHTS, int(seed)))


def _fingerprint(params: optax.Params) -> jax.Array:
    """A uint32 that changes when any 16-bit or packed parameter does."""
    total, fixed = jnp.uint32(0), _keys(jnp.uint32(0))
    tensors = jax.tree.leaves(params, is_leaf=is_packed)
    rounded = [x for x in tensors if is_packed(x) or _is_narrow(x)]
    for index, param in enumerate(jax.tree.leaves(rounded)):
        words = Noise(fixed, salt(index)).words(param.shape)
        bits = jax.lax.bitcast_convert_type(param, f"uint{8 * param.dtype.itemsize}")
        total += scramble(words + bits.astype(jnp.uint32)).sum(dtype=jnp.uint32)
    return total


def _apply(
    params: optax.Params,
    updates: optax.Updates,
    of_step: Keys,
    kind: type[Noise] = Noise,
) -> optax.Params:
    def apply(param: _Tensor, update: jax.Array | None, noise: Noise) -> _Tensor:
        if param is None or update is None:
            return param
        if isinstance(param, Packed):
            return added(param, _shaped_like(param, update), kind(*noise)(param.shape))
        if not _is_narrow(param):
            return optax.apply_updates(param, update)
        return _rounded_sum(param, update, kind(*noise)).astype(param.dtype)

    return _map(apply, params, updates, of_step)


def _map(
    function: Callable[..., _Tensor],
    params: optax.Params,
    updates: optax.Updates,
    of_step: Keys,
) -> optax.Params:
    # Gaps are counted, so that the groups of `optax.partition` do not share noise.
    def is_gap(node: object) -> bool:
        return node is None or _is_masked(node) or is_packed(node)

    salts = map(salt, itertools.count())

    def seeded(param: _Tensor, update: _Tensor) -> _Tensor:
        noise = Noise(of_step, next(salts))
        return update if _is_masked(param) else function(param, update, noise)

    return jax.tree.map(seeded, params, updates, is_leaf=is_gap)


def _shaped_like(param: Packed, update: jax.Array) -> jax.Array:
    if is_packed(update):
        raise TypeError(
            "`updates` holds packed tensors. Take the gradient at dosa.unpack(params), or use "
            "dosa.value_and_step."
        )
    return jnp.broadcast_to(update, param.shape)


def _is_masked(node: object) -> bool:
    return isinstance(node, optax.MaskedNode)


def _is_narrow(param: jax.Array | None) -> bool:
    return param is not None and jnp.result_type(param) in SIXTEEN_BITS


@jax.jit
def _rounded_sum(param: jax.Array, update: jax.Array, noise: Noise) -> jax.Array:
    return at_random(
        param.astype(jnp.float32) + jnp.asarray(update, jnp.float32),
        param.dtype,
        noise.words(param.shape),
    )
