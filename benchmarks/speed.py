"""Step time, compile time and memory of DOSA beside other optimizers, on any back end.

python -m benchmarks.speed                      # the optimizer step, three models
python -m benchmarks.speed --whole-step         # forward, backward and update
python -m benchmarks.speed --models distilgpt2 --optimizers adamw dosa pool
"""

import dataclasses
import functools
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
from benchmarks.harness import gpt
from benchmarks.harness.tables import markdown
from benchmarks.harness.training import state_bytes
from benchmarks.harness.weights import random_like
from benchmarks.whole_step import MODELS as DECODERS
from dosa_optax.finetune.model import llama
from examples.train_cifar import ResNet18

RATE = 1e-5
# Every timing spans one interval between decisions, so that their cost is averaged in.
STEPS = dosa.Promotion().interval
TOKENS = 256
IMAGES = 16

Loss = Callable[[Any], jax.Array]


@dataclasses.dataclass(frozen=True)
class Model:
    shapes: Any
    loss: Loss | None = None
    stacked: Any = None


def _others(make: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    return lambda stacked: make(RATE, **options)


OPTIMIZERS: dict[str, Callable[..., optax.GradientTransformation]] = {
    "sgd": _others(optax.sgd),
    "adamw": _others(optax.adamw),
    "adafactor": _others(optax.adafactor),
    "adafactor-momentum": _others(optax.adafactor, momentum=0.9, dtype_momentum=jnp.bfloat16),
    "lion": _others(optax.lion),
    "galore": _others(optax.contrib.galore),
    "dosa": functools.partial(dosa.dosa, RATE),
    "pool": functools.partial(dosa.dosa, RATE, budget="10%", promotion=True),
    "floor": functools.partial(dosa.dosa, RATE, budget=0.0),
    "full": functools.partial(dosa.dosa, RATE, budget=1.0),
    "subspace": functools.partial(dosa.dosa, RATE, momentum="rank8"),
    "blend": functools.partial(dosa.dosa, RATE, momentum=None, alpha=0.75),
}


def _gpt(config: gpt.GPTConfig) -> Model:
    tokens = jax.random.randint(jax.random.key(0), (1, TOKENS + 1), 0, config.vocabulary)
    return Model(gpt.param_shapes(config), lambda p: gpt.next_token_loss(config, p, tokens))


def _decoder(config: llama.LlamaConfig) -> Model:
    tokens = jax.random.randint(jax.random.key(0), (1, TOKENS + 1), 0, config.vocabulary)
    loss = functools.partial(llama.next_token_loss, config, windows=tokens)
    return Model(llama.param_shapes(config), loss, llama.stacked)


def _resnet() -> Model:
    network = ResNet18(classes=100)
    images = np.random.default_rng(0).normal(size=(IMAGES, 32, 32, 3)).astype(np.float32)
    shapes = jax.eval_shape(lambda: network.init(jax.random.key(0), images, True)["params"])

    def loss(params: Any) -> jax.Array:
        logits: Any = network.apply({"params": params}, images, True, mutable=["batch_stats"])[0]
        return optax.softmax_cross_entropy_with_integer_labels(logits, jnp.arange(IMAGES)).mean()

    return Model(shapes, loss)


def _matrices(count: int, *shape: int) -> Model:
    return Model([jax.ShapeDtypeStruct(shape, jnp.float32)] * count, stacked=len(shape) > 2 or None)


MODELS: dict[str, Callable[[], Model]] = {
    "distilgpt2": lambda: _gpt(gpt.DISTILGPT2),
    "resnet18": _resnet,
    "gpt2-medium": lambda: _gpt(gpt.GPT2_MEDIUM),
    "gpt2": lambda: _gpt(gpt.GPT2),
    "decoder-1b": lambda: _decoder(DECODERS["1b"]),
    # For scaling: ten times the parameters, ten times the tensors, ten times the depth.
    "base": lambda: _matrices(8, 2048, 1024),
    "larger": lambda: _matrices(8, 20480, 1024),
    "more": lambda: _matrices(80, 2048, 1024),
    "stack-4": lambda: _matrices(4, 4, 1024, 1024),
    "stack-40": lambda: _matrices(4, 40, 1024, 1024),
}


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
        grads = (
            jax.grad(model.loss)(params) if model.loss and grads is None else _fresh(grads, flip)
        )
        updates, state = tx.update(grads, state, params)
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
    model: Model, names: tuple[str, ...], whole_step: bool, rounds: int, together: int
) -> list[dict[str, Any]]:
    """Times the optimizers in turn, round after round, with AdamW in every batch of them."""
    params = random_like(model.shapes, 0)
    grads = None if whole_step else random_like(model.shapes, 1)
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
    models: tuple[str, ...] = ("distilgpt2", "resnet18", "gpt2-medium"),
    optimizers: tuple[str, ...] = tuple(OPTIMIZERS),
    whole_step: bool = False,
    rounds: int = 3,
    together: int = 6,
    output: Path | None = None,
) -> None:
    """Prints one Markdown table per model.

    Args:
        models: also gpt2; decoder-1b, which is scanned and in bfloat16; and for scaling base,
            larger, more, stack-4 and stack-40.
        optimizers: those to measure; AdamW is always included.
        whole_step: include the forward and backward pass (256 tokens, or 16 images).
        rounds: timed rounds; the median is reported.
        together: how many optimizers are held in memory and interleaved with AdamW.
        output: a JSON-lines file to append the rows to.
    """
    for option, given, known in (
        ("models", models, MODELS),
        ("optimizers", optimizers, OPTIMIZERS),
    ):
        if unknown := set(given) - set(known):
            raise SystemExit(f"Unknown --{option} {sorted(unknown)}. Choose from {list(known)}.")
    if rounds < 1 or together < 1:
        raise SystemExit("--rounds and --together must be at least 1.")
    device = jax.devices()[0].device_kind
    for name in models:
        model = MODELS[name]()
        if whole_step and model.loss is None:
            raise SystemExit(f"{name} is only a set of shapes. Leave out --whole-step.")
        rows = measure(model, optimizers, whole_step, rounds, together)
        print(f"\n{name}, {'whole' if whole_step else 'optimizer'} step, {device}\n")
        print(markdown(rows, decimals=3), flush=True)
        if output is not None:
            context = {"model": name, "whole_step": whole_step, "device": device}
            with output.open("a") as file:
                file.writelines(json.dumps(context | row) + "\n" for row in rows)


if __name__ == "__main__":
    tyro.cli(main)
