"""Whole training runs as one compiled function, so that a GPU can take several side by side."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import dosa_optax as dosa
from benchmarks.harness import loop
from benchmarks.harness.weights import state_bytes
from benchmarks.tuned.contenders import Contender, Hyper
from benchmarks.tuned.workloads import Tree, Workload

_HELDOUT_BATCH = 64


class Setting(NamedTuple):
    """
    Attributes:
      decay: `weight_decay * rate * steps`, whose best value changes little with the other two.
      warmup: the share of the steps over which the rate rises. It then falls linearly to zero.
    """

    rate: float
    b2: float
    decay: float
    warmup: float
    seed: int


class Trainer:
    """One optimizer on one workload, with gradients clipped to a norm of 1."""

    def __init__(self, workload: Workload, contender: Contender, lanes: int) -> None:
        self.workload, self.contender, self.lanes = workload, contender, lanes
        self.stride = workload.steps // workload.points
        self._arrays = jax.device_put((workload.pretrained, workload.train, workload.heldout))
        many = jax.vmap(self._train, (0, None, None))
        self._jitted = jax.jit(many if lanes > 1 else self._train)

    def run(self, settings: Sequence[Setting], steps: int) -> list[dict[str, Any]]:
        """The figures of each of at most `lanes` runs. `steps` is a multiple of `stride`."""
        full = [*settings, *[settings[-1]] * (self.lanes - len(settings))]
        stacked = jax.tree.map(lambda *x: np.squeeze(np.array(x)), *full)
        curves = self._jitted(stacked, steps // self.stride, self._arrays)
        curves = {k: np.float64(x).reshape(self.lanes, -1).round(5) for k, x in curves.items()}
        last = steps // self.stride - 1
        return [
            {name: x[lane, last].item() for name, x in curves.items()}
            | {"curve": np.nan_to_num(curves["loss"][lane, : last + 1]).tolist(), **self._bytes}
            for lane in range(len(settings))
        ]

    @functools.cached_property
    def _bytes(self) -> dict[str, int]:
        def start(params: Tree) -> Tree:
            held = self.contender.weights.split(params, jax.random.key(0))
            return held, self._optimizer(Setting(1.0, 0.9, 0.0, 0.1, 0), 10, held[0]).init(held[0])

        held, state = jax.eval_shape(start, self.workload.shapes)
        return {"weight_bytes": state_bytes(held), "state_bytes": state_bytes(state)}

    def _optimizer(self, setting: Setting, steps: Any, trained: Tree) -> Any:
        def rate(count: Any) -> jax.Array:
            rise, fall = (
                (count + 1) / (setting.warmup * steps),
                (1 - count / steps) / (1 - setting.warmup),
            )
            return setting.rate * jnp.minimum(rise, fall)

        workload = self.workload
        plan = dosa.plan(workload.shapes, "100%", stacked=workload.stacked, orthogonalize="auto")
        treedef = jax.tree.structure(workload.shapes)
        hidden = jax.tree.unflatten(treedef, (row.name in plan.orthogonalized for row in plan.rows))
        decayed = jax.tree.map(
            lambda x: x.ndim > 1 and min(x.shape[-2:]) >= 32, jax.eval_shape(dosa.unpack, trained)
        )
        decay = setting.decay / (setting.rate * steps)
        return loop.clipped(
            self.contender.make(Hyper(rate, setting.b2, decay, decayed, hidden, workload))
        )

    def _train(self, setting: Setting, points: jax.Array, arrays: Tree) -> dict[str, jax.Array]:
        workload, holder, (pretrained, train, heldout) = (
            self.workload,
            self.contender.weights,
            arrays,
        )
        init, split, shuffle, noise = jax.random.split(jax.random.key(setting.seed), 4)
        trained, frozen = holder.split(workload.init(init, pretrained), split)
        tx = self._optimizer(setting, points * self.stride, trained)
        order = jax.random.permutation(shuffle, len(jax.tree.leaves(train)[0]))

        def loss(trained: Tree, batch: Tree) -> jax.Array:
            return workload.loss(holder.join(trained, frozen), batch)

        def step(carry: Tree, index: jax.Array) -> tuple[Tree, None]:
            (trained, state), keys = carry, jax.random.split(jax.random.fold_in(noise, index))
            rows = order[
                (index * workload.batch_size + jnp.arange(workload.batch_size)) % len(order)
            ]
            batch = workload.augment(jax.tree.map(lambda x: x[rows], train), keys[0])
            weights = dosa.unpack(trained)
            updates, state = tx.update(jax.grad(loss)(weights, batch), state, weights)
            return (dosa.apply_updates(trained, updates, keys[1]), state), None

        def evaluate(trained: Tree, examples: Tree) -> jax.Array:
            def in_batches(x: jax.Array) -> jax.Array:
                size = min(_HELDOUT_BATCH, len(x))
                return x[: len(x) // size * size].reshape(-1, size, *x.shape[1:])

            of_batch = functools.partial(loss, dosa.unpack(trained))
            return jax.lax.map(of_batch, jax.tree.map(in_batches, examples)).mean()

        def stretch(point: jax.Array, so_far: Tree) -> Tree:
            carry = jax.lax.scan(step, so_far[0], point * self.stride + jnp.arange(self.stride))[0]
            return carry, {
                k: so_far[1][k].at[point].set(evaluate(carry[0], x)) for k, x in heldout.items()
            }

        curves = dict.fromkeys(heldout, jnp.zeros(workload.points))
        return jax.lax.fori_loop(
            0, points, stretch, ((trained, tx.init(dosa.unpack(trained))), curves)
        )[1]
