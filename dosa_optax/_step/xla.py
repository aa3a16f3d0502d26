"""Ordering, storing and overwriting arrays for XLA's sake. No function here changes a result."""

import functools
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp

from dosa_optax._step import hashing
from dosa_optax._step.numerics import straight_through
from dosa_optax._step.packing import Packing

B = TypeVar("B")
T = TypeVar("T")

CHEAP_TO_STORE = 2**14
FOLDS = 16


def on_gpus(path: Callable[[], T]) -> dict[str, Callable[[], T]]:
    """Arguments for `platform_dependent`."""
    return {"cuda": path, "rocm": path}


def on_a_mesh(x: jax.Array) -> bool:
    mesh = jax.typeof(x).sharding.mesh
    return (jax.sharding.get_abstract_mesh() if mesh.empty else mesh).size > 1


def rewrite_words(
    packing: Packing, function: Callable[[jax.Array, T], jax.Array], words: jax.Array, operands: T
) -> jax.Array:
    """Packs `function(levels, operands)`, which is element-wise in arrays that broadcast.

    Taken a field at a time, it is element-wise in the words too, so XLA rewrites them in place.
    A TPU cannot slice every eighth row cheaply, and takes all the fields at once.
    """

    def by_field(part: Callable[[jax.Array, int], jax.Array], operands: T) -> jax.Array:
        def field(index: int) -> jax.Array:
            parts = jax.tree.map(lambda x: part(x, index), operands)
            return packing.placed(function(packing.field(words, index), parts), index)

        return functools.reduce(jnp.bitwise_or, map(field, range(packing.fields)))

    def sliced() -> jax.Array:
        return by_field(packing.part, jax.tree.map(packing.grouped, operands))

    def at_once() -> jax.Array:
        packed = packing.pack(function(packing.unpack(words), operands))
        # This is not in place. Left alone, XLA would copy every tensor's old words at the start.
        packed, zero = jax.lax.optimization_barrier((packed, jnp.zeros((), packed.dtype)))
        return packed | zero

    # A CPU vectorises a gather, unlike a slice. On a mesh it would sum whole tensors.
    on_cpu = sliced if on_a_mesh(words) else lambda: by_field(packing.gathered, operands)
    return jax.lax.platform_dependent(tpu=at_once, cpu=on_cpu, default=sliced)


def overwrite_in_parts(
    function: Callable[[jax.Array, T, jax.Array | int], jax.Array],
    x: jax.Array,
    operands: T,
    axis: int,
    period: int,
) -> jax.Array:
    """`function(x, operands, 0)`, which repeats something every `period` indices of `axis`.

    A TPU and a CPU would store what is repeated at full size. They go in place through parts of
    `axis` instead, and the last argument is where a part starts. So does a GPU through the layers
    of a stack, which has a period of 1, since it would copy all of them.
    """
    size = x.shape[axis]
    extent = min(-(-size // (FOLDS * period)) * period, size)

    def rewrite(start: jax.Array, x: jax.Array, extent: int) -> jax.Array:
        def part(y: jax.Array) -> jax.Array:
            return y if y.shape[axis] == 1 else jax.lax.dynamic_slice_in_dim(y, start, extent, axis)

        def read() -> jax.Array:
            return function(part(x), jax.tree.map(part, operands), start)

        return jax.lax.dynamic_update_slice_in_dim(*before_overwriting(x, read, start), start, axis)

    def in_parts() -> jax.Array:
        whole, rest = divmod(size, extent)
        y = jax.lax.fori_loop(0, whole, lambda k, y: rewrite(k * extent, y, extent), x)
        return rewrite(jnp.int32(size - rest), y, rest) if rest else y

    if period == 1:
        return in_parts()
    return jax.lax.platform_dependent(
        tpu=in_parts, cpu=in_parts, default=lambda: function(x, operands, 0)
    )


def over_tiles(
    one_by_one: Callable[[], T], all_masked: Callable[[], T], sliceable: bool, wide: bool
) -> T:
    """Chooses between a loop that slices each held tile, and fixed passes over all the tiles.

    On a GPU a loop of unknown length waits for the host at every trip. But a pass stores a whole
    tensor's new moment, which takes too much memory if that is `wide`. And to slice along an axis
    that is sharded in a way that we were not told, XLA would gather the whole tensor.
    """
    if not sliceable:
        return all_masked()
    if wide:
        return one_by_one()
    return jax.lax.platform_dependent(**on_gpus(all_masked), default=one_by_one)


def read_again(arrays: T, after: jax.Array) -> T:
    """XLA would store in float32 what two passes compute from these. Now each computes its own."""
    return jax.lax.optimization_barrier((arrays, after))[0]


def finished(arrays: T, step: jax.Array) -> T:
    """`arrays`, all stored before anything reads or overwrites any of them. `step` is positive.

    A CPU drops barriers too early, so there they pass through a loop that takes no trip.
    """

    def on_cpu() -> T:
        def trip(_: jax.Array, arrays: T) -> T:
            return jax.tree.map(lambda x: x + x, arrays)

        fenced = jax.lax.fori_loop(step, jnp.zeros_like(step), trip, jax.lax.stop_gradient(arrays))
        return jax.tree.map(straight_through, fenced, arrays)

    barrier = functools.partial(jax.lax.optimization_barrier, arrays)
    return jax.lax.platform_dependent(cpu=on_cpu, default=barrier)


def after(x: jax.Array, readers: list[jax.Array], step: jax.Array) -> jax.Array:
    """`x`, which may be overwritten because the floats `readers` are finished with it."""

    def on_cpu() -> jax.Array:
        # A loop would drop what it only carries, so they decide its length.
        odd = sum(jnp.isnan(each.ravel()[0]) for each in finished(readers, step))
        return finished(x, jnp.maximum(step, odd).astype(step.dtype))

    return jax.lax.platform_dependent(
        cpu=on_cpu, default=lambda: jax.lax.optimization_barrier((x, readers))[0]
    )


def computed_once(vectors: T) -> T:
    """Small operands of a tensor's pass. XLA would compute them again in each of its readers."""
    return jax.lax.optimization_barrier(vectors)


def opaque(constants: T, runtime: jax.Array) -> T:
    """Scalars that XLA cannot fold into kernels, so that equal layers compile theirs once."""
    return jax.lax.platform_dependent(
        cpu=lambda: _confined(lambda: jax.tree.map(jnp.asarray, constants), runtime),
        default=lambda: jax.lax.optimization_barrier(constants),
    )


def salts(count: int, runtime: jax.Array) -> list[jax.Array]:
    """A number for each tensor, which equal tensors' kernels take as an argument."""
    return opaque([jnp.asarray(hashing.salt(index)) for index in range(count)], runtime)


def stack(rows: list[jax.Array]) -> jax.Array:
    """`jnp.stack`. On a GPU, fused with a later normalisation, it may fail to compile."""
    return jax.lax.optimization_barrier(jnp.stack(rows))


def read_first(read: Callable[[], T], runtime: jax.Array) -> T:
    """Slices of buffers that are then written in place. Left unstored, a CPU copies the buffers."""
    return jax.lax.platform_dependent(cpu=lambda: _confined(read, runtime), default=read)


def before_overwriting(buffers: B, read: Callable[[], T], runtime: jax.Array) -> tuple[B, T]:
    """Finishes `read()` before `buffers` can be written in place.

    XLA copies a buffer whose reads and writes are not ordered. A CPU drops barriers too early,
    so there the writes must use some of what `read` returns.
    """
    # Traced once, for its three uses.
    read = jax.jit(read)

    def barrier() -> tuple[B, T]:
        return jax.lax.optimization_barrier((buffers, read()))

    return jax.lax.platform_dependent(
        cpu=lambda: (buffers, _confined(read, runtime)), default=barrier
    )


def _confined(compute: Callable[[], T], runtime: jax.Array) -> T:
    """`compute()` in a branch that is always taken, given a scalar known only at run time.

    A CPU's schedule keeps all tensors' temporaries at once, but those of a branch end with it.
    """

    def never() -> T:
        return jax.tree.map(jnp.zeros_like, jax.eval_shape(compute))

    return jax.lax.cond(runtime.astype(jnp.float32) != -jnp.inf, compute, never)
