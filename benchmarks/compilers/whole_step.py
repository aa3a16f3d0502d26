"""A whole training step of a scanned bfloat16 decoder, under an accelerator's compiler.

python -m benchmarks.compilers.whole_step --model 7b --target h100
"""

import functools
import time
from typing import Any, Literal

import jax
import jax.numpy as jnp
import optax
import tyro

import dosa_optax as dosa
from benchmarks.compilers import hlo
from benchmarks.compilers.measure import full_pool
from benchmarks.compilers.optimizers import RATE
from benchmarks.harness.tables import markdown
from dosa_optax._accelerators import Target, devices
from examples import llama

MODELS = {
    "7b": llama.LlamaConfig(32000, 4096, 14336, 32, 32, 8, 128),
    "1b": llama.LlamaConfig(32000, 2048, 5632, 16, 16, 16, 128),
}
TOKENS = 1024
EARLY: dict[str, dict[str, Any]] = {
    "value_and_step": {},
    "with max_norm": {"max_norm": 1.0},
    "with max_norm, 4 microbatches": {"max_norm": 1.0, "microbatches": 4},
}


def ordinary_step(loss: Any, tx: optax.GradientTransformation) -> Any:
    def step(params: Any, state: Any, windows: jax.Array) -> tuple[Any, ...]:
        value, grads = jax.value_and_grad(loss)(params, windows)
        updates, state = tx.update(grads, state, params)
        return value, optax.apply_updates(params, updates), state

    return step


def cost(step: Any, tx: Any, params: Any, windows: int, target: Target) -> dict[str, float]:
    sharding = jax.sharding.SingleDeviceSharding(devices(target)[0])
    state, batch = jax.eval_shape(tx.init, params), jnp.zeros((windows, TOKENS + 1), jnp.int32)
    arguments = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), (params, state, batch)
    )
    jax.clear_caches()
    start = time.perf_counter()
    compiled = jax.jit(step, donate_argnums=(0, 1)).lower(*arguments).compile()
    seconds, memory = time.perf_counter() - start, compiled.memory_analysis()
    peak = memory.argument_size_in_bytes + memory.temp_size_in_bytes  # type: ignore[union-attr]
    kernels = list(hlo.Module(compiled.as_text() or "").launches(full_pool(state)))
    parameters = optax.tree.size(params)
    return {
        "peak, GiB": peak / 2**30,
        "peak, B/p": peak / parameters,
        "moved, B/p": sum(each.times * each.nbytes for each in kernels) / parameters,
        "compile, s": seconds,
    }


def main(model: Literal["7b", "1b"] = "7b", target: Target = "h100") -> None:
    """Prints a Markdown table. A microbatch has 1,024 tokens, and only compile time is a timing."""
    config = MODELS[model]
    params, loss = llama.param_shapes(config), functools.partial(llama.next_token_loss, config)
    ours = dosa.dosa(RATE, stacked=llama.stacked)
    rows = [
        {"step": name, **cost(ordinary_step(loss, tx), tx, params, 1, target)}
        for name, tx in (("sgd", optax.sgd(RATE)), ("adamw", optax.adamw(RATE)), ("dosa", ours))
    ]
    for name, options in EARLY.items():
        step, windows = dosa.value_and_step(loss, ours, **options), options.get("microbatches", 1)
        rows.append({"step": name, **cost(step, ours, params, windows, target)})
    print(markdown(rows))


if __name__ == "__main__":
    tyro.cli(main)
