"""What is written for a compiler's sake. No function here changes a result.

Each gives what the step costs without it and with it, on JAX 0.10.2: by the H100's compiler for a
GPU, and measured for a CPU. B/p is bytes of temporaries a parameter. The TPU's paths are unchecked.
"""

import functools
import math
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from dosa_optax._core.numerics import Axes, straight_through, widen
from dosa_optax._core.packing import Packing

B = TypeVar("B")
T = TypeVar("T")

_CHEAP_TO_STORE = 2**14
_GPU_PARTS = 8
_SLABS = 32


def on_a_mesh(x: jax.Array) -> bool:
    mesh = jax.typeof(x).sharding.mesh
    return (jax.sharding.get_abstract_mesh() if mesh.empty else mesh).size > 1


def gpu_or_other(gpu: Callable[[], T], other: Callable[[], T]) -> T:
    return jax.lax.platform_dependent(cuda=gpu, rocm=gpu, default=other)


def cpu_or_other(cpu: Callable[[], T], other: Callable[[], T]) -> T:
    return jax.lax.platform_dependent(cpu=cpu, default=other)


def sums(terms: tuple[jax.Array, ...], axes: Axes) -> tuple[jax.Array, ...]:
    """The sum of each, from one read of what they are computed from.

    Separate sums would store their terms first: 1.0 B/p on a GPU and 3.3 on a CPU, against none.
    """
    if on_a_mesh(terms[0]):
        # One joint sum would gather every device's partial sums.
        return tuple(jnp.sum(each, axes, each.dtype, keepdims=True) for each in terms)
    shape, axes = terms[0].shape, tuple(sorted(axis % terms[0].ndim for axis in axes))
    size, first = terms[0].size, axes[0]
    few = size // math.prod(shape[axis] for axis in axes) <= _CHEAP_TO_STORE < size
    if not few or axes[-1] == len(shape) - 1:
        return _joint_sums(terms, axes)

    def in_parts() -> tuple[jax.Array, ...]:
        # A sum down few columns leaves a GPU so idle that XLA would rather store the terms:
        # 0.13 B/p against none, on two layers of GPT-2.
        parts = math.gcd(shape[first], _GPU_PARTS)
        split = tuple(x.reshape(*shape[:first], parts, -1, *shape[first + 1 :]) for x in terms)
        partial = _joint_sums(split, tuple(axis + 1 for axis in axes))
        partial = jax.lax.optimization_barrier(tuple(x.squeeze(first + 1) for x in partial))
        return tuple(jnp.sum(x, first, x.dtype, keepdims=True) for x in partial)

    return gpu_or_other(in_parts, lambda: _joint_sums(terms, axes))


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _joint_sums(terms: tuple[jax.Array, ...], axes: Axes) -> tuple[jax.Array, ...]:
    zeros = tuple(np.zeros((), each.dtype) for each in terms)
    totals = jax.lax.reduce(terms, zeros, lambda a, b: tuple(map(jnp.add, a, b)), axes)
    return tuple(jnp.expand_dims(each, axes) for each in totals)


@_joint_sums.defjvp
def _(axes: Axes, primals: tuple[T], tangents: tuple[T]) -> tuple[T, T]:
    # JAX cannot transpose a joint sum.
    plain = functools.partial(jax.tree.map, lambda x: jnp.sum(x, axes, x.dtype, keepdims=True))
    return jax.jvp(plain, primals, tangents)


def total(terms: jax.Array, axes: Axes) -> jax.Array:
    """A sum whose terms are never stored. For a single one, XLA may store or transpose them."""
    return jnp.maximum(*sums((terms, terms), axes))


def sums_of_squares(
    grad: jax.Array, limit: jax.Array, axes: Axes, weights: jax.Array | None = None
) -> tuple[jax.Array, ...]:
    """The sums of `clean(grad, limit) ** 2`, then the same with `weights`.

    Without weights, the second result counts the elements that are not finite. A CPU is fast only
    at sums of products, so it cleans the gradient only if those show the need. On ResNet-18 that
    takes the step from 29 to 11 ms.
    """

    def cleaned() -> tuple[jax.Array, ...]:
        wide = widen(_unshared(grad, 1 + (weights is None)))
        finite, zeros = jnp.isfinite(wide), jnp.zeros_like(wide)
        square = jax.lax.select(finite, jnp.minimum(wide * wide, limit * limit), zeros)
        other = (~finite).astype(jnp.float32) if weights is None else square * weights
        plain, other = sums((square, other), axes)
        # Neither is negative. If nothing read the second, XLA would store the first one's terms.
        return jnp.where(other < 0, other, plain), other

    def if_needed() -> tuple[jax.Array, ...]:
        first, second, third = (widen(_unshared(grad, k)) for k in (3, 4, 5))
        if weights is None:
            plain = jnp.sum(first * first, axes, keepdims=True)
            other = jnp.zeros_like(plain)
        else:
            plain = jnp.sum(second * second, axes, keepdims=True)
            other = jnp.sum(third * (third * weights), axes, keepdims=True)
        return jax.lax.cond(jnp.all(plain <= limit * limit), lambda: (plain, other), cleaned)

    return cleaned() if on_a_mesh(grad) else cpu_or_other(if_needed, cleaned)


def _unshared(x: jax.Array, reader: int) -> jax.Array:
    """XLA stores the terms that two sums share. Behind its own barriers, each computes its own.

    On a CPU that saves 4 B/p.
    """
    for _ in range(reader):
        x = jax.lax.optimization_barrier(x)
    return x


def count_not_finite(x: jax.Array) -> jax.Array:
    """As float32. A CPU would store the flags first, so it looks at a plain sum before that."""

    def count() -> jax.Array:
        return jnp.sum(~jnp.isfinite(x), dtype=jnp.float32)

    def if_needed() -> jax.Array:
        def unstored() -> jax.Array:
            return total((~jnp.isfinite(x)).astype(jnp.float32), tuple(range(x.ndim))).sum()

        return jax.lax.cond(jnp.isfinite(jnp.sum(x)), lambda: jnp.float32(0), unstored)

    return count() if x.size <= _CHEAP_TO_STORE else cpu_or_other(if_needed, count)


def sum_of_levels(
    packing: Packing, function: Callable[[jax.Array], jax.Array], words: jax.Array, axes: Axes
) -> jax.Array:
    """The float32 sum of an integer function of the levels, which is below `4 ** bits`.

    Taken a field at a time, each word is read once, and not once for each of its levels. On a
    CPU that takes ResNet-18's step from 17 to 11 ms.
    """
    axes = tuple(axis % words.ndim for axis in axes)
    length = math.prod(packing.shape[axis] for axis in axes)
    fields = [function(packing.field(words, index)) for index in range(packing.fields)]
    is_full = words.shape[packing.axis] * packing.fields == packing.shape[packing.axis]
    if packing.axis in axes and is_full:
        return total(functools.reduce(jnp.add, fields).astype(jnp.float32), axes)
    if packing.axis not in axes and length << 2 * packing.bits < 2**31:
        # In integers, whose sums a CPU may reorder, and so vectorise.
        grouped = jnp.stack(sums(tuple(fields), axes), packing.axis + 1)
        return packing.ungrouped(grouped).astype(jnp.float32)
    return total(function(packing.unpack(words)).astype(jnp.float32), axes)


def low_bits_of_nearest(x: jax.Array, packing: Packing) -> jax.Array:
    """Int32 whose lowest field is the integer nearest `x`. A GPU's own rounding is far slower."""
    if packing.fields == 1:
        # Asked to store a float's lowest byte, CUDA 12.9 and 13.0 convert its value instead.
        return jnp.round(x).astype(jnp.int32)
    # Float32 numbers near this are one apart, so adding it rounds.
    return jax.lax.bitcast_convert_type(x + 1.5 * 2**23, jnp.int32)


def rewrite_words(
    packing: Packing, function: Callable[[jax.Array, T], jax.Array], words: jax.Array, operands: T
) -> jax.Array:
    """Packs `function(levels, operands)`, which is element-wise in arrays that broadcast.

    Taken a field at a time, it is element-wise in the words too, so XLA rewrites them in place.
    A CPU's step would take 1.8 times as long.
    """

    def by_field(words: jax.Array, part: Callable[[jax.Array, int], jax.Array], of: T) -> jax.Array:
        def field(index: int) -> jax.Array:
            parts = jax.tree.map(lambda x: part(x, index), of)
            return packing.placed(function(packing.field(words, index), parts), index)

        return functools.reduce(jnp.bitwise_or, map(field, range(packing.fields)))

    def sliced() -> jax.Array:
        axis, grouped = packing.axis + 1, jax.tree.map(packing.grouped, operands)
        return by_field(jnp.expand_dims(words, axis), packing.part, grouped).squeeze(axis)

    def gathered() -> jax.Array:
        # A CPU fuses a gather, unlike a slice, which costs 1.6 B/p. On a mesh it would sum whole
        # tensors.
        if on_a_mesh(words):
            return sliced()
        return by_field(words, packing.gathered, operands)

    def at_once() -> jax.Array:
        # A TPU cannot slice every eighth row cheaply. This is not in place, and left alone XLA
        # would copy every tensor's old words at the start.
        packed = packing.pack(function(packing.unpack(words), operands))
        packed, zero = jax.lax.optimization_barrier((packed, jnp.zeros((), packed.dtype)))
        return packed | zero

    return jax.lax.platform_dependent(tpu=at_once, cpu=gathered, default=sliced)


def thin_product(left: jax.Array, right: jax.Array, dtype: DTypeLike) -> jax.Array:
    """`sum(left * right, -1)` in float32, as outer products of factors rounded to `dtype`.

    Measured on an H100, a subspace's step takes 9.7 ms. In the layout that XLA chooses it takes
    11.7, or 15 with float32 factors. A matrix product takes 8.5, but is stored: 0.4 B/p more.
    """

    def by_term(side: jax.Array) -> jax.Array:
        side = jnp.moveaxis(side, -1, 0).astype(dtype)
        # Only a flat array's layout is ours to choose. Neighbours in it are read together.
        flat = computed_once(side if on_a_mesh(side) else side.ravel())
        return flat.reshape(side.shape)

    sides = by_term(left), by_term(right)
    return functools.reduce(jnp.add, (widen(a) * widen(b) for a, b in zip(*sides, strict=True)))


def computed_once(vectors: T) -> T:
    """Small operands of a tensor's pass. XLA would compute them again for each element.

    It saves a tenth of a CPU's time on large matrices, and 0.1 B/p for a subspace on a GPU.
    """
    return jax.lax.optimization_barrier(vectors)


def read_again(arrays: T, after: jax.Array) -> T:
    """XLA would store in float32 what two passes compute from these. Now each computes its own.

    With `nesterov`, a CPU takes 13 ms and 0.1 B/p for ResNet-18, in place of 21 and 0.9.
    """
    return jax.lax.optimization_barrier((arrays, after))[0]


def finished(arrays: T, step: jax.Array) -> T:
    """`arrays`, all stored before anything reads or overwrites any of them. `step` is positive.

    A CPU drops barriers too early, so there they pass through a loop that takes no trip. With a
    pool, that takes it from 0.59 to 0.14 B/p.
    """

    def through_a_loop() -> T:
        def trip(_: jax.Array, arrays: T) -> T:
            return jax.tree.map(lambda x: x + x, arrays)

        fenced = jax.lax.fori_loop(step, jnp.zeros_like(step), trip, jax.lax.stop_gradient(arrays))
        return jax.tree.map(straight_through, fenced, arrays)

    return cpu_or_other(through_a_loop, lambda: jax.lax.optimization_barrier(arrays))


def before_overwriting(buffers: B, read: Callable[[], T], runtime: jax.Array) -> tuple[B, T]:
    """Finishes `read()` before `buffers` can be written in place.

    XLA copies a buffer whose reads and writes are not ordered. A CPU drops barriers too early,
    so there the writes must use some of what `read` returns. With a pool, that takes it from 0.79
    to 0.12 B/p.
    """
    # Traced once, for its three uses.
    read = jax.jit(read)
    return cpu_or_other(
        lambda: (buffers, _confined(read, runtime)),
        lambda: jax.lax.optimization_barrier((buffers, read())),
    )


def overwritten(
    x: jax.Array, function: Callable[[jax.Array], jax.Array], step: jax.Array
) -> jax.Array:
    """The element-wise `function(x)`, stored in the place of `x`, a slab at a time.

    The blend takes 4 B/p at once and 0.4 in slabs on a CPU, and 1.0 and 0.4 on a GPU.
    """
    axis = max(range(x.ndim), key=lambda axis: math.gcd(x.shape[axis], _SLABS))
    slabs = math.gcd(x.shape[axis], _SLABS)
    extent = x.shape[axis] // slabs

    def rewrite(index: jax.Array, x: jax.Array) -> jax.Array:
        start = index * extent
        places = start + jnp.arange(extent)

        def slab() -> jax.Array:
            # Unlike a slice, a gather fuses with what it reads.
            return jnp.take(function(x), places, axis, mode="clip")

        x, new = before_overwriting(x, slab, step + index)
        return jax.lax.dynamic_update_slice_in_dim(x, new, start, axis)

    def at_once() -> jax.Array:
        return finished(function(x), step)

    if on_a_mesh(x) or slabs == 1 or x.size <= _CHEAP_TO_STORE:
        return at_once()
    # A TPU fuses no gather, so it would compute the whole for each slab.
    in_slabs = functools.partial(jax.lax.fori_loop, 0, slabs, rewrite, x)
    return jax.lax.platform_dependent(tpu=at_once, default=in_slabs)


def read_first(read: Callable[[], T], runtime: jax.Array) -> T:
    """Slices of buffers that are then written in place. Left unstored, a CPU copies the buffers."""
    return cpu_or_other(lambda: _confined(read, runtime), read)


def _confined(compute: Callable[[], T], runtime: jax.Array) -> T:
    """`compute()` in a branch that is always taken, given a scalar known only at run time.

    A CPU's schedule keeps all tensors' temporaries at once, but those of a branch end with it.
    """

    def never() -> T:
        return jax.tree.map(jnp.zeros_like, jax.eval_shape(compute))

    return jax.lax.cond(runtime.astype(jnp.float32) != -jnp.inf, compute, never)


def unstack(x: jax.Array, step: jax.Array) -> list[jax.Array]:
    """`jnp.unstack`, in one launch or in launches of one kernel. `step` is positive."""

    def in_one_launch() -> list[jax.Array]:
        # A GPU joins slices only if they slice something computed: 500 launches fewer on GPT-2.
        computed = jax.lax.optimization_barrier(x) * jnp.minimum(step, 1).astype(x.dtype)
        return list(jax.lax.optimization_barrier(jnp.unstack(computed)))

    def at_unknown_places() -> list[jax.Array]:
        # A CPU compiles equal kernels once, but slices at known places differ. Twelve unrolled
        # layers would take twice as long to compile.
        places = _confined(lambda: list(np.arange(len(x), dtype=np.uint32)), step)
        stored = finished(x, step)
        return [jax.lax.dynamic_index_in_dim(stored, k, keepdims=False) for k in places]

    return cpu_or_other(at_unknown_places, in_one_launch)
