"""How each tensor steps in `value_and_step`, as a table."""

import collections
import math
from typing import Any, NamedTuple

import jax.numpy as jnp

from dosa_optax._backward.schedule import FROZEN
from dosa_optax._inspect.tables import format_table
from dosa_optax._state.budget import format_bytes
from dosa_optax._state.trees import named_leaves


class Row(NamedTuple):
    """One tensor. If it does not step `by_layer`, its whole gradient exists, and `why` says why."""

    name: str
    nbytes: int
    by_layer: bool
    why: str | None


class Explanation(str):
    """The text has a line for each reason. `rows` has every tensor."""

    rows: tuple[Row, ...]

    def __repr__(self) -> str:
        return str(self)

    @classmethod
    def of(cls, params: Any, reasons: list[str | None]) -> "Explanation":
        rows, groups = [], collections.defaultdict(list)
        for leaf, why in zip(named_leaves(params), reasons, strict=True):
            nbytes = math.prod(jnp.shape(leaf.value)) * jnp.result_type(leaf.value).itemsize
            rows.append(Row(leaf.name, nbytes, why is None, why))
            groups[why].append(rows[-1])
        cells = [
            [
                {None: "a layer at a time", FROZEN: "never: frozen"}.get(why, f"whole: {why}"),
                str(len(group)),
                format_bytes(sum(row.nbytes for row in group)),
                max(group, key=lambda row: row.nbytes).name,
            ]
            for why, group in groups.items()
        ]
        text = cls(format_table(["steps", "tensors", "bytes", "the largest"], cells))
        text.rows = tuple(rows)
        return text
