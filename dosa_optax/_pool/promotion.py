"""The options of promotion."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Literal

from dosa_optax._core.checks import as_options, require_choice, require_integer, require_number
from dosa_optax._core.trees import Mask

# The bytes that each takes for a value of `v`.
TIERS = {"v16": 2, "v": 4}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Promotion:
    """How the pool of exact second moments is handed out.

    Attributes:
      score: `"horizon"` (our extension) or `"one_step"` (Eq. 1). The default is `"horizon"`
        unless another option needs Eq. 1. A function `(tensor name, tier) -> gain per parameter`
        gives a fixed allocation instead, made at the first step.
      tiers: how the pool stores `v`: `("v16",)` in bfloat16, or `("v",)` in float32. The default
        is bfloat16, and float32 for Eq. 1.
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
      probes: sampled coordinates per tile, on average. The default spends up to 1/40 of the
        allowance, or 1/20 for Eq. 1.
      directions: where Eq. 1's candidates come from: `"probe"`, or `"sketch"` as in Algorithm 1.
      gradients: what Eq. 1 scores them on: the `"next"` training gradient, or fresh `"batches"`
        that you pass to `observe`. With batches, each update that follows some makes a decision.
      sigma: Assumption 1's noise scale for `radius="paper"`. None estimates it.
      seed: selects the probes.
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
        if self.tiers not in (None, *((tier,) for tier in TIERS), *([tier] for tier in TIERS)):
            raise ValueError(
                f"`Promotion.tiers` must be ('v16',) or ('v',); got {self.tiers!r}. The pool "
                "holds exact `v` in one format. Choose momentum's with `momentum` or `pins`."
            )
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

    def of_a_round(self) -> "Promotion":
        """Less what only `init` reads, which may not be hashable."""
        return dataclasses.replace(self, score=None, tiers=None, candidates="blocks")


def as_promotion(promotion: Promotion | Mapping[str, object] | bool | None) -> Promotion | None:
    """None if there is to be no pool."""
    if isinstance(promotion, bool):
        return Promotion() if promotion else None
    if promotion is None:
        raise TypeError("`promotion` must be True, False or a dosa.Promotion(...); got None.")
    options = as_options("promotion", promotion, Promotion)
    return None if options is None or options.candidates is False else options
