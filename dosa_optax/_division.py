"""Dividing one budget among the four stages."""

import dataclasses
import warnings
from typing import Any, NamedTuple

import jax
from jax.typing import DTypeLike

from dosa_optax._checks import require_momentum
from dosa_optax._options import Pins, Promotion, Sketch
from dosa_optax._paper.sketches import check_sketch_options, design_sketches
from dosa_optax._pool.rules import Rules
from dosa_optax._stages.blend import Alpha
from dosa_optax._state.anchors import design_anchor
from dosa_optax._state.blueprint import HEADER_BYTES
from dosa_optax._state.budget import ADAMW_BYTES, LEAST_WORTH_A_WARNING, Budget, spell_bytes
from dosa_optax._state.layout import Hints, Layout
from dosa_optax._state.momentum import design_blend
from dosa_optax._state.trees import resolve_mask
from dosa_optax._step.formats import FORMATS
from dosa_optax._step.layers import Tree

# Of what the floor leaves, dense momentum's values may take this much, so that a pool remains.
_DENSE_SHARE = 0.8
# What `"auto"` tries, in order. A subspace often trains better than a few bits do, but it fails
# where more directions oscillate than it has, so it is the last resort.
_LADDER = (*reversed(FORMATS), *(f"rank{r}" for r in (8, 6, 4, 3, 2, 1)))
# Format 1's headers were longer by this. A budget must give the sketch widths that it gave then.
_FORMAT_1_HEADERS = 9


# What `dosa` passes as `promotion` when nothing asks for a pool.
UNASKED = Promotion(candidates=False)

# In this context a budget is divided as release f2b3a43 did it, so that `migrate` can read its
# states. Its default had a pool, it held room back for one in any case, and it ignored `b1`.
as_released = jax.make_user_context(False)


class Division(NamedTuple):
    """What to give each stage. The defaults give nothing."""

    pins: Pins | None
    momentum: str | None = None
    sketch_bytes: int = 0
    pool_bytes: int = 0


@dataclasses.dataclass(frozen=True)
class Request:
    """Every argument of `scale_by_dosa` that takes bytes."""

    budget: Budget
    hints: Hints
    momentum: str | None
    anchor: str
    mu_dtype: DTypeLike | None
    alpha: Alpha
    widths: Any
    radius: str
    sketch: Sketch | None
    promotion: Promotion
    b1: float | None
    unasked: bool

    def __post_init__(self) -> None:
        require_momentum(self.momentum, "auto")
        if not self._suits_b1(self.momentum):
            wider = next(name for name in FORMATS if self._suits_b1(name))
            warnings.warn(
                f"With b1={self.b1}, the rounding noise of `momentum={self.momentum!r}` swamps the "
                f"momentum itself. Choose {wider!r} or a rank such as 'rank8', or lower `b1`.",
                stacklevel=4,
            )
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

    @property
    def named_momentum(self) -> str | None:
        return None if self.momentum == "auto" else self.momentum

    @property
    def offer(self) -> Promotion:
        """`promotion`, as it shapes a new state."""
        if self.unasked and as_released.value:
            return dataclasses.replace(self.promotion, candidates=Promotion().candidates)
        return self.promotion

    def summary(self) -> tuple[tuple[str, str], ...]:
        """The options that shape the state and that no stage checks for itself.

        A mask is known only by its presence: it may be a function that needs the parameters.
        """
        promotion, options = self.promotion, self.sketch_options

        def plain(value: Any) -> str:
            return repr(value) if isinstance(value, str | int | None) else "a tree"

        return (
            ("budget", str(self.budget)),
            ("momentum", plain(self.momentum)),
            ("widths", plain(self.widths)),
            ("sketch", f"{options.moments} in {options.share}" if self.reads_sketches else "none"),
            ("Promotion.tiers", str(self.rules.tiers)),
            # The default once had a pool, and still continues a state that has one.
            *[("Promotion.candidates", plain(promotion.candidates))] * (not self.unasked),
            ("Promotion.probes", str(promotion.probes)),
            *((name, "none" if x is None else "given") for name, x in vars(self.hints).items()),
        )

    def divide(self, params: Tree) -> Division:
        pins = self.hints.pins
        if not jax.tree.leaves(params):
            return Division(pins, self.named_momentum)
        layout = self.hints.layout(params)
        limit = self.budget.bytes_for(layout.parameters)
        if limit >= ADAMW_BYTES * layout.parameters:
            pins = self._rest_exact(params)
            layout = dataclasses.replace(self.hints, pins=pins).layout(params)
            if not layout.pinned_bytes:
                return Division(pins, self.named_momentum)

        floor = self._least_bytes(layout, None)
        if floor > limit:
            self._refuse_unless_floor(params, floor, limit)
            if limit and floor > max(2 * limit, LEAST_WORTH_A_WARNING):
                _warn_of_floor(layout, floor)
        momentum = self._choose_momentum(layout, floor, limit)
        spare = max(limit - self._least_bytes(layout, momentum), 0)
        sketch_bytes = 0
        if self.reads_sketches and layout.sketchable and spare:
            options = self.sketch_options
            by_policy = self.widths is None or isinstance(self.widths, str)
            share = int(max(spare - _FORMAT_1_HEADERS, 0) * options.share**by_policy)
            sketches = design_sketches(layout, params, HEADER_BYTES + share, self.widths, options)
            sketch_bytes = sketches.allowance * sketches.in_use
            has_pool = sketches.in_use and options.share < 1
            spare = (spare - sketches.nbytes + HEADER_BYTES) * has_pool
        return Division(pins, momentum, sketch_bytes, HEADER_BYTES + layout.pinned_bytes + spare)

    def _least_bytes(self, layout: Layout, momentum: str | None) -> int:
        """The state with no sketches and no pool."""
        last = design_blend(layout, self.alpha, momentum, self.mu_dtype)
        return design_anchor(layout, self.anchor).nbytes + 2 * HEADER_BYTES + last.nbytes

    def _choose_momentum(self, layout: Layout, floor: int, limit: int) -> str | None:
        if self.momentum != "auto":
            needed = self._least_bytes(layout, self.momentum)
            if self.momentum and needed > max(limit, floor):
                raise ValueError(
                    f"With `momentum={self.momentum!r}` the state needs {spell_bytes(needed)}, but "
                    f"`budget` is {spell_bytes(limit)}. Choose a narrower format or raise it."
                )
            return self.momentum
        # Whoever chose a score, tiers or a blend wants the budget spent that way.
        if self.rules.score != "horizon" or self.rules.tiers or self.reads_sketches:
            return None
        released, tensors = as_released.value, layout.unpinned
        has_pool = released or self.promotion.candidates is not False
        room = (_DENSE_SHARE if has_pool else 1) * (limit - floor)
        for name in _LADDER if released else filter(self._suits_b1, _LADDER):
            stored = design_blend(layout, self.alpha, name, self.mu_dtype).dense
            leaves_pool = 0 < sum(t.size * stored[t.index].bits / 8 for t in tensors) <= room
            if leaves_pool and self._least_bytes(layout, name) <= limit:
                return name
        return None

    def _suits_b1(self, name: str | None) -> bool:
        return self.b1 is None or name not in FORMATS or self.b1 <= FORMATS[name].longest_decay

    def _rest_exact(self, params: Tree) -> Pins:
        pins = self.hints.pins
        if pins is None:
            return Pins(exact=True)
        others = [field.name for field in dataclasses.fields(pins) if field.name != "exact"]
        masks = [resolve_mask(f"pins.{name}", getattr(pins, name), params) for name in others]
        rest = [not any(pinned) for pinned in zip(*masks, strict=True)]
        exact = jax.tree.unflatten(jax.tree.structure(params), rest) if any(rest) else None
        return dataclasses.replace(pins, exact=exact)

    def _refuse_unless_floor(self, params: Tree, least: int, limit: int) -> None:
        free_pins = self.hints.pins and Pins(floor=self.hints.pins.floor)
        floor = self._least_bytes(
            dataclasses.replace(self.hints, pins=free_pins).layout(params), None
        )
        if least > floor:
            raise ValueError(
                f"With these `pins` the state needs {spell_bytes(least)}, but `budget` is "
                f"{spell_bytes(limit)}. Pin fewer tensors or raise the budget."
            )
        if not self.budget.is_share:
            raise ValueError(
                f"`budget` is {spell_bytes(limit)}, below this model's floor of "
                f"{spell_bytes(floor)}. Raise it, or pass budget=0.0 to run at the floor."
            )
        if self.widths is not None and not isinstance(self.widths, str):
            raise ValueError("`budget` leaves nothing for these `widths`. Raise it or drop them.")


def _warn_of_floor(layout: Layout, floor: int) -> None:
    share = floor / (ADAMW_BYTES * layout.parameters)
    message = f"The floor is {share:.1%} of AdamW's state, far above `budget`."
    if largest := sorted(layout.exact, key=lambda tensor: -tensor.size)[:3]:
        names = ", ".join(repr(tensor.name) for tensor in largest)
        message += f" The largest tensors that keep AdamW's state are {names}."
    if any(tensor.matrix.stacked for tensor in largest):
        message += " `stacked` makes vectors of a matrix's rows: mark only the real stacks."
    warnings.warn(message, stacklevel=4)
