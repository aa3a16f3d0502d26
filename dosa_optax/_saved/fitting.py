"""Filling a fresh state from what another optimizer knew. `convert` and `migrate` share this."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from dosa_optax._core import noise
from dosa_optax._core.numerics import newest_weight
from dosa_optax._layout.tensors import Tensor
from dosa_optax._moments.anchors import Arrays, LowRank
from dosa_optax._moments.momentum import Stored
from dosa_optax._moments.scalars import Hyperparameters
from dosa_optax._moments.state import AnchorState, BlendState
from dosa_optax._pool.candidates import Member
from dosa_optax._pool.pages import encode
from dosa_optax._pool.scores import Seen
from dosa_optax._pool.state import SelectState
from dosa_optax._sketch.state import SketchState

_LOW_RANK_ITERATIONS = 4
_HALFWAY = 2**31


class Known(NamedTuple):
    """The best that the old state knows of a tensor: bias-corrected, and in its shape.

    Attributes:
      v: exact where `v_age`, the number of gradients in it, is positive. Elsewhere the anchor.
      momentum: in units of `sqrt(v)`, and 0 where there was none.
    """

    v: jax.Array
    momentum: jax.Array
    v_age: jax.Array

    @classmethod
    def from_adam(
        cls, mu: jax.Array, nu: jax.Array, count: jax.Array, hyper: Hyperparameters
    ) -> "Known":
        v = nu.astype(jnp.float32) / _correction(hyper.b2, count)
        mean = mu.astype(jnp.float32) / _correction(hyper.b1, count)
        return cls(v, mean / hyper.denominator(jnp.sqrt(v)), jnp.full(v.shape, count, jnp.int32))

    def mean_gradient(self, hyper: Hyperparameters) -> jax.Array:
        return self.momentum * hyper.denominator(jnp.sqrt(self.v))


def fit_anchors(
    state: AnchorState, known: dict[int, Known], count: jax.Array, hyper: Hyperparameters
) -> AnchorState:
    """Like the other functions here, it fits the tensors whose indices are in `known`."""

    def fitted(tensor: Tensor, v: jax.Array) -> Arrays:
        if tensor.why_exact:
            return (v * _correction(hyper.b2, count),)
        arrays, anchor = state.arrays(tensor), state.blueprint.anchors[tensor.index]
        for iteration in range(_LOW_RANK_ITERATIONS if isinstance(anchor, LowRank) else 1):
            arrays = anchor.moved(arrays, v, jnp.float32(1), _noise(tensor, iteration))
        return arrays

    tensors = state.blueprint.layout.tensors
    arrays = {k: fitted(tensors[k], each.v) for k, each in known.items()}
    return state.with_arrays(arrays)._replace(count=count)


def fit_sketches(
    state: SketchState, known: dict[int, Known], hyper: Hyperparameters
) -> SketchState:
    def buckets(k: int) -> dict[str, jax.Array]:
        values = {"m": known[k].mean_gradient(hyper), "v": jnp.sqrt(known[k].v)}
        encode = state.blueprint.sketchers[k].encode
        return {moment: encode(values[moment], moment == "v") for moment in state.blueprint.moments}

    return state.with_buckets({k: buckets(k) for k in state.blueprint.sketchers if k in known})


def fit_momentum(
    state: BlendState, known: dict[int, Known], count: jax.Array, hyper: Hyperparameters
) -> BlendState:
    def fitted(tensor: Tensor, old: Known) -> Stored:
        if tensor.why_exact:
            mu = old.mean_gradient(hyper) * _correction(hyper.b1, count)
            return Stored(mu.astype(state.blueprint.mu_dtype))
        momentum = state.blueprint.momenta.get(tensor.index)
        return momentum.holding(old.momentum, _noise(tensor)) if momentum else state.stored(tensor)

    tensors = state.blueprint.layout.tensors
    return state.with_stored({k: fitted(tensors[k], each) for k, each in known.items()})


def allocate_pool(
    state: SelectState, anchor: AnchorState, known: dict[int, Known], hyper: Hyperparameters
) -> SelectState:
    """Seeds the probes from the old moments, and holds a round of promotion on them."""
    blueprint, candidates = state.blueprint, state.blueprint.candidates
    roots = {tensor.index: anchor.estimate(tensor).root() for tensor, _, _ in candidates.members}
    v = age = root = jnp.zeros((1, 1), jnp.int32)
    if candidates.probes:
        v, age = (candidates.sample({k: known[k][field] for k in roots}) for field in (0, 2))
        root = candidates.sample(roots)
    timing = anchor.count, jnp.bool_(True), state.record.rounds
    seen = Seen(
        candidates, blueprint.promotion, hyper, *timing, v, root, (), state.ledger.pages > 0
    )
    state = state.decided(blueprint.score.recall(state.probes, v, seen), blueprint.promotion)
    # Where the old state had only an anchor, the probes must learn `v` afresh.
    return state._replace(observed=jnp.min(age))


def fill_pool(state: SelectState, known: dict[int, Known]) -> SelectState:
    """Writes the known `v` to the pages that the ledger has already assigned."""
    blueprint, pool, ages = state.blueprint, state.pool, []
    pages = blueprint.candidates.by_member(state.ledger.pages)
    for member in blueprint.candidates.members:
        old, k = known[member.tensor.index], member.tensor.index
        bits = encode(member.tiling.cut_up(old.v), pool.dtype, jnp.uint32(_HALFWAY))
        pool = blueprint.pages_of(member).write(pool, pages[k].ravel(), bits)
        ages.append(tile_maxima(member, old.v_age))
    # A tile that lacked an exact `v` starts it young, as after an ordinary promotion.
    age = jnp.concatenate(ages) * (state.ledger.pages > 0)
    return state._replace(pool=pool, ledger=state.ledger._replace(age=age))


def tile_maxima(member: Member, x: jax.Array) -> jax.Array:
    """Of values that are not negative, over the elements that each tile owns."""
    tiling = member.tiling
    tiles = tiling.cut_up(jnp.broadcast_to(x, member.tensor.shape))
    return jax.vmap(lambda k, tile: jnp.max(tile * tiling.owned(k)))(jnp.arange(len(tiles)), tiles)


def _noise(tensor: Tensor, step: int = 0) -> noise.Noise:
    return noise.Noise(noise.keys(step, stream=0), jnp.asarray(noise.salt(tensor.index)))


def _correction(decay: jax.Array, count: jax.Array) -> jax.Array:
    """`1 - decay**count`, by which Adam's moments fall short."""
    return (1 - decay) / newest_weight(decay, count)
