"""Table 2: the anchored residual blend, with a tuned rate for every row."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import dosa_optax as dosa
from benchmarks.harness import cli
from benchmarks.harness.records import Record, Records
from benchmarks.harness.tables import markdown
from benchmarks.paper import blends, formatting, language, optimizers
from benchmarks.paper.options import TextOptions
from benchmarks.paper.sweep import SEEDS, TUNING_SEED, Measure, dosa_metrics
from benchmarks.paper.training import Factory, Problem

# Validation perplexity of DistilGPT2 on WikiText-2, from Table 2 of the paper.
PAPER = {
    "adafactor": "51.27 ± 0.10",
    "8-bit stand-in": "61.68 ± 0.45",
    "anchor": "48.46 ± 0.52",
    "alpha=0.75": "45.19 ± 0.64",
    "alpha=0.75, scatter": "45.19 ± 0.64",
    "per_tensor": "47.39",
    "global": "46.74 ± 0.52",
    "lcb": "51.95 ± 0.71",
}
RULES = ("per_tensor", "global", "global_fixed_hash", "lcb")
GRAFTED = "anchor at the blend's norm"
MAIN_ROWS = ("anchor", "alpha=0.75", GRAFTED, "global", "alpha=0.75, scatter")
REDUCED_LENGTH = language.Length(steps=20, batch_size=2, context=64, heldout_windows=24)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options(TextOptions):
    """Table 2: does blending a sketch into the factored anchor lower perplexity?"""

    models: tuple[str, ...] = ()
    """`small`, Hub names such as gpt2, or folders. Default: distilgpt2, and `small` if reduced."""


class Variant(NamedTuple):
    factory: Factory
    measure: Measure | None = None


def variants(shapes: Any, backend: blends.Backend) -> dict[str, Variant]:
    anchor = dosa.scale_by_dosa(0.0)
    blend = blends.scale_by_blend(shapes, blends.TUNED_ALPHA, backend)
    other: blends.Backend = "fold" if backend == "scatter" else "scatter"
    other_blend = blends.scale_by_blend(shapes, blends.TUNED_ALPHA, other)
    eight_bit = dosa.scale_by_dosa(
        None, anchor="8bit", momentum=None, pins=dosa.Pins(int8=True), promotion=False
    )
    by_rule = {rule: blends.scale_by_blend(shapes, rule, backend) for rule in RULES}
    return {
        "anchor": Variant(blends.descend(anchor)),
        "alpha=0.75": Variant(blends.descend(blend)),
        f"alpha=0.75, {other}": Variant(blends.descend(other_blend)),
        GRAFTED: Variant(blends.descend(blends.graft(anchor, blend))),
        **{
            rule: Variant(blends.descend(scaling), dosa_metrics("alpha"))
            for rule, scaling in by_rule.items()
        },
        "adafactor": Variant(optimizers.adafactor),
        "8-bit stand-in": Variant(blends.descend(eight_bit)),
        "adamw": Variant(optimizers.adamw),
    }


def compare(problem: Problem, rows: Mapping[str, Variant], options: TextOptions) -> str:
    """Tunes and repeats each row, starting from the anchor's best rate, and tabulates them."""
    records, guess = options.records("table2", problem), problem.rate_guess
    tuned = {}
    for name, variant in rows.items():
        sweep = options.sweep(problem, records, name, *variant)
        rate = sweep.tune(guess)
        tuned[name] = sweep.repeat(rate, SEEDS)
        guess = rate if name == "anchor" else guess
    return f"{_at_tuned_rates(problem, tuned)}\n\n{_by_rate(records, list(rows))}"


def _at_tuned_rates(problem: Problem, tuned: Mapping[str, list[Record]]) -> str:
    anchor, rows = formatting.perplexities(tuned["anchor"]), []
    for name, runs in tuned.items():
        ours = formatting.perplexities(runs)
        alphas = [run["alpha"] for run in runs if run.get("alpha") is not None]
        rows.append(
            [
                name,
                formatting.spread(ours),
                "" if name == "anchor" else formatting.paired_difference(ours, anchor),
                f"{runs[0]['rate']:g}",
                f"{sum(alphas) / len(alphas):.2f}" if alphas else "",
                formatting.state_share(runs[0], problem),
                PAPER.get(name, ""),
            ]
        )
    header = ["Variant", "Perplexity", "Minus anchor", "Rate", "Final alpha", "State"]
    return markdown(rows, [*header, "Paper, DistilGPT2"])


def _by_rate(records: Records, names: Sequence[str]) -> str:
    def cell(name: str, rate: float) -> str:
        runs = records.matching(variant=name, rate=rate, seed=TUNING_SEED)
        return formatting.spread(formatting.perplexities(runs)) if runs else ""

    rates = sorted({run["rate"] for run in records.matching()})
    header = [f"Perplexity by rate, seed {TUNING_SEED}", *(f"{rate:g}" for rate in rates)]
    return markdown([[n, *(cell(n, rate) for rate in rates)] for n in names], header)


def main(options: Options) -> None:
    reduced = options.preset == "reduced"
    for model in options.models or (("distilgpt2", "small") if reduced else ("distilgpt2",)):
        if model == "small":
            problem = language.small_gpt(options)
        else:
            length = REDUCED_LENGTH if reduced else language.PAPER_LENGTH
            problem = language.pretrained_gpt(options, model, length)
        if reduced and model != "small":
            # On a CPU, scattering this many parameters takes longer than the gradient.
            rows = variants(problem.shapes, "fold")
            table = compare(problem, {n: rows[n] for n in MAIN_ROWS}, options)
        else:
            table = compare(problem, variants(problem.shapes, "scatter"), options)
        print(f"### {problem.name}\n\n{table}\n")


if __name__ == "__main__":
    cli.run(main, Options)
