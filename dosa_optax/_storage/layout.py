"""The static description of a model that all four stages share."""

import collections
import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec

from dosa_optax._checks import require_options
from dosa_optax._maths.anchors import Matrix
from dosa_optax._maths.words import QUARTERS
from dosa_optax._options import MOMENTUM_SIZES, Mask, Pins, Sharding
from dosa_optax._storage.tiling import Tiling
from dosa_optax._storage.trees import Leaf, named_leaves, per_leaf, resolve_mask

# One entry of a partition spec: the mesh axes that shard one tensor axis.
Axes = tuple[str, ...]

# Saved states depend on these four numbers.
_SMALL_TENSOR = 1024
_BLOCKS_PER_MODEL = 64
_SMALLEST_PAGE = 32
_LARGEST_PAGE = 2**16


@dataclasses.dataclass(frozen=True)
class Tensor:
    """One parameter.

    Attributes:
      why_exact: the reason it has dense AdamW state, or None if it is compressed.
      pins: the names of the `Pins` fields that select it.
    """

    index: int
    name: str
    matrix: Matrix
    spec: tuple[Axes, ...]
    why_exact: str | None
    pins: tuple[str, ...]
    tiling: Tiling

    @property
    def shape(self) -> tuple[int, ...]:
        return self.matrix.shape

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def one_block(self, block: jax.Array) -> Callable[[jax.Array], jax.Array]:
        return lambda x: self.tiling.one_block(x, block, self.matrix.columns)


@dataclasses.dataclass(frozen=True)
class Layout:
    """All tensors, and the shape of a page: `page_words` words in each stripe."""

    tensors: tuple[Tensor, ...]
    stripe_axes: tuple[Axes, ...]
    stripes: tuple[int, ...]
    page_words: int

    @property
    def parameters(self) -> int:
        return sum(tensor.size for tensor in self.tensors)

    @property
    def page_bytes(self) -> int:
        return 4 * self.page_words * math.prod(self.stripes)

    @property
    def exact(self) -> list[Tensor]:
        return [tensor for tensor in self.tensors if tensor.why_exact and tensor.size]

    @property
    def compressed(self) -> list[Tensor]:
        return [tensor for tensor in self.tensors if not tensor.why_exact]

    @property
    def upgradable(self) -> list[Tensor]:
        """The compressed tensors that may have sketches and pages."""
        return [tensor for tensor in self.compressed if "floor" not in tensor.pins]

    def identity(self) -> list[Any]:
        """What stored numbers depend on, for the fingerprint. Mesh axis names are not part."""
        return [
            [t.name, t.matrix, bool(t.why_exact), t.tiling.sharded_axes, t.tiling.span]
            for t in self.tensors
        ] + [self.stripes, self.page_words]

    def gradient_leaves(self, grads: Any) -> list[jax.Array]:
        """The leaves of `grads`, checked against the parameters that made this layout."""
        leaves = named_leaves(grads)
        found, expected = [leaf.name for leaf in leaves], [t.name for t in self.tensors]
        if found != expected:
            missing = [name for name in expected if name not in found]
            extra = [name for name in found if name not in expected]
            raise ValueError(
                f"The gradient tree does not match the optimizer state: it lacks {missing} and "
                f"adds {extra}. Call `init` on parameters with the gradients' structure and order."
            )
        for leaf, tensor in zip(leaves, self.tensors, strict=True):
            if _checked_shape(leaf, "gradient") != tensor.shape:
                raise ValueError(
                    f"The gradient of {leaf.name!r} has shape {jnp.shape(leaf.value)}, but the "
                    f"optimizer state was made for {tensor.shape}. Call `init` on these parameters."
                )
        return [jnp.asarray(leaf.value) for leaf in leaves]


@dataclasses.dataclass(frozen=True)
class Hints:
    """What the user says about the tensors. Every stage of one optimizer needs the same."""

    stacked: Mask = None
    pins: Pins | None = None
    sharding: Sharding | None = None

    def __post_init__(self) -> None:
        require_options("pins", self.pins, Pins)
        require_options("sharding", self.sharding, Sharding)

    def layout(self, params: Any) -> Layout:
        leaves = named_leaves(params)
        shapes = [_checked_shape(leaf, "parameter") for leaf in leaves]
        stacked = resolve_mask("stacked", self.stacked, params)
        pins = _resolve_pins(self.pins or Pins(), params)
        specs = _resolve_specs(self.sharding, params, shapes)
        stripe_axes = _disjoint_axes(specs)
        stripes = tuple(_stripe_count(self.sharding or Sharding(), axes) for axes in stripe_axes)
        matrices = [Matrix.squarest(s, stacked[k] and len(s) > 0) for k, s in enumerate(shapes)]
        page_words = _page_words(sum(map(math.prod, shapes)), math.prod(stripes))
        if not stripes:
            page_words = _fit_to_rows(page_words, matrices)

        tensors = []
        for index, (leaf, matrix, spec) in enumerate(zip(leaves, matrices, specs, strict=True)):
            sharded = tuple(spec.index(axes) if axes in spec else None for axes in stripe_axes)
            # A block cannot stay inside one layer when the layers themselves are sharded.
            slices = 1 if 0 in sharded else matrix.slices
            span = page_words if stripes else _row_aligned_span(matrix, page_words)
            tiling = Tiling(matrix.shape, stripes, sharded, slices, span)
            why_exact = _why_exact(matrix, pins[index])
            tensors.append(Tensor(index, leaf.name, matrix, spec, why_exact, pins[index], tiling))
        return Layout(tuple(tensors), stripe_axes, stripes, page_words)


def _checked_shape(leaf: Leaf, role: str) -> tuple[int, ...]:
    dtype = leaf.value.dtype if hasattr(leaf.value, "dtype") else jnp.result_type(leaf.value)
    if not jnp.issubdtype(dtype, jnp.floating):
        remedy = (
            "Store its real and imaginary parts apart, or wrap the optimizer in "
            "optax.contrib.split_real_and_imaginary."
            if jnp.issubdtype(dtype, jnp.complexfloating)
            else "Cast it, or freeze it with optax.partition and optax.set_to_zero."
        )
        raise TypeError(
            f"DOSA needs real floating-point values, but the {role} {leaf.name!r} is {dtype}. "
            + remedy
        )
    return tuple(int(size) for size in getattr(leaf.value, "shape", ()))


def _why_exact(matrix: Matrix, pins: tuple[str, ...]) -> str | None:
    if matrix.slices * matrix.rows * matrix.columns == 0:
        return "empty"
    if min(matrix.rows, matrix.columns) == 1:
        return "vector"
    if matrix.rows * matrix.columns <= _SMALL_TENSOR:
        return "small"
    return "pinned" if "exact" in pins else None


def _page_words(parameters: int, stripes: int) -> int:
    """Small enough to divide a budget finely, large enough that a block is real work."""
    words = min(parameters // (_BLOCKS_PER_MODEL * QUARTERS), _LARGEST_PAGE)
    words = max(words, _SMALL_TENSOR // QUARTERS) // stripes
    return max(2 ** (max(words, 1).bit_length() - 1), _SMALLEST_PAGE)


def _fit_to_rows(page_words: int, matrices: list[Matrix]) -> int:
    """Shrinks a page to a multiple of the row lengths that cover the most parameters."""
    weights: collections.Counter[int] = collections.Counter()
    for matrix in matrices:
        if not _why_exact(matrix, pins=()):
            weights[matrix.columns] += math.prod(matrix.shape)
    common = 1
    for columns, _ in sorted(weights.items(), key=lambda item: (-item[1], item[0])):
        if math.lcm(common, columns) <= page_words:
            common = math.lcm(common, columns)
    return page_words // common * common


def _row_aligned_span(matrix: Matrix, page_words: int) -> int:
    """Whole rows per page if that wastes little: XLA then reads pages in vectorised runs."""
    span = page_words // matrix.columns * matrix.columns if matrix.columns else 0
    return span if 8 * span >= 7 * page_words else page_words


def _resolve_pins(pins: Pins, params: Any) -> list[tuple[str, ...]]:
    masks = {
        field.name: resolve_mask(f"pins.{field.name}", getattr(pins, field.name), params)
        for field in dataclasses.fields(pins)
    }
    resolved = []
    for index, leaf in enumerate(named_leaves(params)):
        chosen = tuple(name for name, mask in masks.items() if mask[index])
        v_with_momentum = len(chosen) == 2 and chosen[0] == "v" and chosen[1] in MOMENTUM_SIZES
        if len(chosen) > 1 and not v_with_momentum:
            raise ValueError(
                f"`pins` holds {leaf.name!r} at {' and '.join(chosen)} at once. Keep one, or "
                "`v` and one momentum format."
            )
        resolved.append(chosen)
    return resolved


def _resolve_specs(
    sharding: Sharding | None, params: Any, shapes: list[tuple[int, ...]]
) -> list[tuple[Axes, ...]]:
    leaves = named_leaves(params)
    explicit = sharding is not None and sharding.specs is not None
    if sharding is not None and explicit:
        given = per_leaf("sharding.specs", sharding.specs, params)
    else:
        given = [leaf.partitioning for leaf in leaves]
    specs = []
    for leaf, shape, spec in zip(leaves, shapes, given, strict=True):
        spec = spec.spec if isinstance(spec, NamedSharding) else spec
        valid = spec is None or (isinstance(spec, PartitionSpec) and len(spec) <= len(shape))
        if explicit and not valid:
            raise ValueError(
                f"`sharding.specs` must give {leaf.name!r}, of shape {shape}, a PartitionSpec "
                f"or NamedSharding of at most that rank; got {spec!r}."
            )
        entries = [(e,) if isinstance(e, str) else tuple(e or ()) for e in spec or ()]
        specs.append(tuple(entries[: len(shape)]))
    # Metadata with many names is logical, not a mesh; a stripe axis for each would be absurd.
    if not explicit and len(_disjoint_axes(specs)) > 2:
        return [()] * len(leaves)
    return specs


def _disjoint_axes(specs: list[tuple[Axes, ...]]) -> tuple[Axes, ...]:
    """The spec entries in order of appearance, less any that reuse a mesh axis."""
    chosen: list[Axes] = []
    for axes in (axes for spec in specs for axes in spec if axes):
        if not any(set(axes) & set(earlier) for earlier in chosen):
            chosen.append(axes)
    return tuple(chosen)


def _stripe_count(sharding: Sharding, axes: Axes) -> int:
    if not isinstance(sharding.stripes, Mapping):
        return int(sharding.stripes)
    if missing := [axis for axis in axes if axis not in sharding.stripes]:
        raise ValueError(f"`Sharding.stripes` has no count for the mesh axis {missing[0]!r}.")
    return math.prod(int(sharding.stripes[axis]) for axis in axes)
