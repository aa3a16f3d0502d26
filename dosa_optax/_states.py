"""Finding DOSA's state inside any wrapper, and the operations on a whole saved state."""

from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh

from dosa_optax._paper.sketches import SketchState
from dosa_optax._pool.design import SelectState
from dosa_optax._state import mirror, placement
from dosa_optax._state.anchors import AnchorState
from dosa_optax._state.blueprint import FORMAT_VERSION, Slot, total_bytes
from dosa_optax._state.boxes import is_box
from dosa_optax._state.layout import Tensor
from dosa_optax._state.mirror import is_stage
from dosa_optax._state.momentum import BlendState
from dosa_optax._state.trees import ROOT, spell

_FIELDS = {AnchorState: "anchor", SketchState: "sketch", SelectState: "select", BlendState: "blend"}


class Stages(NamedTuple):
    """The bare states of one optimizer. A stage that was left out is None."""

    anchor: Any
    sketch: Any = None
    select: Any = None
    blend: Any = None

    @property
    def nbytes(self) -> int:
        return sum(stage.blueprint.nbytes for stage in self if stage is not None)

    @property
    def pool_bytes(self) -> int:
        return 0 if self.select is None else total_bytes(self.select.blueprint.slots.pool)

    @property
    def momentum_bytes(self) -> int:
        """The compressed tensors' dense momentum."""
        if self.blend is None:
            return 0
        blueprint = self.blend.blueprint
        return total_bytes(
            [blueprint.slots.stored(blueprint.layout.tensors[k]) for k in blueprint.dense]
        )

    def with_stage(self, stage: Any) -> "Stages":
        return self._replace(**{_FIELDS[type(stage)]: mirror.bare(stage)})


def find(state: Any) -> list[Stages]:
    """Every DOSA optimizer in `state`; `optax.partition` can hold several."""
    found: list[Stages] = []
    for node in jax.tree.leaves(state, is_leaf=lambda x: is_stage(x) or mirror.is_spread(x)):
        stage = mirror.gathered(node) if mirror.is_spread(node) else node
        if isinstance(stage, AnchorState) and is_stage(stage):
            found.append(Stages(mirror.bare(stage)))
        elif found and is_stage(stage):
            found[-1] = found[-1].with_stage(stage)
    if not found:
        raise ValueError(
            "`state` holds no DOSA state for any parameter. Pass what the optimizer's `init` or "
            "`update` returned; restore checkpoints into a template from `init`."
        )
    return found


def check_state(state: Any) -> None:
    """Refuses a restored state that was saved with another layout. Call it outside `jit`.

    A checkpoint holds arrays only; the template that it is restored into supplies their meaning.
    Each stage saves a format version and a fingerprint of its model, budget, seed and options,
    and this compares them with the template's.

    Raises:
      ValueError: if they differ.

    Examples:
      >>> import dosa_optax as dosa, jax.numpy as jnp
      >>> dosa.check_state(dosa.dosa(1e-3).init(jnp.ones((64, 64))))
    """
    for stages in find(state):
        for name, stage in stages._asdict().items():
            if stage is None:
                continue
            header = stage.header
            local = not isinstance(header, jax.Array) or header.is_fully_addressable
            header = header if local else header.addressable_data(0)
            saved = np.asarray(header).reshape(-1, 2)
            # Zeros are a fresh start.
            saved = saved[saved.any(axis=1)]
            if (saved[:, 0] != FORMAT_VERSION).any():
                raise ValueError(
                    f"The state has format version {saved[0, 0]}, and this release reads version "
                    f"{FORMAT_VERSION}. Upgrade dosa-optax."
                )
            if (saved != stage.blueprint.header.fill).any():
                raise ValueError(
                    f"The state of the {name} stage was saved with another model, budget, seed or "
                    "set of options, and would be misread. Restore it with the optimizer that "
                    "saved it; dosa.convert can then move it to this one. If an earlier release "
                    "saved it with these options, use dosa.migrate."
                )


def state_shardings(state: Any, mesh: Mesh) -> Any:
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
      >>> dosa.state_shardings(shapes, mesh)[3].mu.spec == jax.P("data")
      True
    """
    layouts = [stages.anchor.blueprint.layout for stages in find(state)]
    tensors = {tensor.name: tensor for layout in layouts for tensor in layout.tensors}

    def of(path: tuple[Any, ...], node: Any) -> Any:
        if is_stage(node):
            placement.warn_if_replicated(node.blueprint, mesh)
            slots = jax.tree.leaves(node.blueprint.slots)
        else:
            slots = [
                _mirroring(tensors, spell(path), np.shape(leaf)) for leaf in jax.tree.leaves(node)
            ]
        shardings = (placement.sharding_on(mesh, slot.spec, slot.shape) for slot in slots)
        return jax.tree.unflatten(jax.tree.structure(node), shardings)

    return jax.tree.map_with_path(of, state, is_leaf=lambda x: is_stage(x) or is_box(x))


def _mirroring(tensors: dict[str, Tensor], path: tuple[str, ...], shape: tuple[int, ...]) -> Slot:
    """Another transformation's leaf, sharded as the parameter whose name ends its path."""
    for name in ("/".join(path[start:]) or ROOT for start in range(len(path) + 1)):
        if name in tensors and tensors[name].own_shape == shape:
            return Slot(shape, spec=tensors[name].own_spec)
    return Slot(shape)
