"""Whether a training step fits a device, from shapes and a compiler alone (our extension)."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import optax

from dosa_optax import _accelerators, _checks
from dosa_optax._alias import dosa
from dosa_optax._backward.schedule import FROZEN, UNSCANNED
from dosa_optax._backward.step import value_and_step
from dosa_optax._states import find
from dosa_optax._storage.budget import ADAMW_BYTES, format_bytes, parse_size
from dosa_optax._tables import format_table

# Any rate will do, since nothing runs.
_RATE = 1e-3
_MOST_COMPILES = 3
_FLOOR: dict[str, Any] = {"budget": 0.0, "momentum": None, "pins": None}


class Peak(NamedTuple):
    """In bytes. The compiler gives the sum of the last two, and shapes give the gradients' part."""

    weights: int
    state: int
    gradients: int
    activations: int

    @property
    def total(self) -> int:
        return sum(self)


@dataclasses.dataclass(frozen=True, repr=False)
class Peaks:
    """Print it for a table.

    Attributes:
      dosa: with `value_and_step`.
      adamw: with `optax.adamw` and the ordinary step, on the whole batch.
      largest_budget: the largest `budget` that was seen to fit `memory`. None if not even the
        floor does, or if no memory was named.
    """

    device: str
    dosa: Peak
    adamw: Peak
    memory: int | None
    largest_budget: str | None

    def __repr__(self) -> str:
        rows = [
            [name, *(format_bytes(getattr(peak, name)) for peak in (self.dosa, self.adamw))]
            for name in (*Peak._fields, "total")
        ]
        lines = [format_table([f"one {self.device}", "DOSA", "AdamW"], rows)]
        if self.memory is not None and self.largest_budget is None:
            lines.append(
                f"No budget fits {format_bytes(self.memory)}. Try 16-bit weights, `jax.checkpoint` "
                "around each layer, or a smaller batch."
            )
        elif self.memory is not None:
            lines.append(f"budget={self.largest_budget!r} fits {format_bytes(self.memory)}.")
        return "\n".join(lines)


def peak_memory(
    loss_fn: Callable[..., Any],
    params: Any,
    *args: Any,
    memory: str | None = None,
    accelerator: _accelerators.Target | None = None,
    has_aux: bool = False,
    max_norm: float | None = None,
    microbatches: int = 1,
    weigh: Callable[..., Any] | None = None,
    **options: Any,
) -> Peaks:
    """The compiled peak of a whole training step on one device, beside AdamW's.

    It allocates nothing. The device's runtime and the data in transit need room of their own.

    Args:
      loss_fn: as for `value_and_step`, like `has_aux`, `max_norm`, `microbatches` and `weigh`.
      params: the parameters, or `jax.ShapeDtypeStruct`s of them.
      *args: the loss function's other arguments, likewise.
      memory: a size such as `"24GiB"`, for which to find the largest budget.
      accelerator: `"h100"` or `"v5e"`, whose compilers need an extra but no device. None is the
        default device.
      **options: for `dosa`, such as `budget` and `stacked`.

    Examples:
      >>> import dosa_optax as dosa, jax, jax.numpy as jnp
      >>> weights, x = (jax.ShapeDtypeStruct((n, 256), "float32") for n in (256, 8))
      >>> peaks = dosa.peak_memory(lambda w, x: jnp.sum(x @ w), weights, x, budget=0.0)
      >>> peaks.dosa.weights, peaks.dosa.total < peaks.adamw.total
      (262144, True)
    """
    _checks.require_choice("accelerator", accelerator, (None, "h100", "v5e"))
    limit = None if memory is None else parse_size("memory", memory)
    device = (_accelerators.devices(accelerator) if accelerator else jax.devices())[0]
    compiled = functools.partial(_peak, jax.sharding.SingleDeviceSharding(device), params, args)

    def with_dosa(**changes: Any) -> Peak:
        tx = dosa(_RATE, **options | changes)
        step = value_and_step(
            loss_fn, tx, has_aux=has_aux, max_norm=max_norm, microbatches=microbatches, weigh=weigh
        )
        state = jax.eval_shape(tx.init, params)
        rows = step.explain(params, state, *args).rows
        return compiled(step, state, _gradient_bytes(rows, state))

    clip = [] if max_norm is None else [optax.clip_by_global_norm(max_norm)]
    adamw = optax.chain(*clip, optax.adamw(_RATE))

    def ordinary(params: Any, state: Any, *args: Any) -> tuple[Any, ...]:
        value, grads = jax.value_and_grad(loss_fn, has_aux=has_aux)(params, *args)
        updates, state = adamw.update(grads, state, params)
        return value, optax.apply_updates(params, updates), state

    ours, largest = with_dosa(), None
    if limit is not None:
        parameters = sum(leaf.size for leaf in jax.tree.leaves(params))
        floor = _nbytes(jax.eval_shape(dosa(_RATE, **options | _FLOOR).init, params))
        largest = _largest_budget(with_dosa, ours, limit, floor, parameters)
    theirs = compiled(ordinary, jax.eval_shape(adamw.init, params), _nbytes(params))
    return Peaks(accelerator or device.device_kind, ours, theirs, limit, largest)


def _peak(sharding: Any, params: Any, args: Any, step: Any, state: Any, gradients: int) -> Peak:
    def placed(x: Any) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)

    leaves, treedef = jax.tree.flatten(args)
    arrays = {k: leaf for k, leaf in enumerate(leaves) if hasattr(leaf, "shape")}

    def call(params: Any, state: Any, arrays: dict[int, Any]) -> Any:
        return step(
            params, state, *jax.tree.unflatten(treedef, map(arrays.get, range(len(leaves)), leaves))
        )

    lowered = jax.jit(call, donate_argnums=(0, 1)).lower(
        *jax.tree.map(placed, (params, state, arrays))
    )
    used: Any = lowered.compile().memory_analysis()
    results = used.output_size_in_bytes - used.alias_size_in_bytes
    total = used.argument_size_in_bytes + used.temp_size_in_bytes + results
    rest = max(total - _nbytes((params, state)), 0)
    return Peak(_nbytes(params), _nbytes(state), min(gradients, rest), max(rest - gradients, 0))


def _gradient_bytes(rows: Any, state: Any) -> int:
    """A layer of each stack that steps early, all of other stacks, and the largest other tensor."""
    tensors = find(state)[0].anchor.blueprint.layout.tensors
    single = max((row.nbytes for row in rows if row.why == UNSCANNED), default=0)
    return single + sum(
        row.nbytes // (tensor.matrix.layers if row.by_layer else 1)
        for row, tensor in zip(rows, tensors, strict=True)
        if row.why not in (UNSCANNED, FROZEN)
    )


def _largest_budget(
    with_dosa: Callable[..., Peak], peak: Peak, limit: int, floor: int, parameters: int
) -> str | None:
    """The temporaries depend a little on the budget, so each guess is compiled."""
    for _ in range(_MOST_COMPILES):
        room = min(limit - (peak.total - peak.state), ADAMW_BYTES * parameters)
        size = room if room < 2**27 else room // 2**20 * 2**20
        if size <= floor:
            break
        budget = f"{size}B" if size % 2**20 else f"{size // 2**20}MiB"
        budget = "100%" if room == ADAMW_BYTES * parameters else budget
        if (peak := with_dosa(budget=budget)).total <= limit:
            return budget
    return "0%" if with_dosa(**_FLOOR).total <= limit else None


def _nbytes(tree: Any) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))
