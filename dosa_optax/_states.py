"""Finding DOSA's state inside any wrapper, and the operations on a whole saved state."""

from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from dosa_optax._promotion.design import SelectState
from dosa_optax._stages.anchor import AnchorState
from dosa_optax._stages.blend import BlendState
from dosa_optax._stages.sketch import SketchState
from dosa_optax._storage import mirror, placement
from dosa_optax._storage.blueprint import FORMAT_VERSION, Blueprint, total_bytes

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


def is_stage(node: Any) -> bool:
    return type(node) in _FIELDS and isinstance(node.blueprint, Blueprint)


def find(state: Any) -> list[Stages]:
    """Every DOSA optimizer in `state`; `optax.partition` can hold several."""
    found: list[Stages] = []
    for stage in filter(is_stage, jax.tree.leaves(state, is_leaf=is_stage)):
        if isinstance(stage, AnchorState):
            found.append(Stages(mirror.bare(stage)))
        elif found:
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
            header = header.addressable_data(0) if isinstance(header, jax.Array) else header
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
                    "saved it; dosa.convert can then move it to this one."
                )


def state_shardings(state: Any, mesh: Mesh) -> Any:
    """A `NamedSharding` for each leaf of an optimizer state, for `out_shardings` or a restore.

    Args:
      state: the state, or its `jax.eval_shape`. Leaves of other transformations are replicated.
      mesh: the device mesh. Axes of `Sharding.specs` that it lacks are ignored.

    Examples:
      >>> import dosa_optax as dosa, jax, jax.numpy as jnp
      >>> mesh = jax.make_mesh((1,), ("data",))
      >>> tx = dosa.scale_by_dosa(sharding=dosa.Sharding(jax.P("data")))
      >>> shapes = jax.eval_shape(tx.init, jnp.ones((512, 512)))
      >>> dosa.state_shardings(shapes, mesh)[3].mu.spec == jax.P("data")
      True
    """
    find(state)

    def of(node: Any) -> Any:
        if not is_stage(node):
            return NamedSharding(mesh, PartitionSpec())
        slots = jax.tree.leaves(node.blueprint.slots)
        shardings = (placement.sharding_on(mesh, slot.spec, slot.shape) for slot in slots)
        return jax.tree.unflatten(jax.tree.structure(node), shardings)

    return jax.tree.map(of, state, is_leaf=is_stage)
