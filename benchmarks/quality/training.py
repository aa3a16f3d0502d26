"""One training run, compiled once for all learning rates and seeds."""

import dataclasses
import functools
import hashlib
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import optax

Factory = Callable[[optax.Schedule, Any], optax.GradientTransformation]
"""Builds an optimizer from a learning-rate schedule and the parameters' `ShapeDtypeStruct`s."""

WARMUP_SHARE = 0.1
MAX_GRADIENT_NORM = 1.0


@dataclasses.dataclass(frozen=True)
class Workload:
    """A model, its data and a training length.

    `train` and `heldout` are pytrees of arrays with one example to a row, and `loss(params, batch)`
    is a mean over such rows. `output_layer` is the output layer's key in the parameters.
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
    def shapes(self) -> Any:
        return jax.eval_shape(self.init, jax.random.key(0))

    @functools.cached_property
    def hidden(self) -> Any:
        """A mask of the kernels before the output layer."""
        return jax.tree.map_with_path(
            lambda path, _: path[-1].key == "kernel" and path[0].key != self.output_layer,
            self.shapes,
        )

    @functools.cached_property
    def setup(self) -> str:
        """A digest of the data, shapes and length, so that unlike runs are never compared."""
        shapes = [leaf.shape for leaf in jax.tree.leaves(self.shapes)]
        digest = hashlib.sha256(repr((shapes, self.batch_size, self.steps)).encode())
        for array in jax.tree.leaves((self.train, self.heldout)):
            digest.update(array.tobytes())
        return digest.hexdigest()[:8]


def _row_count(examples: Any) -> int:
    return len(jax.tree.leaves(examples)[0])


def _take(examples: Any, rows: np.ndarray) -> Any:
    return jax.tree.map(lambda array: array[rows], examples)


def _shuffled_rows(workload: Workload, seed: int) -> np.ndarray:
    """Row numbers `[steps, batch_size]`, reshuffled every epoch."""
    rng = np.random.default_rng(seed)
    available, needed = _row_count(workload.train), workload.steps * workload.batch_size
    epochs = [rng.permutation(available) for _ in range(-(-needed // available))]
    return np.concatenate(epochs)[:needed].reshape(workload.steps, workload.batch_size)


class Trainer:
    """Trains one workload with one optimizer: linear warm-up, linear decay, clipped gradients."""

    def __init__(self, workload: Workload, factory: Factory) -> None:
        warmup = max(1, round(WARMUP_SHARE * workload.steps))
        rise = optax.linear_schedule(1 / warmup, 1.0, warmup)
        fall = optax.linear_schedule(1.0, 0.0, workload.steps - warmup)
        unit_schedule = optax.join_schedules([rise, fall], [warmup])

        def optimizer(rate: jax.Array | float) -> optax.GradientTransformation:
            return factory(lambda count: rate * unit_schedule(count), workload.shapes)

        def step(params: Any, state: Any, batch: Any, rate: jax.Array) -> tuple[Any, Any]:
            grads = jax.grad(workload.loss)(params, batch)
            grads, _ = optax.clip_by_global_norm(MAX_GRADIENT_NORM).update(
                grads, optax.EmptyState()
            )
            updates, state = optimizer(rate).update(grads, state, params)
            return optax.apply_updates(params, updates), state

        self.workload = workload
        self._init_state = jax.jit(lambda params: optimizer(1.0).init(params))
        self._step = jax.jit(step, donate_argnums=(0, 1))
        self._loss = jax.jit(workload.loss)

    def train(self, rate: float, seed: int) -> tuple[Any, Any]:
        """The final parameters and optimizer state. `seed` sets the start and the data order."""
        params = self.workload.init(jax.random.key(seed))
        state = self._init_state(params)
        for rows in _shuffled_rows(self.workload, seed):
            params, state = self._step(params, state, _take(self.workload.train, rows), rate)
        return params, state

    def heldout_loss(self, params: Any) -> float:
        count = _row_count(self.workload.heldout)
        chunks = np.array_split(np.arange(count), -(-count // 128))
        losses = [self._loss(params, _take(self.workload.heldout, rows)) for rows in chunks]
        return float(np.average(losses, weights=[len(rows) for rows in chunks]))
