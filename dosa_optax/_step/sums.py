"""Sums over a tensor whose terms are never stored, in the form that each compiler does best."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from dosa_optax._step.numerics import straight_through, widen
from dosa_optax._step.packing import Packing
from dosa_optax._step.xla import CHEAP_TO_STORE, FOLDS, on_a_mesh, on_gpus

T = TypeVar("T")
Axes = tuple[int, ...]
ElementWise = Callable[[jax.Array], jax.Array]

_MARK = 2.0**108
_GPU_PARTS = 8


class Sums(NamedTuple):
    """A clean gradient's squares, summed plainly and with weights.

    The second also counts what is not finite: each such element adds a huge negative mark to it.
    """

    squares: jax.Array
    marked: jax.Array

    @property
    def not_finite(self) -> jax.Array:
        return jnp.round(jnp.clip(self.marked / -_MARK, 0, 2**24))


# (the axes to sum over, the weights)
Summing = Callable[[Axes, ArrayLike], Sums]


def with_clean_sums(
    measure: Callable[[Summing], tuple[jax.Array, T]], grad: jax.Array, limit: jax.Array
) -> tuple[jax.Array, T]:
    """Calls `measure`, which first returns sums of squares that cover the whole gradient.

    An accelerator takes both sums from one read. A CPU is fast only at sums of products, so it
    cleans the gradient only if those show the need.
    """

    def terms(grad: jax.Array, weights: ArrayLike) -> tuple[jax.Array, jax.Array]:
        finite, square = jnp.isfinite(widen(grad)), jnp.minimum(widen(grad) ** 2, limit**2)
        return jnp.where(finite, square, 0.0), jnp.where(finite, square * weights, -_MARK)

    def plain(axes: Axes, weights: ArrayLike) -> Sums:
        return Sums(*together(terms(grad, weights), axes))

    def on_gpu(axes: Axes, weights: ArrayLike) -> Sums:
        return Sums(*_on_gpu(terms(_unshared(grad, axes, 0), weights), axes))

    def hopeful(axes: Axes, weights: ArrayLike) -> Sums:
        first, second = (widen(_unshared(grad, axes, k)) for k in (0, 1))
        squares = jnp.sum(first * first, axes, keepdims=True)
        return Sums(squares, jnp.sum(second * (second * weights), axes, keepdims=True))

    def apart(axes: Axes, weights: ArrayLike) -> Sums:
        return Sums(*(_unstored(terms(_unshared(grad, axes, k), weights)[k], axes) for k in (0, 1)))

    def on_cpu() -> tuple[jax.Array, T]:
        hoped = measure(hopeful)
        return jax.lax.cond(jnp.all(hoped[0] <= limit**2), lambda: hoped, lambda: measure(apart))

    paths = on_gpus(lambda: measure(on_gpu)) | ({} if on_a_mesh(grad) else {"cpu": on_cpu})
    return jax.lax.platform_dependent(**paths, default=lambda: measure(plain))


def together(terms: tuple[jax.Array, ...], axes: Axes) -> tuple[jax.Array, ...]:
    """The sum of each, in one kernel. On a mesh that would gather every device's partial sums."""
    plain = tuple(jnp.sum(each, axes, each.dtype, keepdims=True) for each in terms)
    if on_a_mesh(terms[0]):
        return plain
    zeros, terms = tuple(np.zeros((), each.dtype) for each in terms), jax.lax.stop_gradient(terms)
    totals = jax.lax.reduce(terms, zeros, lambda a, b: tuple(map(jnp.add, a, b)), axes)
    # JAX cannot differentiate that form unless every term has a derivative.
    return tuple(
        straight_through(x.reshape(y.shape), y) for x, y in zip(totals, plain, strict=True)
    )


def count_not_finite(x: jax.Array) -> jax.Array:
    """As float32. A CPU would store the flags first, so it looks at a plain sum before that."""

    def count() -> jax.Array:
        return _unstored((~jnp.isfinite(x)).astype(jnp.float32), tuple(range(x.ndim))).sum()

    def on_cpu() -> jax.Array:
        return jax.lax.cond(jnp.isfinite(jnp.sum(x)), lambda: jnp.float32(0), count)

    def plain() -> jax.Array:
        return jnp.sum(~jnp.isfinite(x), dtype=jnp.float32)

    if x.size <= CHEAP_TO_STORE:
        return plain()
    return jax.lax.platform_dependent(cpu=on_cpu, default=plain)


def mean_of(
    function: ElementWise, x: jax.Array, axes: Axes, zero_where: jax.Array | None = None
) -> jax.Array:
    """The mean of `function(x)`. The mask broadcasts to `x`."""
    axis = max(axes, key=lambda axis: x.shape[axis])

    def terms(start: int, extent: int) -> jax.Array:
        def part(y: jax.Array) -> jax.Array:
            whole = y.shape[axis] == 1
            return y if whole else jax.lax.slice_in_dim(y, start, start + extent, axis=axis)

        values = function(part(x))
        return values if zero_where is None else jnp.where(part(zero_where), 0.0, values)

    if on_a_mesh(x):
        # Parts of a sharded axis would cross devices.
        return jnp.mean(terms(0, x.shape[axis]), axes, keepdims=True)
    return _mean_of_parts(terms, x.shape, axis, axes)


def mean_in_window(
    function: ElementWise, x: jax.Array, start: jax.Array, width: int, axis: int, axes: Axes
) -> jax.Array:
    """The same over `width` indices of `axis`, for a function that keeps 0 at 0."""
    if on_a_mesh(x):
        # The axis may be sharded, and a slice would gather it.
        place = jax.lax.broadcasted_iota(jnp.int32, x.shape, axis) - start
        window = jnp.where((place >= 0) & (place < width), x, 0)
        total = jnp.sum(function(window), axes, keepdims=True)
        return total / (math.prod(x.shape[each] for each in axes) // x.shape[axis] * width)

    def terms(offset: int, extent: int) -> jax.Array:
        return function(
            jax.lax.dynamic_slice_in_dim(
                x, start + offset, extent, axis, allow_negative_indices=False
            )
        )

    return _mean_of_parts(terms, (*x.shape[:axis], width, *x.shape[axis + 1 :]), axis, axes)


def mean_square_of_levels(
    packing: Packing, words: jax.Array, halves: bool, axes: Axes
) -> jax.Array:
    """The mean square of the levels, or with `halves` of the levels plus a half."""
    length, unit = math.prod(packing.shape[axis] for axis in axes), 4 if halves else 1

    def square(levels: jax.Array) -> jax.Array:
        return jnp.square(2 * levels + 1 if halves else levels)

    def by_field(words: jax.Array) -> tuple[jax.Array, ...]:
        return tuple(square(packing.field(words, index)) for index in range(packing.fields))

    def of_word(words: jax.Array) -> jax.Array:
        return functools.reduce(jnp.add, by_field(words)).astype(jnp.float32)

    if packing.axis not in axes and length << 2 * packing.bits < 2**31 and not on_a_mesh(words):
        # In integers, whose sums a CPU may reorder, and so vectorise.
        grouped = jnp.stack(together(by_field(words), axes), packing.axis + 1)
        return packing.ungrouped(grouped).astype(jnp.float32) / (unit * length)
    if packing.axis in axes and packing.shape[packing.axis] % packing.fields == 0:
        return jax.lax.platform_dependent(
            **on_gpus(lambda: _on_gpu((of_word(words),), axes)[0] / (unit * length)),
            default=lambda: mean_of(of_word, words, axes) / (unit * packing.fields),
        )
    return mean_of(lambda x: square(x).astype(jnp.float32), packing.unpack(words), axes) / unit


def sums_before(x: jax.Array) -> jax.Array:
    """Along the leading axis, the sum before each entry, then the total.

    On an accelerator one masked sum compiles in a third of the time of a cumulative one.
    """
    x = x.astype(jnp.promote_types(x.dtype, jnp.int32))

    def cumulative() -> jax.Array:
        return jnp.cumsum(jnp.concatenate([jnp.zeros_like(x[:1]), x]), axis=0, dtype=x.dtype)

    def masked() -> jax.Array:
        earlier = jnp.tri(len(x) + 1, len(x), -1, bool).reshape(-1, len(x), *[1] * (x.ndim - 1))
        return jnp.sum(jnp.where(earlier, x[None], 0), axis=1, dtype=x.dtype)

    if len(x) > CHEAP_TO_STORE:
        return cumulative()
    return jax.lax.platform_dependent(cpu=cumulative, default=masked)


def _mean_of_parts(
    terms: Callable[[int, int], jax.Array], shape: tuple[int, ...], axis: int, axes: Axes
) -> jax.Array:
    """`terms(start, extent)` is a part of `axis`. A CPU stores what it sums, so it adds parts."""
    extent, rest = divmod(shape[axis], FOLDS)

    def folded() -> jax.Array:
        if not extent or math.prod(shape) <= CHEAP_TO_STORE:
            return _unstored(terms(0, shape[axis]), axes)
        added = sum(terms(k * extent, extent) for k in range(FOLDS))
        # This changes no value, but keeps the additions out of the reduction.
        total = jnp.sum(jax.lax.reduce_precision(added, 8, 23), axes, keepdims=True)
        return total + _unstored(terms(FOLDS * extent, rest), axes) if rest else total

    def on_gpu() -> jax.Array:
        # For a single sum down the columns, XLA may transpose the tensor. For a pair it does not.
        return jnp.maximum(*_on_gpu((terms(0, shape[axis]),) * 2, axes))

    total = jax.lax.platform_dependent(
        **on_gpus(on_gpu),
        cpu=folded,
        default=lambda: jnp.sum(terms(0, shape[axis]), axes, keepdims=True),
    )
    return total / math.prod(shape[each] for each in axes)


def _on_gpu(terms: tuple[jax.Array, ...], axes: Axes) -> tuple[jax.Array, ...]:
    """A sum down few columns leaves a GPU so idle that XLA would rather store the terms first."""
    shape, size, axis = terms[0].shape, terms[0].size, axes[0]
    few = size // math.prod(shape[each] for each in axes) <= CHEAP_TO_STORE < size
    if not few or axes[-1] == len(shape) - 1 or on_a_mesh(terms[0]):
        return together(terms, axes)
    parts = math.gcd(shape[axis], _GPU_PARTS)
    split = tuple(x.reshape(*shape[:axis], parts, -1, *shape[axis + 1 :]) for x in terms)
    partial = [x.squeeze(axis + 1) for x in together(split, tuple(each + 1 for each in axes))]
    # Unlike a second sum, additions fuse with what follows.
    return tuple(
        functools.reduce(jnp.add, jnp.split(x, parts, axis))
        for x in jax.lax.optimization_barrier(partial)
    )


def _unstored(terms: jax.Array, axes: Axes) -> jax.Array:
    """Unlike a plain reduction on a CPU, a variadic one reads its terms as they are computed."""
    return jnp.maximum(*together((terms, terms), axes))


def _unshared(x: jax.Array, axes: Axes, reader: int) -> jax.Array:
    """XLA stores the terms that two sums share. Behind its own barriers, each computes its own."""
    for _ in range(1 + 2 * axes[0] + reader):
        x = jax.lax.optimization_barrier(x)
    return x
