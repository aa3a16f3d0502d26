"""The peak of `examples.finetune_llama`'s own step on 7B and 8B models, under a GPU's compiler.

python -m benchmarks.compilers.finetune --model llama-3.1-8b --context 4096
"""

from pathlib import Path
from typing import Literal

import jax
import numpy as np
import tyro

from dosa_optax._backward.accelerators import Target, devices, one_device
from examples import fit, llama, llama_weights, loop
from examples.finetune_llama import Options
from examples.llama_task import Rows, llama_task
from examples.options import make_optimizer

# The published sizes. Rotary settings and the norms' epsilon take no memory.
MODELS = {
    "llama-3.1-8b": llama.LlamaConfig(128256, 4096, 14336, 32, 32, 8, 128),
    "qwen2.5-7b": llama.LlamaConfig(
        152064, 3584, 18944, 28, 28, 4, 128, biased=("query", "key", "value")
    ),
}


def main(
    model: Literal["llama-3.1-8b", "qwen2.5-7b"],
    context: int,
    batch_size: int = 1,
    budget: str | None = None,
    weight_bits: Literal[8, 10, 12] | None = None,
    target: Target = "h100",
) -> None:
    """Each sequence is a microbatch. With no budget the state is the floor and 4-bit momentum."""
    config = MODELS[model]
    rows = Rows.all_labelled(np.zeros((batch_size, context + 1), np.int32))
    task = llama_task(config, rows, rows, microbatches=batch_size)
    options = Options(chats=(Path(),), steps=1000, batch_size=batch_size, budget=budget)
    optimizer = make_optimizer(options, stacked=task.stacked)
    card = one_device(devices(target)[0])
    shapes = llama_weights.held_shapes(config, options.dtype, weight_bits)
    params = jax.tree.map(lambda x: x.update(sharding=card), shapes)
    _, peak = fit.compile_step(loop.trainer_with(optimizer, task, options), params, rows)
    print(f"{model}, {batch_size} x {context:,} tokens: {peak}")


if __name__ == "__main__":
    tyro.cli(main)
