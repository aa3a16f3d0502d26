"""Groups of options. Each is frozen, so `optax.inject_hyperparams` leaves it untraced."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

from dosa_optax._checks import as_options, require_choice, require_integer, require_number
from dosa_optax._paper.sketch import Backend
from dosa_optax._pool.tiers import TIERS

# A tree with the parameters' structure, a prefix of one, or a function from parameters to one.
# A mask of booleans may also be patterns of names, or an NNX filter.
Mask = Any
# From patterns of names to a kernel's input axes and output axes.
KernelAxes = Mapping[str, Sequence[int | Sequence[int]]] | None
_MOST_STRIPES = 2**16


@dataclasses.dataclass(frozen=True, kw_only=True)
class Pins:
    """Tensors whose state you fix yourself (our extension).

    Each field is a mask as Optax takes them: a tree of booleans, a prefix of one, or a function
    from the parameters to one. A tensor may have `v` and one momentum format; any other overlap
    is an error. Pinned tensors get nothing more and are never evicted.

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
class Stacked:
    """For `stacked=`, when the layers lie along another axis than the first, or along several.

    Attributes:
      mask: the tensors that are stacks.
      axis: the axis that counts their layers. Their state has it first. With a tuple, such as
        `(0, 1)` for layers and experts, each index of them all is a matrix. Name the scanned one
        first. If only some stacks have experts, use `kernel_axes` for those.
    """

    mask: Mask
    axis: int | tuple[int, ...] = dataclasses.field(default=0, kw_only=True)

    def __post_init__(self) -> None:
        for axis in self.axes or [self.axis]:
            require_integer("Stacked.axis", axis, -64, 64)

    @property
    def axes(self) -> tuple[int, ...]:
        return tuple(self.axis) if isinstance(self.axis, tuple | list) else (self.axis,)


@dataclasses.dataclass(frozen=True)
class Sharding:
    """How the parameters are partitioned, so that the state can be too (our extension).

    Attributes:
      specs: a `PartitionSpec` or `NamedSharding` per parameter, as a tree, a prefix or a function
        of the parameters. None reads Flax's partitioning metadata.
      stripes: the number of parts that the state is cut into along each mesh axis, or a mapping
        from axis name to that number. The state is sharded on any mesh whose axis size divides it.
    """

    specs: Mask = None
    stripes: int | Mapping[str, int] = dataclasses.field(default=8, kw_only=True)

    def __post_init__(self) -> None:
        counts = self.stripes.values() if isinstance(self.stripes, Mapping) else [self.stripes]
        for count in counts:
            require_integer("Sharding.stripes", count, 1, _MOST_STRIPES)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Sketch:
    """How moments are sketched.

    Attributes:
      backend: `"scatter"` is the paper's CountSketch. `"fold"` (our extension) hashes only the
        signs, and is several times faster.
      share: the part of the budget above the floor that `scale_by_dosa` gives to sketches.
        At 1 there is no pool, which is the paper's "promotions suppressed".
      moments: `"v"` or `"mv"`. By default `scale_by_dosa` sketches `m` only if promotion reads it.
      tail_masses: the result of `calibrate`, for `widths="linear"` and `"sqrt"`.
      seed: selects the hash functions.
    """

    backend: Backend = "fold"
    share: float = 0.5
    moments: Literal["v", "mv"] | None = None
    tail_masses: Any = None
    seed: int = 0

    def __post_init__(self) -> None:
        require_choice("Sketch.backend", self.backend, ("fold", "scatter"))
        require_number("Sketch.share", self.share, "(0, 1]")
        require_choice("Sketch.moments", self.moments, ("v", "mv", None))
        require_integer("Sketch.seed", self.seed, 0, 2**32 - 1)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Promotion:
    """How the pool is handed out.

    Attributes:
      score: `"horizon"` (our extension) or `"one_step"` (Eq. 1). The default is `"horizon"`
        unless another option needs Eq. 1. A function `(tensor name, tier) -> gain per parameter`
        gives a fixed allocation instead, made at the first step.
      tiers: what may be promoted: exact `v` as `"v16"` (bfloat16) or `"v"` (float32), and
        momentum as `"int8"`, `"bfloat16"` or `"float32"`. Beside dense momentum the default is
        `"v16"`, with wider momentum unless the pool is small; without it, all but `"v16"`.
        Eq. 1 ranks only `v`.
      candidates: `"blocks"` (a tensor or layer may be promoted in part), `"tensors"` (each whole
        or not at all, as in the paper), or a tree like a mask: False leaves a tensor out, True
        is as `"blocks"`, and tensors with the same string form one candidate. False alone means
        no pool, as `promotion=False` does.
      interval: updates between decisions, the paper's `K_id`.
      max_per_round: a cap on the promotions in one decision.
      max_total: a cap on the promotions in the whole run.
      price: a charge per byte, subtracted from each bound.
      per_byte: rank by bound per byte. False ranks by the bound itself, as Algorithm 1 does.
      hysteresis: a challenger's lower bound must beat a holder's upper bound by this share.
        None turns eviction off. Eq. 1 never evicts.
      confidence: the level of each interval, the paper's `1 - delta`.
      probes: sampled coordinates per tile, on average. The default spends up to 1/20 of the
        allowance.
      directions: where Eq. 1's candidates come from: `"probe"`, or `"sketch"` as in Algorithm 1.
      gradients: what Eq. 1 scores them on: the `"next"` training gradient, or fresh `"batches"`
        that you pass to `observe`. With batches, each update that follows some makes a decision.
      sigma: Assumption 1's noise scale for `radius="paper"`. None estimates it.
      seed: selects the probes and the rounding noise.
    """

    score: Literal["horizon", "one_step"] | Callable[[str, str], float] | None = None
    tiers: Sequence[str] | None = None
    candidates: Mask = "blocks"
    interval: int = 10
    max_per_round: int | None = None
    max_total: int | None = None
    price: float = 0.0
    per_byte: bool = True
    hysteresis: float | None = 0.5
    confidence: float = 0.95
    probes: int | None = None
    directions: Literal["probe", "sketch"] = "probe"
    gradients: Literal["next", "batches"] = "next"
    sigma: float | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        if not callable(self.score):
            require_choice("Promotion.score", self.score, ("horizon", "one_step", None))
        if self.tiers is not None:
            if isinstance(self.tiers, str) or not self.tiers:
                raise ValueError(
                    f"`Promotion.tiers` must list some of {tuple(TIERS)}, like ('v',)."
                )
            for tier in self.tiers:
                require_choice("Promotion.tiers", tier, TIERS)
        if isinstance(self.candidates, str):
            require_choice("Promotion.candidates", self.candidates, ("blocks", "tensors"))
        require_integer("Promotion.interval", self.interval, 1)
        for name in ("max_per_round", "max_total"):
            if getattr(self, name) is not None:
                require_integer(f"Promotion.{name}", getattr(self, name), 0)
        for name in ("price", "hysteresis", "sigma"):
            if name == "price" or getattr(self, name) is not None:
                require_number(f"Promotion.{name}", getattr(self, name), "[0, inf)")
        require_number("Promotion.confidence", self.confidence, "(0, 1)")
        if self.probes is not None:
            require_integer("Promotion.probes", self.probes, 1, 4096)
        require_choice("Promotion.directions", self.directions, ("probe", "sketch"))
        require_choice("Promotion.gradients", self.gradients, ("next", "batches"))
        require_integer("Promotion.seed", self.seed, 0, 2**32 - 1)


def as_promotion(promotion: Promotion | Mapping[str, object] | bool | None) -> Promotion:
    if isinstance(promotion, bool):
        return Promotion() if promotion else Promotion(candidates=False)
    return as_options("promotion", promotion, Promotion) or Promotion()
