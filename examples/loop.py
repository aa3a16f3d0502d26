"""The training loop that the examples share."""

import contextlib
import dataclasses
import functools
import json
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
from jax.typing import ArrayLike
from tqdm import tqdm

import dosa_optax as dosa
from examples import checkpoints
from examples.cli import InputError
from examples.options import TrainOptions, make_optimizer

ADAMW_BYTES_PER_PARAMETER = 8
MAX_GRADIENT_NORM = 1.0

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
    sharding: dosa.Sharding | None = None
    """How the parameters are partitioned, if they are."""
    stacked: Any = None
    """A mask of the scanned tensors. With one, DOSA steps inside the backward pass."""
    microbatches: int = 1
    """For that step, and a task without `model_state`."""
    weigh: Callable[[Batch], ArrayLike] | None = None
    """How many terms a batch's means have, if not one for each row."""
    count_tokens: Callable[[Batch], int] | None = None
    """With it, the loop reports tokens a second."""
    evaluate_every: int | None = None
    """Steps between reports of the held-out loss."""


class Trainer(NamedTuple):
    tx: optax.GradientTransformation
    step: jax.stages.Wrapped | jax.stages.Compiled
    """`(state, batch, step) -> (state, loss)`, which consumes `state`."""

    def init(self, params: optax.Params) -> optax.OptState:
        with _blaming_the_optimizer():
            return jax.jit(self.tx.init)(params)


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
    """Means over the held-out data, taken a microbatch at a time."""
    size, weigh = batch_size // task.microbatches, task.weigh or _row_count
    whole, totals = np.asarray(weigh(task.heldout)), dict[str, float]()
    starts = range(0, _row_count(task.heldout), size)
    for start in tqdm(starts, "evaluating", leave=False, mininterval=1):
        batch = _take(task.heldout, slice(start, start + size))
        share = float(np.asarray(weigh(batch)) / whole)
        for name, mean in jax.jit(task.evaluate)(state.params, state.model_state, batch).items():
            totals[name] = totals.get(name, 0.0) + float(mean) * share
    return totals


def make_trainer(task: Task, options: TrainOptions) -> Trainer:
    with _blaming_the_optimizer():
        optimizer = make_optimizer(options, task.sharding, task.stacked)
    return trainer_with(optimizer, task, options)


def trainer_with(
    optimizer: optax.GradientTransformation, task: Task, options: TrainOptions
) -> Trainer:
    one_step: Callable[..., Any]
    if task.stacked is not None and options.optimizer == "dosa":
        tx, weigh = optimizer, task.weigh if task.microbatches > 1 else None
        one_step = dosa.value_and_step(
            task.loss,
            tx,
            has_aux=True,
            max_norm=MAX_GRADIENT_NORM,
            microbatches=task.microbatches,
            batch_argnums=2,
            weigh="equally" if weigh is None else lambda model_state, batch, key: weigh(batch),
        )
    else:
        tx = clipped(optimizer)
        one_step = ordinary_step(task.loss, tx)
    step = functools.partial(advance, one_step, options.seed)
    return Trainer(tx, jax.jit(step, donate_argnums=0))


@contextlib.contextmanager
def _blaming_the_optimizer() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise InputError(f"--optimizer: {error}") from error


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


def train(
    task: Task,
    params: Any,
    model_state: Any,
    options: TrainOptions,
    trainer: Trainer | None = None,
) -> TrainState:
    """Trains to `options.steps`, from the latest checkpoint if there is one. Consumes `params`."""
    trainer = trainer or make_trainer(task, options)
    done, state = 0, TrainState(params, model_state, trainer.init(params))
    with checkpoints.open_checkpoints(options) as manager:
        if manager is not None:
            done, state = checkpoints.restore(manager, state, trainer.tx, options)
        data = batches(task.train, options.batch_size, options.seed, done)
        for step, state, loss in steps(trainer.step, state, data, done, options.steps):  # noqa: B020
            if not math.isfinite(loss):
                raise InputError(f"The loss is {loss} at step {step}. Lower --learning-rate.")
            last = step == options.steps
            if manager is not None and (last or step % options.checkpoint_every == 0):
                checkpoints.save(manager, step, state, options)
            if task.evaluate_every and not last and step % task.evaluate_every == 0:
                heldout = evaluate(task, state, options.batch_size)["loss"]
                tqdm.write(f"step {step}: held-out loss {heldout:.4f}")
    return state


def train_and_report(
    task: Task, params: Any, model_state: Any, options: TrainOptions
) -> dict[str, Any]:
    before = evaluate(task, TrainState(params, model_state, ()), options.batch_size)
    return report(task, train(task, params, model_state, options), before, options)


def report(
    task: Task, state: TrainState, before: dict[str, float], options: TrainOptions
) -> dict[str, Any]:
    """Prints the outcome, and returns what it writes to `results.json`."""
    after = evaluate(task, state, options.batch_size)
    leaves = jax.tree.leaves(state.opt_state)
    state_bytes = sum(leaf.nbytes for leaf in leaves)
    device_bytes = sum(leaf.addressable_data(0).nbytes for leaf in leaves)
    weights = jax.tree.leaves(jax.eval_shape(dosa.unpack, state.params))
    adamw_bytes = ADAMW_BYTES_PER_PARAMETER * sum(leaf.size for leaf in weights)
    results = {
        "settings": checkpoints.settings(options),
        "heldout_before": before,
        "heldout": after,
        "state_bytes": state_bytes,
        "state_bytes_per_device": device_bytes,
        "adamw_state_bytes": adamw_bytes,
    }
    if options.output is not None:
        (options.output / "results.json").write_text(json.dumps(results, indent=2) + "\n")

    for name, value in after.items():
        print(f"held-out {name}: {value:.4f} (before training: {before[name]:.4f})")
    print(
        f"optimizer state: {state_bytes:,} bytes, "
        f"{state_bytes / adamw_bytes:.1%} of AdamW's {adamw_bytes:,}"
    )
    if device_bytes != state_bytes:
        print(f"on each device: {device_bytes:,} bytes")
    if options.optimizer == "dosa":
        print(dosa.report(state.opt_state, state.params))
    return results
