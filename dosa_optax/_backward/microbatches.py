"""Cutting a batch into microbatches, and averaging over them."""

from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import ad
from jax.typing import ArrayLike

from dosa_optax._backward.tracing import Tree
from dosa_optax._core.boxes import is_box

Arguments = tuple[tuple[Tree, ...], dict[str, Tree]]
# The weight of one microbatch, from its arguments.
WeighFn = Callable[..., ArrayLike]
Weigh = WeighFn | Literal["equally"]


class Batch(NamedTuple):
    """The loss function's arguments, as `count` microbatches.

    Attributes:
      stacks: the arrays that differ by microbatch, each with a first axis of `count`.
      join: makes `(args, kwargs)` from one entry of each stack.
      shares: each microbatch's part in a mean, or None if they are equal.
    """

    count: int  # type: ignore[assignment]
    stacks: list[jax.Array]
    join: Callable[[Sequence[jax.Array]], Arguments]
    shares: jax.Array | None = None

    def weighed(self, weigh: WeighFn) -> "Batch":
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
        zero, stacks = jax.lax.optimization_barrier((jnp.float32(0), stacks))

        def zeros(aval: jax.core.ShapedArray) -> jax.Array:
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


def undivided(arguments: Arguments) -> Batch:
    return Batch(1, [], lambda _: arguments)


def split(arguments: Arguments, count: int, batch_argnums: tuple[int, ...]) -> Batch:
    """Cuts the arrays of the batch, and splits the PRNG keys. The rest is passed whole."""
    args, kwargs = arguments
    if max(batch_argnums) > len(args):
        raise ValueError(
            f"`batch_argnums` names argument {max(batch_argnums)} of the loss, which got "
            f"{len(args)} by position after `params`. Count the loss's arguments and not the "
            "step's: `params` is 0, and the batch starts at 1."
        )
    by_place = dict(enumerate(args, 1))
    paths, treedef = jax.tree.flatten_with_path((by_place, kwargs))
    leaves = [leaf for _, leaf in paths]
    # An NNX variable is never a raw key, but the counters of two layers' keys look like one.
    nodes = jax.tree.leaves((by_place, kwargs), is_leaf=is_box)
    is_boxed = [is_box(node) for node in nodes for _ in jax.tree.leaves(node)]

    stacks, shapes = {}, {}
    for index, ((_, argument, *within), leaf) in enumerate(paths):
        if not isinstance(leaf, jax.Array | np.ndarray):
            continue
        name = f"argument {argument.key!r}{jax.tree_util.keystr(tuple(within))}"
        if leaf.ndim and argument.key in batch_argnums:
            shapes[name] = leaf.shape
            _require_one_size(shapes, count)
            # Example `i` goes to microbatch `i % count`, so that each stays spread over devices.
            stacks[index] = jnp.reshape(leaf, (-1, count, *leaf.shape[1:])).swapaxes(0, 1)
        elif jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            stacks[index] = _split_keys(leaf, count)
        elif _looks_like_raw_keys(leaf) and not is_boxed[index]:
            raise ValueError(
                f"The loss's {name} may be a `jax.random.PRNGKey`, which all the microbatches "
                "would share. Make keys with `jax.random.key`, or convert them with "
                "`jax.random.wrap_key_data`. If it is no key, give it another dtype than uint32."
            )
        elif leaf.ndim and argument.key in kwargs:
            raise ValueError(
                f"The loss's {name} is an array passed by keyword. With microbatches, pass it by "
                "position, so that `batch_argnums` can say whether it is part of the batch."
            )
    if not shapes:
        raise ValueError(
            f"`batch_argnums={batch_argnums}` names no array that has an axis to cut. Name the "
            "arguments of the loss that are the batch, where `params` is 0."
        )

    def join(arrays: Sequence[jax.Array]) -> Arguments:
        own = dict(zip(stacks, arrays, strict=True))
        parts = (own.get(index, leaf) for index, leaf in enumerate(leaves))
        by_place, kwargs = jax.tree.unflatten(treedef, parts)
        return tuple(by_place.values()), kwargs

    return Batch(count, list(stacks.values()), join)


def _require_one_size(shapes: dict[str, tuple[int, ...]], count: int) -> None:
    size, *others = {shape[0] for shape in shapes.values()}
    if others or not size or size % count:
        listed = ", and ".join(f"{name} has shape {shape}" for name, shape in shapes.items())
        raise ValueError(
            f"`microbatches={count}` cuts the batch along its first axis, which must be the same "
            f"multiple of {count} in all its arrays. The loss's {listed}. Change the batch size, "
            "or pass what is no part of the batch in an argument outside `batch_argnums`."
        )


def _looks_like_raw_keys(array: jax.Array | np.ndarray) -> bool:
    key = jax.eval_shape(jax.random.PRNGKey, 0)
    return array.dtype == key.dtype and array.shape[-1:] == key.shape


def _split_keys(keys: jax.Array | np.ndarray, count: int) -> jax.Array:
    if not keys.ndim:
        return jax.random.split(keys, count)
    return jax.vmap(lambda keys: _split_keys(keys, count), out_axes=1)(keys)


def _share(term: jax.Array, share: jax.Array | None) -> jax.Array:
    """The mean over no tokens is NaN, so multiplying by zero would not do."""
    return term if share is None else jnp.where(share == 0, 0, share * term)
