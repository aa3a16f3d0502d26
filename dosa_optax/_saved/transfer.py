"""Filling a fresh state from what another optimizer knew. `convert` and `migrate` share this."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from dosa_optax._paper.sketches import SketchState
from dosa_optax._pool import tiers
from dosa_optax._pool.candidates import Member
from dosa_optax._pool.design import SelectState
from dosa_optax._pool.holdings import Holdings
from dosa_optax._pool.pages import per_tile
from dosa_optax._pool.tiers import V
from dosa_optax._state.anchors import AnchorState
from dosa_optax._state.blueprint import PerTensor
from dosa_optax._state.layout import Tensor
from dosa_optax._state.momentum import BlendState
from dosa_optax._step import anchors, hashing
from dosa_optax._step.dense import Stored
from dosa_optax._step.numerics import Hyperparameters, newest_weight

_LOW_RANK_ITERATIONS = 4


class Known(NamedTuple):
    """The best that the old state knows of a tensor: bias-corrected, and in its shape.

    Attributes:
      v: exact where `v_age` is positive, and elsewhere the anchor.
      momentum: in units of `sqrt(v)`, and 0 where `momentum_age` is.
      oscillating: the share of the gradient that the old optimizer had seen to oscillate.
    """

    v: Any
    momentum: Any
    v_age: Any
    momentum_age: Any
    oscillating: Any

    @classmethod
    def from_adam(cls, mu: Any, nu: Any, count: Any, hyper: Hyperparameters) -> "Known":
        v = nu.astype(jnp.float32) / _correction(hyper.b2, count)
        mean = mu.astype(jnp.float32) / _correction(hyper.b1, count)
        age = jnp.full(v.shape, count, jnp.int32)
        return cls(v, mean / hyper.denominator(jnp.sqrt(v)), age, age, jnp.zeros_like(v))

    def mean_gradient(self, hyper: Hyperparameters) -> jax.Array:
        return self.momentum * hyper.denominator(jnp.sqrt(self.v))


def fit_anchors(
    state: AnchorState, known: dict[int, Known], count: jax.Array, hyper: Hyperparameters
) -> AnchorState:
    def fitted(tensor: Tensor) -> anchors.Arrays:
        arrays, kind = state.arrays(tensor), state.blueprint.kind(tensor)
        if tensor.why_exact:
            return (
                (known[tensor.index].v * _correction(hyper.b2, count),) if tensor.size else arrays
            )
        for iteration in range(_LOW_RANK_ITERATIONS if isinstance(kind, anchors.LowRank) else 1):
            noise = hashing.Noise(hashing.derive_seed(tensor.index, iteration))
            arrays = kind.update(
                tensor.matrix, arrays, known[tensor.index].v, jnp.float32(1), noise
            )
        return arrays

    return state.with_arrays(list(map(fitted, state.blueprint.layout.tensors)))._replace(
        count=count
    )


def fit_sketches(
    state: SketchState, known: dict[int, Known], hyper: Hyperparameters
) -> SketchState:
    def sketched(moment: str) -> PerTensor | None:
        if getattr(state, moment) is None:
            return None
        new = list(getattr(state, moment))
        for tensor in state.blueprint.tensors:
            old, empty = known[tensor.index], state.of(tensor, moment)
            values = jnp.sqrt(old.v) if moment == "v" else old.mean_gradient(hyper)
            new[tensor.index] = empty.sketcher.encode(values, empty.seed, square=moment == "v")
        return PerTensor(new)

    return state._replace(m=sketched("m"), v=sketched("v"))


def fit_momentum(
    state: BlendState, known: dict[int, Known], count: jax.Array, hyper: Hyperparameters
) -> BlendState:
    def fitted(tensor: Tensor) -> Stored:
        empty, dense = state.stored(tensor), state.blueprint.dense.get(tensor.index)
        if tensor.why_exact and tensor.size:
            mu = known[tensor.index].mean_gradient(hyper) * _correction(hyper.b1, count)
            return Stored(mu.astype(empty.values.dtype), None)
        return dense.holding(empty, known[tensor.index].momentum) if dense else empty

    return state.with_stored(list(map(fitted, state.blueprint.layout.tensors)))


def all_tiles(member: Member, x: jax.Array) -> jax.Array:
    """`[tiles, *tile_shape]`, with zeros for what a tile overlaps but does not own."""
    tiling = member.tiling
    tiles = tiling.cut_up(jnp.broadcast_to(x, member.tensor.shape))
    return jnp.where(tiling.owned(jnp.arange(tiling.tiles)), tiles, 0)


@functools.partial(jax.jit, static_argnums=0)
def tile_maxima(member: Member, x: jax.Array) -> jax.Array:
    return jnp.max(all_tiles(member, x), axis=range(1, len(member.tiling.shape) + 1))


def fill_pool(state: SelectState, known: dict[int, Known]) -> SelectState:
    """Writes the known moments to the pages that the ledger has already assigned."""
    blueprint, pool, planes = state.blueprint, state.pool, state.ledger.planes
    nbytes, ages, peaks = planes * pool.dtype.itemsize, [], []
    for member, window in _windows(state):
        old, rank = known[member.tensor.index], len(member.tiling.shape) + 1
        peak = tile_maxima(member, jnp.abs(old.momentum))
        for tier in blueprint.tiers:
            values = all_tiles(member, old.v if tier.moment == V else old.momentum)
            words = tiers.encode(values, tier.nbytes, per_tile(peak, rank), jnp.float32(0.5))
            count = tier.nbytes // pool.dtype.itemsize
            at_tier = nbytes[window, tier.moment, None] == tier.nbytes
            pages = state.ledger.pages[window, tier.moment, :count] * at_tier
            contents = tiers.to_planes(words, count, pool.dtype)
            pool = blueprint.pages_of(member).write(pool, pages, contents, skipping=True)
        ages.append(
            jnp.stack([tile_maxima(member, age) for age in (old.v_age, old.momentum_age)], 1)
        )
        peaks.append(peak)
    # A tile that lacked a moment starts it young, as after an ordinary promotion.
    ledger = state.ledger._replace(
        age=jnp.concatenate(ages) * (planes > 0),
        written=nbytes.astype(jnp.int8),
        peak=None if state.ledger.peak is None else jnp.concatenate(peaks),
    )
    return state._replace(pool=pool, ledger=ledger)


def read_pool(state: SelectState, known: dict[int, Known]) -> dict[int, Known]:
    """`known`, overwritten wherever the pool holds a moment."""
    known, ledger = dict(known), state.ledger
    for member, window in _windows(state):
        tiling, old, blueprint = member.tiling, known[member.tensor.index], state.blueprint
        peaks = None if ledger.peak is None else ledger.peak[window]
        tables = ledger.pages[window], ledger.written[window], None, peaks
        holdings = Holdings(
            state.pool, *tables, tiling, blueprint.pages_of(member), blueprint.tiers
        )
        values, ages = [old.v, old.momentum], [old.v_age, old.momentum_age]
        for moment in {tier.moment for tier in blueprint.tiers}:
            age = tiling.spread(ledger.age[window, moment])
            values[moment] = jnp.where(age > 0, holdings.read(moment), values[moment])
            ages[moment] = jnp.maximum(age, ages[moment])
        known[member.tensor.index] = Known._make([*values, *ages, old.oscillating])
    return known


def _windows(state: SelectState) -> list[tuple[Member, slice]]:
    edges = state.blueprint.candidates.first_tiles
    return list(zip(state.blueprint.candidates.members, map(slice, edges, edges[1:]), strict=True))


def _correction(decay: jax.Array, count: jax.Array) -> jax.Array:
    """`1 - decay**count`, by which Adam's moments fall short."""
    return (1 - decay) / newest_weight(decay, count)
