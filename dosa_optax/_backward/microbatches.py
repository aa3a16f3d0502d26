"""Cutting a batch into microbatches, and averaging over them."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import ad
from jax.typing import ArrayLike

Tree = Any
Arguments = tuple[tuple[Tree, ...], dict[str, Tree]]
Weigh = Callable[..., ArrayLike]


class Batch(NamedTuple):
    """The loss function's arguments, as `count` microbatches.

    Attributes:
      stacks: the arrays that differ by microbatch, each with a first axis of `count`.
      join: makes `(args, kwargs)` from one entry of each stack.
      shares: each microbatch's part in a mean, or None if they are equal.
    """

    count: int  # type: ignore[assignment]
    stacks: list[jax.Array]
    join: Callable[[Sequence[Any]], Arguments]
    shares: jax.Array | None = None

    def weighed(self, weigh: Weigh) -> "Batch":
        def weight(arrays: list[jax.Array]) -> jax.Array:
            args, kwargs = self.join(arrays)
            found = weigh(*args, **kwargs)
            if not jnp.isscalar(found):
                raise ValueError(
                    "`weigh` must return one number for a microbatch, such as `mask.sum()`; got "
                    f"{jax.tree.map(jnp.shape, found)} as its shape."
                )
            return jnp.asarray(found, jnp.float32)

        weights = jax.lax.map(weight, self.stacks) if self.stacks else weight([])[None]
        return self._replace(shares=jnp.where(weights == 0, 0, weights / weights.sum()))

    def mean(self, stack: jax.Array) -> jax.Array:
        """The mean of an array that has an entry for each microbatch."""
        if self.shares is None:
            return jnp.mean(stack, axis=0)
        shares = jnp.expand_dims(self.shares, range(1, stack.ndim))
        return _share(stack, shares).sum(axis=0).astype(stack.dtype)

    def mean_and_stack(
        self, function: Callable[..., tuple[Tree, Tree]], stacks: Tree
    ) -> tuple[Tree, Tree]:
        """Calls `function` on one entry of `stacks` after another, and averages its first result.

        The sum is in float32. The second result comes back stacked.
        """
        one = jax.jit(function)
        traced = one.trace(jax.tree.map(lambda x: x[0], stacks))
        shapes = jax.tree.unflatten(jax.tree.structure(traced.out_info), traced.jaxpr.out_avals)[0]

        def add(totals: Tree, inputs: tuple[Tree, jax.Array | None]) -> tuple[Tree, Tree]:
            (terms, others), share = one(inputs[0]), inputs[1]
            return jax.tree.map(lambda x, term: x + _share(term, share), totals, terms), others

        def zeros(aval: Any) -> jax.Array:
            return ad.zeros_like_aval(aval).astype(jnp.promote_types(aval.dtype, jnp.float32))

        inputs, divisor = (stacks, self.shares), self.count if self.shares is None else 1
        totals, others = jax.lax.scan(add, jax.tree.map(zeros, shapes), inputs, self.count)
        return jax.tree.map(lambda x, a: (x / divisor).astype(a.dtype), totals, shapes), others


def unless_weightless(shares: jax.Array, tree: Tree) -> Tree:
    """Zeros if no microbatch has any weight, and otherwise `tree`."""
    counts = jnp.any(shares != 0)
    return jax.tree.map(lambda x: jnp.where(counts, x, jnp.zeros_like(x)), tree)


def split(arguments: Arguments, count: int) -> Batch:
    """Example `i` goes to microbatch `i % count`, so that each stays spread over all devices."""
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

    def join(arrays: Sequence[Any]) -> Arguments:
        own = dict(zip(stacks, arrays, strict=True))
        return jax.tree.unflatten(
            treedef, (own.get(index, leaf) for index, (_, leaf) in enumerate(paths))
        )

    return Batch(count, list(stacks.values()), join)


def _share(term: jax.Array, share: jax.Array | None) -> jax.Array:
    """The mean over no tokens is NaN, so multiplying by zero would not do."""
    return term if share is None else jnp.where(share == 0, 0, share * term)
