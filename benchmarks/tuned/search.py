"""The one search that every optimizer gets. A run that is on record is not repeated."""

import dataclasses
import sys
import time
from collections.abc import Callable, Sequence

import jax

from benchmarks.harness.cli import InputError
from benchmarks.harness.records import Records, heldout_loss
from benchmarks.tuned.contenders import CONTENDERS
from benchmarks.tuned.lanes import Setting, Trainer
from benchmarks.tuned.workloads import Workload

# The search never sees the seeds that are reported.
TUNING_SEED, SEEDS = 0, (1, 2, 3)
MAX_GRID_POINTS = 12
Losses = Callable[[Sequence[Setting]], list[float]]


def best_rate(losses: Losses, start: Setting) -> Setting:
    """Walks a grid of factors of 2 until the best rate has a worse one on each side."""
    for _ in range(MAX_GRID_POINTS):
        trio = [start._replace(rate=start.rate * factor) for factor in (0.5, 1, 2)]
        # Ties go to the lower rate, so a search that starts in divergence walks down.
        best = min(zip(losses(trio), trio, strict=True))[1]
        if best == start:
            return best
        start = best
    raise InputError(f"No best rate lies within reach, and the search has come to {start.rate}.")


def best_others(losses: Losses, start: Setting) -> Setting:
    """Tries two other values of each other setting, one at a time, and joins the best of each."""
    values = {
        "b2": (0.95, 0.999),
        "decay": (start.decay / 8, start.decay * 4),
        "warmup": (0.02, 0.3),
    }
    trials = [start, *(start._replace(**{k: x}) for k, pair in values.items() for x in pair)]  # type: ignore[arg-type]
    found = dict(zip(trials, losses(trials), strict=True))

    def best(name: str) -> float:
        own = [x for x in trials if x == start or getattr(x, name) != getattr(start, name)]
        return getattr(min(own, key=found.__getitem__), name)

    return start._replace(b2=best("b2"), decay=best("decay"), warmup=best("warmup"))


def compete(workload: Workload, name: str, records: Records, lanes: int) -> None:
    """Tunes one contender, and trains the reported seeds."""
    contender = CONTENDERS[name]
    workload = dataclasses.replace(workload, steps=round(contender.length * workload.steps))
    trainer = Trainer(workload, contender, lanes)

    def over(steps: int) -> Losses:
        def recorded(setting: Setting) -> list[dict]:
            return records.matching(optimizer=name, steps=steps, **setting._asdict())

        def losses(settings: Sequence[Setting]) -> list[float]:
            while group := [each for each in settings if not recorded(each)][:lanes]:
                start, runs = time.perf_counter(), trainer.run(group, steps)
                for setting, figures in zip(group, runs, strict=True):
                    device = jax.devices()[0].device_kind
                    records.append(
                        optimizer=name, steps=steps, **setting._asdict(), **figures, device=device
                    )
                    print(name, steps, setting, figures["loss"], file=sys.stderr)
                print(f"{time.perf_counter() - start:.0f} s", file=sys.stderr)
            return [heldout_loss(recorded(each)[0]) for each in settings]

        return losses

    full = over(workload.steps)
    if contender.like:
        if not (runs := records.matching(optimizer=contender.like, seed=SEEDS[0])):
            raise InputError(f"{name} takes the settings of {contender.like}. Run that first.")
        setting = Setting(*(runs[0][field] for field in Setting._fields))
    else:
        setting = Setting(
            workload.rate * contender.rate_scale, 0.99, workload.decay, 0.1, TUNING_SEED
        )
        if workload.search_steps:
            short = over(workload.search_steps)
            setting = best_others(short, best_rate(short, setting))
        if 0 < 4 * workload.search_steps <= workload.steps:
            # A longer run usually wants a lower rate.
            setting = setting._replace(rate=setting.rate / 2)
        setting = best_rate(full, setting)
    full([setting._replace(seed=seed) for seed in SEEDS])
