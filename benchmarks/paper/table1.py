"""Table 1 and Figures 1-2: how heavy the tails of AdamW's moments are."""

import dataclasses
from pathlib import Path
from typing import Any, Literal

from matplotlib import pyplot

from benchmarks.harness import cli
from benchmarks.harness.records import Record, Records
from benchmarks.harness.tables import markdown
from benchmarks.paper import language, optimizers
from benchmarks.paper.options import TextOptions
from benchmarks.paper.training import Problem, Trainer
from dosa_optax import diagnostics, plots

# From Table 1 and section 4.1 of the paper, in the order of `diagnostics.Summary`.
PAPER = {
    ("distilgpt2", "m"): ("0.64", "0.67", "0.51", "0.68", ""),
    ("distilgpt2", "v"): ("0.88", "0.94", "0.85", "0.21", "0.83"),
    ("gpt2-medium", "m"): ("0.42", "0.40", "0.24", "0.86", ""),
    ("gpt2-medium", "v"): ("0.72", "0.84", "0.77", "0.35", "0.99"),
}
LENGTHS = {
    "reduced": language.Length(steps=120, batch_size=2, context=64, heldout_windows=1),
    "paper": language.PAPER_LENGTH._replace(steps=2000),
}
RATE = 1e-4
WIDTH = 1024
MEASUREMENTS = 4


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options(TextOptions):
    """Table 1 and Figures 1-2: do AdamW's moments concentrate on few coordinates?"""

    models: tuple[str, ...] = ()
    """Hub names or folders. Default: distilgpt2, and gpt2-medium in the paper's preset."""
    figures: Path = Path(__file__).parents[2] / "docs" / "images"
    """The folder to draw in."""


def summarize(state: Any, moment: Literal["m", "v"]) -> diagnostics.Summary:
    x = diagnostics.moments(state, moment)
    # The paper's shares are of squares: 51% of |m| on 0.1% of it would force Hoyer above 0.93.
    tops = diagnostics.top_mass(x, 0.01, power=2), diagnostics.top_mass(x, 0.001, power=2)
    tail_mass, rho = diagnostics.weighted_tail_mass(x, WIDTH), diagnostics.rho(x, WIDTH)
    return diagnostics.Summary(diagnostics.hoyer(x), *tops, tail_mass, rho)


def measure(problem: Problem, options: Options) -> Records:
    """Records `v` through training and `m` at the end, and draws both figures."""
    records = options.records("table1", problem)
    tails, history = (options.figures / f"paper-figure{k}-{problem.name}.png" for k in (1, 2))

    def record(step: int, state: Any, moment: Literal["m", "v"]) -> None:
        if not records.matching(step=step, moment=moment):
            summary = summarize(state, moment)._asdict()
            records.append(step=step, moment=moment, **{k: round(x, 6) for k, x in summary.items()})

    # Figure 1 needs the moments themselves, which are too large to keep.
    if not (records.matching(step=problem.steps, moment="m") and tails.exists()):
        due = {problem.steps * k // MEASUREMENTS for k in range(1, MEASUREMENTS + 1)}
        folder = options.checkpoints / f"{records.path.stem}-{problem.setup}"
        for step, state in Trainer(problem, optimizers.adamw).steps(RATE, 0, folder):
            if step in due:
                record(step, state.opt_state, "v")
            if step == problem.steps:
                _save(plots.tail_profile(state.opt_state), tails)
                record(step, state.opt_state, "m")
    summaries = {each["step"]: _summary(each) for each in records.matching(moment="v")}
    _save(plots.concentration(summaries), history)
    return records


def _summary(record: Record) -> diagnostics.Summary:
    return diagnostics.Summary(*(record[field] for field in diagnostics.Summary._fields))


def _save(figure: Any, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=90)
    pyplot.close(figure)


def main(options: Options) -> None:
    defaults = ("distilgpt2",) if options.preset == "reduced" else ("distilgpt2", "gpt2-medium")
    rows = []
    for model in options.models or defaults:
        problem = language.pretrained_gpt(options, model, LENGTHS[options.preset])
        records, name = measure(problem, options), Path(model).name
        for moment in "mv":
            ours = _summary(records.matching(step=problem.steps, moment=moment)[0])
            rows.append([f"{name} {moment}, ours", *(f"{value:.2f}" for value in ours)])
            if (name, moment) in PAPER:
                rows.append([f"{name} {moment}, paper", *PAPER[name, moment]])
    header = ["Moment", "Hoyer", "Top 1%", "Top 0.1%", f"Tail mass at {WIDTH}", "rho"]
    print(markdown(rows, header))


if __name__ == "__main__":
    cli.run(main, Options)
