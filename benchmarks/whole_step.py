"""The peak memory and time of a whole training step, on the accelerator at hand.

python -m benchmarks.whole_step --model 7b
"""

import functools
import multiprocessing
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from typing import Any, Literal, NamedTuple, get_args

import jax
import jax.numpy as jnp
import optax
import tyro

import dosa_optax as dosa
from benchmarks.harness import loop
from benchmarks.harness.models import DECODERS
from benchmarks.harness.optimizers import OPTIMIZERS, RATE
from benchmarks.harness.tables import markdown
from benchmarks.harness.weights import random_like
from dosa_optax.finetune.model import llama

Model = Literal["7b", "1b"]
Kind = Literal[
    "sgd",
    "adamw",
    "dosa",
    "value_and_step",
    "pool",
    "max_norm",
    "microbatches",
    "1%",
    "1%-10-bits",
    "1%-8-bits",
]

EARLY: dict[str, dict[str, Any]] = {
    "value_and_step": {},
    "pool": {},
    "max_norm": {"max_norm": 1.0},
    "microbatches": {"max_norm": 1.0, "microbatches": 4, "batch_argnums": 1, "weigh": "equally"},
    **{kind: {} for kind in ("1%", "1%-10-bits", "1%-8-bits")},
}
BUDGETS = {"1%": "1%", "1%-10-bits": "1%", "1%-8-bits": "1%"}
BITS = {"1%-10-bits": 10, "1%-8-bits": 8}
KINDS: tuple[Kind, ...] = get_args(Kind)
TOKENS = 1024
ROUNDS = 3


class Step(NamedTuple):
    """`jitted(params, state, windows)`, and the shapes of those arguments."""

    tx: optax.GradientTransformation
    jitted: Any
    shapes: tuple[Any, Any, jax.ShapeDtypeStruct]
    is_clipped: bool


def _held(kind: Kind, params: Any) -> Any:
    return dosa.pack(params, BITS[kind]) if kind in BITS else params


def make_step(model: Model, kind: Kind) -> Step:
    """A scanned, checkpointed decoder in bfloat16, on `TOKENS` tokens a microbatch.

    DOSA has its defaults, except for the `BUDGETS`, the pool and the `BITS` of packed weights.
    """

    def loss(params: Any, windows: jax.Array) -> tuple[jax.Array, None]:
        return llama.next_token_loss(DECODERS[model], params, windows), None

    if kind in OPTIMIZERS:
        tx = OPTIMIZERS[kind](stacked=llama.stacked)
    else:
        tx = dosa.dosa(RATE, budget=BUDGETS.get(kind), stacked=llama.stacked)
    options = EARLY.get(kind, {})
    step: Any = loop.ordinary_step(loss, tx)
    if kind in EARLY:
        step = dosa.value_and_step(loss, tx, has_aux=True, **options)
    params = jax.eval_shape(functools.partial(_held, kind), llama.param_shapes(DECODERS[model]))
    windows = jax.ShapeDtypeStruct((options.get("microbatches", 1), TOKENS + 1), jnp.int32)
    shapes = params, jax.eval_shape(tx.init, params), windows
    return Step(tx, jax.jit(step, donate_argnums=(0, 1)), shapes, "max_norm" in options)


def _random_weights(kind: Kind, shapes: Any) -> Any:
    """Packed ones are drawn a layer at a time, so that drawing them never sets the peak."""
    shapes = jax.eval_shape(dosa.unpack, shapes)
    if kind not in BITS:
        return random_like(shapes, 0)
    layers = shapes.pop("layers")
    one = jax.tree.map(lambda x: x.update(shape=x.shape[1:]), layers)
    seeds = jnp.arange(len(layers["up"]))
    stacks = jax.lax.map(lambda seed: _held(kind, random_like(one, seed)), seeds)
    return _held(kind, random_like(shapes, 0)) | {"layers": stacks}


def measure(model: Model, kind: Kind) -> dict[str, Any]:
    """Trains on random tokens. The first round is not timed: it warms up, and fills the pool."""
    device = jax.devices()[0]
    if device.memory_stats() is None:
        raise SystemExit(
            f"A {device.platform} reports no peak. Run this on a GPU or TPU, or use "
            "benchmarks.compilers.whole_step, which needs no device."
        )
    tx, jitted, shapes, _ = make_step(model, kind)
    step, params = jitted.lower(*shapes).compile(), _random_weights(kind, shapes[0])
    state, times = jax.jit(tx.init)(params), []
    for key in jax.random.split(jax.random.key(0), ROUNDS + 1):
        # A round spans one interval between decisions, so that their cost is averaged in.
        shape = dosa.Promotion().interval, *shapes[2].shape
        batches = jax.block_until_ready(
            list(jax.random.randint(key, shape, 0, DECODERS[model].vocabulary))
        )
        start = time.perf_counter()
        for windows in batches:
            (loss, _), params, state = step(params, state, windows)
        jax.block_until_ready((params, state))
        times.append((time.perf_counter() - start) / len(batches))
    row = {
        "step": kind,
        "device": device.device_kind,
        "peak, GiB": device.memory_stats()["peak_bytes_in_use"] / 2**30,
        "ms": 1e3 * statistics.median(times[1:]),
        "loss": float(loss),
        "pool used": "",
    }
    if kind == "pool":
        found = dosa.metrics(state)
        row["pool used"] = f"{found['pages_used'] / found['pages']:.0%}"
    return row


def main(model: Model = "7b", steps: tuple[Kind, ...] = KINDS) -> None:
    """Prints a Markdown table. Each kind of step has a process, since a peak cannot be reset."""
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as pool:
        print(markdown([pool.submit(measure, model, kind).result() for kind in steps]))


if __name__ == "__main__":
    tyro.cli(main)
