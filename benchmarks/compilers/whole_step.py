"""A whole training step of a scanned bfloat16 decoder, under an accelerator's compiler.

python -m benchmarks.compilers.whole_step --model 7b --target h100
"""

import time

import jax
import tyro

import dosa_optax as dosa
from benchmarks.compilers import hlo
from benchmarks.compilers.measure import full_pool
from benchmarks.harness.tables import markdown
from benchmarks.harness.training import parameter_count
from benchmarks.whole_step import KINDS, Kind, Model, Step, make_step
from dosa_optax._backward.accelerators import Target, devices, one_device


def cost(step: Step, target: Target) -> dict[str, float]:
    sharding = one_device(devices(target)[0])
    params, state, windows = jax.tree.map(lambda x: x.update(sharding=sharding), step.shapes)
    jax.clear_caches()
    start = time.perf_counter()
    compiled = step.jitted.lower(params, state, windows).compile()
    seconds, memory = time.perf_counter() - start, compiled.memory_analysis()
    peak = memory.argument_size_in_bytes + memory.temp_size_in_bytes
    kernels = list(hlo.Module(compiled.as_text()).launches(full_pool(state)))
    parameters = parameter_count(jax.eval_shape(dosa.unpack, step.shapes[0]))
    return {
        "peak, GiB": peak / 2**30,
        "peak, B/p": peak / parameters,
        "moved, B/p": sum(each.times * each.nbytes for each in kernels) / parameters,
        "compile, s": seconds,
    }


def main(model: Model = "7b", target: Target = "h100", steps: tuple[Kind, ...] = KINDS) -> None:
    """Prints a Markdown table. A microbatch has 1,024 tokens, and only compile time is a timing."""
    print(markdown([{"step": kind, **cost(make_step(model, kind), target)} for kind in steps]))


if __name__ == "__main__":
    tyro.cli(main)
