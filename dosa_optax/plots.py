"""Pictures of heavy tails, bounds and promotions. They need matplotlib; each returns a figure."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from dosa_optax import diagnostics
from dosa_optax._core.trees import Tree
from dosa_optax._inspect.report import Holding, Report
from dosa_optax._pool.promotion import TIERS

if TYPE_CHECKING:
    from matplotlib.figure import Figure

__all__ = ["allocation", "bounds", "concentration", "tail_profile"]


def tail_profile(state: Tree, widths: Sequence[int] = (16, 64, 256, 1024, 4096, 16384)) -> "Figure":
    """Figure 1: weighted tail mass against width, for `m` and `v` of an Adam state."""
    figure, panels = _subplots(2, sharey=True)
    for panel, which in zip(panels, ("m", "v"), strict=True):
        moments = diagnostics.moments(state, which)  # type: ignore[arg-type]
        panel.plot(widths, [diagnostics.weighted_tail_mass(moments, w) for w in widths], "o-")
        panel.set(xscale="log", xlabel="width W", title=which, ylim=(0, 1))
    panels[0].set_ylabel("weighted tail mass")
    return figure


def concentration(summaries: Mapping[int, diagnostics.Summary]) -> "Figure":
    """Figure 2: tail mass and Hoyer sparsity through training, from `{step: summary}`."""
    steps = _steps("summaries", summaries)
    figure, panels = _subplots(2, sharey=True)
    titles = {"tail_mass": "weighted tail mass", "hoyer": "Hoyer sparsity"}
    for panel, (field, title) in zip(panels, titles.items(), strict=True):
        panel.plot(steps, [getattr(summaries[step], field) for step in steps], "o-")
        panel.set(xlabel="step", title=title, ylim=(0, 1))
    return figure


def allocation(reports: Mapping[int, Report]) -> "Figure":
    """A map of the share of each candidate that holds an exact `v`, from `{step: report}`."""
    steps = _steps("reports", reports)
    names = [row.candidate for row in _candidates(reports[steps[0]])]
    held = [[row.held for row in _candidates(reports[step])] for step in steps]
    figure, (panel,) = _subplots(1, rows_shown=len(names))
    mesh = panel.pcolormesh(
        steps, range(len(names)), np.transpose(held), vmin=0, vmax=1, cmap="Blues"
    )
    panel.set(xlabel="step", title="exact v")
    panel.set_yticks(range(len(names)), names)
    panel.invert_yaxis()
    figure.colorbar(mesh, ax=panel, label="share held")
    return figure


def bounds(report: Report) -> "Figure":
    """Each candidate's latest score and interval; filled markers hold pages."""
    rows = _candidates(report)
    figure, (panel,) = _subplots(1, rows_shown=len(rows))
    for height, row in enumerate(rows):
        panel.plot([row.lower, row.upper], [height, height], color="C0")
        panel.plot(row.score, height, "o", color="C0", fillstyle="full" if row.held else "none")
    panel.axvline(0, color="grey", linewidth=0.5)
    panel.set(xlabel="gain", title="exact v")
    panel.set_yticks(range(len(rows)), [row.candidate for row in rows])
    panel.invert_yaxis()
    return figure


def _steps(name: str, history: Mapping[int, object]) -> list[int]:
    if not isinstance(history, Mapping) or not history:
        raise ValueError(f"`{name}` must map at least one step to its measurement.")
    return sorted(history)


def _candidates(report: Report) -> list[Holding]:
    if rows := [row for row in report.rows if row.tier in TIERS]:
        return rows
    raise ValueError(
        "This state has no pool to draw. Pass promotion=True, and a budget below 100%."
    )


def _subplots(count: int, rows_shown: int = 0, **options: Any) -> tuple["Figure", np.ndarray]:
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise ImportError("Plots need matplotlib: pip install matplotlib") from error
    size = (9, max(3, 1 + 0.22 * rows_shown))
    figure, panels = pyplot.subplots(1, count, figsize=size, layout="constrained", **options)
    return figure, np.atleast_1d(panels)
