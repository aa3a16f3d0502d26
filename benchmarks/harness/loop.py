"""The training loop that the benchmarks share."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np
import optax
from tqdm import tqdm

from benchmarks.harness.cli import InputError

ADAMW_BYTES_PER_PARAMETER = 8
MAX_GRADIENT_NORM = 1.0

Tree: TypeAlias = optax.Params
Batch = Any
"""A pytree of arrays, one example to a row."""


class TrainState(NamedTuple):
    params: Any
    model_state: Any
    opt_state: optax.OptState


@dataclasses.dataclass(frozen=True)
class Task:
    """A model and its data. `train` and `heldout` are pytrees of arrays, one example to a row."""

    loss: Callable[[Any, Any, Any, jax.Array], tuple[jax.Array, Any]]
    """`(params, model_state, batch, key) -> (loss, model_state)`."""
    evaluate: Callable[[Any, Any, Any], dict[str, jax.Array]]
    """`(params, model_state, batch) -> means over the batch`, among them `"loss"`."""
    train: Any
    heldout: Any


def _row_count(examples: Any) -> int:
    return len(jax.tree.leaves(examples)[0])


def _take(examples: Any, rows: np.ndarray | slice) -> Any:
    return jax.tree.map(lambda array: array[rows], examples)


def batches(examples: Any, batch_size: int, seed: int, first_step: int) -> Iterator[Any]:
    """Shuffled epochs without end. A step's batch does not depend on where the run resumed."""
    count = _row_count(examples)
    if count < batch_size:
        raise InputError(
            f"--batch-size is {batch_size}, but the data make only {count} training examples. "
            "Lower it or pass more data."
        )
    per_epoch = count // batch_size
    epoch, skipped = divmod(first_step, per_epoch)
    while True:
        order = np.random.default_rng([seed, epoch]).permutation(count)
        for rows in order[: per_epoch * batch_size].reshape(per_epoch, batch_size)[skipped:]:
            yield _take(examples, rows)
        epoch, skipped = epoch + 1, 0


def evaluate(task: Task, state: TrainState, batch_size: int) -> dict[str, float]:
    """Means over the held-out data."""
    count, totals = _row_count(task.heldout), dict[str, float]()
    for start in tqdm(range(0, count, batch_size), "evaluating", leave=False, mininterval=1):
        batch = _take(task.heldout, slice(start, start + batch_size))
        for name, mean in jax.jit(task.evaluate)(state.params, state.model_state, batch).items():
            totals[name] = totals.get(name, 0.0) + float(mean) * _row_count(batch) / count
    return totals


def clipped(optimizer: optax.GradientTransformation) -> optax.GradientTransformation:
    return optax.chain(optax.clip_by_global_norm(MAX_GRADIENT_NORM), optimizer)


def ordinary_step(loss: Callable[..., Any], tx: optax.GradientTransformation) -> Callable[..., Any]:
    def step(params: Any, opt_state: Any, *arguments: Any) -> tuple[Any, Any, Any]:
        results, grads = jax.value_and_grad(loss, has_aux=True)(params, *arguments)
        updates, opt_state = tx.update(grads, opt_state, params)
        return results, optax.apply_updates(params, updates), opt_state

    return step


def advance(
    one_step: Callable[..., Any], seed: int, state: TrainState, batch: Any, step: int
) -> tuple[TrainState, jax.Array]:
    """Jit it with `state` donated: otherwise the state exists twice during a step."""
    key = jax.random.fold_in(jax.random.key(seed), step)
    (loss, model_state), params, opt_state = one_step(
        state.params, state.opt_state, state.model_state, batch, key
    )
    return TrainState(params, model_state, opt_state), loss


def steps(
    train_step: Callable[..., Any],
    state: TrainState,
    data: Iterator[Batch],
    done: int,
    total: int,
) -> Iterator[tuple[int, TrainState, float]]:
    """Each step's number, its state, which is valid until the next, and its loss."""
    with tqdm(desc="training", initial=done, total=total, mininterval=1) as bar:
        for step, batch in zip(range(done + 1, total + 1), data, strict=False):
            state, loss = train_step(state, batch, step)
            loss = float(loss)
            bar.set_postfix_str(f"loss {loss:.3f}", refresh=False)
            bar.update()
            yield step, state, loss
