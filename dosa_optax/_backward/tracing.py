"""Checking and tracing what callers pass to a loss function, and reading whole jaxprs."""

import sys
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import jax
import numpy as np
import optax
from jax.extend import core

T = TypeVar("T")
# Any pytree.
Tree = Any
# (params, *args, **kwargs) -> loss, or (loss, aux)
LossFn = Callable[..., Any]
# A jaxpr with its constants. JAX's versions differ in the class.
Closed = Any


def require_arrays(params: optax.Params) -> None:
    if _holds_nnx(params, "Module", "RngState", "BatchStat"):
        raise TypeError(
            "`params` must be an NNX model's parameters alone, and not the model or its other "
            "state. Use `graphdef, params, rest = nnx.split(model, nnx.Param, ...)`, pass `rest` "
            "as an argument of the loss, and call `nnx.merge(graphdef, params, rest, copy=True)` "
            "there."
        )
    for path, leaf in jax.tree.leaves_with_path(params):
        if not _is_array(leaf) and not isinstance(leaf, float | complex):
            raise TypeError(
                f"`params` must hold only floating-point arrays, but params"
                f"{jax.tree_util.keystr(path)} is {leaf!r}. With Equinox, use `params, static = "
                "eqx.partition(model, eqx.is_inexact_array)`, and `eqx.combine` them in the loss."
            )


def require_plain_optax(name: str, given: Tree) -> None:
    if _holds_nnx(given, "Optimizer", "OptState"):
        raise TypeError(
            f"`{name}` comes from an `nnx.Optimizer`, whose place value_and_step takes. Give it "
            "the Optax transformation itself, and give the step the state from `tx.init(params)`."
        )


def arrays_of(tree: Tree) -> tuple[list[jax.Array], Callable[[list[Tree]], Tree]]:
    """The arrays or shapes in `tree`, and what puts others in their places. The rest is static."""
    leaves, treedef = jax.tree.flatten(tree)
    places = [index for index, leaf in enumerate(leaves) if _is_array(leaf)]

    def rebuild(arrays: list[jax.Array]) -> Tree:
        given = dict(zip(places, arrays, strict=True))
        return jax.tree.unflatten(treedef, map(given.get, range(len(leaves)), leaves))

    return [leaves[index] for index in places], rebuild


def while_tracing(function: Callable[..., T], *arguments: Tree) -> T:
    """What `function` returns when it is traced, which must not be an array. Nothing runs."""
    (arrays, rebuild), found = arrays_of(arguments), []
    jax.eval_shape(lambda arrays: found.append(function(*rebuild(arrays))), arrays)
    return found[0]


def opened(
    closed: Closed,
) -> tuple[list[jax.Array], Callable[[list[jax.Array], list[jax.Array]], list[jax.Array]]]:
    """Its constants, and a function of those and of its arguments."""

    def call(constants: list[jax.Array], arguments: list[jax.Array]) -> list[jax.Array]:
        return jax.core.eval_jaxpr(closed.jaxpr, constants, *arguments)

    return list(closed.consts), call


def nested(closed: Closed) -> Iterator[Closed]:
    """It and all the jaxprs within it."""
    yield closed
    for equation in closed.eqns:
        for inner in jax.tree.leaves(list(equation.params.values()), is_leaf=_is_jaxpr):
            yield from nested(inner) if _is_jaxpr(inner) else ()


def inner_constants(closed: Closed) -> list[jax.Array]:
    """The arrays that its inner `jit`s close over, or that its equations hold as literals."""
    found = []
    for jaxpr in nested(closed):
        atoms = (atom for equation in jaxpr.eqns for atom in equation.invars)
        found += [x.val for x in atoms if isinstance(x, core.Literal) and np.ndim(x.val)]
        found += getattr(jaxpr, "consts", ())
    outer = set(map(id, closed.consts))
    return list({id(x): x for x in found if id(x) not in outer and hasattr(x, "dtype")}.values())


def _holds_nnx(tree: Tree, *class_names: str) -> bool:
    """Flax is optional, and nobody has its objects who has not imported it."""
    nnx = sys.modules.get("flax.nnx")
    classes = tuple(getattr(nnx, name) for name in class_names) if nnx else ()
    nodes = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, classes))
    return any(isinstance(node, classes) for node in nodes)


def _is_jaxpr(node: object) -> bool:
    return hasattr(node, "eqns")


def _is_array(leaf: object) -> bool:
    return isinstance(leaf, jax.Array | jax.ShapeDtypeStruct | np.ndarray | np.generic)
