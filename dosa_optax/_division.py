"""Dividing one budget among the four stages."""

import dataclasses
from typing import Any, NamedTuple

import jax
from jax.typing import DTypeLike

from dosa_optax._checks import require_options
from dosa_optax._options import Pins, Promotion, Sketch
from dosa_optax._promotion.design import SelectBlueprint, design_pool
from dosa_optax._promotion.rules import Rules
from dosa_optax._stages.anchor import AnchorBlueprint, design_anchor
from dosa_optax._stages.blend import Alpha, BlendBlueprint, design_blend
from dosa_optax._stages.sketch import SketchBlueprint, check_sketch_options, design_sketches
from dosa_optax._storage.budget import ADAMW_BYTES, Budget, spell_bytes
from dosa_optax._storage.layout import Hints, Layout
from dosa_optax._storage.trees import resolve_mask


class Blueprints(NamedTuple):
    anchor: AnchorBlueprint
    sketch: SketchBlueprint
    select: SelectBlueprint
    blend: BlendBlueprint

    @property
    def nbytes(self) -> int:
        return sum(blueprint.nbytes for blueprint in self)


class Division(NamedTuple):
    """What to give each stage. The defaults give nothing, and serve where no size is needed."""

    pins: Pins | None
    sketch_bytes: int = 0
    pool_bytes: int = 0


@dataclasses.dataclass(frozen=True)
class Request:
    """Every argument of `scale_by_dosa` that takes bytes."""

    budget: Budget
    hints: Hints
    anchor: str
    mu_dtype: DTypeLike | None
    alpha: Alpha
    widths: Any
    radius: str
    sketch: Sketch | None
    promotion: Promotion | None

    def __post_init__(self) -> None:
        require_options("sketch", self.sketch, Sketch)
        check_sketch_options(self.widths, self.sketch_options)
        if not self.reads_sketches and (self.widths is not None or self.sketch is not None):
            raise ValueError(
                "`widths` and `sketch` shape sketches that nothing would read. Ask for a blend "
                "with `alpha=`, or for Promotion(directions='sketch'), or leave them out."
            )
        options = self.sketch_options
        if self.rules.directions == "sketch" and (options.moments == "v" or options.share == 1):
            raise ValueError(
                "Promotion(directions='sketch') needs a sketch of m and a pool. It conflicts with "
                "Sketch(moments='v') and Sketch(share=1)."
            )

    @property
    def rules(self) -> Rules:
        return Rules.resolve(self.promotion, self.radius)

    @property
    def reads_sketches(self) -> bool:
        return self.alpha is not None or self.rules.directions == "sketch"

    @property
    def sketch_options(self) -> Sketch:
        options = self.sketch or Sketch()
        needed: Any = "mv" if self.rules.directions == "sketch" else "v"
        return dataclasses.replace(options, moments=options.moments or needed)

    def divide(self, params: Any) -> Division:
        pins = self.hints.pins
        if not jax.tree.leaves(params):
            everything = self.budget.is_share and self.budget.amount == 1 and pins is None
            return Division(Pins(exact=True) if everything else pins)
        layout = self.hints.layout(params)
        limit = self.budget.bytes_for(layout.parameters)
        if limit >= ADAMW_BYTES * layout.parameters:
            pins = self._rest_exact(params)
            layout = dataclasses.replace(self.hints, pins=pins).layout(params)
            least = self.least(layout, params)
            if not least.select.pages:
                return Division(pins)
        else:
            least = self.least(layout, params)
        if least.nbytes > limit:
            self._refuse_unless_floor(params, least, limit)
            return Division(pins)

        spare, sketches = limit - least.nbytes, least.sketch
        if self.reads_sketches and layout.upgradable:
            by_policy = self.widths is None or isinstance(self.widths, str)
            allowance = sketches.nbytes + int(spare * self.sketch_options.share**by_policy)
            sketches = design_sketches(layout, params, allowance, self.widths, self.sketch_options)
            spare -= sketches.nbytes - least.sketch.nbytes
            if self.sketch_options.share == 1 or not sketches.in_use:
                spare = 0
            return Division(pins, allowance * sketches.in_use, least.select.nbytes + spare)
        return Division(pins, 0, least.select.nbytes + spare)

    def least(self, layout: Layout, params: Any) -> Blueprints:
        """The floor, plus whatever the layout's pins hold."""
        return self._design(layout, params, 0, 0)

    def floor_bytes(self, params: Any) -> int:
        """The least state without the pins that cost bytes."""
        floor_pins = self.hints.pins and Pins(floor=self.hints.pins.floor)
        layout = dataclasses.replace(self.hints, pins=floor_pins).layout(params)
        return self.least(layout, params).nbytes

    def _design(
        self, layout: Layout, params: Any, sketch_bytes: int, pool_bytes: int
    ) -> Blueprints:
        widths = self.widths if sketch_bytes else None
        options = self.sketch_options
        return Blueprints(
            design_anchor(layout, self.anchor, self.mu_dtype, nesterov=False),
            design_sketches(layout, params, sketch_bytes, widths, options),
            design_pool(layout, params, pool_bytes, self.rules, self.promotion or Promotion()),
            design_blend(layout, self.alpha),
        )

    def _rest_exact(self, params: Any) -> Pins:
        pins = self.hints.pins
        if pins is None:
            return Pins(exact=True)
        others = [field.name for field in dataclasses.fields(pins) if field.name != "exact"]
        masks = [resolve_mask(f"pins.{name}", getattr(pins, name), params) for name in others]
        rest = [not any(pinned) for pinned in zip(*masks, strict=True)]
        exact = jax.tree.unflatten(jax.tree.structure(params), rest) if any(rest) else None
        return dataclasses.replace(pins, exact=exact)

    def _refuse_unless_floor(self, params: Any, least: Blueprints, limit: int) -> None:
        floor = self.floor_bytes(params)
        if least.nbytes > floor:
            raise ValueError(
                f"With these `pins` the state needs {spell_bytes(least.nbytes)}, but `budget` is "
                f"{spell_bytes(limit)}. Pin fewer tensors or raise the budget."
            )
        if not self.budget.is_share:
            raise ValueError(
                f"`budget` is {spell_bytes(limit)}, below this model's floor of "
                f"{spell_bytes(floor)}. Raise it, or pass budget=0.0 to run at the floor."
            )
        if self.widths is not None and not isinstance(self.widths, str):
            raise ValueError("`budget` leaves nothing for these `widths`. Raise it or drop them.")
