"""What the stages hand each other, and the plumbing that they share."""

from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
import optax

from dosa_optax._maths.anchors import View
from dosa_optax._maths.numerics import Hyperparameters, saturate
from dosa_optax._storage import placement
from dosa_optax._storage.blueprint import Blueprint
from dosa_optax._storage.layout import Tensor

ORDER = ("factored_anchor", "sketch_moments", "lcb_select", "anchored_blend")
_ADVICE = (
    f"The stages must be adjacent and in the order {', '.join(ORDER)}; only the middle two may "
    "be left out. Put other transformations before the first or after the last."
)


class Handoff(NamedTuple):
    """Gradients and the updated states of the stages so far; never a dense estimate."""

    grads: list[jax.Array]
    hyper: Hyperparameters
    anchor: Any = None
    sketch: Any = None
    select: Any = None
    factors: Any = None

    @property
    def has_sketches(self) -> bool:
        return self.sketch is not None and self.sketch.blueprint.in_use

    def grad(self, tensor: Tensor, view: View = lambda whole: whole) -> jax.Array:
        """A gradient in float32, safe to square."""
        return saturate(view(self.grads[tensor.index]))

    def root(self, tensor: Tensor, view: View = lambda whole: whole) -> jax.Array:
        """The square root of a compressed tensor's anchor."""
        return self.anchor.blueprint.anchor.root(self.factors[tensor.index], view)


class UnfinishedDosaUpdate:
    """Refuses to be flattened, so that no foreign transformation works on half an update."""

    def __init__(self, handoff: Handoff, treedef: Any, last_stage: str) -> None:
        self.handoff, self.treedef, self.last_stage = handoff, treedef, last_stage

    def __repr__(self) -> str:
        return f"<the output of {self.last_stage}, which only a later DOSA stage reads. {_ADVICE}>"

    def refuse(self, *_: Any) -> NoReturn:
        raise TypeError(f"Only a later DOSA stage can read {self.last_stage}'s output. {_ADVICE}")


jax.tree_util.register_pytree_node(
    UnfinishedDosaUpdate, UnfinishedDosaUpdate.refuse, UnfinishedDosaUpdate.refuse
)


def is_empty(updates: Any) -> bool:
    """Whether masks have left this optimizer no parameters."""
    return not isinstance(updates, UnfinishedDosaUpdate) and not jax.tree.leaves(updates)


def receive(stage: str, updates: Any, state: Any) -> UnfinishedDosaUpdate:
    """The previous stage's output, checked against this stage."""
    if not isinstance(updates, UnfinishedDosaUpdate):
        raise TypeError(f"{stage} did not receive the output of an earlier DOSA stage. {_ADVICE}")
    if ORDER.index(updates.last_stage) >= ORDER.index(stage):
        raise TypeError(f"{stage} follows {updates.last_stage}. {_ADVICE}")
    if state.blueprint.layout != updates.handoff.anchor.blueprint.layout:
        raise ValueError(
            f"{stage} and factored_anchor see different tensors. Give every stage the same "
            "`stacked`, `pins` and `sharding`."
        )
    return updates


def middle_stage(
    name: str, field: str, design: Callable[[Any], Blueprint], step: Callable[[Any, Handoff], Any]
) -> optax.GradientTransformation:
    """A stage that advances its own state and adds it to the handoff as `field`."""

    def update(updates: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        if is_empty(updates):
            return updates, state
        carrier = receive(name, updates, state)
        new = advance(step, state, carrier.handoff)
        handoff = carrier.handoff._replace(**{field: new})
        return UnfinishedDosaUpdate(handoff, carrier.treedef, name), rebox(new, state)

    return optax.GradientTransformation(initialiser(design), update)


def initialiser(design: Callable[[Any], Blueprint]) -> optax.TransformInitFn:
    def init(params: Any) -> Any:
        # `optax.tree.map_params` calls `init` on a leafless tree and needs a prefix of the state.
        if not jax.tree.leaves(params):
            return jnp.zeros((), jnp.int32)
        return placement.allocate(design(params).slots(), params)

    return init


def advance(step: Callable[[Any, Any], Any], state: Any, inputs: Any) -> Any:
    """Runs `step(state, inputs)` on the bare state, and keeps the result's sharding."""
    state = unbox(state)
    return keep_sharded(placement.call_on_any_mesh(step, state, inputs, like=state), inputs)


def keep_sharded(state: Any, inputs: Any) -> Any:
    if not state.blueprint.layout.stripes:
        return state
    return placement.keep_sharded(state, state.blueprint.slots(), inputs)


def unbox(state: Any) -> Any:
    """A stage's state without the boxes that Flax puts around arrays."""
    return rebox(state, state.blueprint.slots())


def rebox(state: Any, like: Any) -> Any:
    return jax.tree.unflatten(jax.tree.structure(like), jax.tree.leaves(state))
