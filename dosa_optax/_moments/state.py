"""The states of the first stage and of the last: every tensor's second moment and momentum."""

import dataclasses
import functools
import math
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
import optax

from dosa_optax._core import xla
from dosa_optax._core.checks import rank_of, require_static
from dosa_optax._core.trees import Tree
from dosa_optax._layout.blueprint import Blueprint, PerTensor, Slot, beside, placeholder
from dosa_optax._layout.hidden import Hidden
from dosa_optax._layout.tensors import MOMENTUM_PINS, Layout, Tensor
from dosa_optax._moments.anchors import Anchor, Anchored, Arrays, anchor_named
from dosa_optax._moments.momentum import FORMATS, FourLevels, Levels, Momentum, Stored
from dosa_optax._moments.scalars import Hyperparameters, Scalars
from dosa_optax._moments.subspace import SubspaceMomentum
from dosa_optax._moments.sweep import Job, Jobs
from dosa_optax._moments.update import FirstMoment, SecondMoment

_LARGEST_RANK = 64
_MOST_COUNTED = 2**30
_MOST_PADDING = 1 / 32


class AnchorState(NamedTuple):
    """The second moments.

    Attributes:
      header: JSON that says how this state is laid out.
      not_finite: how many gradient elements were NaN or infinite, and so counted as zero.
      nu: like the parameters. The mean square of the gradient: Adam's for an exact tensor, and
        each line's for a factored one.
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

    def arrays(self, tensor: Tensor) -> Arrays:
        """A tensor's anchor. Like the other methods, this is for a bare state."""
        return self.nu[tensor.index], *(self.factors[tensor.index] or ())

    def estimate(self, tensor: Tensor) -> Anchored:
        return self.blueprint.anchors[tensor.index].estimate(self.arrays(tensor))

    def with_arrays(self, arrays: dict[int, Arrays]) -> "AnchorState":
        nu = self.nu.updated({k: each[0] for k, each in arrays.items()})
        factors = self.factors.updated({k: each[1:] or None for k, each in arrays.items()})
        return self._replace(nu=nu, factors=factors)

    def next_scalars(self, hyper: Hyperparameters, forget_start: bool) -> Scalars:
        return Scalars.at(optax.safe_increment(self.count), hyper, forget_start)

    def jobs(self) -> Jobs:
        anchors, tensors = self.blueprint.anchors, self.blueprint.layout.filled
        return {t.index: Job(SecondMoment(anchors.get(t.index)), self.arrays(t)) for t in tensors}

    def advanced(self, step: jax.Array, kept: dict[int, tuple[Arrays, jax.Array]]) -> "AnchorState":
        counts = [self.not_finite.astype(jnp.float32), *(count for _, count in kept.values())]
        total = jnp.minimum(xla.computed_once(jnp.concatenate(counts, None)).sum(), _MOST_COUNTED)
        state = self.with_arrays({k: arrays for k, (arrays, _) in kept.items()})
        return state._replace(count=step, not_finite=total.astype(jnp.int32))


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class AnchorBlueprint(Blueprint):
    """`decays` are `b1` and `b2` at `init`, unless they were traced. Only `convert` reads them."""

    anchor: str
    decays: tuple[float | None, ...] = dataclasses.field(default=(None, None), compare=False)

    @functools.cached_property
    def anchors(self) -> dict[int, Anchor]:
        """By the index of each compressed tensor."""
        names = ((t, "dense" if "v" in t.pins else self.anchor) for t in self.layout.compressed)
        return {tensor.index: anchor_named(name, tensor.matrix) for tensor, name in names}

    def tensor_slots(self, tensor: Tensor) -> Tree:
        if tensor.why_exact:
            return (beside(tensor, tensor.shape) if tensor.size else placeholder(tensor),)
        shapes = self.anchors[tensor.index].shapes(tensor.shape)
        return tuple(beside(tensor, *each) for each in shapes)

    def design(self) -> AnchorState:
        counter, empty = Slot((), jnp.int32), PerTensor([None] * len(self.layout.tensors))
        state = AnchorState._make([self, self.header, counter, counter, empty, empty, Slot(())])
        return state.with_arrays({t.index: self.tensor_slots(t) for t in self.layout.tensors})

    def describe(self) -> dict[str, object]:
        def entry(tensor: Tensor) -> list[object]:
            if tensor.why_exact:
                return [tensor.layer_axis]
            sides = tensor.matrix.row_axes, tensor.matrix.column_axes
            return [tensor.layer_axis, *sides, self.anchors[tensor.index].name]

        anchors = self.layout.by_kind(list(map(entry, self.layout.tensors)))
        return {"model": self.layout.model, "anchors": anchors}


class BlendState(NamedTuple):
    """The momentum.

    Attributes:
      header: JSON that says how this state is laid out.
      mu: like the parameters. Adam's for an exact tensor, or else momentum's values, its packed
        levels, or the rows' side of a subspace.
      factor: at a parameter's path, each line's scale for integer momentum, or the columns' side.
      rule: the state of the rule that chooses `alpha`, if one does.
    """

    blueprint: "BlendBlueprint"
    header: jax.Array
    mu: Tree
    factor: Tree
    rule: Tree

    def stored(self, tensor: Tensor) -> Stored:
        """A tensor's momentum. Like the other methods, this is for a bare state."""
        return Stored(self.mu[tensor.index], self.factor[tensor.index])

    def with_stored(self, stored: dict[int, Stored]) -> "BlendState":
        mu = self.mu.updated({k: each.values for k, each in stored.items()})
        factor = self.factor.updated({k: each.factor for k, each in stored.items()})
        return self._replace(mu=mu, factor=factor)

    def jobs(self, nesterov: bool, hidden: Hidden, params: list[jax.Array | None]) -> Jobs:
        """`params` has those that scale their updates."""

        def part(tensor: Tensor) -> FirstMoment:
            momentum = self.blueprint.momenta.get(tensor.index)
            scaled = params[tensor.index] is not None
            plain = FirstMoment(tensor.matrix, momentum, nesterov, gain=hidden.gain, scaled=scaled)
            if tensor.index not in hidden.indices:
                return plain
            if isinstance(momentum, FourLevels):
                momentum = dataclasses.replace(momentum, repaid=0.0)
            # Muon takes Nesterov's form, which lets the small directions that it lifts be fresh.
            together = any(tensor.spec[0])
            return dataclasses.replace(
                plain,
                momentum=momentum,
                nesterov=True,
                orthogonalized=True,
                layers_together=together,
            )

        tensors = self.blueprint.layout.filled
        return {t.index: Job(part(t), (self.stored(t), params[t.index])) for t in tensors}


class AlphaRule(Protocol):
    """What the last stage must know of a rule for the blend, to make room for it."""

    @property
    def name(self) -> str: ...

    def slots(self, layout: Layout) -> Tree: ...


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class BlendBlueprint(Blueprint):
    """`momentum` names the format of the tensors that are not pinned.

    Attributes:
      orthogonalized: the indices that `init` selected, for `plan`.
      widens_thin: thin matrices have at least 8 bits.
    """

    momentum: str | None
    mu_dtype: str
    rule: AlphaRule | None = None
    orthogonalized: frozenset[int] = dataclasses.field(default=frozenset(), compare=False)
    widens_thin: bool = False

    @functools.cached_property
    def momenta(self) -> dict[int, Momentum]:
        """By the index of each compressed tensor that has any."""

        def name(tensor: Tensor) -> str | None:
            pinned = (pin for pin in tensor.pins if pin in MOMENTUM_PINS)
            return next(pinned, None) if tensor.pins else self.momentum

        names = ((tensor, name(tensor)) for tensor in self.layout.compressed)
        return {t.index: self._in_format(t, name) for t, name in names if name}

    @property
    def formats(self) -> set[str]:
        """Those that the free tensors have. A rank also stands for its thin matrices' 8 bits."""
        free = (self.momenta[tensor.index] for tensor in self.layout.unpinned if self.momentum)
        return {str(self.momentum) if rank_of(self.momentum) else each.name for each in free}

    def tensor_slots(self, tensor: Tensor) -> Tree:
        momentum = self.momenta.get(tensor.index)
        if momentum is None:
            has_mu = tensor.why_exact and tensor.size
            mu = beside(tensor, tensor.shape, self.mu_dtype) if has_mu else placeholder(tensor)
            return Stored._make([mu, None])
        values, *factor = (beside(tensor, *each) for each in momentum.shapes(tensor.shape))
        if isinstance(momentum, Levels) and self._keeps_sharding(momentum, tensor):
            values = dataclasses.replace(values, spec=tensor.spec)
        return Stored._make([values, factor[0] if factor else None])

    def design(self) -> BlendState:
        empty = PerTensor([None] * len(self.layout.tensors))
        rule = self.rule.slots(self.layout) if self.rule else None
        state = BlendState._make([self, self.header, empty, empty, rule])
        return state.with_stored({t.index: self.tensor_slots(t) for t in self.layout.tensors})

    def describe(self) -> dict[str, object]:
        def entry(tensor: Tensor) -> list[object]:
            momentum = self.momenta.get(tensor.index)
            if isinstance(momentum, Levels):
                return [momentum.name, momentum.axis]
            return [momentum.name] if momentum else []

        momentum = self.layout.by_kind(list(map(entry, self.layout.compressed)))
        rule = {"alpha": self.rule.name} if self.rule else {}
        return {"mu": self.mu_dtype, "momentum": momentum, **rule}

    def _in_format(self, tensor: Tensor, name: str) -> Momentum:
        matrix = tensor.matrix
        if rank_of(name):
            # In a thin matrix, all the momentum in 8 bits takes less than its subspace.
            subspace, name = SubspaceMomentum(matrix, name), "int8"
            if subspace.bits <= 8:
                return subspace
        if not FORMATS[name].spacing:
            return Momentum(matrix, name)
        # There rare rows share their scale with common ones.
        name = "int8" if self.widens_thin and matrix.line_length > matrix.lines else name

        def drawbacks(option: Levels) -> tuple[float, bool]:
            packing = option.packing(tensor.shape)
            padding = math.prod(packing.words_shape) * packing.fields / tensor.size - 1
            return max(padding, _MOST_PADDING), not self._keeps_sharding(option, tensor)

        # Neighbouring rows come first: a TPU is slow at packing along the last axis.
        kind, axes = FourLevels if name == "int2" else Levels, matrix.row_axes[::-1]
        best = min((kind(matrix, name, axis) for axis in axes + matrix.column_axes), key=drawbacks)
        # If its blocks do not divide a shard, six bits would be replicated, and take far more.
        if name == "int6" and not self._keeps_sharding(best, tensor):
            return self._in_format(tensor, "int8")
        return best

    def _keeps_sharding(self, levels: Levels, tensor: Tensor) -> bool:
        """Whether no word straddles two stripes of the packed axis."""
        layout, mesh_axes = self.layout, tensor.spec[levels.axis]
        if not mesh_axes:
            return True
        stripes = dict(zip(layout.stripe_axes, layout.stripes, strict=True))
        count = stripes.get(mesh_axes, max(layout.stripes))
        return tensor.shape[levels.axis] % (levels.packing(tensor.shape).block * count) == 0


def require_momentum(value: object, b1: float | None, *others: str) -> None:
    """Refuses an unknown format, and one too narrow for a `b1` that is known."""
    require_static("momentum", value)
    choices = (*others, None, *FORMATS)
    named = isinstance(value, str | None) and value in choices
    if not named and not 0 < rank_of(value) <= _LARGEST_RANK:
        raise ValueError(
            f"`momentum` must be one of {', '.join(map(repr, choices))}, or a rank from 'rank1' "
            f"to 'rank{_LARGEST_RANK}'; got {value!r}."
        )
    if isinstance(value, str) and not suits(value, b1):
        wider = next(name for name in FORMATS if suits(name, b1))
        raise ValueError(
            f"With b1={b1}, the rounding noise of `momentum={value!r}` would swamp the momentum "
            f"itself. Choose {wider!r} or a rank such as 'rank8', or lower `b1`."
        )


def suits(momentum: str, b1: float | None) -> bool:
    return b1 is None or momentum not in FORMATS or b1 <= FORMATS[momentum].longest_decay
