"""The shapes whose steps are timed or compiled. Nothing is allocated."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from benchmarks.harness import gpt
from dosa_optax.finetune.model import llama
from examples.train_cifar import ResNet18

AXIS = "data"
DEVICES = 8
DECODERS = {
    "7b": llama.LlamaConfig(32000, 4096, 14336, 32, 32, 8, 128),
    "1b": llama.LlamaConfig(32000, 2048, 5632, 16, 16, 16, 128),
}


class Model(NamedTuple):
    shapes: Any
    stacked: Any = None

    def fsdp_specs(self) -> Any:
        """Shards each matrix, or each layer of a stack, along the first axis that divides."""

        def spec(stacked: bool, param: Any) -> jax.P:
            axes = [a for a in range(stacked, param.ndim) if param.shape[a] % DEVICES == 0]
            return jax.P(*[None] * axes[0], AXIS) if axes and param.ndim - stacked > 1 else jax.P()

        return jax.tree.map(
            spec, jax.tree.broadcast(self.stacked or False, self.shapes), self.shapes
        )


def scanned_decoder(config: llama.LlamaConfig) -> Model:
    """In bfloat16."""
    shapes = llama.param_shapes(config)
    return Model(shapes, llama.stacked(shapes))


def _resnet() -> Model:
    images = jax.ShapeDtypeStruct((1, 32, 32, 3), jnp.float32)
    init = functools.partial(ResNet18(classes=100).init, training=False)
    return Model(jax.eval_shape(init, jax.random.key(0), images)["params"])


MODELS: dict[str, Callable[[], Model]] = {
    "decoder-1b": lambda: scanned_decoder(DECODERS["1b"]),
    "gpt2": lambda: Model(gpt.param_shapes(gpt.GPT2)),
    "distilgpt2": lambda: Model(gpt.param_shapes(gpt.DISTILGPT2)),
    "resnet18": _resnet,
}
