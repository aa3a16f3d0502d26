"""What the user or Flax says about sharding, and the stripes that follow from it.

The state's layout depends on this alone, never on where the arrays happen to lie, so that a
template from `jax.eval_shape` fits a checkpoint from any devices.
"""

import dataclasses
import math
from collections.abc import Mapping, Sequence

from jax.sharding import NamedSharding, PartitionSpec

from dosa_optax._core.checks import require_integer
from dosa_optax._core.numerics import Shape
from dosa_optax._core.trees import Tree, named_leaves, per_leaf

# The mesh axes, or Flax's logical axis, that shard one axis of an array.
MeshAxes = tuple[str, ...]
Spec = tuple[MeshAxes, ...]

_MOST_INFERRED_AXES = 2
_MOST_STRIPES = 2**16


@dataclasses.dataclass(frozen=True)
class Sharding:
    """How the parameters are partitioned, so that the state can be too (our extension).

    Attributes:
      specs: a `PartitionSpec` or `NamedSharding` per parameter, as a tree, a prefix or a function
        of the parameters. None reads Flax's partitioning metadata.
      stripes: the number of parts that a pool or a sketch is cut into along each mesh axis, or a
        mapping from axis name to that number. The axis's size must divide it.
    """

    specs: Tree = None
    stripes: int | Mapping[str, int] = dataclasses.field(default=8, kw_only=True)

    def __post_init__(self) -> None:
        counts = self.stripes.values() if isinstance(self.stripes, Mapping) else [self.stripes]
        for count in counts:
            require_integer("Sharding.stripes", count, 1, _MOST_STRIPES)

    def read_specs(self, params: Tree, shapes: list[Shape]) -> list[Spec]:
        """Each parameter's, with an entry for every axis of its shape."""
        leaves = named_leaves(params)
        given = [leaf.partitioning for leaf in leaves]
        if self.specs is not None:
            given = per_leaf("sharding.specs", self.specs, params)
            for leaf, shape, spec in zip(leaves, shapes, given, strict=True):
                known = isinstance(spec, PartitionSpec | NamedSharding | None)
                if not known or len(as_spec(spec)) > len(shape):
                    raise ValueError(
                        f"`sharding.specs` must give {leaf.name!r}, of shape {shape}, a "
                        f"PartitionSpec or NamedSharding of at most that rank; got {spec!r}."
                    )
        return [padded(as_spec(x), len(shape)) for x, shape in zip(given, shapes, strict=True)]

    def stripe_axes(self, specs: list[Spec], shapes: list[Shape]) -> tuple[MeshAxes, ...]:
        """The axes that the pool and the sketches are striped along."""
        every = disjoint_axes(specs)
        if self.specs is not None or len(every) <= _MOST_INFERRED_AXES:
            return every
        # So many names are logical ones. The largest tensor's are sure to be distinct mesh axes.
        named = [pair for pair in zip(specs, shapes, strict=True) if any(pair[0])]
        spec, shape = max(named, key=lambda pair: math.prod(pair[1]))
        longest = sorted(range(len(spec)), key=lambda axis: -shape[axis])
        return disjoint_axes([tuple(spec[axis] for axis in longest)])[:_MOST_INFERRED_AXES]

    def stripe_counts(self, stripe_axes: tuple[MeshAxes, ...]) -> tuple[int, ...]:
        stripes = self.stripes
        if not isinstance(stripes, Mapping):
            return (int(stripes),) * len(stripe_axes)
        if missing := [axis for axes in stripe_axes for axis in axes if axis not in stripes]:
            raise ValueError(f"`Sharding.stripes` has no count for the mesh axis {missing[0]!r}.")
        return tuple(math.prod(int(stripes[axis]) for axis in axes) for axes in stripe_axes)


def as_spec(partitioning: PartitionSpec | NamedSharding | Sequence[object] | None) -> Spec:
    """A `PartitionSpec`, a `NamedSharding` or a tuple of names, with every entry a tuple."""

    def names(entry: object) -> MeshAxes:
        if isinstance(entry, tuple | list):
            return tuple(entry)
        return (entry,) if isinstance(entry, str) else ()

    entries = partitioning.spec if isinstance(partitioning, NamedSharding) else partitioning
    return tuple(map(names, entries or ()))


def padded(spec: Spec, rank: int) -> Spec:
    return (spec + ((),) * rank)[:rank]


def disjoint_axes(specs: list[Spec]) -> tuple[MeshAxes, ...]:
    """The spec entries in order of appearance, less any that reuse a mesh axis."""
    chosen: list[MeshAxes] = []
    for axes in (axes for spec in specs for axes in spec if axes):
        if not any(set(axes) & set(earlier) for earlier in chosen):
            chosen.append(axes)
    return tuple(chosen)


def striped_axes(
    spec: Spec, stripe_axes: tuple[MeshAxes, ...], first: int
) -> tuple[int | None, ...]:
    """For each of `stripe_axes`, the tensor axis that its stripes follow.

    An axis from `first` on that is sharded under another name takes stripes that are left over.
    """
    others = (a for a in range(first, len(spec)) if spec[a] and spec[a] not in stripe_axes)
    return tuple(spec.index(axes) if axes in spec else next(others, None) for axes in stripe_axes)
