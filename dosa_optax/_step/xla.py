"""Everything that is written for XLA's sake. No function here changes a result."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from dosa_optax._step.numerics import clean, widen
from dosa_optax._step.packing import Packing

B = TypeVar("B")
T = TypeVar("T")
ElementWise = Callable[[jax.Array], jax.Array]

_CHEAP_TO_STORE = 2**14
_FOLDS = 16
_MARK = 2.0**108


class Sums(NamedTuple):
    """A clean gradient's squares, summed plainly and with weights whose mean is 1.

    A GPU fuses no third sum down the columns, so the second also counts what is not finite: each
    such element adds a huge negative mark to it.
    """

    squares: jax.Array
    marked: jax.Array

    @property
    def weighted(self) -> jax.Array:
        return jnp.where(self.marked < 0, self.squares, self.marked)

    @property
    def not_finite(self) -> jax.Array:
        return jnp.round(jnp.clip(self.marked / -_MARK, 0, 2**24))


# (the axes to sum over, the weights)
Summing = Callable[[tuple[int, ...], Any], Sums]


def with_clean_sums(
    measure: Callable[[Summing], tuple[jax.Array, T]], grad: jax.Array, limit: jax.Array
) -> tuple[jax.Array, T]:
    """Calls `measure`, which first returns sums of squares that cover the whole gradient.

    Both sums must come from one read: on a TPU that takes a variadic reduction, and on a GPU two
    plain ones. A CPU is fast only at sums of products, so it cleans only if those show the need.
    """

    def terms(grad: jax.Array, weights: Any) -> tuple[jax.Array, jax.Array]:
        square = jnp.square(clean(grad, limit))
        return square, jnp.where(jnp.isfinite(widen(grad)), square * weights, -_MARK)

    def plain(axes: tuple[int, ...], weights: Any) -> Sums:
        return Sums(*(jnp.sum(term, axes, keepdims=True) for term in terms(grad, weights)))

    def afresh(axes: tuple[int, ...], weights: Any) -> Sums:
        return Sums(*(_sum_in_two(x, axes) for x in terms(_unshared(grad, axes, 0), weights)))

    def variadic(axes: tuple[int, ...], weights: Any) -> Sums:
        sums = jax.lax.reduce(terms(grad, weights), (np.float32(0),) * 2, _add_pairs, axes)
        return Sums(*(jnp.expand_dims(total, axes) for total in sums))

    def hopeful(axes: tuple[int, ...], weights: Any) -> Sums:
        first, second = (widen(_unshared(grad, axes, k)) for k in (0, 1))
        squares = jnp.sum(first * first, axes, keepdims=True)
        weighted = jnp.sum(second * second * weights, axes, keepdims=True)
        return Sums(squares, weighted)

    def apart(axes: tuple[int, ...], weights: Any) -> Sums:
        return Sums(
            *(_unstored_sum(terms(_unshared(grad, axes, k), weights)[k], axes) for k in (0, 1))
        )

    def on_cpu() -> tuple[jax.Array, T]:
        hoped = measure(hopeful)
        return jax.lax.cond(jnp.all(hoped[0] <= limit**2), lambda: hoped, lambda: measure(apart))

    on_gpu = dict.fromkeys(("cuda", "rocm"), lambda: measure(afresh))
    others = {} if _on_a_mesh(grad) else {"cpu": on_cpu, "tpu": lambda: measure(variadic)}
    return jax.lax.platform_dependent(**on_gpu, **others, default=lambda: measure(plain))


def count_not_finite(x: jax.Array) -> jax.Array:
    """As float32. A CPU would store the flags first, so it looks at a plain sum before that."""

    def count() -> jax.Array:
        return _unstored_sum((~jnp.isfinite(x)).astype(jnp.float32), tuple(range(x.ndim))).sum()

    def on_cpu() -> jax.Array:
        return jax.lax.cond(jnp.isfinite(jnp.sum(x)), lambda: jnp.float32(0), count)

    def plain() -> jax.Array:
        return jnp.sum(~jnp.isfinite(x), dtype=jnp.float32)

    return (
        plain()
        if x.size <= _CHEAP_TO_STORE
        else jax.lax.platform_dependent(cpu=on_cpu, default=plain)
    )


def mean_of(function: ElementWise, x: jax.Array, axes: tuple[int, ...]) -> jax.Array:
    """The mean of `function(x)`, which is never stored."""
    if _on_a_mesh(x):
        # Parts of a sharded axis would cross devices.
        return jnp.mean(function(x), axes, keepdims=True)
    axis = max(axes, key=lambda axis: x.shape[axis])

    def terms(start: int, extent: int) -> jax.Array:
        return function(jax.lax.slice_in_dim(x, start, start + extent, axis=axis))

    return _mean_of_parts(terms, x.shape, axis, axes)


def mean_in_window(
    function: ElementWise,
    x: jax.Array,
    start: jax.Array,
    width: int,
    axis: int,
    axes: tuple[int, ...],
) -> jax.Array:
    """The same over `width` indices of `axis`, for a function that keeps 0 at 0."""
    if _on_a_mesh(x):
        # The axis may be sharded, and a slice would gather it.
        place = jax.lax.broadcasted_iota(jnp.int32, x.shape, axis) - start
        window = jnp.where((place >= 0) & (place < width), x, 0)
        total = jnp.sum(function(window), axes, keepdims=True)
        return total / (math.prod(x.shape[each] for each in axes) // x.shape[axis] * width)

    def terms(offset: int, extent: int) -> jax.Array:
        return function(jax.lax.dynamic_slice_in_dim(x, start + offset, extent, axis))

    return _mean_of_parts(terms, (*x.shape[:axis], width, *x.shape[axis + 1 :]), axis, axes)


def mean_square_of_levels(
    packing: Packing, words: jax.Array, offset: float, axes: tuple[int, ...]
) -> jax.Array:
    """The mean of `(level + offset)**2`, with no tensor of levels in between."""

    def square(levels: jax.Array) -> jax.Array:
        return jnp.square(2 * levels + int(2 * offset))

    def unpacked() -> jax.Array:
        return mean_of(lambda x: square(x).astype(jnp.float32), packing.unpack(words), axes) / 4

    def by_field(words: jax.Array) -> tuple[jax.Array, ...]:
        return tuple(square(packing.field(words, index)) for index in range(packing.fields))

    def of_word(words: jax.Array) -> jax.Array:
        return functools.reduce(jnp.add, by_field(words)).astype(jnp.float32)

    def fields_apart() -> jax.Array:
        # In integers, whose sums a CPU may reorder, and so vectorise.
        sums = jax.lax.reduce(fields, (np.int32(0),) * len(fields), _add_pairs, axes)
        grouped = jnp.stack([jnp.expand_dims(x, axes) for x in sums], packing.axis + 1)
        return packing.ungrouped(grouped).astype(jnp.float32) / (4 * length)

    fields = by_field(words)
    length = math.prod(packing.shape[axis] for axis in axes)
    if packing.axis not in axes and length << 2 * packing.bits < 2**31 and not _on_a_mesh(words):
        return jax.lax.platform_dependent(tpu=fields_apart, cpu=fields_apart, default=unpacked)
    if packing.axis in axes and packing.shape[packing.axis] % packing.fields == 0:
        return mean_of(of_word, words, axes) / (4 * packing.fields)
    return unpacked()


def rewrite_words(
    packing: Packing, function: Callable[[jax.Array, T], jax.Array], words: jax.Array, operands: T
) -> jax.Array:
    """Packs `function(levels, operands)`, which is element-wise in arrays that broadcast.

    Taken a field at a time, it is element-wise in the words too, so XLA rewrites them in place.
    A TPU cannot slice every eighth row cheaply, and takes all the fields at once.
    """

    def by_field() -> jax.Array:
        def field(index: int) -> jax.Array:
            # A CPU vectorises a gather, unlike a slice. On a mesh it would sum whole tensors.
            parts = jax.tree.map(lambda x: packing.part(x, index, not _on_a_mesh(words)), operands)
            return packing.placed(function(packing.field(words, index), parts), index)

        return functools.reduce(jnp.bitwise_or, map(field, range(packing.fields)))

    def at_once() -> jax.Array:
        packed = packing.pack(function(packing.unpack(words), operands))
        # This is not in place. Left alone, XLA would copy every tensor's old words at the start.
        packed, zero = jax.lax.optimization_barrier((packed, jnp.zeros((), packed.dtype)))
        return packed | zero

    return jax.lax.platform_dependent(tpu=at_once, default=by_field)


def overwrite_in_parts(
    function: Callable[[jax.Array, T, Any], jax.Array],
    x: jax.Array,
    operands: T,
    axis: int,
    period: int,
) -> jax.Array:
    """`function(x, operands, 0)`, which repeats something every `period` indices of `axis`.

    A TPU and a CPU would store what is repeated at full size. They go in place through parts of
    `axis` instead, and the last argument is where a part starts.
    """
    size = x.shape[axis]
    extent = min(-(-size // (_FOLDS * period)) * period, size)

    def rewrite(start: Any, x: jax.Array, extent: int) -> jax.Array:
        def part(y: jax.Array) -> jax.Array:
            return y if y.shape[axis] == 1 else jax.lax.dynamic_slice_in_dim(y, start, extent, axis)

        def read() -> jax.Array:
            return function(part(x), jax.tree.map(part, operands), start)

        return jax.lax.dynamic_update_slice_in_dim(*before_overwriting(x, read, start), start, axis)

    def in_parts() -> jax.Array:
        whole, rest = divmod(size, extent)
        y = jax.lax.fori_loop(0, whole, lambda k, y: rewrite(k * extent, y, extent), x)
        return rewrite(jnp.int32(size - rest), y, rest) if rest else y

    return jax.lax.platform_dependent(
        tpu=in_parts, cpu=in_parts, default=lambda: function(x, operands, 0)
    )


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

    if len(x) > _CHEAP_TO_STORE:
        return cumulative()
    return jax.lax.platform_dependent(cpu=cumulative, default=masked)


def over_tiles(loop: Callable[[int | None], T], batch: int, sliceable: bool) -> T:
    """Runs `loop(None)`, which slices one tile a trip, or `loop(batch)`, which gathers several.

    On a GPU each trip launches about ten kernels and waits for the host. And to slice along an
    axis that is sharded in a way that we were not told, XLA would gather the whole tensor.
    """
    if not sliceable:
        return loop(batch)
    gathered = functools.partial(loop, batch)
    return jax.lax.platform_dependent(cuda=gathered, rocm=gathered, default=lambda: loop(None))


def read_again(x: jax.Array, after: jax.Array) -> jax.Array:
    """XLA would store in float32 what two passes compute from `x`. Now each computes its own."""
    return jax.lax.optimization_barrier((x, after))[0]


def computed_once(vectors: T) -> T:
    """Small operands of a tensor's pass. A CPU would compute them again for each element."""
    barrier = functools.partial(jax.lax.optimization_barrier, vectors)
    return jax.lax.platform_dependent(cpu=barrier, default=lambda: vectors)


def opaque(constants: T, runtime: jax.Array) -> T:
    """Scalars that XLA cannot fold into kernels, so that equal layers compile theirs once."""
    return jax.lax.platform_dependent(
        cpu=lambda: _confined(lambda: jax.tree.map(jnp.asarray, constants), runtime),
        default=lambda: jax.lax.optimization_barrier(constants),
    )


def stack(rows: list[jax.Array]) -> jax.Array:
    """`jnp.stack`. On a GPU, fused with a later normalisation, it may fail to compile."""
    return jax.lax.optimization_barrier(jnp.stack(rows))


def read_first(read: Callable[[], T], runtime: jax.Array) -> T:
    """Slices of buffers that are then written in place. Left unstored, a CPU copies the buffers."""
    return jax.lax.platform_dependent(cpu=lambda: _confined(read, runtime), default=read)


def before_overwriting(buffers: B, read: Callable[[], T], readers: Any) -> tuple[B, T]:
    """Finishes `read()`, and the arrays `readers`, before `buffers` can be written in place.

    XLA copies a buffer whose reads and writes are not ordered. A CPU drops barriers too early,
    so there the writes must use some of what `read` returns.
    """
    # Traced once, for its three uses.
    read = jax.jit(read)

    def barrier() -> tuple[B, T]:
        return jax.lax.optimization_barrier((buffers, read(), readers))[:2]

    return jax.lax.platform_dependent(
        cpu=lambda: (buffers, _confined(read, readers)), default=barrier
    )


def _on_a_mesh(x: jax.Array) -> bool:
    """There, a variadic reduction would gather every device's partial sums."""
    mesh = jax.typeof(x).sharding.mesh
    return (jax.sharding.get_abstract_mesh() if mesh.empty else mesh).size > 1


def _confined(compute: Callable[[], T], runtime: Any) -> T:
    """`compute()` in a branch that is always taken, given any arrays known only at run time.

    A CPU's schedule keeps all tensors' temporaries at once, but those of a branch end with it.
    """
    firsts = jnp.stack([x.ravel()[0].astype(jnp.float32) for x in jax.tree.leaves(runtime)])

    def never() -> T:
        return jax.tree.map(jnp.zeros_like, jax.eval_shape(compute))

    return jax.lax.cond(jnp.all(firsts != -jnp.inf), compute, never)


def _mean_of_parts(
    terms: Callable[[int, int], jax.Array], shape: tuple[int, ...], axis: int, axes: tuple[int, ...]
) -> jax.Array:
    """`terms(start, extent)` is a part of `axis`. A CPU stores what it sums, so it adds parts."""
    extent, rest = divmod(shape[axis], _FOLDS)

    def folded() -> jax.Array:
        if rest or math.prod(shape) <= _CHEAP_TO_STORE:
            return _unstored_sum(terms(0, shape[axis]), axes)
        added = sum(terms(k * extent, extent) for k in range(_FOLDS))
        # This changes no value, but keeps the additions out of the reduction.
        return jnp.sum(jax.lax.reduce_precision(added, 8, 23), axes, keepdims=True)

    total = jax.lax.platform_dependent(
        cpu=folded, default=lambda: jnp.sum(terms(0, shape[axis]), axes, keepdims=True)
    )
    return total / math.prod(shape[each] for each in axes)


def _sum_in_two(terms: jax.Array, axes: tuple[int, ...]) -> jax.Array:
    """A sum down few columns leaves a GPU so idle that XLA would rather store the terms first."""
    axis, results = axes[0], terms.size // math.prod(terms.shape[each] for each in axes)
    parts = math.gcd(terms.shape[axis], _FOLDS)
    if axes[-1] == terms.ndim - 1 or results > _CHEAP_TO_STORE or terms.size < 2**18:
        return jnp.sum(terms, axes, keepdims=True)
    split = terms.reshape(*terms.shape[:axis], parts, -1, *terms.shape[axis + 1 :])
    partial = jnp.sum(split, tuple(each + 1 for each in axes), keepdims=True)
    return jax.lax.optimization_barrier(partial).sum(axis)


def _unstored_sum(terms: jax.Array, axes: tuple[int, ...]) -> jax.Array:
    """Unlike a plain reduction, a variadic one reads its terms as they are computed."""
    if _on_a_mesh(terms):
        return jnp.sum(terms, axes, keepdims=True)
    twice = jax.lax.reduce((terms, terms), (np.float32(0),) * 2, _add_pairs, axes)
    return jnp.expand_dims(jnp.maximum(*twice), axes)


def _unshared(x: jax.Array, axes: tuple[int, ...], reader: int) -> jax.Array:
    """XLA stores the terms that two sums share. Behind its own barriers, each computes its own."""
    for _ in range(1 + 2 * axes[0] + reader):
        x = jax.lax.optimization_barrier(x)
    return x


def _add_pairs(left: tuple[jax.Array, ...], right: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
    return tuple(map(jnp.add, left, right))
