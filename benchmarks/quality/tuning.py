"""Tune the learning rate on one seed, then repeat the best rate on others."""

import dataclasses
import math
import time
from collections.abc import Callable

import jax
import optax

from benchmarks.quality.records import Run, RunLog
from benchmarks.quality.training import Factory, Trainer, Workload
from examples.cli import InputError

TUNING_SEED = 0
SEEDS = (0, 1, 2)
MAX_GRID_POINTS = 12


def best_rate(loss_at: Callable[[float], float], guess: float) -> float:
    """Extends a factor-2 grid from `guess` until its best rate has a neighbour on both sides."""
    losses = {guess: loss_at(guess)}
    while len(losses) <= MAX_GRID_POINTS:
        # Ties go to the lower rate, so a search that starts in divergence walks down.
        best = min(sorted(losses), key=losses.__getitem__)
        untried = [rate for rate in (best / 2, best * 2) if rate not in losses]
        if not untried:
            return best
        losses[untried[0]] = loss_at(untried[0])
    raise RuntimeError(f"No best rate lies inside the grid {losses}. Start from another guess.")


def tune_then_repeat(
    workload: Workload,
    optimizer: str,
    factory: Factory,
    log: RunLog,
    rate_guess: float,
    length: float = 1.0,
) -> list[Run]:
    """One run per seed at the tuned rate. Runs that `log` already holds are not repeated."""
    recorded = [run for run in log.read() if run.workload == workload.name]
    if any(run.setup != workload.setup for run in recorded):
        raise InputError(
            f"{log.path} holds {workload.name} runs on other data or settings. "
            "Pass the same data, or choose another --results folder."
        )
    done = {(run.rate, run.seed): run for run in recorded if run.optimizer == optimizer}
    trainer = Trainer(dataclasses.replace(workload, steps=round(length * workload.steps)), factory)

    def run_at(rate: float, seed: int) -> Run:
        if (rate, seed) not in done:
            start = time.perf_counter()
            params, state = trainer.train(rate, seed)
            loss = trainer.heldout_loss(params)
            done[rate, seed] = Run(
                workload=workload.name,
                optimizer=optimizer,
                rate=rate,
                seed=seed,
                loss=round(loss, 6) if math.isfinite(loss) else math.inf,
                state_bytes=state_bytes(state),
                seconds=round(time.perf_counter() - start, 1),
                setup=workload.setup,
                seeds=workload.seeds,
            )
            log.append(done[rate, seed])
            print(done[rate, seed].to_json(), flush=True)
        return done[rate, seed]

    # Resume from the best rate so far, so that a changed guess wastes no runs.
    tried = {rate: run.loss for (rate, seed), run in done.items() if seed == TUNING_SEED}
    start_rate = min(tried, key=tried.__getitem__, default=rate_guess)
    rate = best_rate(lambda rate: run_at(rate, TUNING_SEED).loss, start_rate)
    return [run_at(rate, seed) for seed in range(workload.seeds)]


def state_bytes(state: optax.OptState) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(state))
