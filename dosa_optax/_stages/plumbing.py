"""What every stage does around its step: making state, and checking what it is given."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from dosa_optax._stages.handoff import ADVICE, ORDER, UnfinishedDosaUpdate
from dosa_optax._state import mirror, placement
from dosa_optax._state.anchors import AnchorState
from dosa_optax._state.blueprint import Blueprint
from dosa_optax._step.layers import Tree
from dosa_optax._weights.trees import codes_alone, unpacked_shapes


def initialiser(
    design: Callable[[Any], Blueprint], kind: Any, like_params: tuple[str, ...] = ()
) -> optax.TransformInitFn:
    """`like_params` names the fields of the state `kind` that have a leaf for every parameter."""

    def init(params: Any) -> Any:
        if jax.tree.leaves(params):
            blueprint, arrays = design(unpacked_shapes(params)), codes_alone(params)
            return mirror.mirrored(placement.allocate(blueprint, arrays), arrays)
        # `optax.tree.map_params` calls `init` on a leafless tree, and needs a prefix of the state.
        if not like_params:
            return jnp.zeros((), jnp.int8)
        return kind._make(
            params if f in like_params else jnp.zeros((), jnp.int8) for f in kind._fields
        )

    return init


def has_no_parameters(updates: Tree, first: AnchorState) -> bool:
    """Whether masks have left this optimizer none, given its first stage's state."""
    if not isinstance(first.blueprint, Blueprint) and jax.tree.leaves(updates):
        raise ValueError("This state was made from a tree without parameters; redo `init`.")
    return not isinstance(first.blueprint, Blueprint)


def is_empty(updates: Any) -> bool:
    """Whether masks have left this optimizer no parameters."""
    return not isinstance(updates, UnfinishedDosaUpdate) and not jax.tree.leaves(updates)


def receive(stage: str, updates: Any, state: Any) -> UnfinishedDosaUpdate:
    """The previous stage's output, checked against this stage."""
    if not isinstance(updates, UnfinishedDosaUpdate):
        raise TypeError(f"{stage} did not receive the output of an earlier DOSA stage. {ADVICE}")
    if ORDER.index(updates.last_stage) >= ORDER.index(stage):
        raise TypeError(f"{stage} follows {updates.last_stage}. {ADVICE}")
    if state.blueprint.layout != updates.handoff.anchor.blueprint.layout:
        raise ValueError(
            f"{stage} and factored_anchor see different tensors. Give every stage the same "
            "`stacked`, `kernel_axes`, `pins` and `sharding`."
        )
    return updates


def require_made_with(**options: tuple[Any, Any]) -> None:
    """Refuses a state whose layout came from other options. Each is `(the state's, ours)`."""
    for name, (theirs, ours) in options.items():
        if theirs != ours:
            raise ValueError(
                f"This state was made with another `{name}` than this optimizer's ({theirs}, not "
                f"{ours}). Keep the old value, or move the state with dosa.convert."
            )


def advance(
    step: Callable[..., tuple[Any, Any]], state: Any, *inputs: Any, like: Callable[[Any], Any]
) -> tuple[Any, Any, Any]:
    """Runs `step(bare state, *inputs) -> (bare state, results)` on any mesh, for one stage or all.

    Args:
      like: from the bare state, a prefix of `results` with arrays where they are sharded.

    Returns:
      The new state in the users' form, the same bare, and the results.
    """
    old = jax.tree.map(mirror.bare, state, is_leaf=mirror.is_stage)
    new, results = placement.call_on_any_mesh(step, old, *inputs, like=(old, like(old)))

    def settled(stage: Tree) -> Tree:
        # A state that was set to zeros gets its header back. Any other keeps it, for `check_state`.
        header = jnp.where(stage.header == 0, stage.blueprint.header.fill, stage.header)
        return placement.keep_sharded(stage._replace(header=header), inputs)

    new = jax.tree.map(settled, new, is_leaf=mirror.is_stage)
    return mirror.shaped_like(new, state), new, results
