"""The two forms of a stage's state.

Users hold one whose per-tensor parts are trees like their parameters, in the parameters' Flax
boxes, so that tools written for Adam's state work on it. The stages compute on a *bare* one, with
the same leaves in the same order.
"""

from collections.abc import Mapping

import jax
import jax.numpy as jnp

from dosa_optax._core.boxes import axis_names, blueprint_of, boxed_like, is_box, with_blueprint
from dosa_optax._core.trees import Tree
from dosa_optax._layout import placement
from dosa_optax._layout.blueprint import MIGRATE, Blueprint, PerTensor, Slot


def is_stage(node: object) -> bool:
    """Whether this is a stage's state, in either form."""
    return isinstance(node, tuple) and isinstance(getattr(node, "blueprint", None), Blueprint)


def mirrored(state: Tree, params: Tree) -> Tree:
    """The users' form of a bare state."""
    nodes, treedef = jax.tree.flatten(params, is_leaf=is_box)
    named_box = next((node for node in nodes if axis_names(node)), None)
    mesh = placement.mesh_around(params)

    def in_box(box: Tree, array: jax.Array, slot: Slot) -> Tree:
        spec = slot.spec if mesh is None else placement.dividing(slot.spec, slot.shape, mesh)
        names = [axes[0] if len(axes) == 1 else axes or None for axes in spec]
        return boxed_like(box, array, (*names, *[None] * (array.ndim - len(names))))

    def like_params(arrays: PerTensor, slots: PerTensor) -> Tree:
        entries = zip(arrays, slots, strict=True)

        def at(node: Tree) -> Tree:
            if is_box(node) and len(jax.tree.leaves(node)) == 1:
                return jax.tree.map(lambda *pair: in_box(node, *pair), *next(entries))
            return jax.tree.map(lambda _: next(entries)[0], node)

        return jax.tree.unflatten(treedef, map(at, nodes))

    def convert(slot: Slot | PerTensor, value: Tree) -> Tree:
        if isinstance(slot, PerTensor):
            return like_params(value, slot)
        if slot is state.blueprint.header:
            return with_blueprint(nodes, value, state.blueprint)
        return in_box(named_box, value, slot) if any(slot.spec) and named_box is not None else value

    slots = state.blueprint.slots
    return jax.tree.map(convert, slots, state, is_leaf=lambda node: isinstance(node, PerTensor))


def bare(state: Tree) -> Tree:
    """The bare form, in its own dtypes: users may have cast the leaves."""
    return _checked(state.blueprint.slots, jax.tree.leaves(state))


def is_spread(node: Tree) -> bool:
    """Whether this is a stage's state as `nnx.state` gives it: mappings, in another order."""
    return isinstance(node, Mapping) and "header" in node and bool(blueprint_of(node["header"]))


def gathered(spread: Tree) -> Tree:
    """The bare form of such a state."""

    def leaves(slots: Tree, node: Tree) -> list[jax.Array]:
        if not hasattr(slots, "_fields"):
            return jax.tree.leaves(node)
        fields = (field for field in slots._fields if field in node)
        return [leaf for field in fields for leaf in leaves(getattr(slots, field), node[field])]

    slots = blueprint_of(spread["header"]).slots
    return _checked(slots, leaves(slots, spread))


def _checked(design: Tree, leaves: list[jax.Array]) -> Tree:
    slots, treedef = jax.tree.flatten(design)
    # `vmap` and `pmap` put axes of their own in front.
    batch = next((jnp.shape(leaf)[:-1] for leaf in leaves), ())
    if list(map(jnp.shape, leaves)) != [(*batch, *slot.shape) for slot in slots]:
        raise ValueError(
            f"The arrays in this {type(design).__name__} do not have the shapes that `init` gave "
            "them, so another optimizer or an earlier release saved it, or it is damaged. "
            f"{MIGRATE}"
        )
    return jax.tree.unflatten(treedef, map(_cast, leaves, slots))


def shaped_like(state: Tree, given: Tree) -> Tree:
    """A bare state in the form and the dtypes that the user handed in."""
    leaves, treedef = jax.tree.flatten(given)
    return jax.tree.unflatten(treedef, map(_cast, jax.tree.leaves(state), leaves))


def _cast(array: jax.Array, like: jax.Array) -> jax.Array:
    same = array.dtype == like.dtype or isinstance(array, jax.ShapeDtypeStruct)
    return array if same else array.astype(like.dtype)
