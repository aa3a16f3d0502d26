"""Table 4: promoting whole tensors of ResNet-18 on CIFAR-100."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax

import dosa_optax as dosa
from benchmarks.harness import cli
from benchmarks.harness.loop import Task
from benchmarks.harness.records import Record
from benchmarks.harness.tables import markdown
from benchmarks.paper import formatting, optimizers, options
from benchmarks.paper.sweep import SEEDS, TUNING_SEED, dosa_metrics
from benchmarks.paper.training import Factory, Problem
from examples import train_cifar as images
from examples.train_cifar import ResNet18

# Accuracy, state and promotions, from Table 4 of the paper.
PAPER = {
    "adamw": "50.55, 100%, 0",
    "floor": "45.84, 0.2%, 0",
    "mpp=1": "47.04, 10%, 1",
    "mpp=2": "45.62, 10%, 2",
    "mpp=4": "45.96, 10%, 4",
    "mpp=8": "45.25, 10%, 8",
    "mpp=16": "45.20, 10%, 11",
    "horizon": "46.74, 10%, 100",
}
CLASSES = 100


class Preset(NamedTuple):
    model: ResNet18
    steps: int
    batch_size: int
    budget: str
    promotion_caps: Sequence[int]
    seeds: Sequence[int]


# An exact `v` for the largest convolution costs 10.5%. Each budget holds it, above the floor.
PRESETS = {
    "reduced": Preset(ResNet18(CLASSES, 8, (2, 2, 2, 2)), 600, 32, "15%", (1, 4, 16), SEEDS),
    "paper": Preset(ResNet18(CLASSES), 10_000, 128, "12%", (1, 2, 4, 8, 16), [TUNING_SEED]),
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options(options.Options):
    """Table 4: does promoting one tensor beat the factored baseline, and promoting many not?"""

    arrays: Path
    """A folder with CIFAR-100 as train.npz and test.npz."""


def resnet(options: Options, preset: Preset) -> Problem:
    def read(split: str) -> images.Images:
        found = images.read_arrays(options.arrays / f"{split}.npz", "--arrays")
        if found.pixels.shape[1:] != (32, 32, 3) or found.labels.max() >= CLASSES:
            raise cli.InputError("--arrays must hold 32x32 colour images with labels below 100.")
        return found

    @jax.jit
    def init(seed: int) -> tuple[Any, Any]:
        batch = jax.ShapeDtypeStruct((1, 32, 32, 3), "float32")
        variables = dict(preset.model.lazy_init(jax.random.key(seed), batch, training=False))
        return variables.pop("params"), variables

    return Problem(
        options.problem_name("resnet18"),
        Task(
            functools.partial(images.classification_loss, preset.model),
            functools.partial(images.scores, preset.model),
            read("train"),
            read("test"),
        ),
        init,
        jax.eval_shape(init, 0)[0],
        preset.steps,
        preset.batch_size,
        heldout_batch_size=200,
        rate_guess=8e-3,
    )


def promoting_variants(preset: Preset) -> dict[str, Factory]:
    promotions = {
        f"mpp={cap}": dosa.Promotion(
            score="one_step", candidates="tensors", per_byte=False, max_total=cap
        )
        for cap in preset.promotion_caps
    }
    promotions["horizon"] = dosa.Promotion(score="horizon", tiers=("v",), candidates="tensors")
    return {
        name: optimizers.dosa_at(preset.budget, momentum=None, promotion=p)
        for name, p in promotions.items()
    }


def compare(problem: Problem, preset: Preset, options: Options) -> str:
    """AdamW and the floor at their tuned rates, and each promoting variant at the floor's."""
    records = options.records("table4", problem)
    floor = options.sweep(problem, records, "floor", optimizers.dosa_at("0%"))
    rate = floor.tune(problem.rate_guess)
    adamw = options.sweep(problem, records, "adamw", optimizers.adamw)
    runs = {
        "adamw": adamw.repeat(adamw.tune(rate), preset.seeds),
        "floor": floor.repeat(rate, preset.seeds),
    }
    measure = dosa_metrics("promotions", "v_share")
    for name, factory in promoting_variants(preset).items():
        sweep = options.sweep(problem, records, name, factory, measure)
        runs[name] = sweep.repeat(rate, preset.seeds)

    baseline = _accuracies(runs["floor"])
    rows = [
        [
            name,
            formatting.spread(_accuracies(own)),
            "" if name == "floor" else formatting.paired_difference(_accuracies(own), baseline),
            f"{own[0]['rate']:g}",
            formatting.state_share(own[0], problem),
            ", ".join(str(run["promotions"]) for run in own if "promotions" in run),
            PAPER[name],
        ]
        for name, own in runs.items()
    ]
    header = ["Variant", "Accuracy, %", "Minus floor", "Rate", "State", "Promotions by seed"]
    return markdown(rows, [*header, "Paper: accuracy, state, promotions"])


def _accuracies(runs: Sequence[Record]) -> list[float]:
    return [math.nan if run["loss"] is None else 100 * run["accuracy"] for run in runs]


def main(options: Options) -> None:
    preset = PRESETS[options.preset]
    print(compare(resnet(options, preset), preset, options))


if __name__ == "__main__":
    cli.run(main, Options)
