"""A tensor's *direction*, `g / (sqrt(v) + eps)`: described by small arrays, and never stored."""

import dataclasses
from typing import Protocol

import jax
import jax.numpy as jnp

from dosa_optax._step import rule
from dosa_optax._step.anchors import Anchor, Arrays
from dosa_optax._step.numerics import Hyperparameters, clean, straight_through, widen
from dosa_optax._step.scalars import Scalars


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Source:
    """A compressed tensor's gradient and anchor.

    All its arrays broadcast to the tensor, so mapping a view over it gives any part of it. If it
    has `gains`, one along the lines and one across them, they stand for `1 / (root + eps)`.
    """

    grad: jax.Array
    limit: jax.Array
    anchor: Arrays
    gains: tuple[jax.Array, jax.Array] | None
    kind: Anchor = dataclasses.field(metadata={"static": True})

    @property
    def clean(self) -> jax.Array:
        return clean(self.grad, self.limit)

    @property
    def root(self) -> jax.Array:
        return self.kind.root(self.anchor)

    def direction(self, hyper: Hyperparameters) -> jax.Array:
        if self.gains is None:
            return rule.precondition(self.clean, self.root, hyper)
        return self.clean * self.gains[1] * self.gains[0]

    def under(self, v: jax.Array, hyper: Hyperparameters) -> jax.Array:
        """The direction with an exact `v`."""
        return rule.precondition(self.clean, jnp.sqrt(v), hyper)


class Promoted(Protocol):
    """What the pool holds of one tensor. Its masks broadcast to the tensor."""

    def has_v(self) -> jax.Array | None: ...

    def has_momentum(self) -> jax.Array | None: ...

    def v(self) -> jax.Array: ...

    def averaged(self, clipped: jax.Array) -> jax.Array:
        """The step of the tiles that have momentum, given their clipped direction."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Direction:
    """All that is known of a direction before its elements are computed.

    Attributes:
      energy: each line's mean square.
      mean_square: each layer's.
      density: the share of a line's elements in which the gradient is not idle, for each layer.
      saturated: for each layer, whether an outlier may have been held at `source.limit`.
      from_pool: the part of `mean_square` that comes from tiles with an exact `v`.
      blended: `source.grad` holds the direction itself, except where the pool has a `v`.
    """

    source: Source
    energy: jax.Array
    mean_square: jax.Array
    density: jax.Array
    saturated: jax.Array
    promoted: Promoted | None = None
    from_pool: jax.Array | None = None
    blended: bool = dataclasses.field(default=False, metadata={"static": True})

    def clip(self, scalars: Scalars) -> jax.Array:
        """What each layer is multiplied by."""
        if scalars.threshold is None:
            return jnp.ones_like(self.mean_square)
        return rule.clipping_factor(self.mean_square, scalars.threshold)

    def elements(self, scalars: Scalars) -> jax.Array:
        """Before the clip. Where the pool has momentum, this is its step over the clip."""
        direction = self.unaveraged(scalars.hyper)
        if self.promoted and (has_momentum := self.promoted.has_momentum()) is not None:
            clip = self.clip(scalars)
            averaged = self.promoted.averaged(clip * direction) * (1 / clip)
            return straight_through(jnp.where(has_momentum, averaged, direction), direction)
        return direction

    def unaveraged(self, hyper: Hyperparameters) -> jax.Array:
        source = self.source
        plain = widen(source.grad) if self.blended else source.direction(hyper)
        if not self.promoted or (has_v := self.promoted.has_v()) is None:
            return plain
        exact = source.under(self.promoted.v(), hyper)
        # The pool's integers carry no derivative, so its tiles take the anchor's.
        return straight_through(jnp.where(has_v, exact, plain), plain)

    def damped(self) -> jax.Array | int:
        """0 where the pool has already averaged the direction, and 1 elsewhere."""
        has_momentum = self.promoted.has_momentum() if self.promoted else None
        return 1 if has_momentum is None else ~has_momentum

    @property
    def gains(self) -> tuple[jax.Array, jax.Array] | None:
        """`Source.gains`, if they alone make the direction."""
        return None if self.promoted or self.blended else self.source.gains
