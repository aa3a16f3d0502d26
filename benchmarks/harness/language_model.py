"""Next-token prediction as a task for the training loop."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from benchmarks.harness import gpt
from benchmarks.harness.loop import Task


def language_task(
    config: Any,
    train: np.ndarray,
    heldout: np.ndarray,
    next_token_loss: Callable[..., jax.Array] = gpt.next_token_loss,
) -> Task:
    def loss(
        params: Any, model_state: None, windows: jax.Array, key: Any
    ) -> tuple[jax.Array, None]:
        return next_token_loss(config, params, windows), model_state

    def evaluate(params: Any, model_state: None, windows: jax.Array) -> dict[str, jax.Array]:
        return {"loss": next_token_loss(config, params, windows)}

    return Task(loss, evaluate, train, heldout)
