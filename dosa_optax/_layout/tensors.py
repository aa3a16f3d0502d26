"""The static description of a model that all four stages share."""

import dataclasses
import functools
import hashlib
import itertools
import json
import math
from typing import TypeVar

import jax
import jax.numpy as jnp

from dosa_optax._core.checks import as_options
from dosa_optax._core.numerics import Shape, as_real
from dosa_optax._core.trees import Leaf, Mask, Tree, named_leaves, resolve_mask
from dosa_optax._layout.matrix import SMALL, KernelAxes, Marks, Matrix, read_marks, read_sides
from dosa_optax._layout.sharding import MeshAxes, Sharding, Spec, striped_axes
from dosa_optax._layout.striping import Striping

T = TypeVar("T")

UNMARKED = "`stacked` does not mark it"
MOMENTUM_PINS = "int8", "bfloat16", "float32"
# Indices are 32-bit, and a side may be padded to whole tiles.
_LONGEST_SIDE = 2**30


@dataclasses.dataclass(frozen=True, kw_only=True)
class Pins:
    """Tensors whose state you fix yourself (our extension).

    Each field is a mask. A tensor may have `v` and one momentum format; any other overlap is an
    error. Pinned tensors get nothing more and are never evicted.

    Attributes:
      exact: dense AdamW, 8 bytes a parameter.
      floor: the anchor alone.
      v: an exact second moment, 4 bytes a parameter.
      int8: momentum in int8, with a scale for each row or column.
      bfloat16: momentum in bfloat16.
      float32: momentum in float32.
    """

    exact: Mask = None
    floor: Mask = None
    v: Mask = None
    int8: Mask = None
    bfloat16: Mask = None
    float32: Mask = None


@dataclasses.dataclass(frozen=True)
class Tensor:
    """One parameter.

    Attributes:
      shape: the parameter's, with `layer_axis` moved to the front, as it is in `matrix`, `spec`
        and the state. A complex one's ends in an axis for the real and the imaginary part.
      why_exact: the reason it has dense AdamW state, or None if it is compressed.
      pins: the names of the `Pins` fields that select it.
      marks: as the user gave them, for `migrate`: earlier formats read them in their own way.
    """

    index: int
    name: str
    shape: Shape
    matrix: Matrix
    spec: Spec
    why_exact: str | None
    pins: tuple[str, ...]
    striping: Striping
    layer_axis: int = 0
    is_complex: bool = False
    marks: Marks = dataclasses.field(default=Marks((), None), compare=False, repr=False)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_stack(self) -> bool:
        """Whether the first axis counts layers, each of which can step by itself."""
        return -len(self.shape) in self.matrix.stack_axes(len(self.shape))

    @property
    def own_shape(self) -> Shape:
        """The parameter's."""
        return self.in_own_order(self.shape)

    def in_own_order(self, entries: tuple[T, ...]) -> tuple[T, ...]:
        after = self.layer_axis + 1
        return entries[1:after] + entries[:1] + entries[after:]

    def layers_first(self, x: jax.Array) -> jax.Array:
        return jnp.moveaxis(x, self.layer_axis, 0) if self.layer_axis else x

    def in_own_axes(self, x: jax.Array) -> jax.Array:
        return jnp.moveaxis(x, 0, self.layer_axis) if self.layer_axis else x

    def as_given(self, x: jax.Array) -> jax.Array:
        """An update in the parameter's axes and field."""
        x = self.in_own_axes(x)
        return jax.lax.complex(x[..., 0], x[..., 1]) if self.is_complex else x


@dataclasses.dataclass(frozen=True)
class Layout:
    """All tensors, and the mesh axes along which pools and sketches are cut into `stripes`."""

    tensors: tuple[Tensor, ...]
    stripe_axes: tuple[MeshAxes, ...]
    stripes: tuple[int, ...]

    @functools.cached_property
    def parameters(self) -> int:
        return sum(tensor.size for tensor in self.tensors)

    @property
    def filled(self) -> list[Tensor]:
        """Those that have elements."""
        return [tensor for tensor in self.tensors if tensor.size]

    @property
    def exact(self) -> list[Tensor]:
        return [tensor for tensor in self.filled if tensor.why_exact]

    @property
    def compressed(self) -> list[Tensor]:
        return [tensor for tensor in self.tensors if not tensor.why_exact]

    @property
    def sketchable(self) -> list[Tensor]:
        return [tensor for tensor in self.compressed if "floor" not in tensor.pins]

    @property
    def unpinned(self) -> list[Tensor]:
        """The compressed tensors whose momentum and pages the budget decides."""
        return [tensor for tensor in self.compressed if not tensor.pins]

    @functools.cached_property
    def model(self) -> str:
        """A short hash of the parameters' names and shapes."""
        text = json.dumps([[tensor.name, tensor.own_shape] for tensor in self.tensors])
        return hashlib.sha256(text.encode()).hexdigest()[:8]

    def by_kind(self, entries: list[object]) -> list[object]:
        """An entry for each tensor in few bytes: the distinct ones, then each tensor's number."""
        numbers: dict[str, int] = {}
        chosen = [numbers.setdefault(json.dumps(entry), len(numbers)) for entry in entries]
        return [list(map(json.loads, numbers)), chosen if len(numbers) > 1 else []]

    def gradient_leaves(self, grads: Tree) -> list[jax.Array]:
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
            form = _real_shape(leaf, "gradient"), _is_complex(leaf)
            if form != (tensor.own_shape, tensor.is_complex):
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
    kernel_axes: KernelAxes = None
    pins: Pins | None = None
    sharding: Sharding | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "pins", as_options("pins", self.pins, Pins))
        object.__setattr__(self, "sharding", as_options("sharding", self.sharding, Sharding))

    def layout(self, params: Tree, rest_exact: bool = False) -> Layout:
        """With `rest_exact`, every tensor that has no pin keeps AdamW's state."""
        leaves, sharding = named_leaves(params), self.sharding or Sharding()
        own_shapes = [_real_shape(leaf, "parameter") for leaf in leaves]
        given = read_marks(self.stacked, self.kernel_axes, params)
        marks = list(map(_with_parts, given, leaves))
        sides, pins = read_sides(own_shapes, marks), _resolve_pins(self.pins or Pins(), params)

        axes = [each.stack[0] if each.stack else 0 for each in marks]
        shapes = list(map(moved_first, own_shapes, axes))
        specs = list(map(moved_first, sharding.read_specs(params, own_shapes), axes))
        stripe_axes = sharding.stripe_axes(specs, shapes)
        stripes = sharding.stripe_counts(stripe_axes)

        def tensor(k: int) -> Tensor:
            leaf, shape, order = leaves[k], shapes[k], moved_first(_axes_of(shapes[k]), axes[k])
            rows, columns = (tuple(map(order.index, side)) for side in sides[k])
            matrix = _within_limits(leaf.name, shape, Matrix.of(shape, (rows, columns)))
            marked = any(marks[k]) and 0 not in rows + columns
            striped = striped_axes(specs[k], stripe_axes, first=int(marked))
            # A stripe cannot keep layers apart when the layers themselves are sharded.
            apart = itertools.takewhile(
                lambda a: a not in (*rows, *columns, *striped), _axes_of(shape)
            )
            layers = math.prod(shape[axis] for axis in apart) if marked else 1
            pinned = pins[k] or (("exact",) if rest_exact else ())
            why_exact = _why_exact(shape, matrix, pinned, marked)
            striping = stripes, striped, layers
            state = specs[k], why_exact, pinned, Striping(shape, *striping)
            return Tensor(k, leaf.name, shape, matrix, *state, axes[k], _is_complex(leaf), given[k])

        return Layout(tuple(map(tensor, range(len(leaves)))), stripe_axes, stripes)


def moved_first(entries: tuple[T, ...], axis: int) -> tuple[T, ...]:
    return entries[axis : axis + 1] + entries[:axis] + entries[axis + 1 :]


def _axes_of(shape: Shape) -> tuple[int, ...]:
    return tuple(range(len(shape)))


def _with_parts(marks: Marks, leaf: Leaf) -> Marks:
    """A complex tensor's two parts join the outputs, and a vector of them stays a vector."""
    if not _is_complex(leaf):
        return marks
    parts = jnp.ndim(leaf.value)
    free = tuple(axis for axis in range(parts) if axis not in marks.stack)
    if marks.sides is None and len(free) > 1:
        return marks
    inputs, outputs = marks.sides or ((), free)
    return marks._replace(sides=(inputs, (*outputs, parts)))


def _dtype(leaf: Leaf) -> jnp.dtype:
    return leaf.value.dtype if hasattr(leaf.value, "dtype") else jnp.result_type(leaf.value)


def _is_complex(leaf: Leaf) -> bool:
    return jnp.issubdtype(_dtype(leaf), jnp.complexfloating)


def _real_shape(leaf: Leaf, role: str) -> Shape:
    if not jnp.issubdtype(_dtype(leaf), jnp.inexact):
        raise TypeError(
            f"DOSA needs floating-point values, but the {role} {leaf.name!r} is {_dtype(leaf)}. "
            "Cast it, or freeze it with optax.partition and optax.set_to_zero."
        )
    shape = tuple(int(size) for size in getattr(leaf.value, "shape", ()))
    return (*shape, 2) if _is_complex(leaf) else shape


def _within_limits(name: str, shape: Shape, matrix: Matrix) -> Matrix:
    matrices = math.prod(shape[axis] for axis in matrix.stack_axes(len(shape)))
    if max(matrices, matrix.rows, matrix.columns) > _LONGEST_SIDE:
        raise ValueError(
            f"`params` has {name!r} of shape {shape}, and a tensor may have at most "
            f"{_LONGEST_SIDE:,} rows, columns or layers. Split it into several tensors."
        )
    return matrix


def _why_exact(shape: Shape, matrix: Matrix, pins: tuple[str, ...], marked: bool) -> str | None:
    if not math.prod(shape):
        return "empty"
    if min(matrix.rows, matrix.columns) == 1:
        return "vector"
    if (matrix.size if marked else math.prod(shape)) <= SMALL:
        return "small"
    return "pinned" if "exact" in pins else None


def _resolve_pins(pins: Pins, params: Tree) -> list[tuple[str, ...]]:
    masks = {name: resolve_mask(f"pins.{name}", mask, params) for name, mask in vars(pins).items()}
    resolved = []
    for index, leaf in enumerate(named_leaves(params)):
        chosen = tuple(name for name, mask in masks.items() if mask[index])
        v_with_momentum = len(chosen) == 2 and chosen[0] == "v" and chosen[1] in MOMENTUM_PINS
        if len(chosen) > 1 and not v_with_momentum:
            raise ValueError(
                f"`pins` holds {leaf.name!r} at {' and '.join(chosen)} at once. Keep one, or "
                "`v` and one momentum format."
            )
        resolved.append(chosen)
    return resolved
