"""The decoder's fine-tuning as a task for the training loop."""

from typing import NamedTuple

import jax
import numpy as np

import dosa_optax as dosa
from examples import llama, loop


class Rows(NamedTuple):
    tokens: np.ndarray
    """`[examples, length + 1]`, padded at the end, where no earlier token sees it."""
    labelled: np.ndarray
    """`[examples, length]`: which of the tokens after the first the loss counts."""

    @classmethod
    def all_labelled(cls, windows: np.ndarray) -> "Rows":
        return cls(windows, np.broadcast_to(True, windows[:, 1:].shape))

    def labelled_count(self) -> np.ndarray:
        return self.labelled.sum()

    def token_count(self) -> int:
        """Each row's tokens up to its last label, so that padding adds nothing to a speed."""
        return int(self.labelled.size - self.labelled[:, ::-1].argmax(axis=1).sum())


def llama_task(
    config: llama.LlamaConfig, train: Rows, heldout: Rows, microbatches: int
) -> loop.Task:
    @dosa.unpacking
    def evaluate(params: llama.Params, model_state: None, rows: Rows) -> dict[str, jax.Array]:
        return {"loss": llama.next_token_loss(config, params, rows.tokens, rows.labelled)}

    def loss(
        params: llama.Params, model_state: None, rows: Rows, key: jax.Array
    ) -> tuple[jax.Array, None]:
        return evaluate(params, model_state, rows)["loss"], model_state

    return loop.Task(
        loss,
        evaluate,
        train,
        heldout,
        stacked=llama.stacked,
        microbatches=microbatches,
        weigh=Rows.labelled_count,
        count_tokens=Rows.token_count,
    )
