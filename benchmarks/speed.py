"""The time, compile time and memory of the optimizer's step alone, on any back end.

python -m benchmarks.speed --models distilgpt2 --optimizers adamw dosa pool
"""

import dataclasses
import json
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import tyro

import dosa_optax as dosa
from benchmarks.harness.cli import require_known
from benchmarks.harness.models import MODELS, Model
from benchmarks.harness.optimizers import OPTIMIZERS
from benchmarks.harness.tables import markdown
from benchmarks.harness.weights import random_like, state_bytes

# Every timing spans one interval between decisions, so that their cost is averaged in.
STEPS = dosa.Promotion().interval


@dataclasses.dataclass
class Entry:
    """One compiled optimizer and its state."""

    name: str
    step: Any
    state: Any
    compile_seconds: float
    times: list[float] = dataclasses.field(default_factory=list)

    def run(self, params: Any, grads: Any) -> Any:
        flips, start = (jnp.bool_(False), jnp.bool_(True)), time.perf_counter()
        for index in range(STEPS):
            params, self.state = self.step(params, self.state, grads, flips[index % 2])
        jax.block_until_ready((params, self.state))
        self.times.append((time.perf_counter() - start) / STEPS)
        return params

    @property
    def seconds(self) -> float:
        """The first round is not counted: it warms up, and fills DOSA's pool."""
        return statistics.median(self.times[1:])


def _fresh(grads: Any, flip: jax.Array) -> Any:
    """Stands for a backward pass: all gradients exist, and the step may overwrite them."""

    def branched() -> Any:
        return jax.lax.cond(
            flip, lambda: optax.tree.scale(-1, grads), lambda: optax.tree.scale(2, grads)
        )

    def barred() -> Any:
        return jax.lax.optimization_barrier(optax.tree.scale(jnp.where(flip, -1, 2), grads))

    # A CPU drops a barrier, and on a GPU a branch waits for the host.
    return jax.lax.platform_dependent(cpu=branched, default=barred)


def _compile(name: str, step: Callable[..., Any], params: Any, state: Any, grads: Any) -> Entry:
    jax.clear_caches()
    start, jitted = time.perf_counter(), jax.jit(step, donate_argnums=(0, 1))
    compiled = jitted.lower(params, state, grads, np.False_).compile()
    return Entry(name, compiled, state, time.perf_counter() - start)


def _build(name: str, model: Model, params: Any, grads: Any) -> Entry:
    tx = OPTIMIZERS[name](stacked=model.stacked)

    def step(params: Any, state: Any, grads: Any, flip: jax.Array) -> tuple[Any, Any]:
        updates, state = tx.update(_fresh(grads, flip), state, params)
        return optax.apply_updates(params, updates), state

    return _compile(name, step, params, jax.tree.map(jnp.copy, tx.init(params)), grads)


def _gradients_alone(params: Any, grads: Any) -> Entry:
    """Its time is taken off every optimizer's."""

    def step(params: Any, place: jax.Array, grads: Any, flip: jax.Array) -> tuple[Any, Any]:
        read = sum(leaf.ravel()[place] for leaf in jax.tree.leaves(_fresh(grads, flip)))
        return params, place + (read > jnp.inf)

    return _compile("gradients", step, params, jnp.int32(0), grads)


def _describe(entry: Entry, adamw: Entry, alone: Entry, params: Any, grads: Any) -> dict[str, Any]:
    memory, parameters = entry.step.memory_analysis(), optax.tree.size(params)
    seconds, temporaries = (
        entry.seconds - alone.seconds,
        memory.temp_size_in_bytes - state_bytes(grads),
    )
    row = {
        "optimizer": entry.name,
        "ms": round(1e3 * seconds, 2),
        "x adamw": round(seconds / (adamw.seconds - alone.seconds), 2),
        "compile s": round(entry.compile_seconds, 1),
        "state B/param": round(state_bytes(entry.state) / parameters, 3),
        "temporaries B/param": round(temporaries / parameters, 3),
        "peak MiB": round((memory.argument_size_in_bytes + temporaries) / 2**20),
        "pool used": "",
    }
    if entry.name == "pool" and (found := dosa.metrics(entry.state))["pages"]:
        row["pool used"] = f"{found['pages_used'] / found['pages']:.0%}"
    return row


def measure(
    model: Model, names: tuple[str, ...], rounds: int, together: int
) -> list[dict[str, Any]]:
    """Times the optimizers in turn, round after round, with AdamW in every batch of them."""
    params = random_like(model.shapes, 0)
    grads = random_like(model.shapes, 1)
    adamw, alone, rows = _build("adamw", model, params, grads), _gradients_alone(params, grads), []
    others = [name for name in names if name != "adamw"]
    for first in range(0, max(len(others), 1), together):
        adamw.times, alone.times = [], []
        entries = [adamw, *(_build(n, model, params, grads) for n in others[first:][:together])]
        for _ in range(rounds + 1):
            for entry in (alone, *entries):
                params = entry.run(params, grads)
        rows += [_describe(entry, adamw, alone, params, grads) for entry in entries[first > 0 :]]
    return rows


def main(
    models: tuple[str, ...] = ("distilgpt2", "resnet18"),
    optimizers: tuple[str, ...] = ("adafactor", "dosa", "pool", "floor"),
    rounds: int = 3,
    together: int = 6,
    output: Path | None = None,
) -> None:
    """Prints one Markdown table per model.

    Args:
        models: names from harness/models.py.
        optimizers: names from harness/optimizers.py. AdamW is always included.
        rounds: timed rounds; the median is reported.
        together: how many optimizers are held in memory and interleaved with AdamW.
        output: a JSON-lines file to append the rows to.
    """
    require_known("--models", models, MODELS)
    require_known("--optimizers", optimizers, OPTIMIZERS)
    if rounds < 1 or together < 1:
        raise SystemExit("--rounds and --together must be at least 1.")
    device = jax.devices()[0].device_kind
    for name in models:
        rows = measure(MODELS[name](), optimizers, rounds, together)
        print(f"\n{name}, {device}\n")
        print(markdown(rows, decimals=3), flush=True)
        if output is not None:
            context = {"model": name, "device": device}
            with output.open("a") as file:
                file.writelines(json.dumps(context | row) + "\n" for row in rows)


if __name__ == "__main__":
    tyro.cli(main)
