"""The shapes that are compiled. Nothing is allocated."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from benchmarks.harness import gpt

AXIS = "data"
DEVICES = 8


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


def scanned_decoder(layers: int, width: int, hidden: int, vocabulary: int) -> Model:
    """A Llama-style decoder in bfloat16."""

    def tensor(*shape: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(shape, jnp.bfloat16)

    stack = {name: tensor(layers, width, width) for name in ("query", "key", "value", "out")}
    stack |= {name: tensor(layers, width, hidden) for name in ("gate", "up")}
    stack |= {name: tensor(layers, width) for name in ("attention_norm", "mlp_norm")}
    shapes = {
        "embed": tensor(vocabulary, width),
        "layers": stack | {"down": tensor(layers, hidden, width)},
        "norm": tensor(width),
        "head": tensor(width, vocabulary),
    }
    return Model(shapes, {name: name == "layers" for name in shapes})


def gpt_model(config: gpt.GPTConfig) -> Model:
    return Model(gpt.param_shapes(config))


MODELS: dict[str, Callable[[], Model]] = {
    "gpt2": lambda: gpt_model(gpt.GPT2),
    "decoder-1b": lambda: scanned_decoder(16, 2048, 5632, 32000),
    "distilgpt2": lambda: gpt_model(gpt.DISTILGPT2),
    # The model that `examples.train_text` trains.
    "train-text": lambda: gpt_model(
        gpt.GPTConfig(256, 32, 128, 2, 4, tie_head=False, use_bias=False)
    ),
}
