"""Checking and tracing what callers pass to a loss function."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np

T = TypeVar("T")
Tree = Any
# (params, *args, **kwargs) -> loss, or (loss, aux)
LossFn = Callable[..., Any]


def require_arrays(params: Tree) -> None:
    for path, leaf in jax.tree.leaves_with_path(params):
        if not _is_array(leaf) and not isinstance(leaf, float | complex):
            raise TypeError(
                f"`params` must hold only floating-point arrays, but params"
                f"{jax.tree_util.keystr(path)} is {leaf!r}. With Equinox, use `params, static = "
                "eqx.partition(model, eqx.is_inexact_array)`, and `eqx.combine` them in the loss."
            )


def arrays_of(tree: Tree) -> tuple[list[Any], Callable[[list[Any]], Tree]]:
    """The arrays or shapes in `tree`, and what puts others in their places. The rest is static."""
    leaves, treedef = jax.tree.flatten(tree)
    places = [index for index, leaf in enumerate(leaves) if _is_array(leaf)]

    def rebuild(arrays: list[Any]) -> Tree:
        given = dict(zip(places, arrays, strict=True))
        return jax.tree.unflatten(treedef, map(given.get, range(len(leaves)), leaves))

    return [leaves[index] for index in places], rebuild


def while_tracing(function: Callable[..., T], *arguments: Tree) -> T:
    """What `function` returns when it is traced, which must not be an array. Nothing runs."""
    (arrays, rebuild), found = arrays_of(arguments), []
    jax.eval_shape(lambda arrays: found.append(function(*rebuild(arrays))), arrays)
    return found[0]


def _is_array(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array | jax.ShapeDtypeStruct | np.ndarray | np.generic)
