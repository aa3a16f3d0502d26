"""Advancing the moments that live in the pool.

Pooled momentum averages the *preconditioned* gradient (as LaProp does, arXiv 2002.04839). Its
values are then of order one, which suits int8, and stay valid when a block gains or loses `v`.

There are two schedules for the same arithmetic. `advance_owned` visits only the blocks that
hold pages, one at a time, which keeps a CPU in its cache. `advance_all` takes each tensor in a
few large kernels with no data-dependent control flow, for accelerators and sharded arrays.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from dosa_optax._maths import hashing, words
from dosa_optax._maths.anchors import View
from dosa_optax._maths.numerics import Hyperparameters, inside_loop, lift, mix, saturate
from dosa_optax._maths.sketch import pad_last
from dosa_optax._maths.words import QUARTERS
from dosa_optax._storage import pool as pools
from dosa_optax._storage.layout import Tensor
from dosa_optax._storage.pool import Ledger

# Bounds the temporaries of `advance_all` on a huge tensor, such as a stack of layers.
_LARGEST_BATCH = 2**24
_SHORTEST_RUN = 64


class Source(NamedTuple):
    """A tensor's gradient, and a function that gives any view of its anchor's root."""

    tensor: Tensor
    grad: jax.Array
    root: Callable[[View], jax.Array]

    def take(self, view: View) -> tuple[jax.Array, jax.Array]:
        return saturate(view(self.grad)), self.root(view)


class Step(NamedTuple):
    """What all blocks share in one update. `before` is the ledger that the pages were saved by."""

    before: Ledger
    after: Ledger
    hyper: Hyperparameters
    seed: jax.Array
    momentum_sizes: tuple[int, ...]
    has_v: bool
    nesterov: bool

    def window(self, start: int | jax.Array, count: int) -> "Step":
        return self._replace(
            before=self.before.window(start, count), after=self.after.window(start, count)
        )


class _Progress(NamedTuple):
    pool: jax.Array
    peak: jax.Array
    energy: jax.Array

    def record(self, start: int | jax.Array, peak: jax.Array, energy: jax.Array) -> "_Progress":
        put = functools.partial(jax.lax.dynamic_update_slice_in_dim, start_index=start, axis=-1)
        return self._replace(peak=put(self.peak, peak), energy=put(self.energy, energy))


def v_decay(b2: jax.Array, age: jax.Array) -> jax.Array:
    """A new page counts the anchor as one sample and averages evenly until `b2` takes over."""
    return jnp.minimum(b2, 1 - 1 / (age.astype(jnp.float32) + 2))


def momentum_decay(b1: jax.Array, age: jax.Array) -> jax.Array:
    """Starts at 0 and rises gently, so that the update's size does not jump."""
    age = age.astype(jnp.float32)
    return jnp.minimum(b1, age / (age + 3))


def advance_owned(
    pool: jax.Array, step: Step, sources: Sequence[Source], measure_all: bool
) -> tuple[jax.Array, Ledger]:
    """`measure_all` also visits the blocks without pages, for their energy."""
    page_words = pool.shape[-1]
    counts = [source.tensor.tiling.blocks for source in sources]
    owners = np.repeat(np.arange(len(sources), dtype=np.int32), counts)
    places = np.concatenate([np.arange(count, dtype=np.int32) for count in counts])
    run = _common_run(page_words, [source.tensor for source in sources])

    def fetch(block: jax.Array, take: Callable[[jax.Array, jax.Array], Any]) -> Any:
        # Only this copy is compiled once per tensor; the page arithmetic is compiled once.
        place = jnp.asarray(places)[block]

        def branch(source: Source) -> Any:
            taken = take(*source.take(source.tensor.one_block(place)))
            if source.tensor.tiling.span < page_words:
                # Fused with the padding, the arithmetic would not be vectorised.
                taken = jax.lax.optimization_barrier(taken)
            return jax.tree.map(lambda x: pad_last(x, page_words).reshape(-1, run), taken)

        branches = [functools.partial(branch, source) for source in sources]
        if len(branches) == 1:
            rows = inside_loop(block, branches[0])
        else:
            rows = jax.lax.switch(jnp.asarray(owners)[block], branches)
        return jax.tree.map(lambda x: x.reshape(1, QUARTERS, page_words), rows)

    def finish(block: jax.Array, progress: _Progress, direction: jax.Array) -> _Progress:
        window = step.window(block, 1)
        momentum, peak, energy = _next_momentum(progress.pool, window, direction)
        size = window.after.held[0, 1]

        def write_page(page: jax.Array, pool: jax.Array) -> jax.Array:
            def packed(size: int) -> jax.Array:
                dither = hashing.hash_grid((1, page_words), step.seed, block)
                contents = words.pack(momentum, size, peak, dither)[0]
                return jax.lax.dynamic_index_in_dim(contents, page)

            formats = [functools.partial(packed, size) for size in step.momentum_sizes]
            contents = jax.lax.switch(jnp.sum(size > np.array(step.momentum_sizes)), formats)
            target = window.after.pages[0, 1, page]
            return jax.lax.dynamic_update_index_in_dim(pool, contents, target, 0)

        if step.momentum_sizes:
            progress = progress._replace(pool=jax.lax.fori_loop(0, size, write_page, progress.pool))
        return progress.record(block, peak, energy)

    def with_v(block: jax.Array, progress: _Progress) -> _Progress:
        grad, root = fetch(block, lambda grad, root: (grad, root))
        pool, direction = _advance_v(progress.pool, step.window(block, 1), grad, root)
        return finish(block, progress._replace(pool=pool), direction)

    def anchored(block: jax.Array) -> jax.Array:
        return fetch(block, lambda grad, root: grad / step.hyper.denominator(root))

    def without_v(block: jax.Array, progress: _Progress) -> _Progress:
        return finish(block, progress, anchored(block))

    def without_pages(block: jax.Array, progress: _Progress) -> _Progress:
        energy = jnp.sum(jnp.square(anchored(block)))
        return progress._replace(energy=progress.energy.at[block].set(energy))

    held = step.after.held > 0
    progress = _Progress(pool, step.after.peak, step.after.energy)
    if step.has_v:
        progress = _for_each(held[:, 0], with_v, progress)
    if step.momentum_sizes:
        progress = _for_each(held[:, 1] & ~held[:, 0], without_v, progress)
    if measure_all:
        progress = _for_each(~held.any(axis=1), without_pages, progress)
    return _close(step, progress)


def advance_all(pool: jax.Array, step: Step, sources: Sequence[Source]) -> tuple[jax.Array, Ledger]:
    page_words = pool.shape[-1]

    def advance(
        source: Source, start: int, first: int | jax.Array, count: int, progress: _Progress
    ) -> _Progress:
        window = step.window(start + first, count)
        take = functools.partial(_slice_blocks, source, first, count)
        taken = take() if isinstance(first, int) else inside_loop(first, take)
        grad, root = (pad_last(x, page_words) for x in taken)
        pool, direction = progress.pool, grad / step.hyper.denominator(root)
        if step.has_v:
            pool, direction = _advance_v(pool, window, grad, root)
        momentum, peak, energy = _next_momentum(pool, window, direction)
        if step.momentum_sizes:
            dither = hashing.hash_grid((count, page_words), step.seed, start + first)
            pool = write_momentum(pool, window.after, momentum, peak, dither, step.momentum_sizes)
        return progress._replace(pool=pool).record(start + first, peak, energy)

    progress, start = _Progress(pool, step.after.peak, step.after.energy), 0
    batch = max(1, _LARGEST_BATCH // (QUARTERS * page_words))
    for source in sources:
        whole_batches, rest = divmod(source.tensor.tiling.blocks, batch)
        advance_source = functools.partial(advance, source, start)
        if whole_batches:
            progress = jax.lax.fori_loop(
                0, whole_batches, lambda i, p, f=advance_source: f(i * batch, batch, p), progress
            )
        if rest:
            progress = advance_source(whole_batches * batch, rest, progress)
        start += source.tensor.tiling.blocks
    return _close(step, progress)


def write_momentum(
    pool: jax.Array,
    ledger: Ledger,
    momentum: jax.Array,
    peak: jax.Array,
    dither: jax.Array,
    sizes: tuple[int, ...],
) -> jax.Array:
    """Stores each block's momentum in the format that the ledger gives it."""
    contents = words.pack(momentum, sizes[-1], peak, dither)
    for size in sizes[:-1]:
        narrower = words.pack(momentum, size, peak, dither)
        narrower = jnp.tile(narrower, (sizes[-1] // size, 1))
        contents = jnp.where(_per_block(ledger.held[:, 1] == size, momentum), narrower, contents)
    return pools.write(pool, ledger.pages[:, 1, : sizes[-1]], contents)


def _advance_v(
    pool: jax.Array, step: Step, grad: jax.Array, root: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The pool with the new `v`, and the preconditioned gradient."""
    age = _per_block(step.after.age[:, 0], grad)
    previous = jnp.where(age > 0, pools.read_v(pool, step.after, pool.shape[-1]), root * root)
    v = mix(previous, grad * grad, 1 - v_decay(step.hyper.b2, age))
    # Without the barrier XLA would read the old pages again later, and copy the pool to allow it.
    v, pool = jax.lax.optimization_barrier((v, pool))
    root = jnp.where(_per_block(step.after.held[:, 0] > 0, grad), jnp.sqrt(v), root)
    pool = pools.write(pool, step.after.pages[:, 0], words.as_words(v))
    return pool, grad / step.hyper.denominator(root)


def _next_momentum(
    pool: jax.Array, step: Step, direction: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The new momentum, its peak and the update's energy. Without momentum, `direction` itself."""
    age = _per_block(step.after.age[:, 1], direction)
    decay = momentum_decay(step.hyper.b1, age)
    momentum = direction
    if step.momentum_sizes:
        previous = jnp.where(age > 0, pools.read_momentum(pool, step.before, pool.shape[-1]), 0.0)
        momentum = jax.lax.optimization_barrier(mix(previous, direction, 1 - decay))
    update = mix(momentum, direction, 1 - decay) if step.nesterov else momentum
    energy = jnp.sum(update * update, axis=(*range(pool.ndim - 2), -2, -1))
    return momentum, words.peak(momentum), energy


def _common_run(page_words: int, tensors: list[Tensor]) -> int:
    """A length that divides the rows of the largest tensors: a CPU vectorises copies that long."""
    run = page_words
    for tensor in sorted(tensors, key=lambda tensor: -tensor.size):
        if (shared := math.gcd(run, tensor.matrix.columns)) >= _SHORTEST_RUN:
            run = shared
    return run


def _slice_blocks(
    source: Source, first: int | jax.Array, count: int
) -> tuple[jax.Array, jax.Array]:
    def take(x: jax.Array) -> jax.Array:
        return jax.lax.dynamic_slice_in_dim(
            source.tensor.tiling.to_blocks(x), first, count, axis=-3
        )

    return source.take(take)


def _for_each(
    chosen: jax.Array, body: Callable[[jax.Array, _Progress], _Progress], progress: _Progress
) -> _Progress:
    blocks = jnp.nonzero(chosen, size=len(chosen))[0].astype(jnp.int32)
    return jax.lax.fori_loop(0, jnp.sum(chosen), lambda i, p: body(blocks[i], p), progress)


def _per_block(values: jax.Array, like: jax.Array) -> jax.Array:
    return lift(values[:, None, None], like.ndim)


def _close(step: Step, progress: _Progress) -> tuple[jax.Array, Ledger]:
    held = step.after.held > 0
    age = jnp.minimum(step.after.age, np.iinfo(np.int32).max - 1) + held
    peak = jnp.where(lift(held[:, 1], progress.peak.ndim), progress.peak, 0.0)
    return progress.pool, Ledger(step.after.pages, age, peak, progress.energy)
