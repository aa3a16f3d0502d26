"""A whole training step of a scanned bfloat16 decoder, under an accelerator's compiler.

python -m benchmarks.compilers.whole_step --model 7b --target h100
"""

import tempfile
import time
from pathlib import Path

import jax
import tyro

import dosa_optax as dosa
from benchmarks.compilers import hlo, time_model
from benchmarks.compilers.measure import full_pool
from benchmarks.harness.tables import markdown
from benchmarks.harness.weights import parameter_count
from benchmarks.whole_step import KINDS, TOKENS, Kind, Model, Step, make_step
from dosa_optax._backward.accelerators import Target, devices, one_device

# An H200's rate on large bfloat16 products. With checkpoints, a token takes 8 for each weight.
_FLOPS_A_SECOND, _FLOPS_A_WEIGHT = 790e12, 8
# `max_norm` repeats all of that but the first forward pass.
_FLOPS_TO_MEASURE = 6
_PRODUCTS = "gemm", "custom-call", "cublas"


def cost(step: Step, target: Target, dump: Path | None = None) -> dict[str, float]:
    """Given an empty folder to `dump` the kernels in, it models the time, which takes minutes."""
    sharding = one_device(devices(target)[0])
    params, state, windows = jax.tree.map(lambda x: x.update(sharding=sharding), step.shapes)
    jax.clear_caches()
    start = time.perf_counter()
    compiled = step.jitted.lower(params, state, windows).compile(
        dump and {"xla_dump_to": str(dump)}
    )
    seconds, memory = time.perf_counter() - start, compiled.memory_analysis()
    peak = memory.argument_size_in_bytes + memory.temp_size_in_bytes
    kernels = list(hlo.Module(compiled.as_text()).launches(full_pool(state)))
    parameters = parameter_count(jax.eval_shape(dosa.unpack, step.shapes[0]))
    row = {
        "peak, GiB": peak / 2**30,
        "peak, B/p": peak / parameters,
        "moved, B/p": sum(each.times * each.nbytes for each in kernels) / parameters,
        "compile, s": seconds,
    }
    if dump:
        others = [each for each in kernels if not each.instruction.name.startswith(_PRODUCTS)]
        times, launches = time_model.kernel_times(others, dump), sum(x.times for x in kernels)
        flops = _FLOPS_A_WEIGHT + (_FLOPS_TO_MEASURE if step.is_clipped else 0)
        products = flops * parameters * len(windows) * TOKENS / _FLOPS_A_SECOND
        row["modelled ms"] = 1e3 * (products + time_model.step_seconds(times, launches, 0))
    return row


def main(
    model: Model = "7b",
    target: Target = "h100",
    steps: tuple[Kind, ...] = KINDS,
    model_time: bool = False,
) -> None:
    """Prints a Markdown table. A microbatch has 1,024 tokens, and only compile time is a timing."""
    rows = []
    for kind in steps:
        with tempfile.TemporaryDirectory() as dump:
            figures = cost(make_step(model, kind), target, Path(dump) if model_time else None)
        rows.append({"step": kind, **figures})
    print(markdown(rows))


if __name__ == "__main__":
    tyro.cli(main)
