"""A model's CountSketches: their widths, their state, and how each tensor is laid into them."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from dosa_optax import _checks
from dosa_optax._options import Sketch
from dosa_optax._paper import sketch
from dosa_optax._paper import widths as width_policies
from dosa_optax._state.blueprint import Blueprint, PerTensor, Slot
from dosa_optax._state.budget import spell_bytes
from dosa_optax._state.layout import Layout, Tensor
from dosa_optax._state.striping import Striping
from dosa_optax._state.trees import per_leaf
from dosa_optax._step import hashing
from dosa_optax._step.numerics import clean


@dataclasses.dataclass(frozen=True)
class Sketcher:
    """Sketches one tensor: each layer of each stripe to `width` buckets.

    `columns` is the length of the tensor's rows if they fold whole, and so need no new layout.
    """

    striping: Striping
    width: int
    backend: sketch.Backend
    columns: int | None

    @classmethod
    def of(cls, tensor: Tensor, width: int, backend: sketch.Backend) -> "Sketcher":
        striping, columns = tensor.striping, tensor.matrix.columns
        whole_rows = not striping.stripes and width % columns == 0 and width < striping.length
        return cls(striping, width, backend, columns if whole_rows and backend == "fold" else None)

    @property
    def shape(self) -> tuple[int, ...]:
        if self.columns:
            # Given three axes, a TPU would reorder them, and the gradient's with them.
            return self.striping.layers * self.width // self.columns, self.columns
        return (*self.striping.stripes, self.striping.layers, self.width)

    def by_layer(self, x: jax.Array) -> jax.Array:
        """A tensor or its buckets as rows, under an axis of layers if there are several."""
        return x.reshape(*[self.striping.layers] * (self.striping.layers > 1), -1, self.columns)

    def encode(self, x: jax.Array, seed: jax.Array, square: bool) -> jax.Array:
        def transform(part: jax.Array) -> jax.Array:
            return jnp.square(clean(part)) if square else clean(part)

        if self.columns:
            period = self.width // self.columns
            return sketch.fold(self.by_layer(x), period, seed, transform).reshape(self.shape)
        return sketch.encode(self.striping.to_stripes(x), self.width, seed, self.backend, transform)

    def decode(self, buckets: jax.Array, seed: jax.Array) -> jax.Array:
        if self.columns:
            rows = sketch.unfold(self.by_layer(buckets), self.striping.length // self.columns, seed)
            return rows.reshape(self.striping.shape)
        decoded = sketch.decode(buckets, self.striping.length, seed, self.backend)
        return self.striping.from_stripes(decoded)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Sketched:
    """One moment of one tensor."""

    buckets: jax.Array
    seed: jax.Array
    sketcher: Sketcher = dataclasses.field(metadata={"static": True})

    def decode(self) -> jax.Array:
        return self.sketcher.decode(self.buckets, self.seed)


class SketchState(NamedTuple):
    """Bias-corrected sketches at each sketched parameter's path, or None if there are none."""

    blueprint: "SketchBlueprint"
    header: jax.Array
    m: Any
    v: Any

    def of(self, tensor: Tensor, moment: str = "v") -> Sketched:
        """From a bare state."""
        buckets, blueprint = getattr(self, moment)[tensor.index], self.blueprint
        return Sketched(buckets, blueprint.seeds[tensor.index], blueprint.sketchers[tensor.index])


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class SketchBlueprint(Blueprint):
    """`widths` are per layer and stripe, for each of `layout.sketchable`; empty if unused."""

    widths: tuple[int, ...]
    moments: str
    backend: sketch.Backend
    seed: int
    allowance: int

    def identity(self) -> list[Any]:
        return ["sketch", *([self.widths, self.moments, self.backend, self.seed] * self.in_use)]

    @property
    def in_use(self) -> bool:
        return bool(self.widths)

    @property
    def tensors(self) -> list[Tensor]:
        return self.layout.sketchable if self.in_use else []

    @functools.cached_property
    def sketchers(self) -> dict[int, Sketcher]:
        pairs = zip(self.tensors, self.widths, strict=True)
        return {t.index: Sketcher.of(t, width, self.backend) for t, width in pairs}

    @functools.cached_property
    def seeds(self) -> np.ndarray:
        with jax.ensure_compile_time_eval():
            return np.asarray(hashing.derive_seed(self.seed, np.arange(len(self.layout.tensors))))

    def tensor_slot(self, tensor: Tensor) -> Slot | None:
        sketcher = self.sketchers.get(tensor.index)
        return Slot(sketcher.shape, spec=self.layout.stripe_axes) if sketcher else None

    def design(self) -> SketchState:
        sketches = PerTensor(map(self.tensor_slot, self.layout.tensors)) if self.in_use else None
        return SketchState(self, self.header, sketches if "m" in self.moments else None, sketches)  # type: ignore[arg-type]


def check_sketch_options(widths: Any, options: Sketch) -> None:
    _checks.require_static("widths", widths)
    if isinstance(widths, str):
        _checks.require_choice("widths", widths, width_policies.POLICIES)
    needs_tails = isinstance(widths, str) and widths in width_policies.TAIL_POLICIES
    if needs_tails and options.tail_masses is None:
        raise ValueError(
            f"`widths={widths!r}` needs each tensor's tail mass. Measure them with "
            "dosa.calibrate(...) and pass sketch=dosa.Sketch(tail_masses=...)."
        )
    if not needs_tails and options.tail_masses is not None:
        raise ValueError("`Sketch.tail_masses` is only read with widths='linear' or 'sqrt'.")


def design_sketches(
    layout: Layout, params: Any, allowance: int, widths: Any, options: Sketch
) -> SketchBlueprint:
    """The widest sketches that fit in `allowance` bytes; none if even the narrowest do not."""
    moments, tensors = options.moments or "mv", layout.sketchable
    unused = SketchBlueprint(layout, (), moments, options.backend, int(options.seed), allowance)
    if not tensors:
        return unused
    total = (allowance - unused.nbytes) // (4 * len(moments))
    parts = [tensor.striping.parts for tensor in tensors]
    policy = widths is None or isinstance(widths, str)
    if policy and total < sum(parts):
        return unused
    if policy:
        tails = _per_tensor("Sketch.tail_masses", options.tail_masses or 1.0, layout, params)
        for tail in tails:
            _checks.require_number("Sketch.tail_masses", tail, "[0, 1]")
        sizes = [tensor.striping.parts * tensor.striping.length for tensor in tensors]
        weights = width_policies.policy_weights(widths or "proportional", sizes, tails)
        totals = width_policies.share_widths(total, weights, parts, sizes)
    else:
        totals = _per_tensor("widths", widths, layout, params)
        for width in totals:
            _checks.require_integer("widths", width, 1, 2**62)
    chosen = [
        _part_width(tensor, int(width), align=policy and options.backend == "fold")
        for tensor, width in zip(tensors, totals, strict=True)
    ]
    blueprint = dataclasses.replace(unused, widths=tuple(chosen))
    if blueprint.nbytes > allowance:
        raise ValueError(
            f"These `widths` need {spell_bytes(blueprint.nbytes)}, but the budget leaves "
            f"{spell_bytes(max(allowance, 0))} for sketches. Narrow them or raise `budget`."
        )
    return blueprint


def _per_tensor(name: str, option: Any, layout: Layout, params: Any) -> list[Any]:
    values = per_leaf(name, option, params)
    return [values[tensor.index] for tensor in layout.sketchable]


def _part_width(tensor: Tensor, total: int, align: bool) -> int:
    striping, columns = tensor.striping, tensor.matrix.columns
    width = min(max(total // striping.parts, 1), striping.length)
    # Folding whole rows lets XLA decode in vectorised runs; it costs under 1/8 of the width.
    if align and not striping.stripes and width >= 8 * columns:
        return width // columns * columns
    return width
