"""Measuring tail masses inside the budget, before the sketch widths are fixed."""

import functools
import math
from collections.abc import Iterable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from dosa_optax._core.checks import require_integer
from dosa_optax._core.numerics import mix, ratio, saturate
from dosa_optax._core.sizes import Budget, spell_bytes
from dosa_optax._core.trees import Tree
from dosa_optax._layout.tensors import Hints
from dosa_optax._sketch import count_sketch

_SKETCH_WIDTH = 512
_MOST_SPARE = 4


class _Tracker(NamedTuple):
    """The largest entries of a tensor's mean squared gradient, and a sketch of all of it."""

    positions: jax.Array
    values: jax.Array
    sketch: jax.Array


def calibrate(gradients: Iterable[Tree], budget: str | float = "10%", *, width: int = 1024) -> Tree:
    """Each tensor's tail mass `tau(width)` of `v`, for `Sketch(tail_masses=...)`.

    No dense `v` is formed. Each tensor keeps a table of its largest entries and a small sketch,
    and the tail is the norm of what the table leaves in the sketch. An entry that joins the
    table late has lost its history, so the result errs high.

    Args:
      gradients: gradient trees, taken one at a time. A generator keeps only one in memory.
      budget: a limit on the tables and sketches, as in `scale_by_dosa`. Besides them, one
        tensor-sized temporary lives at a time.
      width: the `W` of the tail mass. Appendix F uses 1,024.

    Examples:
      >>> import dosa_optax as dosa, jax.numpy as jnp
      >>> spike = {"w": jnp.zeros((256, 256)).at[0, :8].set(1.0)}
      >>> dosa.calibrate([spike] * 3)
      {'w': 0.0}
    """
    require_integer("width", width, 1)
    allowance, layout, trackers = Budget.parse(budget), None, {}
    for count, grads in enumerate(gradients, start=1):
        if layout is None:
            layout, treedef = Hints().layout(grads), jax.tree.structure(grads)
            sizes = {t.index: t.size for t in layout.compressed if t.size > width}
            trackers = _trackers(sizes, width, allowance.bytes_for(layout.parameters))
        leaves = layout.gradient_leaves(grads)
        trackers = {k: _track(tracker, leaves[k], 1 / count) for k, tracker in trackers.items()}
    if layout is None:
        raise ValueError("`gradients` is empty. Pass at least one gradient tree.")
    tails = [0.0] * len(layout.tensors)
    for index, tracker in trackers.items():
        tails[index] = float(_tail_mass(tracker, layout.tensors[index].size, width))
        if not math.isfinite(tails[index]):
            raise ValueError(f"`gradients` are not finite at {layout.tensors[index].name!r}.")
    return jax.tree.unflatten(treedef, tails)


def _trackers(sizes: dict[int, int], width: int, allowance: int) -> dict[int, _Tracker]:
    if any(size >= 2**31 for size in sizes.values()):
        raise ValueError("`calibrate` takes tensors below 2**31 elements; give explicit `widths`.")
    least = len(sizes) * (8 * width + 4 * _SKETCH_WIDTH)
    if least > allowance:
        raise ValueError(
            f"Calibrating at `width={width}` needs {spell_bytes(least)}, but `budget` is "
            f"{spell_bytes(allowance)}. Lower the width or raise the budget."
        )
    spare = min((allowance - least) // (8 * max(len(sizes), 1)), _MOST_SPARE * width)
    return {
        index: _Tracker(
            jnp.arange(min(width + spare, size), dtype=jnp.int32),
            jnp.zeros(min(width + spare, size), jnp.float32),
            jnp.zeros(min(_SKETCH_WIDTH, size), jnp.float32),
        )
        for index, size in sizes.items()
    }


@functools.partial(jax.jit, donate_argnums=0)
def _track(tracker: _Tracker, grad: jax.Array, weight: float) -> _Tracker:
    square = jnp.square(saturate(grad)).ravel()
    estimate = (weight * square).at[tracker.positions].add((1 - weight) * tracker.values)
    values, positions = jax.lax.top_k(estimate, len(tracker.values))
    sketched = count_sketch.encode(square, _SKETCH_WIDTH, 0)
    return _Tracker(positions, values, mix(tracker.sketch, sketched, weight))


@functools.partial(jax.jit, static_argnums=(1, 2))
def _tail_mass(tracker: _Tracker, size: int, width: int) -> jax.Array:
    unit = tracker.values[0]
    top = jnp.zeros(size, jnp.float32).at[tracker.positions[:width]].set(tracker.values[:width])
    rest = tracker.sketch - count_sketch.encode(top, _SKETCH_WIDTH, 0)
    tail, head = (jnp.sum(ratio(x, unit) ** 2) for x in (rest, tracker.values[:width]))
    # Rounding in the sketch leaves a residue even when the table holds everything.
    return jnp.where(tail < 1e-10 * head, 0.0, ratio(tail, tail + head))
