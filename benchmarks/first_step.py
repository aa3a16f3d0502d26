"""The time to the end of the first training step of an NNX transformer with unrolled layers.

python -m benchmarks.first_step
"""

import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor

import jax
import jax.numpy as jnp
import optax
import tyro
from flax import nnx

from benchmarks.harness.cli import require_known
from benchmarks.harness.optimizers import OPTIMIZERS
from benchmarks.harness.tables import markdown

VOCABULARY, TOKENS = 1024, 64


class Block(nnx.Module):
    def __init__(self, width: int, rngs: nnx.Rngs) -> None:
        self.norm = nnx.LayerNorm(width, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(width // 64, width, decode=False, rngs=rngs)
        self.mlp = nnx.Sequential(
            nnx.LayerNorm(width, rngs=rngs),
            nnx.Linear(width, 4 * width, rngs=rngs),
            nnx.gelu,
            nnx.Linear(4 * width, width, rngs=rngs),
        )

    def __call__(self, x: jax.Array) -> jax.Array:
        x += self.attention(self.norm(x))
        return x + self.mlp(x)


def _step(model: nnx.Sequential, optimizer: nnx.Optimizer, tokens: jax.Array) -> jax.Array:
    def loss(model: nnx.Sequential) -> jax.Array:
        return optax.softmax_cross_entropy_with_integer_labels(model(tokens), tokens).mean()

    value, grads = nnx.value_and_grad(loss)(model)
    optimizer.update(model, grads)
    return value


def seconds(name: str, layers: int, width: int) -> float:
    """It counts making the optimizer's state, tracing, compiling and one step."""
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(
        nnx.Embed(VOCABULARY, width, rngs=rngs),
        *(Block(width, rngs) for _ in range(layers)),
        nnx.Linear(width, VOCABULARY, rngs=rngs),
    )
    start = time.perf_counter()
    optimizer = nnx.Optimizer(model, OPTIMIZERS[name](), wrt=nnx.Param)
    nnx.jit(_step)(model, optimizer, jnp.zeros((4, TOKENS), jnp.int32)).block_until_ready()
    return time.perf_counter() - start


def main(
    layers: int = 12, width: int = 256, optimizers: tuple[str, ...] = ("adamw", "dosa", "pool")
) -> None:
    """Prints a Markdown table. The `optimizers` are names from harness/optimizers.py."""
    require_known("--optimizers", optimizers, OPTIMIZERS)
    # Each has a process, or the first would load the libraries and tune the products for all.
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as pool:
        times = {name: pool.submit(seconds, name, layers, width).result() for name in optimizers}
    rows = [{"optimizer": name, "seconds": each} for name, each in times.items()]
    print(markdown(rows))


if __name__ == "__main__":
    tyro.cli(main)
