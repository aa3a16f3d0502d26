"""A whole optimizer's state: making it, finding it in any wrapper, checking and placing it."""

import contextlib
import json
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from dosa_optax._core.boxes import is_box
from dosa_optax._core.numerics import Shape
from dosa_optax._core.trees import ROOT, Path, Tree, spell
from dosa_optax._layout import mirror, placement
from dosa_optax._layout.blueprint import FORMAT_VERSION, Blueprint, Slot, total_bytes
from dosa_optax._layout.mirror import is_stage
from dosa_optax._layout.tensors import Tensor
from dosa_optax._moments.state import AnchorState, BlendState
from dosa_optax._pool.state import SelectState
from dosa_optax._sketch.state import SketchState
from dosa_optax._weights.trees import codes_alone

S = TypeVar("S")
R = TypeVar("R")
Stage = AnchorState | SketchState | SelectState | BlendState

_FIELDS = {AnchorState: "anchor", SketchState: "sketch", SelectState: "select", BlendState: "blend"}
# The field of each that has a leaf for every parameter.
_LIKE_PARAMS = {AnchorState: "nu", BlendState: "mu"}


class Stages(NamedTuple):
    """The bare states of one optimizer. With no sketches or no pool, that stage's is None."""

    anchor: AnchorState
    sketch: SketchState | None
    select: SelectState | None
    blend: BlendState

    @property
    def nbytes(self) -> int:
        return sum(stage.blueprint.nbytes for stage in self if stage is not None)

    @property
    def pool_bytes(self) -> int:
        return 0 if self.select is None else total_bytes(self.select.blueprint.slots.pool)

    @property
    def momentum_bytes(self) -> int:
        """Of the compressed tensors."""
        blueprint = self.blend.blueprint
        tensors = (blueprint.layout.tensors[k] for k in blueprint.momenta)
        return total_bytes(list(map(blueprint.tensor_slots, tensors)))


def allocated(blueprint: Blueprint | None, params: Tree) -> Tree:
    """A fresh state in the users' form."""
    arrays = codes_alone(params)
    return blueprint and mirror.mirrored(placement.allocate(blueprint, arrays), arrays)


def without_parameters(kind: type[Stage], params: Tree) -> Tree:
    """`optax.tree.map_params` calls `init` on a leafless tree, and needs a prefix of the state."""
    if kind not in _LIKE_PARAMS:
        return jnp.zeros((), jnp.int8)
    like_params = _LIKE_PARAMS[kind]
    return kind._make(params if f == like_params else jnp.zeros((), jnp.int8) for f in kind._fields)


def has_parameters(updates: Tree, first: AnchorState) -> bool:
    """Whether masks have left this optimizer any, given its first stage's state."""
    if not is_stage(first) and jax.tree.leaves(updates):
        raise ValueError("This state was made from a tree without parameters; redo `init`.")
    return is_stage(first)


def advance(
    step: Callable[..., tuple[S, R]], state: Tree, *inputs: Tree, like: Tree = None
) -> tuple[Tree, S, R]:
    """Runs `step(bare state, *inputs) -> (bare state, results)` on any mesh, for one stage or all.

    Args:
      like: a prefix of `results` with arrays where they are sharded.

    Returns:
      The new state in the users' form, the same bare, and the results.
    """
    old = jax.tree.map(mirror.bare, state, is_leaf=is_stage)
    new, results = placement.call_on_any_mesh(step, old, *inputs, like=(old, like))

    def settled(stage: Stage) -> Stage:
        # A state that was set to zeros gets its header back. Any other keeps it, for `check_state`.
        header = jnp.where(stage.header == 0, stage.blueprint.header.fill, stage.header)
        return placement.keep_sharded(stage._replace(header=header), inputs)

    new = jax.tree.map(settled, new, is_leaf=is_stage)
    return mirror.shaped_like(new, state), new, results


def stages_in(state: Tree) -> Iterator[Stage]:
    """Every stage's bare state, in order."""
    for node in jax.tree.leaves(state, is_leaf=lambda x: is_stage(x) or mirror.is_spread(x)):
        if mirror.is_spread(node):
            yield mirror.gathered(node)
        elif is_stage(node):
            yield mirror.bare(node)


def find(state: Tree) -> list[Stages]:
    """Every DOSA optimizer in `state`; `optax.partition` can hold several."""
    found, parts = [], dict.fromkeys(Stages._fields)
    for stage in stages_in(state):
        parts[_FIELDS[type(stage)]] = stage
        if isinstance(stage, BlendState) and parts["anchor"]:
            found.append(Stages._make(parts.values()))
            parts = dict.fromkeys(Stages._fields)
    if not found:
        raise ValueError(
            "`state` holds no DOSA state for any parameter. Pass what the optimizer's `init` or "
            "`update` returned; restore checkpoints into a template from `init`."
        )
    return found


def check_state(state: Tree) -> None:
    """Refuses a restored state that was saved with another layout. Call it outside `jit`.

    A checkpoint holds arrays only; the template that it is restored into supplies their meaning.
    Each stage saves a description of its format, model and choices, and this compares them with
    the template's.

    Raises:
      ValueError: if they differ.

    Examples:
      >>> import dosa_optax as dosa, jax.numpy as jnp
      >>> dosa.check_state(dosa.dosa(1e-3).init(jnp.ones((64, 64))))
    """
    for stage in (stage for stages in find(state) for stage in stages if stage is not None):
        header, expected = stage.header, np.asarray(stage.blueprint.header.fill)
        local = not isinstance(header, jax.Array) or header.is_fully_addressable
        for saved in np.asarray(header if local else header.addressable_data(0)).reshape(
            -1, expected.size
        ):
            # Zeros are a fresh start.
            if saved.any() and (saved != expected).any():
                _refuse(_FIELDS[type(stage)], saved.tobytes())


def _refuse(stage: str, header: bytes) -> None:
    version = FORMAT_VERSION
    with contextlib.suppress(ValueError, KeyError, TypeError):
        version = int(json.loads(header)["format"])
    if version > FORMAT_VERSION:
        raise ValueError(
            f"The state has format version {version}, and this release reads version "
            f"{FORMAT_VERSION}. Upgrade dosa-optax."
        )
    raise ValueError(
        f"The state of the {stage} stage was saved with another model, budget, seed or set of "
        "options, and would be misread. Restore it with the optimizer that saved it, or move it "
        "to this one with dosa.migrate."
    )


def state_shardings(state: Tree, mesh: Mesh) -> Tree:
    """A `NamedSharding` for each leaf of an optimizer state, for `out_shardings` or a restore.

    Args:
      state: the state, or its `jax.eval_shape`. Other transformations' buffers follow the
        parameters that they mirror, and their other leaves are replicated.
      mesh: the device mesh. Axes of `Sharding.specs` that it lacks are ignored.

    Examples:
      >>> import dosa_optax as dosa, jax, jax.numpy as jnp
      >>> mesh = jax.make_mesh((1,), ("data",))
      >>> tx = dosa.scale_by_dosa(sharding=dosa.Sharding(jax.P("data")))
      >>> shapes = jax.eval_shape(tx.init, jnp.ones((512, 512)))
      >>> dosa.state_shardings(shapes, mesh)[3].mu.spec == jax.P("data", None)
      True
    """
    layouts = [stages.anchor.blueprint.layout for stages in find(state)]
    tensors = {tensor.name: tensor for layout in layouts for tensor in layout.tensors}

    def of(path: jax.tree_util.KeyPath, node: Tree) -> Tree:
        if is_stage(node):
            placement.require_sharded(node.blueprint, mesh)
            slots = jax.tree.leaves(node.blueprint.slots)
        else:
            slots = [_mirroring(tensors, spell(path), np.shape(x)) for x in jax.tree.leaves(node)]
        shardings = (placement.sharding_on(mesh, slot.spec, slot.shape) for slot in slots)
        return jax.tree.unflatten(jax.tree.structure(node), shardings)

    return jax.tree.map_with_path(of, state, is_leaf=lambda x: is_stage(x) or is_box(x))


def _mirroring(tensors: dict[str, Tensor], path: Path, shape: Shape) -> Slot:
    """Another transformation's leaf, sharded as the parameter whose name ends its path."""
    for name in ("/".join(path[start:]) or ROOT for start in range(len(path) + 1)):
        if name in tensors and tensors[name].own_shape == shape:
            return Slot(shape, spec=tensors[name].in_own_order(tensors[name].spec))
    return Slot(shape)
