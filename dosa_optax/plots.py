"""Pictures of heavy tails, bounds and promotions. They need matplotlib; each returns a figure."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from dosa_optax import diagnostics
from dosa_optax._inspect.report import Report, describe
from dosa_optax._pool.tiers import TIERS, V, narrower

__all__ = ["allocation", "bounds", "concentration", "tail_profile"]


def tail_profile(state: Any, widths: Sequence[int] = (16, 64, 256, 1024, 4096, 16384)) -> Any:
    """Figure 1: weighted tail mass against width, for `m` and `v` of an Adam state."""
    figure, panels = _subplots(2, sharey=True)
    for panel, which in zip(panels, ("m", "v"), strict=True):
        moments = diagnostics.moments(state, which)  # type: ignore[arg-type]
        panel.plot(widths, [diagnostics.weighted_tail_mass(moments, w) for w in widths], "o-")
        panel.set(xscale="log", xlabel="width W", title=which, ylim=(0, 1))
    panels[0].set_ylabel("weighted tail mass")
    return figure


def concentration(summaries: Mapping[int, diagnostics.Summary]) -> Any:
    """Figure 2: tail mass and Hoyer sparsity through training, from `{step: summary}`."""
    steps = _steps("summaries", summaries)
    figure, panels = _subplots(2, sharey=True)
    titles = {"tail_mass": "weighted tail mass", "hoyer": "Hoyer sparsity"}
    for panel, (field, title) in zip(panels, titles.items(), strict=True):
        panel.plot(steps, [getattr(summaries[step], field) for step in steps], "o-")
        panel.set(xlabel="step", title=title, ylim=(0, 1))
    return figure


def allocation(reports: Mapping[int, Report]) -> Any:
    """A map of the share of each candidate that holds each moment, from `{step: report}`."""
    steps = _steps("reports", reports)
    names = _candidates(reports[steps[0]])
    figure, panels = _subplots(2, rows_shown=len(names), sharey=True)
    for panel, title in zip(panels, ("exact v", "momentum"), strict=True):
        held = np.zeros((len(names), len(steps)))
        for column, step in enumerate(steps):
            for row in reports[step].rows:
                if (TIERS[row.tier].moment == V) == (title == "exact v"):
                    held[names.index(row.candidate), column] += row.held
        mesh = panel.pcolormesh(steps, range(len(names)), held, vmin=0, vmax=1, cmap="Blues")
        panel.set(xlabel="step", title=title)
    panels[0].set_yticks(range(len(names)), names)
    panels[0].invert_yaxis()
    figure.colorbar(mesh, ax=panels, label="share held")
    return figure


def bounds(report: Report) -> Any:
    """Each candidate's latest score and interval; filled markers hold pages."""
    names = _candidates(report)
    # The narrowest tier of each moment. A wider one's score is only its gain over that.
    offered = [tier for tier in TIERS.values() if any(r.tier == tier.name for r in report.rows)]
    tiers = [tier.name for tier in offered if not narrower(tier, tuple(offered))]
    figure, panels = _subplots(len(tiers), rows_shown=len(names), sharey=True)
    for panel, tier in zip(panels, tiers, strict=True):
        for row in (row for row in report.rows if row.tier == tier):
            height, fill = names.index(row.candidate), "full" if row.held else "none"
            panel.plot([row.lower, row.upper], [height, height], color="C0")
            panel.plot(row.score, height, "o", color="C0", fillstyle=fill)
        panel.axvline(0, color="grey", linewidth=0.5)
        panel.set(xlabel="gain", title=describe(tier))
    panels[0].set_yticks(range(len(names)), names)
    panels[0].invert_yaxis()
    return figure


def _steps(name: str, history: Mapping[int, Any]) -> list[int]:
    if not isinstance(history, Mapping) or not history:
        raise ValueError(f"`{name}` must map at least one step to its measurement.")
    return sorted(history)


def _candidates(report: Report) -> list[str]:
    if not report.rows:
        raise ValueError("This state has no pool to draw. Use a budget between the floor and 100%.")
    return list(dict.fromkeys(row.candidate for row in report.rows))


def _subplots(count: int, rows_shown: int = 0, **options: Any) -> tuple[Any, Any]:
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise ImportError("Plots need matplotlib: pip install matplotlib") from error
    size = (9, max(3, 1 + 0.22 * rows_shown))
    figure, panels = pyplot.subplots(1, count, figsize=size, layout="constrained", **options)
    return figure, np.atleast_1d(panels)
