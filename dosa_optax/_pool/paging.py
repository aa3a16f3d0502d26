"""Stepping the tiles that hold pages, and patching their results into the gradient.

The dense pass then takes those results as they are, and knows nothing of the pool. A tensor's
cost follows the pages that it holds.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from dosa_optax._pool import tiers
from dosa_optax._pool.pages import Ledger, Pages, Queue, per_tile
from dosa_optax._pool.tiers import MOMENTUM, Tier, V
from dosa_optax._pool.tiling import Tiles, Tiling
from dosa_optax._stages.handoff import Source
from dosa_optax._state import placement
from dosa_optax._state.specs import Spec
from dosa_optax._step import hashing, rule, xla
from dosa_optax._step.matrix import Matrix
from dosa_optax._step.numerics import Hyperparameters, mix, narrow, widen

# A trip that gathers tiles takes at most this share of its tensor.
_TRIPS_PER_TENSOR = 8


@dataclasses.dataclass(frozen=True)
class Paged:
    """What is static about a tensor's pages. Tensors that agree on it are traced once.

    Attributes:
      spec: the tensor's, if XLA must be held to it.
      most_tiles: in one trip of a loop that gathers them.
      sliceable: whether a tile's slice is known to be local to each device.
      has_dense: whether the tensor has dense momentum as well.
      rescaled: as in `Patch`.
    """

    matrix: Matrix
    tiling: Tiling
    pages: Pages
    tiers: tuple[Tier, ...]
    spec: Spec | None
    most_tiles: int
    sliceable: bool
    has_dense: bool
    nesterov: bool
    rescaled: bool

    @property
    def batch(self) -> int:
        return min(self.most_tiles, -(-self.tiling.tiles // _TRIPS_PER_TENSOR))


class Step(NamedTuple):
    """What all tensors share in one update. `threshold` is None for no clipping.

    `queue` lists the tiles at the first tier, then those at the second, and so on.
    """

    ledger: Ledger
    queue: Queue
    hyper: Hyperparameters
    threshold: Any
    seed: jax.Array


class Progress(NamedTuple):
    """What the loops rewrite. `mean_square` is that of each layer's direction."""

    grad: jax.Array
    pool: jax.Array
    peak: Any
    mean_square: jax.Array


def exact_step(
    source: Source, v: jax.Array, age: jax.Array, hyper: Hyperparameters
) -> tuple[jax.Array, jax.Array]:
    """The new `v` of some tiles, and their direction."""
    grad, previous = source.clean, jnp.where(age > 0, v, source.root**2)
    v = mix(previous, grad * grad, 1 - rule.v_decay(hyper.b2, age))
    return v, rule.precondition(grad, jnp.sqrt(v), hyper)


def momentum_step(
    source: Source,
    momentum: jax.Array,
    age: jax.Array,
    hyper: Hyperparameters,
    has_v: jax.Array,
    clip: jax.Array,
    paged: Paged,
) -> tuple[jax.Array, jax.Array]:
    """The new momentum of some tiles, and their step before the dense pass's clip."""
    direction = source.direction(hyper)
    if not paged.rescaled:
        direction = jnp.where(has_v, widen(source.grad), direction)
    direction *= clip
    # Beside dense momentum the steps are already smooth, and a first raw one would be a jolt.
    decay = hyper.b1 if paged.has_dense else rule.momentum_decay(hyper.b1, age, rule.POOL_RAMP)
    momentum = rule.average(jnp.where(age > 0, momentum, 0.0), direction, decay)
    step = rule.average(momentum, direction, decay) if paged.nesterov else momentum
    return momentum, step * (1 / clip)


@functools.partial(jax.jit, static_argnums=0)
def advance(
    paged: Paged,
    source: Source,
    energy: jax.Array,
    pool: jax.Array,
    peak: jax.Array | None,
    first_tile: jax.Array,
    step: Step,
) -> Progress:
    """Steps one tensor's tiles: all its `v` first, since the clip and the momentum follow it."""
    mean_square = jnp.mean(energy, paged.matrix.across, keepdims=True)
    shape, source = source.grad.shape, jax.tree.map(paged.tiling.split, source)
    progress = Progress(source.grad, pool, peak, mean_square)
    for tier in paged.tiers:
        loop = functools.partial(_loop, paged, tier, source, first_tile, step, progress)
        progress = xla.over_tiles(loop, paged.batch, paged.sliceable)
    return progress._replace(grad=progress.grad.reshape(shape))


def _loop(
    paged: Paged,
    tier: Tier,
    source: Source,
    first_tile: jax.Array,
    step: Step,
    progress: Progress,
    batch: int | None,
) -> Progress:
    """Visits a tensor's tiles at one tier: `batch` a trip, or one slice."""
    count, tiling, total = batch or 1, paged.tiling, len(step.ledger.age)
    row = paged.tiers.index(tier) * total
    start, end = (_at(step.queue.ahead, row + first_tile + offset) for offset in (0, tiling.tiles))

    def trip(carry: tuple[jax.Array, Progress]) -> tuple[jax.Array, Progress]:
        place, progress = carry
        places = place + jnp.arange(count, dtype=jnp.int32)
        numbers = jnp.where(places < end, _at(step.queue.members, places) - row, total)
        tiles = Tiles(tiling, numbers - first_tile, sliced=not batch)
        visit = functools.partial(_visit, paged, tier, tiles, numbers, source, step, progress)
        (grad, pool), (patch, pages, planes, *rest) = xla.before_overwriting(
            progress[:2], visit, place
        )
        pool = paged.pages.write(pool, pages, planes, skipping=bool(batch))
        split_spec = None if paged.spec is None else tiling.split_spec(paged.spec)
        grad = placement.held_to(tiles.put(grad, patch), split_spec)
        return place + count, Progress(grad, pool, *rest)

    # The compilers' benchmark finds the loop and its trips by this name.
    with jax.named_scope(f"pages_{tier.name}_{tiling.tiles}_by_{count}"):
        return jax.lax.while_loop(lambda carry: carry[0] < end, trip, (start, progress))[1]


def _visit(
    paged: Paged,
    tier: Tier,
    tiles: Tiles,
    numbers: jax.Array,
    source: Source,
    step: Step,
    progress: Progress,
) -> tuple[Any, ...]:
    """Steps some tiles: their patch, their pages and new planes, the peaks and the mean square."""
    grad, pool, peaks, mean_square = progress
    column = functools.partial(per_tile, rank=len(paged.tiling.shape) + 1)
    entries = jax.tree.map(lambda x: _at(x, numbers), step.ledger._replace(peak=peaks))
    pages = entries.pages[:, tier.moment, : tier.nbytes // pool.dtype.itemsize]
    pages *= (numbers < len(step.ledger.age))[:, None]
    has_peak = peaks is not None and tier.moment == MOMENTUM
    # A tile that has just been widened still holds a narrower format.
    widened = tiers.narrower(tier, paged.tiers)
    old = tiers.decode(
        paged.pages.read(pool, pages),
        column(entries.written[:, tier.moment]) if widened else tier.nbytes,
        column(entries.peak) if has_peak else None,
    )
    part = jax.tree.map(tiles.take, dataclasses.replace(source, grad=grad))
    if paged.spec is not None:
        old, own = (placement.held_to(x, ((), *paged.spec)) for x in (old, part.grad))
        part = dataclasses.replace(part, grad=own)
    age = column(entries.age[:, tier.moment])

    if tier.moment == V:
        moment, direction = exact_step(part, old, age, step.hyper)
        gained = jnp.where(tiles.owned, direction**2 - part.direction(step.hyper) ** 2, 0.0)
        mean_square = jnp.maximum(mean_square + _layer_means(gained, tiles, paged.matrix), 0.0)
    else:
        clip, has_v = jnp.float32(1), column(entries.pages[:, V, 0]) > 0
        if step.threshold is not None:
            of_layers = tiles.take(paged.tiling.split(mean_square))
            clip = rule.clipping_factor(of_layers, step.threshold)
        moment, direction = momentum_step(part, old, age, step.hyper, has_v, clip, paged)

    if paged.rescaled:
        direction *= step.hyper.denominator(part.root)
    peak = jnp.max(jnp.abs(moment * tiles.owned), range(1, moment.ndim), keepdims=True)
    if has_peak:
        peaks = peaks.at[numbers].set(peak.ravel(), mode="drop")
    own = hashing.scramble(step.seed + (2 * numbers + tier.moment).astype(jnp.uint32))
    noise = (column(own), *hashing.noise((1, *moment.shape[1:]), step.seed))
    words = tiers.encode(moment, tier.nbytes, peak, hashing.uniform(xla.computed_once(noise)))
    planes = tiers.to_planes(words, pages.shape[1], pool.dtype)
    return tiles.merged(narrow(direction, grad.dtype), part.grad), pages, planes, peaks, mean_square


def _layer_means(values: jax.Array, tiles: Tiles, matrix: Matrix) -> jax.Array:
    """What these tiles add to each layer's mean. Unlike a scatter, it adds in a fixed order."""
    sums = jnp.sum(values, range(1 + matrix.stacked, values.ndim), keepdims=True)
    shape = matrix.without(matrix.axes)
    layers = jax.lax.broadcasted_iota(jnp.int32, shape, 0)
    owners = tiles.take(tiles.tiling.split(layers)).reshape(-1, 1)
    totals = jnp.sum(jnp.where(owners == layers.reshape(1, -1), sums.reshape(-1, 1), 0.0), axis=0)
    return totals.reshape(shape) / float(matrix.rows * matrix.columns)


def _at(values: jax.Array, indices: jax.Array) -> jax.Array:
    return values.at[indices].get(mode="clip", wrap_negative_indices=False)
