"""Training runs that share one compilation across rates and seeds, and resume part-way."""

import dataclasses
import functools
import hashlib
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import optax
import orbax.checkpoint as ocp

from benchmarks.harness import loop

Factory = Callable[[optax.Schedule, Any], optax.GradientTransformation]
"""Builds an optimizer from a learning-rate schedule and the parameters' `ShapeDtypeStruct`s."""

WARMUP_SHARE = 0.1
CHECKPOINT_EVERY = 500


@dataclasses.dataclass(frozen=True)
class Problem:
    """A task and a training length. `init(seed)` gives fresh `(params, model_state)`."""

    name: str
    task: loop.Task
    init: Callable[[int], tuple[Any, Any]]
    shapes: Any
    steps: int
    batch_size: int
    heldout_batch_size: int
    rate_guess: float

    @functools.cached_property
    def setup(self) -> str:
        """A digest of the data, shapes and length, so that unlike runs are never compared."""
        shapes = [leaf.shape for leaf in jax.tree.leaves(self.shapes)]
        digest = hashlib.sha256(repr((shapes, self.batch_size, self.steps)).encode())
        for array in jax.tree.leaves((self.task.train, self.task.heldout)):
            digest.update(array.tobytes())
        return digest.hexdigest()[:8]


class Trainer:
    """One problem and one optimizer, with linear warm-up and decay and clipped gradients."""

    def __init__(self, problem: Problem, factory: Factory) -> None:
        warmup = max(1, round(WARMUP_SHARE * problem.steps))
        rise = optax.linear_schedule(1 / warmup, 1.0, warmup)
        fall = optax.linear_schedule(1.0, 0.0, problem.steps - warmup)
        unit_schedule = optax.join_schedules([rise, fall], [warmup])

        def optimizer(rate: float) -> optax.GradientTransformation:
            return loop.clipped(factory(lambda count: rate * unit_schedule(count), problem.shapes))

        def advance(rate: float, *arguments: Any) -> tuple[loop.TrainState, jax.Array]:
            return loop.advance(loop.ordinary_step(problem.task.loss, optimizer(rate)), *arguments)

        self.problem = problem
        self._init_state = jax.jit(lambda params: optimizer(1.0).init(params))
        self._advance = jax.jit(advance, donate_argnums=2)

    def steps(self, rate: float, seed: int, folder: Path) -> Iterator[tuple[int, loop.TrainState]]:
        """Each step's state, valid until the next. `folder` holds checkpoints until the end."""
        problem = self.problem
        params, model_state = problem.init(seed)
        state = loop.TrainState(params, model_state, self._init_state(params))
        policy = ocp.CheckpointManagerOptions(max_to_keep=1, enable_async_checkpointing=False)
        with ocp.CheckpointManager(folder.resolve(), options=policy) as manager:
            if done := manager.latest_step() or 0:
                state = manager.restore(done, args=ocp.args.StandardRestore(state))
            data = loop.batches(problem.task.train, problem.batch_size, seed, done)
            train_step = functools.partial(self._advance, rate, seed)
            for step, state, _ in loop.steps(train_step, state, data, done, problem.steps):  # noqa: B020
                yield step, state
                if step % CHECKPOINT_EVERY == 0 and step < problem.steps:
                    manager.save(step, args=ocp.args.StandardSave(state))
        shutil.rmtree(folder)
