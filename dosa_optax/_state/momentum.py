"""The last stage's state: every tensor's momentum, and the blend's coefficients."""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from dosa_optax import _checks
from dosa_optax._state.anchors import AnchorBlueprint
from dosa_optax._state.blueprint import Blueprint, PerTensor, Slot, beside, placeholder
from dosa_optax._state.hidden import Hidden
from dosa_optax._state.layout import Layout, Tensor
from dosa_optax._step.dense import DenseMomentum, Stored
from dosa_optax._step.formats import FORMATS, Format, rank_of
from dosa_optax._step.layers import Tree
from dosa_optax._step.subspace import SubspaceMomentum
from dosa_optax._step.tensor import Paging, TensorPlan

_MOST_PADDING = 1 / 32


class Finish(NamedTuple):
    """The options that shape the last steps of an update. `hidden` are those to orthogonalise."""

    nesterov: bool
    hidden: Hidden


class BlendState(NamedTuple):
    """The momentum, and the blend's coefficients.

    Attributes:
      alpha: each sketched tensor's coefficient if a rule chooses it, else None.
      trial: what the rule `"lcb"` has seen, else None.
      mu: like the parameters. Adam's for an exact tensor, or else dense momentum's values, or
        the rows' side of a subspace.
      factor: at a parameter's path, each line's scale for integer momentum, or the columns' side.
    """

    blueprint: "BlendBlueprint"
    header: jax.Array
    alpha: Tree
    trial: Tree
    mu: Tree = None
    factor: Tree = None

    def stored(self, tensor: Tensor) -> Stored:
        """A tensor's momentum, in a bare state."""
        return Stored(self.mu[tensor.index], self.factor[tensor.index])

    def with_stored(self, stored: list[Stored]) -> "BlendState":
        mu, factor = map(PerTensor, zip(*stored, strict=True))
        return self._replace(mu=mu, factor=factor)

    def kept(self, tensor: Tensor) -> Stored | None:
        """`stored`, or None in place of a placeholder."""
        keeps = tensor.why_exact or tensor.index in self.blueprint.dense
        return self.stored(tensor) if keeps else None

    def with_kept(self, kept: dict[int, Stored | None]) -> "BlendState":
        tensors = self.blueprint.layout.tensors
        return self.with_stored([kept.get(t.index) or self.stored(t) for t in tensors])


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class BlendBlueprint(Blueprint):
    """With `placeholders`, `mu` has a leaf even for a tensor without momentum."""

    rule: str | None
    momentum: str | None
    mu_dtype: str
    placeholders: bool

    def identity(self) -> list[Any]:
        formats = [[index, *_identity(each)] for index, each in self.dense.items()]
        return ["blend", self.rule, self.mu_dtype, formats]

    @functools.cached_property
    def dense(self) -> dict[int, DenseMomentum | SubspaceMomentum]:
        """By tensor index."""
        names = [
            (t, t.pinned_momentum if t.pins else self.momentum) for t in self.layout.compressed
        ]
        return {t.index: self._in_format(t, name) for t, name in names if name}

    def _in_format(self, tensor: Tensor, name: str) -> DenseMomentum | SubspaceMomentum:
        if rank_of(name):
            # In a thin matrix, all the momentum in 8 bits takes less than its subspace.
            subspace, name = SubspaceMomentum(rank_of(name), tensor.matrix), "int8"
            if subspace.bits <= 8:
                return subspace
        return _packed(self.layout, tensor, FORMATS[name])

    def plan(
        self, tensor: Tensor, anchors: AnchorBlueprint, finish: Finish, paging: Paging | None = None
    ) -> TensorPlan:
        momentum, hidden = self.dense.get(tensor.index), tensor.index in finish.hidden.indices
        if hidden and isinstance(momentum, DenseMomentum):
            momentum = dataclasses.replace(momentum, repays=False)
        return dataclasses.replace(
            anchors.plan(tensor, self.momentum),
            momentum=momentum,
            # Muon takes Nesterov's form, which lets the small directions that it lifts be fresh.
            nesterov=finish.nesterov or hidden,
            orthogonalized=hidden,
            layers_together=hidden and any(tensor.spec[:1]),
            paging=paging,
            gain=finish.hidden.gain,
        )

    def tensor_slots(self, tensor: Tensor) -> Stored:
        if tensor.index in self.dense:
            return _slots(self.dense[tensor.index], self.layout, tensor)
        if tensor.why_exact and tensor.size:
            return Stored._make([beside(tensor, tensor.shape, self.mu_dtype), None])
        return Stored._make([placeholder(tensor, "int8") if self.placeholders else None, None])

    def trial_slots(self) -> Tree:
        # The paper's rules build on this module, and only one of them keeps such state.
        from dosa_optax._paper.alpha_rules import trial_slots

        return trial_slots(self.layout)

    def design(self) -> BlendState:
        alpha = Slot((len(self.layout.sketchable),)) if self.rule else None
        trial = self.trial_slots() if self.rule == "lcb" else None
        state = BlendState(self, self.header, alpha, trial)  # type: ignore[arg-type]
        return state.with_stored([self.tensor_slots(tensor) for tensor in self.layout.tensors])


def design_blend(
    layout: Layout, alpha: object, momentum: str | None, mu_dtype: DTypeLike | None
) -> BlendBlueprint:
    dtype = _checks.float_dtype_name("mu_dtype", mu_dtype)
    return BlendBlueprint(
        layout, rule_of(layout, alpha), momentum, dtype, is_whole(alpha, momentum)
    )


def rule_of(layout: Layout, alpha: object) -> str | None:
    return alpha if isinstance(alpha, str) and layout.sketchable else None


def is_whole(alpha: object, momentum: str | None) -> bool:
    """Whether `mu` has a leaf for every parameter. Sketches may need the last byte instead."""
    return alpha is None or momentum is not None


def _identity(momentum: DenseMomentum | SubspaceMomentum) -> list[str | int]:
    if isinstance(momentum, SubspaceMomentum):
        return [f"rank{momentum.rank}"]
    return [momentum.format.name, momentum.axis]


def _slots(momentum: DenseMomentum | SubspaceMomentum, layout: Layout, tensor: Tensor) -> Stored:
    slots: list[Slot | None]
    if isinstance(momentum, SubspaceMomentum):
        slots = [beside(tensor, (*s, 2 * momentum.rank), jnp.bfloat16) for s in momentum.sides]
    elif not momentum.format.is_integer:
        slots = [beside(tensor, tensor.shape, momentum.format.name), None]
    else:
        words = beside(tensor, momentum.packing.words_shape, momentum.packing.dtype)
        if _keeps_sharding(momentum, layout, tensor):
            words = dataclasses.replace(words, spec=tensor.spec)
        slots = [words, beside(tensor, tensor.matrix.without(tensor.matrix.along), jnp.bfloat16)]
    return Stored._make(slots)


def _packed(layout: Layout, tensor: Tensor, kind: Format) -> DenseMomentum:
    """Packs neighbouring rows if it can: a TPU is slow at packing along the last axis."""
    matrix = tensor.matrix
    options = [DenseMomentum(kind, matrix, a) for a in matrix.row_axes[::-1] + matrix.column_axes]

    def drawbacks(option: DenseMomentum) -> tuple[float, bool]:
        words, fields = math.prod(option.packing.words_shape), option.packing.fields
        padding = max(words * fields / tensor.size - 1, _MOST_PADDING)
        return padding, not _keeps_sharding(option, layout, tensor)

    return min(options, key=drawbacks) if kind.is_integer else options[0]


def _keeps_sharding(momentum: DenseMomentum, layout: Layout, tensor: Tensor) -> bool:
    """Whether no word straddles two stripes of the packed axis."""
    axis = momentum.axis
    if axis >= len(tensor.spec) or not tensor.spec[axis]:
        return True
    stripes = dict(zip(layout.stripe_axes, layout.stripes, strict=True))
    count = stripes.get(tensor.spec[axis], max(layout.stripes))
    return tensor.shape[axis] % (momentum.packing.fields * count) == 0
