"""Where a budget will go, worked out from shapes alone."""

import dataclasses
import inspect
from typing import Any, NamedTuple

import jax
import optax

from dosa_optax._core.sizes import ADAMW_BYTES, Budget, format_bytes, format_table
from dosa_optax._core.trees import Tree
from dosa_optax._layout.blueprint import total_bytes
from dosa_optax._layout.tensors import Tensor
from dosa_optax._optimizer.alias import dosa
from dosa_optax._optimizer.state import Stages, find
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
      budget_bytes: the budget for this model, or None if there is no cap.
      floor_bytes: the state at `budget=0.0`, without pins.
      pool_bytes: the pages that promotion hands out.
      adamw_bytes: float32 AdamW's state.
      momentum: the format of momentum, or None.
      momentum_bytes: the compressed tensors' momentum, pinned or not.
      advice: remarks that follow the table.
      orthogonalized: the names of the tensors that `orthogonalize` selects.
    """

    rows: tuple[PlanRow, ...]
    total_bytes: int
    budget_bytes: int | None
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
            f"{self.momentum or ''} momentum".strip(): self.momentum_bytes,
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
                if size is not None
            ),
        ]
        if self.budget_bytes is not None and self.budget_bytes < min(
            self.floor_bytes, self.adamw_bytes
        ):
            lines.append("The budget is below the floor, so DOSA runs at the floor.")
        return "\n".join([*lines, *self.advice])


def plan(
    params: Tree,
    budget: optax.GradientTransformation | optax.MultiSteps | str | float | None = None,
    **options: Any,
) -> Plan:
    """Shows what an optimizer will keep, without allocating anything.

    Args:
      params: the parameters, or `jax.ShapeDtypeStruct`s of them.
      budget: your optimizer, in any wrappers. Or else the `budget` of a `dosa.dosa`.
      **options: any other arguments of that `dosa.dosa`.

    Examples:
      >>> import dosa_optax as dosa, jax
      >>> params = {"kernel": jax.ShapeDtypeStruct((12, 768, 64), "float32")}
      >>> dosa.plan(params, budget="1MiB").rows[0].storage
      'factored 12 of 768x64'
      >>> dosa.plan(params, dosa.scale_by_dosa()).pool_bytes > 0
      True
    """
    if not jax.tree.leaves(params):
        raise ValueError("`params` holds no parameters to plan for.")
    if unknown := options.keys() - inspect.signature(dosa).parameters.keys():
        raise TypeError(f"`plan` takes the arguments of dosa.dosa, not {sorted(unknown)}.")
    if isinstance(budget, optax.GradientTransformation | optax.MultiSteps):
        if options:
            raise TypeError(f"`plan` takes an optimizer or {sorted(options)}, but not both.")
        optimizer = budget
    else:
        optimizer = dosa(options.pop("learning_rate", 1.0), **options, budget=budget)
    params = unpacked_shapes(params)
    found = find(jax.eval_shape(lambda shapes: optimizer.init(shapes), params))

    layouts = [stages.anchor.blueprint.layout for stages in found]
    adamw = ADAMW_BYTES * sum(layout.parameters for layout in layouts)
    caps, lasts = list(map(_cap, found)), [stages.blend.blueprint for stages in found]
    formats = sorted({name for last in lasts for name in last.formats})
    return Plan(
        tuple(row for stages in found for row in _rows(stages)),
        sum(stages.nbytes for stages in found),
        None if None in caps else sum(filter(None, caps)),
        sum(map(_floor, found)),
        sum(stages.pool_bytes for stages in found),
        adamw,
        " and ".join(formats) or None,
        sum(stages.momentum_bytes for stages in found),
        tuple(optax_size(params, adamw)),
        tuple(last.layout.tensors[k].name for last in lasts for k in sorted(last.orthogonalized)),
    )


def optax_size(params: Tree, float32_bytes: int) -> list[str]:
    """A remark if a share could mislead: Optax keeps both moments in the parameters' dtype."""
    leaves = [leaf for leaf in jax.tree.leaves(params) if hasattr(leaf, "dtype")]
    size = sum(2 * leaf.size * leaf.dtype.itemsize for leaf in leaves)
    if not 0 < size < float32_bytes:
        return []
    return [f"That is AdamW in float32. For these dtypes, optax.adamw keeps {format_bytes(size)}."]


def _cap(stages: Stages) -> int | None:
    blueprint = stages.anchor.blueprint
    budget = dict(blueprint.made_with).get("budget", "None")
    return None if budget == "None" else Budget.parse(budget).bytes_for(blueprint.layout.parameters)


def _floor(stages: Stages) -> int:
    def unpinned(tensor: Tensor) -> Tensor:
        why_exact = None if tensor.why_exact == "pinned" else tensor.why_exact
        return dataclasses.replace(tensor, pins=(), why_exact=why_exact)

    first, last = stages.anchor.blueprint, stages.blend.blueprint
    layout = dataclasses.replace(first.layout, tensors=tuple(map(unpinned, first.layout.tensors)))
    last = dataclasses.replace(last, layout=layout, momentum=None, rule=None)
    return dataclasses.replace(first, layout=layout).nbytes + last.nbytes


def _rows(stages: Stages) -> list[PlanRow]:
    first, sketch = stages.anchor.blueprint, stages.sketch.blueprint if stages.sketch else None
    members = stages.select.blueprint.candidates.members if stages.select else ()
    tiles = {member.tensor.index: member.tiling.tiles for member in members}

    def row(tensor: Tensor) -> PlanRow:
        slots, matrix = [first.tensor_slots(tensor)], tensor.matrix
        if tensor.why_exact:
            storage = f"exact ({tensor.why_exact})"
            slots.append(stages.blend.blueprint.tensor_slots(tensor))
        else:
            stack = "x".join(str(tensor.shape[a]) for a in matrix.stack_axes(len(tensor.shape)))
            storage = first.anchors[tensor.index].name + (f" {stack} of" if stack else "")
            storage += f" {matrix.rows}x{matrix.columns}"
            storage += f" (pinned {', '.join(tensor.pins)})" if tensor.pins else ""
        sketches = total_bytes(sketch.tensor_slot(tensor)) * len(sketch.moments) if sketch else 0
        sizes = total_bytes(slots), sketches, tiles.get(tensor.index, 0)
        return PlanRow(tensor.name, tensor.own_shape, storage, *sizes)

    return list(map(row, first.layout.tensors))
