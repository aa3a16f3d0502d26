"""The optimizer, the training step, and where their arrays lie on the devices."""

import dataclasses
import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

import dosa_optax as dosa
from dosa_optax.finetune.devices import AXIS
from dosa_optax.finetune.errors import InputError
from dosa_optax.finetune.model import llama, weights
from dosa_optax.finetune.options import Options
from dosa_optax.finetune.streaming import Tree

WARMUP_SHARE = 0.05


class State(NamedTuple):
    params: llama.Params
    opt_state: optax.OptState


class Figures(NamedTuple):
    loss: jax.Array
    gradient_norm: jax.Array | None


@dataclasses.dataclass(frozen=True, eq=False)
class Trainer:
    """`options` has nothing left to choose."""

    model: llama.LlamaConfig
    options: Options
    mesh: jax.sharding.Mesh
    steps: int
    row_length: int
    promotion: bool = False
    """Only a run of release 0.1.0 has a pool."""
    shards_state: bool = True
    """That release's state knew of no devices, and DOSA refuses it with other specs."""
    holds_gradients: bool = True
    """Otherwise each layer steps inside the backward pass, and clipping takes a second pass."""

    @property
    def microbatches(self) -> int:
        return self.options.microbatches or 1

    @property
    def batch_shape(self) -> tuple[int, int]:
        """Empty rows make up a batch that the devices do not divide."""
        parts = self.mesh.size * self.microbatches
        return math.ceil((self.options.batch_size or 1) / parts) * parts, self.row_length

    @functools.cached_property
    def schedule(self) -> optax.Schedule:
        peak, warmup = self.options.learning_rate or 0.0, int(WARMUP_SHARE * self.steps)
        rise = optax.linear_schedule(peak / (warmup + 1), peak, warmup)
        fall = optax.linear_schedule(peak, 0.0, self.steps - warmup)
        return optax.join_schedules([rise, fall], [warmup])

    @functools.cached_property
    def tx(self) -> optax.GradientTransformation:
        options, rate = self.options, self.schedule
        if options.optimizer == "dosa":
            return dosa.dosa(
                rate,
                weight_decay=options.weight_decay,
                budget=options.budget,
                momentum=options.momentum or "auto",
                promotion=self.promotion,
                stacked=llama.stacked,
                sharding=dosa.Sharding(self._specs) if self.shards_state else None,
            )
        baseline = optax.adamw(rate, weight_decay=options.weight_decay)
        if options.optimizer == "adafactor":
            # Set up so that the rate and the weight decay mean what they do for the other two.
            baseline = optax.chain(
                optax.adafactor(min_dim_size_to_factor=2, multiply_by_parameter_scale=False),
                optax.add_decayed_weights(-options.weight_decay),
                optax.scale_by_learning_rate(rate, flip_sign=False),
            )
        return optax.chain(optax.clip_by_global_norm(options.max_norm or math.inf), baseline)

    @functools.cached_property
    def shapes(self) -> State:
        """With their shardings."""
        dtype = self.options.dtype or "bfloat16"
        params = weights.held_shapes(self.model, dtype, self.options.packed_bits)
        try:
            opt_state = jax.eval_shape(self.tx.init, params)
        except ValueError as error:
            raise InputError(f"--momentum or --budget: {error}") from None
        if self.options.optimizer == "dosa":
            specs = jax.tree.map(lambda x: x.spec, dosa.state_shardings(opt_state, self.mesh))
        else:
            plain = llama.param_shapes(self.model)
            pairs = zip(jax.tree.leaves(plain), jax.tree.leaves(self._specs), strict=True)
            by_shape = {like.shape: spec for like, spec in pairs}
            specs = jax.tree.map(lambda x: by_shape.get(x.shape, jax.P()), opt_state)
        return State(*jax.tree.map(self._placed, (self._specs, specs), (params, opt_state)))

    @property
    def shardings(self) -> State:
        return jax.tree.map(lambda x: x.sharding, self.shapes)

    @functools.cached_property
    def _specs(self) -> llama.Params:
        """The same on any number of devices, so that a checkpoint moves between them.

        The vocabulary stays whole, since the loss goes through it in chunks.
        """

        def spec(path: jax.tree_util.KeyPath, like: jax.ShapeDtypeStruct) -> jax.P:
            if like.ndim <= len(path):
                return jax.P()
            return jax.P(AXIS) if path[-1].key == "head" else jax.P(None, AXIS)

        return jax.tree.map_with_path(spec, llama.param_shapes(self.model))

    def _placed(self, spec: jax.P, held: Tree) -> Tree:
        """A tensor that the devices do not divide is whole on each of them."""
        axes = [axis for axis, names in enumerate(spec) if names]
        divides = all(x.shape[k] % self.mesh.size == 0 for x in jax.tree.leaves(held) for k in axes)
        sharding = jax.NamedSharding(self.mesh, spec if divides else jax.P())
        return jax.tree.map(lambda x: x.update(sharding=sharding), held)

    @functools.cached_property
    def _rows(self) -> jax.NamedSharding:
        return jax.NamedSharding(self.mesh, jax.P(AXIS))

    def _loss(self, params: llama.Params, rows: llama.Rows) -> jax.Array:
        sharding = self._rows if self.mesh.size > 1 else None
        return llama.loss(dataclasses.replace(self.model, row_sharding=sharding), params, rows)

    def init(self, params: llama.Params) -> State:
        return State(params, jax.jit(self.tx.init, out_shardings=self.shardings.opt_state)(params))

    def _advance(self, state: State, rows: llama.Rows, step: int) -> tuple[State, Figures]:
        if self.holds_gradients:
            return self._ordinary_step(state, rows, step)
        loss, params, opt_state = dosa.value_and_step(
            self._loss,
            self.tx,
            max_norm=self.options.max_norm or None,
            microbatches=self.microbatches,
            batch_argnums=1,
            weigh=llama.Rows.label_count,
        )(*state, rows)
        norm = dosa.metrics(opt_state)["unclipped_norm"] if self.options.max_norm else None
        return State(params, opt_state), Figures(loss, norm)

    def _ordinary_step(self, state: State, rows: llama.Rows, step: int) -> tuple[State, Figures]:
        loss, grads = jax.value_and_grad(self._loss)(state.params, rows)
        norm = optax.tree.norm(optax.tree.cast(grads, jnp.float32))
        # The baselines clip by themselves. DOSA's state must be the same for both steps.
        if self.options.optimizer == "dosa" and self.options.max_norm:
            scale = jnp.minimum(self.options.max_norm / norm, 1)
            grads = jax.tree.map(lambda x: (scale * x).astype(x.dtype), grads)
        updates, opt_state = self.tx.update(grads, state.opt_state, state.params)
        key = jax.random.fold_in(jax.random.key(self.options.seed), step)
        params = dosa.apply_updates(state.params, updates, key)
        return State(params, opt_state), Figures(loss, norm)

    @functools.cached_property
    def step(self) -> jax.stages.Compiled:
        """`(state, rows, step) -> (state, figures)`, which consumes `state`."""
        like = jax.ShapeDtypeStruct(self.batch_shape, jnp.int32, sharding=self._rows)
        shardings = self.shardings, jax.NamedSharding(self.mesh, jax.P())
        step = jax.jit(self._advance, donate_argnums=0, out_shardings=shardings)
        with jax.sharding.use_abstract_mesh(self.mesh.abstract_mesh):
            lowered = step.lower(self.shapes, llama.Rows._make([like] * 3), 1)
        # On a full card that pass wins a few megabytes, and warns of a step that fits.
        is_gpu = self.mesh.devices[0].platform == "gpu"
        return lowered.compile({"xla_disable_hlo_passes": "rematerialization"} if is_gpu else None)

    @functools.cached_property
    def evaluate(self) -> jax.stages.Wrapped:
        """`(params, rows) -> loss`, for as many rows as a microbatch has."""
        return jax.jit(dosa.unpacking(self._loss), in_shardings=(self.shardings.params, self._rows))


@jax.jit
def is_finite(params: llama.Params) -> jax.Array:
    floats = [x for x in jax.tree.leaves(params) if jnp.issubdtype(x.dtype, jnp.floating)]
    return jnp.stack([jnp.isfinite(x).all() for x in floats]).all()
