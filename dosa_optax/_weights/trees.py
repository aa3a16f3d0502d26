"""Packing and unpacking a model's parameters."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax
from jax.typing import DTypeLike

from dosa_optax._core import checks
from dosa_optax._core.trees import Mask, Tree, named_leaves, resolve_mask
from dosa_optax._layout import placement
from dosa_optax._layout.sharding import as_spec
from dosa_optax._weights.tensor import BITS, GROUP, Packed, added, is_packed, low_packing, values

# Smaller tensors save next to nothing, and a stack of norms' scales has a row for each layer.
_FEWEST_ROWS, _SHORTEST_ROW = 64, 16


def pack(params: optax.Params, bits: int = 10, *, mask: Mask = None) -> optax.Params:
    """Holds each large tensor in `bits` bits a weight, to be trained with no master copy.

    This is our extension. Every 64 neighbours along the last axis share a 16-bit scale. Give the
    result to `tx.init`, and to `value_and_step` or `apply_updates`, which round each new weight at
    random. It is a pytree that keeps the parameters' Flax boxes and shardings.

    Args:
      params: the parameters, which may be packed already. They are not consumed. For the shapes
        alone, call this under `jax.eval_shape`.
      bits: 8, 10 or 12. Fewer add more noise to each step, so take the most that fit.
      mask: the tensors to pack, as a tree, a function or patterns of names. None is all.
        Vectors, and tensors with under 64 rows or 16 columns, are always left alone.

    Raises:
      ValueError: for a weight that is not finite. Under `jit` it spoils its group instead.

    Examples:
      >>> import dosa_optax as dosa, jax, jax.numpy as jnp
      >>> params = {"w": jax.random.normal(jax.random.key(0), (256, 256)), "b": jnp.ones(256)}
      >>> packed = dosa.pack(params, bits=10)
      >>> sum(x.nbytes for x in jax.tree.leaves(packed["w"])) / params["w"].size
      1.28125
      >>> bool(jnp.abs(dosa.unpack(packed)["w"] - params["w"]).max() < 0.005)
      True
    """
    checks.require_static("bits", bits)
    if not hasattr(bits, "__index__") or bits not in BITS:
        raise ValueError(f"`bits` must be 8, 10 or 12; got {bits!r}. For 16, use bfloat16.")
    tensors, treedef = jax.tree.flatten(params, is_leaf=is_packed)
    shapes = unpacked_shapes(params)
    chosen = resolve_mask("mask", True if mask is None else mask, shapes)

    def packed(name: str, x: jax.Array | Packed) -> jax.Array | Packed:
        dtype = x.dtype if hasattr(x, "dtype") else jnp.result_type(x)
        if not jnp.issubdtype(dtype, jnp.floating):
            raise TypeError(
                f"`pack` needs real floating-point weights, but {name!r} is {dtype}. Leave it out "
                "with `mask`."
            )
        if isinstance(x, jax.ShapeDtypeStruct):
            raise TypeError(f"{name!r} is only a shape. Call jax.eval_shape(dosa.pack, params).")
        if isinstance(x, Packed):
            return x if x.bits == bits else _packed(name, values(x, "float32"), bits, dtype)
        *rows, columns = jnp.shape(x) or (1,)
        is_large = math.prod(rows) >= _FEWEST_ROWS and columns >= _SHORTEST_ROW
        return _packed(name, jnp.asarray(x), int(bits), dtype) if is_large else x

    entries = zip(named_leaves(shapes), tensors, chosen, strict=True)
    return jax.tree.unflatten(
        treedef, (packed(leaf.name, x) if wanted else x for leaf, x, wanted in entries)
    )


def unpack(packed: Tree, dtype: DTypeLike | None = None) -> Tree:
    """Ordinary arrays in place of the packed tensors of any tree.

    Args:
      packed: what `pack` or a training step returned, or any part of it.
      dtype: None is the one that each tensor had. bfloat16 rounds away the last bits of a group's
        largest weights, and float32 is exact.
    """
    return _where_packed(functools.partial(values, dtype=dtype), packed)


def unpacked_shapes(tree: Tree) -> Tree:
    """`tree`, with the shape and dtype of each packed tensor in its place."""
    return _where_packed(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), tree)


def codes_alone(tree: Tree) -> Tree:
    """`tree`, with one array for each packed tensor that is shaped and placed as that is."""
    return _where_packed(lambda x: x.codes, tree)


def has_packed(tree: Tree) -> bool:
    return any(map(is_packed, jax.tree.leaves(tree, is_leaf=is_packed)))


def _where_packed(function: Callable[[Packed], object], tree: Tree) -> Tree:
    def at(node: object) -> object:
        if not isinstance(node, Packed):
            return node
        # A mask that was computed from the packed tree leaves a gap for each of its arrays.
        return function(node) if jax.tree.leaves(node) else node.codes

    return jax.tree.map(at, tree, is_leaf=is_packed) if has_packed(tree) else tree


def _packed(name: str, x: jax.Array, bits: int, dtype: DTypeLike) -> Packed:
    traced = isinstance(x, jax.core.Tracer)
    source = jax.typeof(x).sharding if traced else x.sharding
    packed = _nearest(x, bits, jnp.dtype(dtype), source if any(_spec(source)) else None)
    if not isinstance(packed.scales, jax.core.Tracer) and not jnp.isfinite(packed.scales).all():
        raise ValueError(
            f"`params` has a weight in {name!r} that is not finite. Mend it, or leave the tensor "
            "out with `mask`."
        )
    return packed


def _spec(sharding: jax.sharding.Sharding) -> tuple[tuple[str, ...], ...]:
    return as_spec(sharding) if isinstance(sharding, jax.NamedSharding) else ()


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def _nearest(x: jax.Array, bits: int, dtype: jnp.dtype, like: jax.NamedSharding | None) -> Packed:
    def placed(array: jax.Array) -> jax.Array:
        return array if like is None else placement.constrain(array, _spec(like), like.mesh)

    low = jnp.zeros(low_packing(x.shape, bits).words_shape, jnp.int32) if bits > 8 else None
    scales = jnp.zeros((*x.shape[:-1], -(-x.shape[-1] // GROUP)), jnp.bfloat16)
    zeros = jax.tree.map(placed, Packed(jnp.zeros(x.shape, jnp.int8), low, scales, bits, dtype))
    return jax.tree.map(placed, added(zeros, x, jnp.float32(0.5)))
