"""How often each radius covers the true score, in simulations where that score is known.

python -m benchmarks.coverage
"""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
import tyro

import dosa_optax as dosa
from benchmarks.harness.tables import markdown
from dosa_optax._pool.evidence import Series

SIDE, TENSORS = 64, 8
NAMES = [f"w{k}" for k in range(TENSORS)]
Grads = dict[str, np.ndarray]


@dataclasses.dataclass(frozen=True)
class Coverage:
    share: float
    intervals: int
    radius_over_score: float


def _tally(cases: Iterator[tuple[float, float, float]]) -> Coverage:
    lower, truth, upper = np.array(list(cases)).T
    relative = np.median((upper - lower) / 2 / np.abs(truth))
    return Coverage(float(np.mean((lower <= truth) & (truth <= upper))), len(truth), relative)


def _draw(make: Callable[[], np.ndarray]) -> Grads:
    return {name: make().astype(np.float32) for name in NAMES}


def _anchor_root(v: np.ndarray) -> np.ndarray:
    return np.sqrt(np.outer(v.sum(axis=1), v.sum(axis=0)) / v.sum())


def _average(history: list[np.ndarray], decay: float) -> np.ndarray:
    weights = decay ** np.arange(len(history))[::-1]
    return np.average(np.array(history, np.float64), axis=0, weights=weights)


def _intervals(state: Any) -> dict[str, tuple[float, float]]:
    return {row.candidate: (row.lower, row.upper) for row in dosa.report(state).rows}


def algorithm_1(trials: int, radius: str, noise: float = 0.3, **options: Any) -> Coverage:
    """Eq. 1 on eight scoring batches, against Eq. 1 on the true gradients and exact moments."""
    promotion = dosa.Promotion(gradients="batches", candidates="tensors", max_total=0, **options)
    tx = dosa.scale_by_dosa("99%", momentum=None, radius=radius, promotion=promotion)
    update, observe = jax.jit(tx.update), jax.jit(dosa.observe)

    def trial(rng: np.random.Generator) -> Iterator[tuple[float, float, float]]:
        def noisy(mean: Grads) -> Grads:
            errors = _draw(lambda: noise * rng.normal(size=(SIDE, SIDE)))
            return jax.tree.map(np.add, mean, errors)

        before = _draw(lambda: rng.lognormal(sigma=0.5, size=(SIDE, SIDE)))
        after = {name: 0.9 * grad for name, grad in before.items()}
        first, state = noisy(before), tx.init(before)
        for mean, training in ((before, first), (after, noisy(after))):
            for _ in range(8):
                state = observe(state, noisy(mean))
            _, state = update(training, state)

        steps = {name: -g / _anchor_root(g.astype(np.float64) ** 2) for name, g in first.items()}
        change = np.linalg.norm([after[name] - before[name] for name in NAMES])
        beta = change / np.linalg.norm(list(steps.values()))
        for name, (lower, upper) in _intervals(state).items():
            d = -np.sign(first[name]) - steps[name]
            yield lower, -np.sum(after[name] * d + beta * steps[name] * d + beta * d * d / 2), upper

    return _tally(case for seed in range(trials) for case in trial(np.random.default_rng(seed)))


def horizon(trials: int, deviation: float, probes: int = 256) -> Coverage:
    """The long-horizon score of exact `v` from probes, against the same on every coordinate."""
    promotion = dosa.Promotion(tiers=("v",), candidates="tensors", interval=50, probes=probes // 4)
    tx = dosa.scale_by_dosa("20%", momentum=None, promotion=promotion, b2=0.98)
    update = jax.jit(tx.update)

    def trial(rng: np.random.Generator) -> Iterator[tuple[float, float, float]]:
        scales = _draw(lambda: rng.lognormal(sigma=deviation, size=(SIDE, SIDE)))
        noises = (_draw(lambda: rng.normal(size=(SIDE, SIDE))) for _ in range(50))
        history, state = [jax.tree.map(np.multiply, scales, z) for z in noises], tx.init(scales)
        for grads in history:
            _, state = update(grads, state)
        for name, (lower, upper) in _intervals(state).items():
            v = _average([grads[name] ** 2 for grads in history], 0.98)
            anchor = _anchor_root(v)
            bound = np.sqrt(np.sum(v / anchor) * np.sum(anchor))
            noise_bias = bound * 0.02 / (1 - 0.98**50) / 4
            yield lower, bound - np.sum(np.sqrt(v)) - noise_bias, upper

    return _tally(case for seed in range(trials) for case in trial(np.random.default_rng(seed)))


def running_mean(trials: int, correlation: float, steps: int = 100) -> Coverage:
    """The interval over steps that Eq. 1 uses without batches, on scores with a true mean of 1."""
    rng = np.random.default_rng(0)
    series = Series._make([np.float32(0), *np.zeros((4, trials), np.float32)])
    add, noise = jax.jit(lambda series, x: series.add(x, 0.98)), rng.normal(size=trials)
    for _ in range(steps):
        noise = correlation * noise + (1 - correlation**2) ** 0.5 * rng.normal(size=trials)
        series = add(series, (1 + noise).astype(np.float32))
    means, radii = np.asarray(series.mean), np.asarray(series.radius(0.98, 0.95))
    return _tally(zip(means - radii, np.ones(trials), means + radii, strict=True))


def main(trials: int = 50) -> None:
    """Prints a Markdown table. Every interval is nominally 95%."""
    if trials < 1:
        raise SystemExit("--trials must be at least 1.")
    cases: dict[str, Callable[[], Coverage]] = {
        "Eq. 4, sigma given": lambda: algorithm_1(trials, "paper", sigma=0.3),
        "Eq. 4, sigma estimated": lambda: algorithm_1(trials, "paper"),
        "Eq. 4, sketched directions": lambda: algorithm_1(trials, "paper", directions="sketch"),
        "Empirical, Eq. 1 on batches": lambda: algorithm_1(trials, "empirical"),
        "The same with 128 probes a tile": lambda: algorithm_1(trials, "empirical", probes=128),
        "Empirical, over independent steps": lambda: running_mean(40 * trials, 0.0),
        "Empirical, over steps correlated at 0.5": lambda: running_mean(40 * trials, 0.5),
        "Empirical, over steps correlated at 0.9": lambda: running_mean(40 * trials, 0.9),
        "Empirical, long horizon, log-deviation 0.5": lambda: horizon(trials, 0.5),
        "Empirical, long horizon, log-deviation 1": lambda: horizon(trials, 1.0),
        "Empirical, long horizon, log-deviation 2": lambda: horizon(trials, 2.0),
    }
    results = ((name, measure()) for name, measure in cases.items())
    rows = [
        [name, f"{x.share:.1%}", x.intervals, float(x.radius_over_score)] for name, x in results
    ]
    print(markdown(rows, ["Radius", "Coverage", "Intervals", "Median radius / score"]))


if __name__ == "__main__":
    tyro.cli(main)
