"""What the stages hand each other: gradients and compact state, never a dense estimate."""

import dataclasses
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp

from dosa_optax._pool.tiling import Tiling
from dosa_optax._step import rule
from dosa_optax._step.anchors import Anchor, Arrays, Factored
from dosa_optax._step.matrix import Matrix
from dosa_optax._step.numerics import Hyperparameters, clean, ratio

ORDER = ("factored_anchor", "sketch_moments", "lcb_select", "anchored_blend")
ADVICE = (
    f"The stages must be adjacent and in the order {', '.join(ORDER)}; only the middle two may "
    "be left out. Put other transformations before the first or after the last."
)
# What stands in an element of a patched gradient.
GRADIENT, DIRECTION, AVERAGED = 0, 1, 2


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Source:
    """A compressed tensor's gradient and anchor.

    All its arrays broadcast to the tensor, so mapping a view over it gives any part of it.
    """

    grad: jax.Array
    limit: jax.Array
    anchor: Arrays
    kind: Anchor = dataclasses.field(metadata={"static": True})

    @property
    def clean(self) -> jax.Array:
        return clean(self.grad, self.limit)

    @property
    def root(self) -> jax.Array:
        return self.kind.root(self.anchor)

    def direction(self, hyper: Hyperparameters) -> jax.Array:
        return rule.precondition(self.clean, self.root, hyper)

    @property
    def is_separable(self) -> bool:
        """Whether it has `gains`. They would overflow float16."""
        return isinstance(self.kind, Factored) and self.grad.dtype != jnp.float16

    def gains(self, matrix: Matrix, hyper: Hyperparameters) -> tuple[jax.Array, jax.Array]:
        """Those of the rows and the columns that make a direction, with epsilon on the lines'."""
        line, profile = self.anchor
        gains = 1 / hyper.denominator(line), jnp.where(profile > 0, ratio(1.0, profile), 0.0)
        return gains if matrix.lines_are_rows else gains[::-1]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Patch:
    """What `lcb_select` wrote into a tensor's gradient.

    Attributes:
      contents: for every tile in the pool's ledger, `GRADIENT`, `DIRECTION` or `AVERAGED`.
      first_tile: where this tensor's tiles begin.
      rescaled: the patches were multiplied by the anchor's denominator, so that all of the tensor
        is in the gradient's units, as a matrix product needs.
    """

    contents: jax.Array
    first_tile: jax.Array
    tiling: Tiling = dataclasses.field(metadata={"static": True})
    rescaled: bool = dataclasses.field(metadata={"static": True})

    def spread(self, layer: jax.Array | None) -> jax.Array:
        """`contents` in a shape that broadcasts to the tensor's, or to that layer's."""
        tiling, first = self.tiling.at(layer, self.first_tile)
        return tiling.spread(jax.lax.dynamic_slice_in_dim(self.contents, first, tiling.tiles))


class Handoff(NamedTuple):
    """The stages' updated bare states, and by tensor index what they found.

    Attributes:
      grads: every gradient as it came.
      sources: for compressed tensors. `lcb_select` patches their gradients.
      energies: the mean square of each line of the anchor's direction.
      patches: a `Patch`, and the mean square of each layer's direction with it.
    """

    grads: list[jax.Array]
    hyper: Hyperparameters
    anchor: Any = None
    sources: Any = None
    energies: Any = None
    sketch: Any = None
    patches: Any = None


@dataclasses.dataclass(frozen=True)
class Settings:
    """The options of earlier stages that later ones act on."""

    nesterov: bool
    mu_dtype: str
    momentum: str | None = None


@dataclasses.dataclass(frozen=True, repr=False)
class UnfinishedDosaUpdate:
    """Refuses to be flattened, so that no foreign transformation works on half an update."""

    handoff: Handoff
    settings: Settings
    treedef: Any
    last_stage: str

    def __repr__(self) -> str:
        return f"<the output of {self.last_stage}, which only a later DOSA stage reads. {ADVICE}>"

    def refuse(self, *_: Any) -> NoReturn:
        raise TypeError(f"Only a later DOSA stage can read {self.last_stage}'s output. {ADVICE}")


jax.tree_util.register_pytree_node(
    UnfinishedDosaUpdate, UnfinishedDosaUpdate.refuse, UnfinishedDosaUpdate.refuse
)


def scalar(value: Any) -> jax.Array | None:
    """An option as float32, so that changing it compiles nothing. None stays None."""
    return None if value is None else jnp.asarray(value, jnp.float32)
