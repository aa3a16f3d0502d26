"""Whether a training step fits a device, from shapes and a compiler alone (our extension)."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, get_args

import jax
import optax

from dosa_optax._backward import accelerators, buffers, tracing
from dosa_optax._backward.buffers import Buffer
from dosa_optax._backward.explanation import Explanation, Row
from dosa_optax._backward.microbatches import Weigh
from dosa_optax._backward.schedule import FROZEN, UNSCANNED, Placement
from dosa_optax._backward.stacks import find_stacked
from dosa_optax._backward.step import Step, run, value_and_step
from dosa_optax._backward.tracing import LossFn, Tree
from dosa_optax._core import checks
from dosa_optax._core.sizes import ADAMW_BYTES, format_bytes, format_table, parse_size
from dosa_optax._optimizer.alias import dosa
from dosa_optax._weights.trees import unpacked_shapes

# Any rate will do, since nothing runs.
_RATE = 1e-3
_MOST_COMPILES = 3
_FLOOR: dict[str, Any] = {"budget": 0.0, "momentum": None, "pins": None}


class Peak(NamedTuple):
    """A step's peak, in bytes. Its `total` is their sum.

    Attributes:
      weights: the parameters, and the arrays that the loss closes over.
      state: the optimizer's.
      gradients: those that exist at the peak, as their shapes suggest.
      activations: the rest of the temporaries, which the compiler gives as one figure.
    """

    weights: int
    state: int
    gradients: int
    activations: int

    @property
    def total(self) -> int:
        return sum(self)


@dataclasses.dataclass(frozen=True, repr=False)
class Peaks:
    """What `peak_memory` returns. Print it for a table.

    Reading `adamw` or `largest_budget` compiles more, and adds to the table.

    Attributes:
      dosa: with `value_and_step`.
      host: the bytes of the host's memory that hold offloaded layer inputs.
      buffers: the arrays that could shrink, largest first, each with a `name`, `nbytes` and
        `remedy`.
    """

    device: str
    dosa: Peak
    memory: int | None
    host: int
    buffers: tuple[Buffer, ...]
    _compile_adamw: Callable[[], Peak] = dataclasses.field(compare=False)
    _search: Callable[[], str | None] = dataclasses.field(compare=False)

    @property
    def fits(self) -> bool | None:
        """None if no memory is known."""
        return None if self.memory is None else self.dosa.total <= self.memory

    @functools.cached_property
    def adamw(self) -> Peak:
        """With `optax.adamw` and the ordinary step, on the whole batch and unpacked weights."""
        return self._compile_adamw()

    @functools.cached_property
    def largest_budget(self) -> str | None:
        """The largest `budget` seen to fit `memory`. None if none does, or no memory was named."""
        return self._search()

    def __repr__(self) -> str:
        peaks = {"this step": self.dosa} | ({"AdamW": self.adamw} if "adamw" in vars(self) else {})
        rows = [
            [name, *(format_bytes(getattr(peak, name)) for peak in peaks.values())]
            for name in (*Peak._fields, "total")
        ]
        lines = [format_table([f"one {self.device}", *peaks], rows)]
        if self.host:
            lines.append(f"The host keeps {format_bytes(self.host)} of layer inputs.")
        if self.memory is None:
            return "\n".join(lines)
        memory, gap = format_bytes(self.memory), format_bytes(abs(self.memory - self.dosa.total))
        if self.fits:
            lines.append(f"It fits {memory}, with {gap} to spare.")
        else:
            lines.append(f"It needs {gap} more than {memory}. The largest arrays that can shrink:")
            lines += [f"  {x.name}, {format_bytes(x.nbytes)}. {x.remedy}" for x in self.buffers]
        if "largest_budget" in vars(self):
            budget = f"budget={self.largest_budget!r}" if self.largest_budget else "No budget"
            lines.append(f"{budget} fits {memory}.")
        return "\n".join(lines)


def peak_memory(
    loss_fn: LossFn,
    params: optax.Params,
    *args: Tree,
    tx: optax.GradientTransformation | None = None,
    memory: str | None = None,
    accelerator: accelerators.Target | None = None,
    has_aux: bool = False,
    max_norm: float | None = None,
    microbatches: int = 1,
    batch_argnums: int | Sequence[int] = (),
    weigh: Weigh | None = None,
    offload: bool | None = None,
    **options: Any,
) -> Peaks:
    """The compiled peak of a whole `value_and_step` on one device.

    It compiles once and allocates nothing. The device's runtime and the data in transit need room
    of their own.

    Args:
      loss_fn: as for `value_and_step`, like `has_aux`, `max_norm`, `microbatches`,
        `batch_argnums`, `weigh` and `offload`.
      params: the parameters, or `jax.ShapeDtypeStruct`s of them, packed or not.
      *args: the loss function's other arguments, likewise.
      tx: your optimizer. None is `dosa(**options)`.
      memory: a size such as `"22GiB"`. If the step does not fit it, the result's text names the
        largest arrays and a remedy for each.
      accelerator: `"h100"`, `"t4"` or `"v5e"`, whose compilers need an extra but no device. None
        is the default device.
      **options: for `dosa`, such as `budget`. `stacked` is read from the loss unless it is given.

    Returns:
      A result to print. Its `dosa` has the `weights`, `state`, `gradients`, `activations` and
      `total` in bytes, `fits` compares that with `memory`, and `buffers` lists the largest arrays.
      Two more attributes compile when they are first read: `adamw`, the peak of AdamW's ordinary
      step, and `largest_budget`, the largest `budget` that fits `memory`.

    Examples:
      >>> import dosa_optax as dosa, jax, jax.numpy as jnp
      >>> weights, x = (jax.ShapeDtypeStruct((n, 256), "float32") for n in (256, 8))
      >>> tx = dosa.dosa(1e-3, budget=0.0)
      >>> peaks = dosa.peak_memory(lambda w, x: jnp.sum(x @ w), weights, x, tx=tx, memory="1GiB")
      >>> peaks.dosa.weights, peaks.fits, peaks.dosa.total < peaks.adamw.total
      (262144, True, True)
    """
    checks.require_choice("accelerator", accelerator, (None, *get_args(accelerators.Target)))
    limit = None if memory is None else parse_size("memory", memory)
    if tx is not None and options:
        raise TypeError(
            f"`{next(iter(options))}` is for the optimizer that peak_memory makes when it has no "
            "`tx`. Give it to your own optimizer, or leave `tx` out."
        )
    tracing.require_arrays(params)
    device = (accelerators.devices(accelerator) if accelerator else jax.devices())[0]
    params, args = _shapes((params, args))
    job = _Job(device, params, args, _bytes_closed_over(loss_fn, unpacked_shapes(params), *args))
    if tx is None and "stacked" not in options:
        options["stacked"] = find_stacked(loss_fn, params, *args)

    def step(**changes: Any) -> Step:
        return value_and_step(
            loss_fn,
            dosa(_RATE, **options | changes) if tx is None else tx,
            has_aux=has_aux,
            max_norm=max_norm,
            microbatches=microbatches,
            batch_argnums=batch_argnums,
            weigh=weigh,
            offload=offload,
        )

    def search() -> str | None:
        if tx is not None:
            raise ValueError(
                "`largest_budget` cannot change the budget inside your `tx`. Give peak_memory "
                "DOSA's options in place of `tx`."
            )
        return None if limit is None else job.largest_budget(step, peak, limit)

    peak, host, largest = job.measure(step())
    adamw = functools.partial(job.measure_adamw, loss_fn, has_aux, max_norm)
    return Peaks(accelerator or device.device_kind, peak, limit, host, largest, adamw, search)


class _Job(NamedTuple):
    device: jax.Device
    params: optax.Params
    args: tuple[Tree, ...]
    closed_over: int

    @property
    def weights(self) -> Tree:
        """The parameters as the loss sees them."""
        return unpacked_shapes(self.params)

    def measure(self, step: Step) -> tuple[Peak, int, tuple[Buffer, ...]]:
        state, orders = jax.eval_shape(step.tx.init, self.weights), []

        def noting(params: optax.Params, state: optax.OptState, *args: Tree) -> Tree:
            results, order = run(step, params, state, (args, {}))
            orders.append(order)
            return results

        traced, total = self._compile(noting, state)
        (order,), count = orders, step.microbatches
        rows = Explanation.of(self.weights, order.placements).rows
        peak = self._peak(total, state, _gradient_bytes(rows, order.placements))
        found = [
            *buffers.of_softmaxes(traced),
            *buffers.of_saved(order, count),
            *buffers.of_gradients(rows, count),
            *buffers.of_weights(self.params),
            Buffer("the optimizer's state", peak.state, "Give DOSA a smaller `budget`."),
        ]
        large = sorted((x for x in found if x.nbytes > total / 100), key=lambda x: -x.nbytes)
        return peak, count * sum(x.nbytes for x in order.offloaded), tuple(large)

    def measure_adamw(self, loss_fn: LossFn, has_aux: bool, max_norm: float | None) -> Peak:
        clip = [] if max_norm is None else [optax.clip_by_global_norm(max_norm)]
        adamw = optax.chain(*clip, optax.adamw(_RATE))

        def ordinary(params: optax.Params, state: optax.OptState, *args: Tree) -> Tree:
            value, grads = jax.value_and_grad(loss_fn, has_aux=has_aux)(params, *args)
            updates, state = adamw.update(grads, state, params)
            return value, optax.apply_updates(params, updates), state

        job, state = self._replace(params=self.weights), jax.eval_shape(adamw.init, self.weights)
        return job._peak(job._compile(ordinary, state)[1], state, _nbytes(job.params))

    def largest_budget(self, step: Callable[..., Step], peak: Peak, limit: int) -> str | None:
        """The temporaries depend a little on the budget, so each guess is compiled."""
        most = ADAMW_BYTES * sum(leaf.size for leaf in jax.tree.leaves(self.weights))
        floor = _nbytes(jax.eval_shape(step(**_FLOOR).tx.init, self.params))
        for _ in range(_MOST_COMPILES):
            room = min(limit - (peak.total - peak.state), most)
            size = room if room < 2**27 else room // 2**20 * 2**20
            if size <= floor:
                break
            budget = f"{size}B" if size % 2**20 else f"{size // 2**20}MiB"
            budget = "100%" if room == most else budget
            if (peak := self.measure(step(budget=budget))[0]).total <= limit:
                return budget
        return "0%" if self.measure(step(**_FLOOR))[0].total <= limit else None

    def _compile(
        self, step: Callable[..., Tree], state: optax.OptState
    ) -> tuple[tracing.Closed, int]:
        """The step's jaxpr, and its peak."""
        arrays, rebuild = tracing.arrays_of(self.args)
        donated = jax.tree.leaves((self.params, state))
        traced = jax.make_jaxpr(lambda old, arrays: step(*old, *rebuild(arrays)))(
            (self.params, state), arrays
        )
        # As arguments, the compiler counts them, and has no need of their values.
        constants, call = tracing.opened(traced)
        sharding = accelerators.one_device(self.device)
        shapes = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding),
            (constants, donated, arrays),
        )
        jitted = jax.jit(lambda a, b, c: call(a, b + c), donate_argnums=1, keep_unused=True)
        used: Any = jitted.lower(*shapes).compile().memory_analysis()
        results = used.output_size_in_bytes - used.alias_size_in_bytes
        embedded = _nbytes(tracing.inner_constants(traced))
        return traced, used.argument_size_in_bytes + used.temp_size_in_bytes + results + embedded

    def _peak(self, total: int, state: optax.OptState, gradients: int) -> Peak:
        weights = _nbytes(self.params) + self.closed_over
        rest = max(total - weights - _nbytes(state), 0)
        return Peak(weights, _nbytes(state), min(gradients, rest), max(rest - gradients, 0))


def _gradient_bytes(rows: tuple[Row, ...], placements: list[Placement]) -> int:
    """A layer of each stack that steps early, all of other stacks, and the largest other tensor."""
    single = max((row.nbytes for row in rows if row.why == UNSCANNED), default=0)
    return single + sum(
        row.nbytes // (1 if row.whole else place.layers)
        for row, place in zip(rows, placements, strict=True)
        if row.why not in (UNSCANNED, FROZEN)
    )


def _bytes_closed_over(loss_fn: LossFn, *given: Tree) -> int:
    arrays, rebuild = tracing.arrays_of(given)
    traced = jax.make_jaxpr(lambda arrays: loss_fn(*rebuild(arrays)))(arrays)
    return _nbytes((traced.consts, tracing.inner_constants(traced)))


def _shapes(tree: Tree) -> Tree:
    """The result outlives the call, and must not keep the caller's arrays."""
    arrays, rebuild = tracing.arrays_of(tree)
    return rebuild([jax.ShapeDtypeStruct(x.shape, x.dtype) for x in arrays])


def _nbytes(tree: Tree) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))
