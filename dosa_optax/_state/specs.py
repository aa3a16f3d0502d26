"""What the user or Flax says about sharding, and the stripes that follow from it.

The state's layout depends on this alone, never on where the arrays happen to lie, so that a
template from `jax.eval_shape` fits a checkpoint from any devices.
"""

import math
from collections.abc import Mapping
from typing import Any

from jax.sharding import NamedSharding, PartitionSpec

from dosa_optax._options import Sharding
from dosa_optax._state.trees import named_leaves, per_leaf
from dosa_optax._step.matrix import Matrix

# The mesh axes, or Flax's logical axis, that shard one axis of an array.
Axes = tuple[str, ...]
Spec = tuple[Axes, ...]

_MOST_INFERRED_AXES = 2


def as_spec(partitioning: Any) -> Spec:
    """A `PartitionSpec`, a `NamedSharding` or a tuple of names, with every entry a tuple."""
    entries = partitioning.spec if isinstance(partitioning, NamedSharding) else partitioning
    return tuple(
        (entry,)
        if isinstance(entry, str)
        else tuple(entry)
        if isinstance(entry, tuple | list)
        else ()
        for entry in entries or ()
    )


def moved_first(entries: tuple[Any, ...], axes: tuple[int, ...]) -> tuple[Any, ...]:
    """A shape or a spec with some axes moved to the front. A spec may end before them."""
    first = (entries[axis] if axis < len(entries) else () for axis in axes)
    return (*first, *(entry for axis, entry in enumerate(entries) if axis not in axes))


def resolve_specs(
    sharding: Sharding | None, params: Any, matrices: list[Matrix], leading: list[tuple[int, ...]]
) -> tuple[list[Spec], tuple[Axes, ...]]:
    """Each parameter's spec, and the axes that the pool and the sketches are striped along."""
    leaves = named_leaves(params)
    if sharding is None or sharding.specs is None:
        specs = [
            as_spec(x.partitioning)[: len(m.shape)] for x, m in zip(leaves, matrices, strict=True)
        ]
        specs = list(map(moved_first, specs, leading))
        return specs, _inferred_axes(specs, matrices)
    given = per_leaf("sharding.specs", sharding.specs, params)
    for leaf, matrix, spec in zip(leaves, matrices, given, strict=True):
        known = isinstance(spec, PartitionSpec | NamedSharding | None)
        if not known or len(as_spec(spec)) > len(matrix.shape):
            raise ValueError(
                f"`sharding.specs` must give {leaf.name!r}, of shape {matrix.shape}, a "
                f"PartitionSpec or NamedSharding of at most that rank; got {spec!r}."
            )
    specs = list(map(moved_first, map(as_spec, given), leading))
    return specs, disjoint_axes(specs)


def stripe_counts(sharding: Sharding, stripe_axes: tuple[Axes, ...]) -> tuple[int, ...]:
    if not isinstance(sharding.stripes, Mapping):
        return (int(sharding.stripes),) * len(stripe_axes)
    if missing := [axis for axes in stripe_axes for axis in axes if axis not in sharding.stripes]:
        raise ValueError(f"`Sharding.stripes` has no count for the mesh axis {missing[0]!r}.")
    return tuple(math.prod(int(sharding.stripes[axis]) for axis in axes) for axes in stripe_axes)


def sharded_axes(
    matrix: Matrix, spec: Spec, stripe_axes: tuple[Axes, ...]
) -> tuple[int | None, ...]:
    """For each of `stripe_axes`, the tensor axis that its stripes follow.

    An axis that is sharded under another name takes stripes that are left over.
    """
    others = (a for a in matrix.axes if a < len(spec) and spec[a] and spec[a] not in stripe_axes)
    return tuple(spec.index(axes) if axes in spec else next(others, None) for axes in stripe_axes)


def _inferred_axes(specs: list[Spec], matrices: list[Matrix]) -> tuple[Axes, ...]:
    if len(every := disjoint_axes(specs)) <= _MOST_INFERRED_AXES:
        return every
    # So many names are logical ones. The largest tensor's are sure to map to distinct mesh axes.
    named = [pair for pair in zip(specs, matrices, strict=True) if any(pair[0])]
    spec, matrix = max(named, key=lambda pair: math.prod(pair[1].shape))
    longest = sorted(range(len(spec)), key=lambda axis: -matrix.shape[axis])
    return disjoint_axes([tuple(spec[axis] for axis in longest)])[:_MOST_INFERRED_AXES]


def disjoint_axes(specs: list[Spec]) -> tuple[Axes, ...]:
    """The spec entries in order of appearance, less any that reuse a mesh axis."""
    chosen: list[Axes] = []
    for axes in (axes for spec in specs for axes in spec if axes):
        if not any(set(axes) & set(earlier) for earlier in chosen):
            chosen.append(axes)
    return tuple(chosen)
