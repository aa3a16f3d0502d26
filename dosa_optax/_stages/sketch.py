"""Stage 2: CountSketches of the moments."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from dosa_optax import _checks
from dosa_optax._maths import hashing, sketch
from dosa_optax._maths import widths as width_policies
from dosa_optax._maths.anchors import View
from dosa_optax._maths.numerics import mix, newest_weight, saturate
from dosa_optax._options import Mask, Pins, Sharding, Sketch
from dosa_optax._stages.carrier import Handoff, middle_stage
from dosa_optax._storage.blueprint import Blueprint, Slot, striped
from dosa_optax._storage.budget import Budget, spell_bytes
from dosa_optax._storage.layout import Hints, Layout, Tensor
from dosa_optax._storage.trees import per_leaf


class SketchState(NamedTuple):
    """Bias-corrected sketches, one `[*stripes, slices, width]` array per tensor, or None."""

    blueprint: "SketchBlueprint"
    header: Any
    m: Any
    v: Any

    def sketch(self, moment: str, tensor: Tensor) -> jax.Array:
        return getattr(self, moment)[self.blueprint.position(tensor)]

    def decode(self, moment: str, tensor: Tensor, view: View) -> jax.Array:
        blueprint, tiling = self.blueprint, tensor.tiling
        seed = blueprint.tensor_seed(tensor)
        decoded = sketch.decode(self.sketch(moment, tensor), tiling.length, seed, blueprint.backend)
        return view(tiling.from_stripes(decoded))


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class SketchBlueprint(Blueprint):
    """`widths` are per slice and stripe, for each of `layout.upgradable`; empty if unused."""

    widths: tuple[int, ...]
    moments: str
    backend: sketch.Backend
    seed: int

    def identity(self) -> list[Any]:
        return ["sketch", *([self.widths, self.moments, self.backend, self.seed] * self.in_use)]

    @property
    def in_use(self) -> bool:
        return bool(self.widths)

    @property
    def tensors(self) -> list[Tensor]:
        return self.layout.upgradable if self.in_use else []

    def position(self, tensor: Tensor) -> int:
        return [other.index for other in self.tensors].index(tensor.index)

    def width(self, tensor: Tensor) -> int:
        return self.widths[self.position(tensor)]

    def tensor_seed(self, tensor: Tensor) -> jax.Array:
        return hashing.derive_seed(self.seed, tensor.index)

    def encode(self, tensor: Tensor, x: jax.Array, square: bool) -> jax.Array:
        def transform(part: jax.Array) -> jax.Array:
            return jnp.square(saturate(part)) if square else saturate(part)

        stripes, seed = tensor.tiling.to_stripes(x), self.tensor_seed(tensor)
        return sketch.encode(stripes, self.width(tensor), seed, self.backend, transform)

    def tensor_slot(self, tensor: Tensor) -> Slot:
        return striped(self.layout, tensor.tiling.slices, self.width(tensor))

    def slots(self) -> SketchState:
        sketches = tuple(self.tensor_slot(tensor) for tensor in self.tensors) or None
        return SketchState(self, self.header, sketches if "m" in self.moments else None, sketches)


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
    moments, tensors = options.moments or "mv", layout.upgradable
    unused = SketchBlueprint(layout, (), moments, options.backend, int(options.seed))
    if not tensors:
        return unused
    total = (allowance - unused.nbytes) // (4 * len(moments))
    lanes = [tensor.tiling.lanes for tensor in tensors]
    policy = widths is None or isinstance(widths, str)
    if policy and total < sum(lanes):
        return unused
    if policy:
        tails = _per_tensor("Sketch.tail_masses", options.tail_masses or 1.0, layout, params)
        for tail in tails:
            _checks.require_number("Sketch.tail_masses", tail, "[0, 1]")
        sizes = [tensor.tiling.lanes * tensor.tiling.length for tensor in tensors]
        weights = width_policies.policy_weights(widths or "proportional", sizes, tails)
        totals = width_policies.share_widths(total, weights, lanes, sizes)
    else:
        totals = _per_tensor("widths", widths, layout, params)
        for width in totals:
            _checks.require_integer("widths", width, 1, 2**62)
    chosen = [
        _lane_width(tensor, int(width), align=policy and options.backend == "fold")
        for tensor, width in zip(tensors, totals, strict=True)
    ]
    blueprint = dataclasses.replace(unused, widths=tuple(chosen))
    if blueprint.nbytes > allowance:
        raise ValueError(
            f"These `widths` need {spell_bytes(blueprint.nbytes)}, but the budget leaves "
            f"{spell_bytes(max(allowance, 0))} for sketches. Narrow them or raise `budget`."
        )
    return blueprint


def sketch_moments(
    budget: str | float = "5%",
    *,
    widths: Any = None,
    sketch: Sketch | None = None,
    stacked: Mask = None,
    pins: Pins | None = None,
    sharding: Sharding | None = None,
) -> optax.GradientTransformation:
    """The second stage: keeps CountSketches `S m` and `S v` of every large tensor.

    `anchored_blend` reads the sketch of `v` when it has an `alpha`. The sketch of `m` serves
    only to score candidates; no step is ever taken along it.

    Args:
      budget: this stage's own allowance. The default is the paper's `B = 0.1 n`.
      widths: as in `scale_by_dosa`, like the other arguments.

    Examples:
      >>> import dosa_optax as dosa, jax.numpy as jnp
      >>> state = dosa.sketch_moments(widths=100).init(jnp.ones((64, 64)))
      >>> state.m[0].size, state.v[0].size
      (100, 100)
    """
    _checks.require_options("sketch", sketch, Sketch)
    allowance, options = Budget.parse(budget), sketch or Sketch()
    check_sketch_options(widths, options)
    hints = Hints(stacked, pins, sharding)

    def design(params: Any) -> SketchBlueprint:
        layout = hints.layout(params)
        size = allowance.bytes_for(layout.parameters)
        return design_sketches(layout, params, size, widths, options)

    return middle_stage("sketch_moments", "sketch", design, _step)


@jax.jit
def _step(state: SketchState, handoff: Handoff) -> SketchState:
    blueprint, count = state.blueprint, handoff.anchor.count

    def advanced(sketches: Any, decay: jax.Array, square: bool) -> Any:
        weight = newest_weight(decay, count)
        return sketches and tuple(
            mix(old, blueprint.encode(tensor, handoff.grads[tensor.index], square), weight)
            for tensor, old in zip(blueprint.tensors, sketches, strict=True)
        )

    return state._replace(
        m=advanced(state.m, handoff.hyper.b1, square=False),
        v=advanced(state.v, handoff.hyper.b2, square=True),
    )


def _per_tensor(name: str, option: Any, layout: Layout, params: Any) -> list[Any]:
    values = per_leaf(name, option, params)
    return [values[tensor.index] for tensor in layout.upgradable]


def _lane_width(tensor: Tensor, total: int, align: bool) -> int:
    tiling, columns = tensor.tiling, tensor.matrix.columns
    width = min(max(total // tiling.lanes, 1), tiling.length)
    # Folding whole rows lets XLA decode in vectorised runs; it costs under 1/8 of the width.
    if align and not tiling.stripes and width >= 8 * columns:
        return width // columns * columns
    return width
