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
from tqdm import tqdm

from benchmarks.quality.training import WARMUP_SHARE, Factory
from examples import loop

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


def parameter_count(shapes: Any) -> int:
    return sum(leaf.size for leaf in jax.tree.leaves(shapes))


class Trainer:
    """One problem and one optimizer, with linear warm-up and decay and clipped gradients."""

    def __init__(self, problem: Problem, factory: Factory) -> None:
        warmup = max(1, round(WARMUP_SHARE * problem.steps))
        rise = optax.linear_schedule(1 / warmup, 1.0, warmup)
        fall = optax.linear_schedule(1.0, 0.0, problem.steps - warmup)
        unit_schedule = optax.join_schedules([rise, fall], [warmup])

        def optimizer(rate: float) -> optax.GradientTransformation:
            tx = factory(lambda count: rate * unit_schedule(count), problem.shapes)
            return optax.chain(optax.clip_by_global_norm(loop.MAX_GRADIENT_NORM), tx)

        def advance(
            state: loop.TrainState, batch: Any, rate: float, seed: int, step: int
        ) -> loop.TrainState:
            key = jax.random.fold_in(jax.random.key(seed), step)
            gradient = jax.grad(problem.task.loss, has_aux=True)
            grads, model_state = gradient(state.params, state.model_state, batch, key)
            updates, opt_state = optimizer(rate).update(grads, state.opt_state, state.params)
            params = optax.apply_updates(state.params, updates)
            return loop.TrainState(params, model_state, opt_state)

        self.problem = problem
        self._init_state = jax.jit(optimizer(1.0).init)
        self._advance = jax.jit(advance, donate_argnums=0)

    def steps(self, rate: float, seed: int, folder: Path) -> Iterator[tuple[int, loop.TrainState]]:
        """Each step's state, valid until the next. `folder` holds checkpoints until the end."""
        problem = self.problem
        params, model_state = problem.init(seed)
        state = loop.TrainState(params, model_state, self._init_state(params))
        policy = ocp.CheckpointManagerOptions(max_to_keep=1, enable_async_checkpointing=False)
        with ocp.CheckpointManager(folder.resolve(), options=policy) as manager:
            if done := manager.latest_step() or 0:
                state = manager.restore(done, args=ocp.args.StandardRestore(state))
            batches = loop.batches(problem.task.train, problem.batch_size, seed, done)
            remaining = range(done + 1, problem.steps + 1)
            for step in tqdm(remaining, "training", leave=False, mininterval=5):
                state = jax.block_until_ready(self._advance(state, next(batches), rate, seed, step))
                yield step, state
                if step % CHECKPOINT_EVERY == 0 and step < problem.steps:
                    manager.save(step, args=ocp.args.StandardSave(state))
        shutil.rmtree(folder)
