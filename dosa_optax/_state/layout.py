"""The static description of a model that all four stages share."""

import collections
import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp

from dosa_optax._checks import as_options
from dosa_optax._options import KernelAxes, Mask, Pins, Sharding
from dosa_optax._state.axes import read_axes
from dosa_optax._state.specs import (
    Axes,
    Spec,
    moved_first,
    resolve_specs,
    sharded_axes,
    stripe_counts,
)
from dosa_optax._state.striping import Striping
from dosa_optax._state.trees import Leaf, named_leaves, resolve_mask
from dosa_optax._step.formats import FORMATS
from dosa_optax._step.matrix import Matrix
from dosa_optax._step.numerics import as_real

# Saved states depend on these numbers. A page's size is counted in elements of a tile.
_SMALL_TENSOR = 1024
_FEWEST_TILES, _MOST_TILES = 64, 1024
_SMALLEST_PAGE, _USUAL_PAGE = 2**7, 2**18
# Indices are 32-bit, and a side may be padded to whole tiles.
_LONGEST_SIDE = 2**30
UNMARKED = "`stacked` does not mark it"


@dataclasses.dataclass(frozen=True)
class Tensor:
    """One parameter.

    Attributes:
      why_exact: the reason it has dense AdamW state, or None if it is compressed.
      pins: the names of the `Pins` fields that select it.
      leading: the parameter's axes that are moved to the front in `matrix`, `spec` and the state.
      is_complex: every shape here then ends in an axis for the real and the imaginary part.
    """

    index: int
    name: str
    matrix: Matrix
    spec: Spec
    why_exact: str | None
    pins: tuple[str, ...]
    striping: Striping
    leading: tuple[int, ...] = ()
    is_complex: bool = False

    def __setstate__(self, fields: dict[str, Any]) -> None:
        # Released pickles have a single axis.
        axis = fields.pop("layer_axis", 0)
        vars(self).update({"leading": (axis,) * bool(axis)} | fields)

    def layers_first(self, x: jax.Array) -> jax.Array:
        return jnp.moveaxis(x, self.leading, range(len(self.leading))) if self.leading else x

    def in_own_axes(self, x: jax.Array) -> jax.Array:
        return jnp.moveaxis(x, range(len(self.leading)), self.leading) if self.leading else x

    def as_given(self, x: jax.Array) -> jax.Array:
        """An update in the parameter's axes and field."""
        x = self.in_own_axes(x)
        return jax.lax.complex(x[..., 0], x[..., 1]) if self.is_complex else x

    @property
    def why_whole(self) -> str | None:
        """Why it cannot step a layer at a time."""
        return None if self.matrix.stacked else UNMARKED

    @property
    def shape(self) -> tuple[int, ...]:
        return self.matrix.shape

    @property
    def own_shape(self) -> tuple[int, ...]:
        """The parameter's."""
        return self._in_own_order(self.shape)

    @property
    def own_spec(self) -> Spec:
        return self._in_own_order(self.spec + ((),) * (len(self.shape) - len(self.spec)))

    def _in_own_order(self, entries: tuple[Any, ...]) -> tuple[Any, ...]:
        order = moved_first(tuple(range(len(entries))), self.leading)
        return tuple(entries[order.index(axis)] for axis in range(len(entries)))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def pinned_momentum(self) -> str | None:
        return next((pin for pin in self.pins if pin in FORMATS), None)


@dataclasses.dataclass(frozen=True)
class Layout:
    """All tensors, and the shape of a page: `page_length` values in each stripe."""

    tensors: tuple[Tensor, ...]
    stripe_axes: tuple[Axes, ...]
    stripes: tuple[int, ...]
    page_length: int

    @functools.cached_property
    def parameters(self) -> int:
        return sum(tensor.size for tensor in self.tensors)

    @property
    def page_size(self) -> int:
        return self.page_length * math.prod(self.stripes)

    @property
    def filled(self) -> list[Tensor]:
        """Those that have elements."""
        return [tensor for tensor in self.tensors if tensor.size]

    @property
    def exact(self) -> list[Tensor]:
        return [tensor for tensor in self.tensors if tensor.why_exact and tensor.size]

    @property
    def compressed(self) -> list[Tensor]:
        return [tensor for tensor in self.tensors if not tensor.why_exact]

    @property
    def sketchable(self) -> list[Tensor]:
        return [tensor for tensor in self.compressed if "floor" not in tensor.pins]

    @property
    def unpinned(self) -> list[Tensor]:
        """The compressed tensors that may have dense momentum and pages."""
        return [tensor for tensor in self.compressed if not tensor.pins]

    @property
    def pinned_bytes(self) -> int:
        """The moments that `Pins` gives to compressed tensors."""
        bits = {"v": 32} | {name: each.bits for name, each in FORMATS.items()}
        return sum(t.size * bits.get(pin, 0) // 8 for t in self.compressed for pin in t.pins)

    def identity(self) -> list[Any]:
        """What stored numbers depend on, for the fingerprint. Mesh axis names are not part."""
        tensors = [
            [t.name, t.matrix, bool(t.why_exact), t.striping.sharded_axes, *(t.leading or [0])]
            for t in self.tensors
        ]
        return [*tensors, self.stripes, self.page_length]

    def gradient_leaves(self, grads: Any) -> list[jax.Array]:
        """The leaves of `grads` with their layers first, checked against this layout."""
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
            shape = _checked_shape(leaf, "gradient") + (2,) * _is_complex(leaf)
            if (shape, _is_complex(leaf)) != (tensor.own_shape, tensor.is_complex):
                raise ValueError(
                    f"The gradient of {leaf.name!r} has shape {jnp.shape(leaf.value)}, but the "
                    f"optimizer state was made for {tensor.own_shape}. Call `init` on these "
                    "parameters."
                )
        return [t.layers_first(as_real(x.value)) for t, x in zip(self.tensors, leaves, strict=True)]


@dataclasses.dataclass(frozen=True)
class Hints:
    """What the user says about the tensors. Every stage of one optimizer needs the same."""

    stacked: Mask = None
    pins: Pins | None = None
    sharding: Sharding | None = None
    kernel_axes: KernelAxes = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "pins", as_options("pins", self.pins, Pins))
        object.__setattr__(self, "sharding", as_options("sharding", self.sharding, Sharding))

    def layout(self, params: Any) -> Layout:
        leaves = named_leaves(params)
        for leaf in leaves:
            _checked_shape(leaf, "parameter")
        readings = read_axes(self.stacked, self.kernel_axes, params)
        pins, axes = _resolve_pins(self.pins or Pins(), params), [each.leading for each in readings]
        matrices = [
            _within_limits(leaf.name, each._replace(shape=each.shape + (2,) * _is_complex(leaf)))
            for (each, _), leaf in zip(readings, leaves, strict=True)
        ]
        specs, stripe_axes = resolve_specs(self.sharding, params, matrices, axes)
        stripes = stripe_counts(self.sharding or Sharding(), stripe_axes)

        tensors = []
        for index, (leaf, matrix, spec) in enumerate(zip(leaves, matrices, specs, strict=True)):
            sharded = sharded_axes(matrix, spec, stripe_axes)
            # A stripe cannot keep layers apart when the layers themselves are sharded.
            striping = Striping(
                matrix.shape, stripes, sharded, 1 if 0 in sharded else matrix.layers
            )
            why_exact, form = _why_exact(matrix, pins[index]), (axes[index], _is_complex(leaf))
            tensors.append(
                Tensor(index, leaf.name, matrix, spec, why_exact, pins[index], striping, *form)
            )
        page_length = _page_length(sum(t.size for t in tensors), math.prod(stripes))
        return Layout(tuple(tensors), stripe_axes, stripes, _fit_to_rows(page_length, tensors))


def _dtype(leaf: Leaf) -> Any:
    return leaf.value.dtype if hasattr(leaf.value, "dtype") else jnp.result_type(leaf.value)


def _is_complex(leaf: Leaf) -> bool:
    return jnp.issubdtype(_dtype(leaf), jnp.complexfloating)


def _checked_shape(leaf: Leaf, role: str) -> tuple[int, ...]:
    if not jnp.issubdtype(_dtype(leaf), jnp.inexact):
        raise TypeError(
            f"DOSA needs floating-point values, but the {role} {leaf.name!r} is {_dtype(leaf)}. "
            "Cast it, or freeze it with optax.partition and optax.set_to_zero."
        )
    return tuple(int(size) for size in getattr(leaf.value, "shape", ()))


def _within_limits(name: str, matrix: Matrix) -> Matrix:
    if max(matrix.matrices, matrix.rows, matrix.columns) > _LONGEST_SIDE:
        raise ValueError(
            f"`params` has {name!r} of shape {matrix.shape}, and a tensor may have at most "
            f"{_LONGEST_SIDE:,} rows, columns or layers. Split it into several tensors."
        )
    return matrix


def _why_exact(matrix: Matrix, pins: tuple[str, ...]) -> str | None:
    if matrix.matrices * matrix.rows * matrix.columns == 0:
        return "empty"
    if min(matrix.rows, matrix.columns) == 1:
        return "vector"
    if matrix.rows * matrix.columns <= _SMALL_TENSOR:
        return "small"
    return "pinned" if "exact" in pins else None


def _page_length(parameters: int, stripes: int) -> int:
    """Small enough to divide a budget finely, large enough that a tile is real work."""
    size = max(min(parameters // _FEWEST_TILES, _USUAL_PAGE), parameters // _MOST_TILES)
    length = max(max(size, _SMALL_TENSOR) // stripes, _SMALLEST_PAGE)
    return 2 ** (length.bit_length() - 1)


def _fit_to_rows(page_length: int, tensors: list[Tensor]) -> int:
    """Shrinks a page to a multiple of four of the rows that cover the most parameters."""
    weights: collections.Counter[int] = collections.Counter()
    for tensor in tensors:
        matrix, striping = tensor.matrix, tensor.striping
        if not _why_exact(matrix, pins=()):
            shared_by = math.prod(map(striping.cut, matrix.column_axes))
            weights[4 * matrix.columns // shared_by] += tensor.size
    common = 1
    for rows, _ in sorted(weights.items(), key=lambda item: (-item[1], item[0])):
        if math.lcm(common, rows) <= page_length:
            common = math.lcm(common, rows)
    return page_length // common * common


def _resolve_pins(pins: Pins, params: Any) -> list[tuple[str, ...]]:
    masks = {
        field.name: resolve_mask(f"pins.{field.name}", getattr(pins, field.name), params)
        for field in dataclasses.fields(pins)
    }
    resolved = []
    for index, leaf in enumerate(named_leaves(params)):
        chosen = tuple(name for name, mask in masks.items() if mask[index])
        v_with_momentum = len(chosen) == 2 and chosen[0] == "v" and chosen[1] in FORMATS
        if len(chosen) > 1 and not v_with_momentum:
            raise ValueError(
                f"`pins` holds {leaf.name!r} at {' and '.join(chosen)} at once. Keep one, or "
                "`v` and one momentum format."
            )
        resolved.append(chosen)
    return resolved
