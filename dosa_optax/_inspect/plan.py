"""Where a budget will go, worked out from shapes alone."""

import dataclasses
import inspect
from typing import Any, NamedTuple

import jax

from dosa_optax._alias import scale_by_dosa
from dosa_optax._inspect.advice import optax_size, unmarked_stacks
from dosa_optax._inspect.tables import format_table
from dosa_optax._state.blueprint import total_bytes
from dosa_optax._state.budget import ADAMW_BYTES, Budget, format_bytes
from dosa_optax._state.hidden import hidden_tensors
from dosa_optax._state.layout import Tensor
from dosa_optax._states import Stages, find
from dosa_optax._weights.trees import unpacked_shapes


class PlanRow(NamedTuple):
    """One tensor: how it is stored, the bytes of that and of its sketches, and its tiles."""

    name: str
    shape: tuple[int, ...]
    storage: str
    anchor_bytes: int
    sketch_bytes: int
    blocks: int


@dataclasses.dataclass(frozen=True, repr=False)
class Plan:
    """The bytes that `init` will allocate. Print it for a table.

    Attributes:
      rows: one per tensor.
      total_bytes: all of the state.
      budget_bytes: the budget for this model.
      floor_bytes: the state at `budget=0.0`, without pins.
      pool_bytes: the pages that promotion hands out.
      adamw_bytes: float32 AdamW's state.
      momentum: the format of dense momentum, or None.
      momentum_bytes: the compressed tensors' dense momentum, pinned or not.
      advice: remarks that follow the table.
      orthogonalized: the names of the tensors that `orthogonalize` selects.
    """

    rows: tuple[PlanRow, ...]
    total_bytes: int
    budget_bytes: int
    floor_bytes: int
    pool_bytes: int
    adamw_bytes: int
    momentum: str | None
    momentum_bytes: int
    advice: tuple[str, ...] = ()
    orthogonalized: tuple[str, ...] = ()

    def __repr__(self) -> str:
        cells = [
            [
                r.name,
                "x".join(map(str, r.shape)),
                r.storage + ", orthogonalised" * (r.name in self.orthogonalized),
            ]
            + [format_bytes(size) if size else "" for size in (r.anchor_bytes, r.sketch_bytes)]
            + [str(r.blocks or "")]
            for r in self.rows
        ]
        tensors = sum(row.anchor_bytes + row.sketch_bytes for row in self.rows)
        totals = {
            "tensors": tensors,
            f"{self.momentum or 'dense'} momentum": self.momentum_bytes,
            "pool": self.pool_bytes,
            "probes and tables": self.total_bytes - tensors - self.momentum_bytes - self.pool_bytes,
            "total": self.total_bytes,
            "budget": self.budget_bytes,
            "floor": self.floor_bytes,
            "AdamW": self.adamw_bytes,
        }
        lines = [
            format_table(["tensor", "shape", "storage", "bytes", "sketches", "tiles"], cells),
            "",
            *(
                f"{name:<18}{format_bytes(size):>12}{size / max(self.adamw_bytes, 1):>9.2%}"
                for name, size in totals.items()
            ),
        ]
        if self.budget_bytes < min(self.floor_bytes, self.adamw_bytes):
            lines.append("The budget is below the floor, so DOSA runs at the floor.")
        return "\n".join([*lines, *self.advice])


def plan(params: Any, budget: str | float = "10%", **options: Any) -> Plan:
    """Shows where a budget will go, without allocating anything.

    Args:
      params: the parameters, or `jax.ShapeDtypeStruct`s of them.
      budget: as in `scale_by_dosa`.
      **options: any other argument of `scale_by_dosa`.

    Examples:
      >>> import dosa_optax as dosa, jax
      >>> params = {"kernel": jax.ShapeDtypeStruct((768, 12, 64), "float32")}
      >>> dosa.plan(params, budget="1MiB").rows[0].storage
      'factored 768x768'
    """
    if unknown := options.keys() - inspect.signature(scale_by_dosa).parameters.keys():
        raise TypeError(f"`plan` takes the arguments of scale_by_dosa, not {sorted(unknown)}.")
    if not jax.tree.leaves(params):
        raise ValueError("`params` holds no parameters to plan for.")
    params = unpacked_shapes(params)

    def design(budget: str | float, **changes: Any) -> Stages:
        init = scale_by_dosa(budget, **(options | changes)).init
        return find(jax.eval_shape(lambda: init(params)))[0]

    stages = design(budget)
    layout = stages.anchor.blueprint.layout
    tiles = {m.tensor.index: m.tiling.tiles for m in stages.select.blueprint.candidates.members}
    hidden = hidden_tensors(options.get("orthogonalize"), layout, jax.tree.structure(params))
    return Plan(
        tuple(_plan_row(stages, tensor, tiles.get(tensor.index, 0)) for tensor in layout.tensors),
        stages.nbytes,
        Budget.parse(budget).bytes_for(layout.parameters),
        design(0.0, pins=None, momentum=None, **_without_explicit_widths(options)).nbytes,
        stages.pool_bytes,
        ADAMW_BYTES * layout.parameters,
        stages.blend.blueprint.momentum if layout.unpinned else None,
        stages.momentum_bytes,
        (*optax_size(params, ADAMW_BYTES * layout.parameters), *unmarked_stacks(layout)),
        tuple(tensor.name for tensor in layout.tensors if tensor.index in hidden.indices),
    )


def _without_explicit_widths(options: dict[str, Any]) -> dict[str, Any]:
    return {} if isinstance(options.get("widths"), str) else {"widths": None}


def _plan_row(stages: Stages, tensor: Tensor, tiles: int) -> PlanRow:
    anchor, sketch, matrix = stages.anchor.blueprint, stages.sketch.blueprint, tensor.matrix
    slots = [anchor.tensor_slots(tensor)]
    if tensor.why_exact:
        storage = f"exact ({tensor.why_exact})"
        slots.append(stages.blend.blueprint.tensor_slots(tensor))
    else:
        layers = (
            f"{'x'.join(map(str, matrix.shape[: matrix.stacked]))} of " if matrix.stacked else ""
        )
        pins = f" (pinned {', '.join(tensor.pins)})" if tensor.pins else ""
        storage = f"{anchor.kind(tensor).name} {layers}{matrix.rows}x{matrix.columns}{pins}"
    sketches = total_bytes(sketch.tensor_slot(tensor)) * len(sketch.moments)
    return PlanRow(tensor.name, tensor.own_shape, storage, total_bytes(slots), sketches, tiles)
