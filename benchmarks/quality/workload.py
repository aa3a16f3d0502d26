"""A model with its data and its training length."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from benchmarks.harness import loop
from benchmarks.harness.training import Problem


@dataclasses.dataclass(frozen=True)
class Workload:
    """`train` and `heldout` are pytrees of arrays with one example to a row.

    `loss(params, batch)` is a mean over such rows. `output_layer` is a key of the parameters.
    """

    name: str
    init: Callable[[jax.Array], Any]
    loss: Callable[[Any, Any], jax.Array]
    train: Any
    heldout: Any
    batch_size: int
    steps: int
    rate_guess: float = 0.002
    output_layer: str = "head"
    seeds: int = 3

    @functools.cached_property
    def problem(self) -> Problem:
        task = loop.Task(
            lambda params, model_state, batch, key: (self.loss(params, batch), model_state),
            lambda params, model_state, batch: {"loss": self.loss(params, batch)},
            self.train,
            self.heldout,
        )
        return Problem(
            self.name,
            task,
            lambda seed: (self.init(jax.random.key(seed)), None),
            jax.eval_shape(self.init, jax.random.key(0)),
            self.steps,
            self.batch_size,
            heldout_batch_size=max(self.batch_size, 32),
            rate_guess=self.rate_guess,
            batches=_unbroken_epochs,
        )

    @functools.cached_property
    def hidden(self) -> Any:
        """A mask of the kernels before the output layer."""
        return jax.tree.map_with_path(
            lambda path, _: path[-1].key == "kernel" and path[0].key != self.output_layer,
            self.problem.shapes,
        )


def _unbroken_epochs(examples: Any, batch_size: int, seed: int, first_step: int) -> Iterator[Any]:
    """A batch may span two epochs. The recorded runs depend on this order."""
    rng, count = np.random.default_rng(seed), len(jax.tree.leaves(examples)[0])
    order, start = np.zeros(0, int), first_step * batch_size
    while True:
        while len(order) < start + batch_size:
            order = np.concatenate([order, rng.permutation(count)])
        rows, start = order[start : start + batch_size], start + batch_size
        yield jax.tree.map(lambda array, rows=rows: array[rows], examples)
