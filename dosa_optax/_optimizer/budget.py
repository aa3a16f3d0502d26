"""Dividing one budget among the four stages."""

import dataclasses
from typing import NoReturn

from dosa_optax._core.sizes import ADAMW_BYTES, Budget, spell_bytes
from dosa_optax._core.trees import Tree
from dosa_optax._layout.blueprint import Blueprint
from dosa_optax._layout.tensors import Hints, Layout
from dosa_optax._moments.momentum import FORMATS
from dosa_optax._moments.state import AnchorBlueprint, BlendBlueprint, suits
from dosa_optax._paper.alpha_rules import Rule
from dosa_optax._pool.promotion import Promotion
from dosa_optax._pool.scores import Score
from dosa_optax._pool.state import SelectBlueprint, design_pool
from dosa_optax._sketch.state import Sketch, SketchBlueprint, Widths, design_sketches, is_policy

# Of what the floor leaves, momentum's values may take this much beside a pool or sketches.
_MOMENTUM_SHARE = 0.8
# What `"auto"` tries under a budget, in order. A subspace often trains better than a few bits do,
# but it fails where more directions oscillate than it has, so it is the last resort.
_LADDER = (*reversed(FORMATS), *(f"rank{r}" for r in (8, 6, 4, 3, 2, 1)))
# With no budget, the pool and the sketches each get this. It is the paper's `B = 0.1 n`.
_UNCAPPED = Budget.parse("5%")
# A share is only a rough size for a state below this.
_NEGLIGIBLE = 2**20

Blueprints = tuple[AnchorBlueprint, SketchBlueprint | None, SelectBlueprint | None, BlendBlueprint]


@dataclasses.dataclass(frozen=True)
class Request:
    """Every option that takes bytes. `sketch` and `promotion` are None if they are not wanted.

    Attributes:
      b1: None if it is an array, which is traced in some calls and may not shape the state.
    """

    budget: Budget | None
    hints: Hints
    anchor: str
    momentum: str | None
    mu_dtype: str
    b1: float | None
    orthogonalizes: bool
    rule: Rule | None
    sketch: Sketch | None
    widths: Widths
    promotion: Promotion | None
    score: Score

    def divide(self, params: Tree) -> Blueprints:
        """The floor comes first, then momentum, then sketches, and the pool has the rest."""
        layout = self.hints.layout(params)
        limit = None if self.budget is None else self.budget.bytes_for(layout.parameters)
        if limit is not None and limit >= ADAMW_BYTES * layout.parameters:
            layout = self.hints.layout(params, rest_exact=True)
            return AnchorBlueprint(layout, self.anchor), None, None, self._last(layout, None)

        if limit is None:
            momentum = self._uncapped_momentum()
            for_sketches = for_pool = _UNCAPPED.bytes_for(layout.parameters)
            sketches = self._sketches(layout, params, for_sketches if self._by_policy else None)
        else:
            room = self._above_the_floor(layout, params, limit)
            sketches = None if self._by_policy else self._sketches(layout, params, room)
            momentum = self._momentum_in(layout, room - _size(sketches), limit)
            room -= self._momentum_bytes(layout, momentum)
            if self.sketch and self._by_policy:
                share = self.sketch.share or (0.5 if self.promotion else 1)
                sketches = self._sketches(layout, params, int(share * room))
            for_pool = room - _size(sketches)

        pool = None
        if self.promotion and (sketches or not self.score.reads_sketches):
            pool = design_pool(layout, params, for_pool, self.promotion, self.score)
        last = self._last(layout, momentum, self.rule if sketches else None)
        return AnchorBlueprint(layout, self.anchor), sketches, pool, last

    @property
    def _by_policy(self) -> bool:
        return is_policy(self.widths)

    def _last(
        self, layout: Layout, momentum: str | None, rule: Rule | None = None
    ) -> BlendBlueprint:
        is_free = self.budget is None and self.momentum == "auto"
        return BlendBlueprint(layout, momentum, self.mu_dtype, rule, widens_thin=is_free)

    def _momentum_bytes(self, layout: Layout, momentum: str | None) -> int:
        """And those of a rule for the blend: all that the last stage has above the floor."""
        return self._last(layout, momentum, self.rule).nbytes - self._last(layout, None).nbytes

    def _floor(self, layout: Layout) -> int:
        return AnchorBlueprint(layout, self.anchor).nbytes + self._last(layout, None).nbytes

    def _sketches(self, layout: Layout, params: Tree, size: int | None) -> SketchBlueprint | None:
        return (
            design_sketches(layout, params, size, self.widths, self.sketch) if self.sketch else None
        )

    def _uncapped_momentum(self) -> str | None:
        if self.momentum != "auto":
            return self.momentum
        # Orthogonalising lifts the rounding noise along with the small singular values.
        least = 6 if self.orthogonalizes else 4
        wide_enough = (x for x in FORMATS if FORMATS[x].bits >= least and suits(x, self.b1))
        return None if self.b1 == 0 else next(wide_enough)

    def _momentum_in(self, layout: Layout, room: int, limit: int) -> str | None:
        if self.momentum != "auto":
            missing = self._momentum_bytes(layout, self.momentum) - room
            if self.momentum and layout.unpinned and missing > 0:
                needed = max(limit, self._floor(layout)) + missing
                raise ValueError(
                    f"With `momentum={self.momentum!r}` the state needs {spell_bytes(needed)}, but "
                    f"`budget` is {spell_bytes(limit)}. Choose a narrower format or raise it."
                )
            return self.momentum
        has_rivals = self.promotion or (self.sketch and self._by_policy)
        for_values = _MOMENTUM_SHARE * room if has_rivals else room
        # Six bits gain too little over four to be worth a pool's room.
        ladder = (name for name in _LADDER if not (has_rivals and name == "int6"))
        for name in ladder if self.b1 != 0 else ():
            momenta = self._last(layout, name).momenta
            values = sum(tensor.size * momenta[tensor.index].bits / 8 for tensor in layout.unpinned)
            fits = 0 < values <= for_values and self._momentum_bytes(layout, name) <= room
            if fits and suits(name, self.b1):
                return name
        return None

    def _above_the_floor(self, layout: Layout, params: Tree, limit: int) -> int:
        """A budget of 0, and a share that the floor passes by little, mean the floor."""
        floor = self._floor(layout)
        if floor <= limit:
            return limit - floor
        if floor > self._floor(dataclasses.replace(self.hints, pins=None).layout(params)):
            raise ValueError(
                f"With these `pins` the state needs {spell_bytes(floor)}, but `budget` is "
                f"{spell_bytes(limit)}. Pin fewer tensors or raise the budget."
            )
        is_share = self.budget is not None and self.budget.is_share
        if not is_share or (limit and floor > max(2 * limit, _NEGLIGIBLE)):
            _refuse_below_the_floor(layout, floor, limit)
        return 0


def _size(blueprint: Blueprint | None) -> int:
    return blueprint.nbytes if blueprint else 0


def _refuse_below_the_floor(layout: Layout, floor: int, limit: int) -> NoReturn:
    message = (
        f"`budget` is {spell_bytes(limit)}, below this model's floor of {spell_bytes(floor)}. "
        "Raise it, or pass budget=0.0 to run at the floor."
    )
    if largest := sorted(layout.exact, key=lambda tensor: -tensor.size)[:3]:
        names = ", ".join(repr(tensor.name) for tensor in largest)
        message += f" The largest tensors that keep AdamW's state are {names}."
    if any(tensor.is_stack for tensor in largest):
        message += " `stacked` makes vectors of a matrix's rows: mark only the real stacks."
    raise ValueError(message)
