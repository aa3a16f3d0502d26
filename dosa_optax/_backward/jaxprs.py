"""Reading and running whole jaxprs."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax.extend import core

# A jaxpr with its constants. JAX's versions differ in the class.
Closed = Any


def opened(closed: Closed) -> tuple[list[Any], Callable[[list[Any], list[Any]], list[jax.Array]]]:
    """Its constants, and a function of those and of its arguments."""

    def call(constants: list[Any], arguments: list[Any]) -> list[jax.Array]:
        return jax.core.eval_jaxpr(closed.jaxpr, constants, *arguments)

    return list(closed.consts), call


def nested(closed: Closed) -> Iterator[Closed]:
    """It and all the jaxprs within it."""
    yield closed
    for equation in closed.eqns:
        for inner in jax.tree.leaves(list(equation.params.values()), is_leaf=_is_jaxpr):
            yield from nested(inner) if _is_jaxpr(inner) else ()


def inner_constants(closed: Closed) -> list[Any]:
    """The arrays that its inner `jit`s close over, or that its equations hold as literals."""
    found = []
    for jaxpr in nested(closed):
        atoms = (atom for equation in jaxpr.eqns for atom in equation.invars)
        found += [x.val for x in atoms if isinstance(x, core.Literal) and np.ndim(x.val)]
        found += getattr(jaxpr, "consts", ())
    outer = set(map(id, closed.consts))
    return list({id(x): x for x in found if id(x) not in outer and hasattr(x, "dtype")}.values())


def _is_jaxpr(node: Any) -> bool:
    return hasattr(node, "eqns")
