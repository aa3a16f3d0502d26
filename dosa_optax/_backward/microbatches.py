"""Cutting a batch into microbatches, and averaging over them."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import ad
from jax.typing import ArrayLike

from dosa_optax._backward.arguments import Tree
from dosa_optax._state.boxes import is_box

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

        # XLA would share plain zeros with other operations, and keep them beside the sums.
        zero = jax.lax.optimization_barrier(jnp.float32(0))

        def zeros(aval: Any) -> jax.Array:
            return ad.zeros_like_aval(aval) + zero

        inputs, divisor = (stacks, self.shares), self.count if self.shares is None else 1
        totals, others = jax.lax.scan(add, jax.tree.map(zeros, shapes), inputs, self.count)
        return jax.tree.map(lambda x, a: (x / divisor).astype(a.dtype), totals, shapes), others


def unless_weightless(
    shares: jax.Array, grads: list[jax.Array], axes: list[int | None]
) -> list[jax.Array]:
    """Zeros if no microbatch has any weight. `axes` is None for a gradient that exists whole."""
    # Where `total` is chosen it is zero, but not a constant that XLA would share and store.
    total = shares.sum()
    grads = [jnp.where(total != 0, grad, total.astype(grad.dtype)) for grad in grads]
    # Alone, the choice is made in place. Fused with a reader, it would be stored as a copy.
    fence = jax.lax.optimization_barrier
    return [fence(grad) if axis is None else grad for grad, axis in zip(grads, axes, strict=True)]


def split(arguments: Arguments, count: int, accepts: Callable[[Batch], bool]) -> Batch:
    """Example `i` goes to microbatch `i % count`, so that each stays spread over all devices.

    Args:
      accepts: whether the loss can be traced on such microbatches.
    """
    paths, treedef = jax.tree.flatten_with_path(arguments)
    leaves = [leaf for _, leaf in paths]

    def batch(stacks: dict[int, jax.Array]) -> Batch:
        def join(arrays: Sequence[Any]) -> Arguments:
            own = dict(zip(stacks, arrays, strict=True))
            return jax.tree.unflatten(treedef, map(own.get, range(len(leaves)), leaves))

        return Batch(count, list(stacks.values()), join)

    if count == 1:
        return batch({})
    arrays = {k: x for k, x in enumerate(leaves) if isinstance(x, jax.Array | np.ndarray)}
    nodes = jax.tree.leaves(arguments, is_leaf=is_box)
    is_state = [is_box(node) for node in nodes for _ in jax.tree.leaves(node)]
    cuttable = {k: x for k, x in arrays.items() if x.ndim and not is_state[k]}
    if not cuttable:
        raise ValueError(f"`microbatches={count}` needs a batch. Pass it to the step as an array.")
    size = len(min(cuttable.values(), key=_may_be_key))

    stacks = {}
    for index, array in arrays.items():
        if index in cuttable and len(array) == size and size and not size % count:
            stacks[index] = jnp.reshape(array, (-1, count, *array.shape[1:])).swapaxes(0, 1)
        elif _may_be_key(array):
            stacks[index] = _split_keys(array, count)
        elif index in cuttable:
            raise ValueError(
                f"`microbatches={count}` cuts every array in the loss's arguments along its first "
                f"axis, which must be one multiple of {count} in all. That at "
                f"{jax.tree_util.keystr(paths[index][0][1:])} has shape {array.shape}. Change the "
                "batch size, or let the loss close over an array that is no part of the batch. If "
                "it changes between steps, call value_and_step inside your jitted function."
            )
    # In a batch of two, only the loss can tell a `PRNGKey` from two uint32 labels.
    doubtful = [k for k, x in cuttable.items() if _may_be_raw_key(x) and len(x) == size]
    if doubtful and not accepts(batch(stacks)):
        stacks |= {k: _split_keys(arrays[k], count) for k in doubtful}
    return batch(stacks)


def _may_be_raw_key(array: jax.Array | np.ndarray) -> bool:
    return array.dtype == np.uint32 and array.shape == jax.eval_shape(jax.random.PRNGKey, 0).shape


def _may_be_key(array: jax.Array | np.ndarray) -> bool:
    return jnp.issubdtype(array.dtype, jax.dtypes.prng_key) or _may_be_raw_key(array)


def _split_keys(keys: jax.Array | np.ndarray, count: int) -> jax.Array:
    if not keys.ndim or _may_be_raw_key(keys):
        return jax.random.split(keys, count)
    return jax.vmap(lambda keys: _split_keys(keys, count), out_axes=1)(keys)


def _share(term: jax.Array, share: jax.Array | None) -> jax.Array:
    """The mean over no tokens is NaN, so multiplying by zero would not do."""
    return term if share is None else jnp.where(share == 0, 0, share * term)
