"""The training step of a decoder whose layers are not scanned, under the H100's compiler.

Most JAX model libraries write their models so. Every tensor then has kernels of its own.

python -m benchmarks.compilers.unrolled
"""

from typing import Any

import jax
import jax.numpy as jnp
import optax
import tyro

import dosa_optax as dosa
from benchmarks.compilers.whole_step import cost
from benchmarks.harness import loop
from benchmarks.harness.cli import require_known
from benchmarks.harness.models import DECODERS
from benchmarks.harness.optimizers import OPTIMIZERS
from benchmarks.harness.tables import markdown
from benchmarks.whole_step import TOKENS, Step
from dosa_optax.finetune.model import llama

CONFIG = DECODERS["1b"]


def _norm(x: jax.Array, scale: jax.Array) -> jax.Array:
    mean_square = jnp.mean(jnp.square(x.astype(jnp.float32)), -1, keepdims=True)
    return (x * jax.lax.rsqrt(mean_square + 1e-5)).astype(x.dtype) * scale


@jax.checkpoint
def _layer(x: jax.Array, w: dict[str, jax.Array]) -> jax.Array:
    h, heads = _norm(x, w["attention_norm"]), (*x.shape[:2], -1, CONFIG.head_width)
    inputs = ((h @ w[name]).reshape(heads) for name in ("query", "key", "value"))
    x += jax.nn.dot_product_attention(*inputs, is_causal=True).reshape(x.shape) @ w["out"]
    h = _norm(x, w["mlp_norm"])
    return x + (jax.nn.silu(h @ w["gate"]) * (h @ w["up"])) @ w["down"]


def _loss(params: Any, windows: jax.Array) -> tuple[jax.Array, None]:
    x = params["embed"][windows[:, :-1]]
    for weights in params["layers"]:
        x = _layer(x, weights)
    logits = (_norm(x, params["norm"]) @ params["head"]).astype(jnp.float32)
    return optax.softmax_cross_entropy_with_integer_labels(logits, windows[:, 1:]).mean(), None


def make_step(tx: optax.GradientTransformation, layers: int, early: bool = False) -> Step:
    params = llama.param_shapes(CONFIG)
    params["layers"] = [
        jax.tree.map(lambda x: x.update(shape=x.shape[1:]), params["layers"])
    ] * layers
    shapes = params, jax.eval_shape(tx.init, params), jax.ShapeDtypeStruct((1, TOKENS + 1), "int32")
    step: Any = (
        dosa.value_and_step(_loss, tx, has_aux=True) if early else loop.ordinary_step(_loss, tx)
    )
    return Step(tx, jax.jit(step, donate_argnums=(0, 1)), shapes, False)


def main(
    layers: int = 32,
    optimizers: tuple[str, ...] = ("sgd", "adamw", "dosa", "pool"),
    clip: bool = False,
    value_and_step: bool = False,
) -> None:
    """Prints a Markdown table.

    Args:
        layers: the depth of the decoder.
        optimizers: names from harness/optimizers.py.
        clip: put `optax.clip_by_global_norm` before each optimizer.
        value_and_step: compile that step in place of the ordinary one.
    """
    require_known("--optimizers", optimizers, OPTIMIZERS)
    # A compiler's first use loads it, which is no optimizer's cost.
    cost(make_step(OPTIMIZERS["sgd"](), 1), "h100")
    first = [optax.clip_by_global_norm(1.0)] if clip else []
    chains = {name: optax.chain(*first, OPTIMIZERS[name]()) for name in optimizers}
    steps = {name: make_step(tx, layers, value_and_step) for name, tx in chains.items()}
    print(markdown([{"optimizer": name, **cost(step, "h100")} for name, step in steps.items()]))


if __name__ == "__main__":
    tyro.cli(main)
