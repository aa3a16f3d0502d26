"""Reading a budget, and writing sizes and tables."""

import dataclasses
import re
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from dosa_optax._core.checks import require_static

ADAMW_BYTES = 8

_AMOUNT = re.compile(r"\s*(\d{1,30}(?:\.\d{0,30})?|\.\d{1,30})\s*(%|[a-z]+)\s*")
_UNITS = {"b": 1}
for _power, _prefix in enumerate("kmgt", start=1):
    _UNITS |= {f"{_prefix}b": 1000**_power, f"{_prefix}ib": 1024**_power}


@dataclasses.dataclass(frozen=True)
class Budget:
    """A share of float32 AdamW's state, or a size in bytes."""

    amount: Fraction
    is_share: bool

    @classmethod
    def parse(cls, budget: Any) -> "Budget":
        require_static("budget", budget)
        if isinstance(budget, str):
            match = _AMOUNT.fullmatch(budget.lower())
            if match and match[2] in _UNITS:
                return cls(Fraction(match[1]) * _UNITS[match[2]], is_share=False)
            if match and match[2] == "%" and Fraction(match[1]) <= 100:
                return cls(Fraction(match[1]) / 100, is_share=True)
        elif np.ndim(budget) == 0 and np.asarray(budget).dtype.kind in "fiu" and 0 <= budget <= 1:
            return cls(Fraction(str(np.asarray(budget))), is_share=True)
        raise ValueError(
            "`budget` must be a share of AdamW's state, from 0.0 to 1.0 or '0%' to '100%', or a "
            f"size with its unit, such as '512MiB', '2GB' or '4096B'; got {budget!r}."
        )

    def __str__(self) -> str:
        return f"{float(100 * self.amount)}%" if self.is_share else f"{int(self.amount)}B"

    def bytes_for(self, parameters: int) -> int:
        return int(self.amount * ADAMW_BYTES * parameters if self.is_share else self.amount)


def parse_size(name: str, size: object) -> int:
    match = _AMOUNT.fullmatch(size.lower()) if isinstance(size, str) else None
    if not match or match[2] not in _UNITS:
        raise ValueError(f"`{name}` must be a size with its unit, such as '24GiB'; got {size!r}.")
    return int(Fraction(match[1]) * _UNITS[match[2]])


def format_bytes(count: int) -> str:
    size, unit = float(count), "B"
    for larger in ("KiB", "MiB", "GiB", "TiB"):
        if size >= 1024:
            size, unit = size / 1024, larger
    return f"{count} B" if unit == "B" else f"{size:.1f} {unit}"


def spell_bytes(count: int) -> str:
    """A size for an error message, exact enough to paste back as a budget."""
    return f"{count}B" if count < 1024 else f"{format_bytes(count)} ({count}B)"


def format_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in (header, *rows))
