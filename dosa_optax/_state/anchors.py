"""The first stage's state: every tensor's second moment."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from dosa_optax import _checks
from dosa_optax._state.blueprint import Blueprint, PerTensor, Slot, beside, placeholder
from dosa_optax._state.layout import Layout, Tensor
from dosa_optax._step import anchors, xla
from dosa_optax._step.formats import rank_of
from dosa_optax._step.layers import Tree
from dosa_optax._step.numerics import Hyperparameters
from dosa_optax._step.scalars import Scalars
from dosa_optax._step.tensor import TensorPlan

_LARGEST_RANK = 256
_MOST_COUNTED = 2**30


class AnchorState(NamedTuple):
    """The second moments.

    Attributes:
      not_finite: how many gradient elements were NaN or infinite, and so counted as zero.
      nu: like the parameters. Adam's for an exact tensor, or else the anchor's first array.
      factors: at each compressed parameter's path, a tuple of the anchor's other arrays.
      norm: the last global norm that `value_and_step` measured for `max_norm`, or 0.
    """

    blueprint: "AnchorBlueprint"
    header: jax.Array
    count: jax.Array  # type: ignore[assignment]
    not_finite: jax.Array
    nu: Tree
    factors: Tree
    norm: jax.Array

    def arrays(self, tensor: Tensor) -> anchors.Arrays:
        """A tensor's anchor, in a bare state."""
        return self.nu[tensor.index], *(self.factors[tensor.index] or ())

    def with_arrays(self, arrays: list[anchors.Arrays]) -> "AnchorState":
        nu, factors = PerTensor(a[0] for a in arrays), PerTensor(a[1:] or None for a in arrays)
        return self._replace(nu=nu, factors=factors)

    def next_scalars(self, hyper: Hyperparameters, momentum: str | None) -> Scalars:
        """Beside dense momentum the anchor forgets its start, as Adafactor's does."""
        return Scalars.at(optax.safe_increment(self.count), hyper, momentum is not None)

    def advanced(
        self, count: jax.Array, arrays: dict[int, anchors.Arrays], not_finite: list[jax.Array]
    ) -> "AnchorState":
        """With new arrays by tensor index, and more elements that were not finite."""
        counts = jnp.concatenate([self.not_finite.astype(jnp.float32), *not_finite], None)
        total = xla.computed_once(counts).sum()
        total = jnp.minimum(total, _MOST_COUNTED).astype(jnp.int32)
        every = [arrays.get(t.index, self.arrays(t)) for t in self.blueprint.layout.tensors]
        return self.with_arrays(every)._replace(count=count, not_finite=total)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class AnchorBlueprint(Blueprint):
    """The anchors.

    Attributes:
      request: the options of the `scale_by_dosa` that made this, if one did.
      decays: `b1` and `b2` at `init`, unless they were traced. Only `convert` reads them.
    """

    anchor: anchors.Anchor
    request: tuple[tuple[str, str], ...] = ()
    decays: tuple[float | None, ...] = dataclasses.field(default=(None, None), compare=False)

    def identity(self) -> list[Any]:
        return ["anchor", [self.kind(tensor).name for tensor in self.layout.compressed]]

    def kind(self, tensor: Tensor) -> anchors.Anchor:
        return anchors.Dense() if "v" in tensor.pins else self.anchor

    def plan(self, tensor: Tensor, momentum: str | None) -> TensorPlan:
        """As much of a tensor's plan as its second moment needs."""
        kind = None if tensor.why_exact else self.kind(tensor)
        return TensorPlan(tensor.matrix, kind, has_dense=momentum is not None)

    def tensor_slots(self, tensor: Tensor) -> tuple[Slot, ...]:
        if tensor.why_exact:
            return (beside(tensor, tensor.shape) if tensor.size else placeholder(tensor, "int8"),)
        return tuple(beside(tensor, *each) for each in self.kind(tensor).shapes(tensor.matrix))

    def design(self) -> AnchorState:
        counter: Any = Slot((), jnp.int32)
        state = AnchorState(self, self.header, counter, counter, None, None, Slot(()))  # type: ignore[arg-type]
        return state.with_arrays([self.tensor_slots(t) for t in self.layout.tensors])  # type: ignore[misc]


def design_anchor(layout: Layout, anchor: str) -> AnchorBlueprint:
    return AnchorBlueprint(layout, parse_anchor(anchor))


def parse_anchor(anchor: str) -> anchors.Anchor:
    _checks.require_static("anchor", anchor)
    if anchor in ("factored", "8bit"):
        return anchors.Factored() if anchor == "factored" else anchors.EightBit()
    if 0 < rank_of(anchor) <= _LARGEST_RANK:
        return anchors.LowRank(rank_of(anchor))
    raise ValueError(
        f"`anchor` must be 'factored', '8bit', or a rank from 'rank1' to 'rank{_LARGEST_RANK}'; "
        f"got {anchor!r}."
    )
