"""Filling a fresh state from what another optimizer knew. `convert` and `migrate` share this."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from dosa_optax._core import noise
from dosa_optax._core.numerics import newest_weight, ratio
from dosa_optax._layout.tensors import Tensor
from dosa_optax._moments.anchors import Anchor, Arrays, LowRank
from dosa_optax._moments.momentum import Levels, Momentum, Stored
from dosa_optax._moments.scalars import Hyperparameters
from dosa_optax._moments.state import AnchorState, BlendState
from dosa_optax._pool.candidates import Member
from dosa_optax._pool.pages import Pages, encode
from dosa_optax._pool.scores import Seen
from dosa_optax._pool.state import SelectState
from dosa_optax._pool.tiling import Tiling
from dosa_optax._sketch.state import Sketcher, SketchState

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

    @jax.jit
    def as_adam(self, count: jax.Array, hyper: Hyperparameters) -> tuple[jax.Array, jax.Array]:
        """Adam's `mu` and `nu`."""
        corrections = _correction(hyper.b1, count), _correction(hyper.b2, count)
        return self.mean_gradient(hyper) * corrections[0], self.v * corrections[1]


def salt(tensor: Tensor) -> np.ndarray:
    """For the functions that fit one tensor. They compile once for all tensors of a shape."""
    return noise.salt(tensor.index)


@functools.partial(jax.jit, static_argnums=0)
def anchor_holding(anchor: Anchor, v: jax.Array, salt: jax.Array) -> Arrays:
    arrays = tuple(jnp.zeros(*each) for each in anchor.shapes(v.shape))
    for iteration in range(_LOW_RANK_ITERATIONS if isinstance(anchor, LowRank) else 1):
        arrays = anchor.moved(arrays, v, jnp.float32(1), _noise(salt, iteration))
    return arrays


@functools.partial(jax.jit, static_argnums=0)
def momentum_holding(momentum: Momentum, values: jax.Array, salt: jax.Array) -> Stored:
    """Zeros are elements that had none. They would shrink a line's scale, and so cut the rest."""
    if not isinstance(momentum, Levels) or momentum.offset:
        return momentum.holding(values, _noise(salt))
    busy, packing = values != 0, momentum.packing(values.shape)
    sums = (
        jnp.sum(x, momentum.matrix.along, jnp.float32, keepdims=True) for x in (values**2, busy)
    )
    stored = momentum.holding(jnp.where(busy, values, jnp.sqrt(ratio(*sums))), _noise(salt))
    return stored._replace(values=packing.pack(packing.unpack(stored.values) * busy))


@functools.partial(jax.jit, static_argnums=(0, 1))
def sketch_of(sketcher: Sketcher, moment: str, known: Known, hyper: Hyperparameters) -> jax.Array:
    values = jnp.sqrt(known.v) if moment == "v" else known.mean_gradient(hyper)
    return sketcher.encode(values, square=moment == "v")


@functools.partial(jax.jit, static_argnums=(0, 1), donate_argnums=2)
def with_tiles(
    tiling: Tiling, pages: Pages, pool: jax.Array, numbers: jax.Array, v: jax.Array
) -> jax.Array:
    """The pool with `v` on the page of each tile whose entry in `numbers` is not 0."""
    return pages.write(pool, numbers, encode(tiling.cut_up(v), pool.dtype, jnp.uint32(_HALFWAY)))


def fit_anchors(
    state: AnchorState, known: dict[int, Known], count: jax.Array, hyper: Hyperparameters
) -> AnchorState:
    """Like the other functions here, it fits the tensors whose indices are in `known`."""

    def fitted(tensor: Tensor, old: Known) -> Arrays:
        if tensor.why_exact:
            return (old.as_adam(count, hyper)[1],)
        return anchor_holding(state.blueprint.anchors[tensor.index], old.v, salt(tensor))

    tensors = state.blueprint.layout.tensors
    arrays = {k: fitted(tensors[k], each) for k, each in known.items()}
    return state.with_arrays(arrays)._replace(count=count)


def fit_sketches(
    state: SketchState, known: dict[int, Known], hyper: Hyperparameters
) -> SketchState:
    def buckets(k: int) -> dict[str, jax.Array]:
        sketcher, moments = state.blueprint.sketchers[k], state.blueprint.moments
        return {moment: sketch_of(sketcher, moment, known[k], hyper) for moment in moments}

    return state.with_buckets({k: buckets(k) for k in state.blueprint.sketchers if k in known})


def fit_momentum(
    state: BlendState, known: dict[int, Known], count: jax.Array, hyper: Hyperparameters
) -> BlendState:
    def fitted(tensor: Tensor, old: Known) -> Stored:
        if tensor.why_exact:
            return Stored(old.as_adam(count, hyper)[0].astype(state.blueprint.mu_dtype))
        if momentum := state.blueprint.momenta.get(tensor.index):
            return momentum_holding(momentum, old.momentum, salt(tensor))
        return state.stored(tensor)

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
        pool = with_tiles(member.tiling, blueprint.pages_of(member), pool, pages[k].ravel(), old.v)
        ages.append(tile_maxima(member, old.v_age))
    # A tile that lacked an exact `v` starts it young, as after an ordinary promotion.
    age = jnp.concatenate(ages) * (state.ledger.pages > 0)
    return state._replace(pool=pool, ledger=state.ledger._replace(age=age))


def tile_maxima(member: Member, x: jax.Array) -> jax.Array:
    """Of values that are not negative, over the elements that each tile owns."""
    tiling = member.tiling
    tiles = tiling.cut_up(jnp.broadcast_to(x, member.tensor.shape))
    return jax.vmap(lambda k, tile: jnp.max(tile * tiling.owned(k)))(jnp.arange(len(tiles)), tiles)


def _noise(salt: jax.Array, step: int = 0) -> noise.Noise:
    return noise.Noise(noise.keys(step, stream=0), salt)


def _correction(decay: jax.Array, count: jax.Array) -> jax.Array:
    """`1 - decay**count`, by which Adam's moments fall short."""
    return (1 - decay) / newest_weight(decay, count)
