"""`Promotion` and `radius`, checked against each other and with defaults filled in."""

import dataclasses
from typing import NamedTuple

from dosa_optax._checks import require_choice
from dosa_optax._options import Promotion
from dosa_optax._pool.tiers import TIERS, V


class Scoring(NamedTuple):
    """The rules that shape the state, and so ride in it. The others may change at any step."""

    score: str
    radius: str
    directions: str
    gradients: str
    seed: int


@dataclasses.dataclass(frozen=True)
class Rules:
    """Plain values only. `score` may be `"fixed"`, and `tiers` is empty if the budget chooses."""

    score: str
    radius: str
    tiers: tuple[str, ...]
    interval: int
    max_per_round: int | None
    max_total: int | None
    price: float
    per_byte: bool
    hysteresis: float | None
    confidence: float
    directions: str
    gradients: str
    sigma: float | None
    seed: int

    @property
    def scoring(self) -> Scoring:
        return Scoring(self.score, self.radius, self.directions, self.gradients, int(self.seed))

    @classmethod
    def resolve(cls, promotion: Promotion | None, radius: str) -> "Rules":
        require_choice("radius", radius, ("empirical", "paper"))
        given = promotion or Promotion()
        wants_eq_1 = {
            "radius='paper'": radius == "paper",
            "directions='sketch'": given.directions == "sketch",
            "gradients='batches'": given.gradients == "batches",
        }
        reason = next((option for option, chosen in wants_eq_1.items() if chosen), None)
        score = "fixed" if callable(given.score) else given.score
        score = score or ("one_step" if reason else "horizon")
        if reason and score != "one_step":
            raise ValueError(
                f"{reason} applies to Eq. 1, and conflicts with this `Promotion.score`. Use "
                "score='one_step', or drop the option."
            )
        if given.sigma is not None and radius != "paper":
            raise ValueError("`Promotion.sigma` is only read with radius='paper'.")
        one_step = score == "one_step"
        tiers = tuple(t for t in TIERS if t in (given.tiers or ("v",) * one_step))
        if one_step and (len(tiers) > 1 or TIERS[tiers[0]].moment != V):
            raise ValueError(
                "The one-step score favours momentum merely because its steps are shorter, so "
                "`Promotion.tiers` must be ('v',) or ('v16',) with it. Use score='horizon' for "
                "momentum."
            )
        values = {f.name: getattr(given, f.name, None) for f in dataclasses.fields(cls)}
        values |= {"score": score, "radius": radius, "tiers": tiers}
        if score != "horizon":
            values["hysteresis"] = None
        return cls(**values)  # type: ignore[arg-type]
