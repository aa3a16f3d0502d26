"""Markdown tables."""

from collections.abc import Iterable, Sequence
from typing import Any

from tabulate import tabulate


def markdown(rows: Iterable[Any], header: Sequence[str] | str = "keys", decimals: int = 2) -> str:
    """Rows are mappings, or sequences under `header`. Text is never read as a number."""

    def cell(value: Any) -> str:
        return f"{value:.{decimals}f}" if isinstance(value, float) else str(value)

    cells = [
        {key: cell(x) for key, x in row.items()} if isinstance(row, dict) else list(map(cell, row))
        for row in rows
    ]
    return tabulate(cells, header, "github", disable_numparse=True)
