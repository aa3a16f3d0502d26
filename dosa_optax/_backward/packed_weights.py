"""Packed weights in the graph: each reader unpacks its own copy, when it is about to run."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
import optax

from dosa_optax._backward.arguments import Tree
from dosa_optax._backward.graph import Node, Scan, Value
from dosa_optax._weights.tensor import is_packed
from dosa_optax._weights.trees import has_packed, unpack


def afresh(
    values: Sequence[Value], unpacked: set[Value], read: Callable[[Value], Any], after: Any = ()
) -> list[Any]:
    """The arrays of `values`. Those among `unpacked` are made again, once the others exist.

    Otherwise XLA would keep every unpacked tensor from the forward pass to the backward one.
    """
    nodes: dict[Node, None] = {}

    def visit(value: Value) -> None:
        if value in unpacked and value.node:
            for each in value.node.inputs:
                visit(each)
            nodes[value.node] = None

    for value in values:
        visit(value)
    given = [*values, *(x for node in nodes for x in node.inputs)]
    found = {x: read(x) for x in given if x not in unpacked}
    if nodes:
        fenced = [x for x in found if x.shape and not x.is_ref]
        arrays, _ = jax.lax.optimization_barrier(([found[x] for x in fenced], after))
        found |= zip(fenced, arrays, strict=True)
    for node in nodes:
        found |= zip(node.outputs, node.run([found[x] for x in node.inputs]), strict=True)
    return [found[x] for x in values]


def sliced(node: Node) -> list[Value]:
    """The constants of a scan of which a trip reads only a part, as of a head in chunks."""
    body, count = node.params["jaxpr"].jaxpr, Scan.of(node).constants
    parts = ("dynamic_slice", "gather")
    whole = {id(x) for each in body.eqns if each.primitive.name not in parts for x in each.invars}
    pairs = zip(node.inputs[:count], body.invars, strict=False)
    return [value for value, inner in pairs if id(inner) not in whole]


def without_frozen(params: Tree, updates: Tree) -> Tree:
    """`updates`, with None for a packed tensor that is frozen. Adding zeros would unpack it."""

    def kept(param: Tree, update: Tree) -> Tree:
        return None if is_packed(param) and update and _is_zero(update) else update

    return jax.tree.map(kept, params, updates, is_leaf=is_packed) if has_packed(params) else updates


def _is_zero(value: Value) -> bool:
    if value.node is None:
        is_literal = not value.shape and not isinstance(value.array, jax.Array)
        return is_literal and not np.any(value.array)
    keeps_zeros = value.node.name in ("broadcast_in_dim", "convert_element_type", "mul", "neg")
    return keeps_zeros and any(map(_is_zero, value.node.inputs))


def state_for_weights(tx: optax.GradientTransformation, params: Tree, state: Tree) -> Tree:
    """`state`, with what another library's `init` made of packed tensors made again for weights."""
    if not has_packed(state):
        return state
    fresh = tx.init(unpack(params))
    return jax.tree.map(lambda x, y: y if is_packed(x) else x, state, fresh, is_leaf=is_packed)
