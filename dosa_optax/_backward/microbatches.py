"""Cutting a batch into microbatches, and averaging over them."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import ad


def split(arguments: Any, count: int) -> tuple[list[jax.Array], Callable[[Any], Any]]:
    """The arrays that differ by microbatch, stacked, and what makes arguments of one of each.

    Example `i` goes to microbatch `i % count`, so that each stays spread over all devices.
    """
    paths, treedef = jax.tree.flatten_with_path(arguments)
    stacks, size = {}, None
    for index, (path, leaf) in enumerate(paths):
        if count == 1 or not isinstance(leaf, jax.Array | np.ndarray):
            continue
        if leaf.ndim:
            size = len(leaf) if size is None else size
            if len(leaf) != size or size % count or not size:
                raise ValueError(
                    f"`microbatches={count}` cuts every array in the loss's arguments along its "
                    f"first axis, which must be one multiple of {count} in all. That at "
                    f"{jax.tree_util.keystr(path[1:])} has shape {leaf.shape}. Change the batch "
                    "size, or close over an array that is no part of the batch."
                )
            stacks[index] = jnp.reshape(leaf, (-1, count, *leaf.shape[1:])).swapaxes(0, 1)
        elif jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            stacks[index] = jax.random.split(leaf, count)
    if count > 1 and size is None:
        raise ValueError(f"`microbatches={count}` needs a batch. Pass it to the step as an array.")

    def join(arrays: Any) -> Any:
        own = dict(zip(stacks, arrays, strict=True))
        return jax.tree.unflatten(
            treedef, (own.get(index, leaf) for index, (_, leaf) in enumerate(paths))
        )

    return list(stacks.values()), join


def mean_and_stack(
    function: Callable[..., tuple[Any, Any]], arrays: Sequence[Any], varies: Sequence[bool]
) -> tuple[Any, Any]:
    """Calls `function` on one microbatch after another, averaging its first result in float32."""
    if not any(varies):
        return function(*arrays)
    stacks = [x if each else None for x, each in zip(arrays, varies, strict=True)]
    count = len(jax.tree.leaves(stacks)[0])

    def call(own: list[Any]) -> tuple[Any, Any]:
        return function(*(x if y is None else y for x, y in zip(arrays, own, strict=True)))

    one = jax.jit(call)
    traced = one.trace(jax.tree.map(lambda x: x[0], stacks))
    shapes = jax.tree.unflatten(jax.tree.structure(traced.out_info), traced.jaxpr.out_avals)[0]

    def add(totals: Any, own: list[Any]) -> tuple[Any, Any]:
        terms, others = one(own)
        return jax.tree.map(jnp.add, totals, terms), others

    def zeros(aval: Any) -> jax.Array:
        return ad.zeros_like_aval(aval).astype(jnp.promote_types(aval.dtype, jnp.float32))

    totals, others = jax.lax.scan(add, jax.tree.map(zeros, shapes), stacks)
    return jax.tree.map(lambda x, aval: (x / count).astype(aval.dtype), totals, shapes), others
