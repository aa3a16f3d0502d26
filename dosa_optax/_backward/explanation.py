"""How each tensor steps in `value_and_step`, as a table."""

import collections
import math
from typing import NamedTuple

import jax.numpy as jnp
import optax

from dosa_optax._backward.schedule import FROZEN, Placement
from dosa_optax._core.sizes import format_bytes, format_table
from dosa_optax._core.trees import named_leaves

_STEPS = {None: "a layer at a time", FROZEN: "never: frozen"}
_SHARED = "a layer at a time, but another use of it gives a whole gradient"


class Row(NamedTuple):
    """One tensor.

    Attributes:
      why: the reason that it does not step `by_layer`.
      whole: whether an array of its gradient's size exists. A stack that is scanned twice steps by
        layer in one scan, but keeps the other's term of its gradient until then.
    """

    name: str
    nbytes: int
    by_layer: bool
    why: str | None
    whole: bool


class Explanation(str):
    """What `Step.explain` returns: a table with a line for each way in which tensors step.

    Attributes:
      rows: one for each tensor, with its `name` and `nbytes`, whether it steps `by_layer`, `why`
        it does not, and whether its gradient ever exists `whole`.
    """

    rows: tuple[Row, ...]

    def __repr__(self) -> str:
        return str(self)

    @classmethod
    def of(cls, params: optax.Params, placements: list[Placement]) -> "Explanation":
        rows, groups = [], collections.defaultdict(list)
        for leaf, (why, _, shared) in zip(named_leaves(params), placements, strict=True):
            nbytes = math.prod(jnp.shape(leaf.value)) * jnp.result_type(leaf.value).itemsize
            rows.append(
                Row(leaf.name, nbytes, why is None, why, shared or why not in (None, FROZEN))
            )
            groups[_SHARED if shared else _STEPS.get(why, f"whole: {why}")].append(rows[-1])
        cells = [
            [
                steps,
                str(len(group)),
                format_bytes(sum(row.nbytes for row in group)),
                max(group, key=lambda row: row.nbytes).name,
            ]
            for steps, group in groups.items()
        ]
        text = cls(format_table(["steps", "tensors", "bytes", "the largest"], cells))
        text.rows = tuple(rows)
        return text
