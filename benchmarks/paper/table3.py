"""Table 3: ways to divide a fixed total sketch width among tensors."""

import dataclasses
import functools
import itertools
from typing import Any

import jax

import dosa_optax as dosa
from benchmarks.harness import cli, loop
from benchmarks.harness.tables import markdown
from benchmarks.paper import blends, formatting, language
from benchmarks.paper.options import TextOptions
from benchmarks.paper.sweep import SEEDS, TUNING_SEED, Sweep
from benchmarks.paper.training import Problem

POLICIES = ("uniform", "proportional", "linear", "sqrt")
# Validation perplexity of DistilGPT2 by `B / n` and policy, from Table 3 of the paper.
PAPER = {
    0.01: (48.20, 48.91, 49.31, 48.24),
    0.025: (48.94, 47.86, 48.66, 48.58),
    0.05: (48.87, 48.43, 48.02, 48.31),
    0.1: (48.61, 48.30, 48.30, 47.73),
    0.25: (48.41, 48.30, 48.30, 47.22),
}
REDUCED_BUDGETS = (0.01, 0.1, 0.25)
TUNING_BUDGET = 0.1
CALIBRATION_BATCHES = 32


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options(TextOptions):
    """Table 3: do widths that follow each tensor's tail mass beat uniform ones?"""


def tail_masses(problem: Problem) -> Any:
    """Measured once, at the tuning seed's initial parameters."""
    params, model_state = problem.init(TUNING_SEED)
    gradient = jax.jit(jax.grad(problem.task.loss, has_aux=True))
    batches = loop.batches(problem.task.train, problem.batch_size, TUNING_SEED, 0)
    return dosa.calibrate(
        gradient(params, model_state, batch, jax.random.key(0))[0]
        for batch in itertools.islice(batches, CALIBRATION_BATCHES)
    )


def compare(problem: Problem, budgets: tuple[float, ...], options: TextOptions) -> str:
    """Every policy at every budget, at the one rate that is best for uniform widths at 0.1 n."""
    records, tails = options.records("table3", problem), tail_masses(problem)
    seeds = SEEDS if options.preset == "reduced" else [TUNING_SEED]

    @functools.lru_cache(maxsize=1)
    def sweep(budget: float, policy: str) -> Sweep:
        needed = tails if policy in ("linear", "sqrt") else None
        alpha = blends.TUNED_ALPHA
        scaling = blends.scale_by_blend(problem.shapes, alpha, "scatter", budget, policy, needed)
        return options.sweep(problem, records, f"{policy} {budget:g}n", blends.descend(scaling))

    rate = sweep(TUNING_BUDGET, "uniform").tune(problem.rate_guess)
    rows = []
    for budget in budgets:
        ours = {p: formatting.perplexities(sweep(budget, p).repeat(rate, seeds)) for p in POLICIES}
        gap = formatting.paired_difference(ours["sqrt"], ours["uniform"])
        rows.append([f"{budget:g}n, ours", *map(formatting.spread, ours.values()), gap])
        paper = dict(zip(POLICIES, PAPER[budget], strict=True))
        gap = f"{paper['sqrt'] - paper['uniform']:+.2f}"
        rows.append([f"{budget:g}n, paper", *(f"{value:.2f}" for value in paper.values()), gap])
    table = markdown(rows, ["Budget", *POLICIES, "sqrt minus uniform"])
    return f"Perplexity of {problem.name} at rate {rate:g}. The paper's is DistilGPT2's.\n\n{table}"


def main(options: Options) -> None:
    if options.preset == "reduced":
        print(compare(language.small_gpt(options), REDUCED_BUDGETS, options))
    else:
        problem = language.pretrained_gpt(options, "distilgpt2", language.PAPER_LENGTH)
        print(compare(problem, tuple(PAPER), options))


if __name__ == "__main__":
    cli.run(main, Options)
