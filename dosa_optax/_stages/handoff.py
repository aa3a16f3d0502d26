"""What the stages hand each other: gradients and compact state, never a dense estimate."""

import dataclasses
from typing import TYPE_CHECKING, NamedTuple, NoReturn

import jax
from jax.tree_util import PyTreeDef

from dosa_optax._step.direction import Direction
from dosa_optax._step.layers import Tree
from dosa_optax._step.scalars import Scalars

if TYPE_CHECKING:
    from dosa_optax._paper.sketches import SketchState
    from dosa_optax._pool.pages import Pool
    from dosa_optax._pool.paging import Paging, Table
    from dosa_optax._state.anchors import AnchorState

ORDER = ("factored_anchor", "sketch_moments", "lcb_select", "anchored_blend")
ADVICE = (
    f"The stages must be adjacent and in the order {', '.join(ORDER)}; only the middle two may "
    "be left out. Put other transformations before the first or after the last."
)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Paged:
    """The pool after `lcb_select`, and by tensor index how to read it."""

    pool: "Pool"
    tables: dict[int, "Table"]
    pagings: tuple[tuple[int, "Paging"], ...] = dataclasses.field(metadata={"static": True})


class Handoff(NamedTuple):
    """The stages' updated bare states, and by tensor index each compressed tensor's direction."""

    grads: list[jax.Array]
    scalars: Scalars
    anchor: "AnchorState"
    directions: dict[int, Direction]
    sketch: "SketchState | None" = None
    paged: Paged | None = None


@dataclasses.dataclass(frozen=True, repr=False)
class UnfinishedDosaUpdate:
    """Refuses to be flattened, so that no foreign transformation works on half an update.

    The last four are options of earlier stages, which later ones act on or check.
    """

    handoff: Handoff
    treedef: PyTreeDef
    last_stage: str
    nesterov: bool
    mu_dtype: str
    anchor_momentum: str | None
    pool_momentum: str | None = None

    def __repr__(self) -> str:
        return f"<the output of {self.last_stage}, which only a later DOSA stage reads. {ADVICE}>"

    def refuse(self, *_: Tree) -> NoReturn:
        raise TypeError(f"Only a later DOSA stage can read {self.last_stage}'s output. {ADVICE}")


jax.tree_util.register_pytree_node(
    UnfinishedDosaUpdate, UnfinishedDosaUpdate.refuse, UnfinishedDosaUpdate.refuse
)
