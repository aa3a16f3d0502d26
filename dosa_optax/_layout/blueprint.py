"""The static half of a stage's state, from which its arrays, bytes and shardings all follow."""

import contextlib
import dataclasses
import functools
import hashlib
import importlib
import json
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from dosa_optax._core.numerics import Shape
from dosa_optax._core.trees import Tree
from dosa_optax._layout.sharding import Spec
from dosa_optax._layout.tensors import Layout, Tensor

FORMAT_VERSION = 3
MIGRATE = "Restore it without a template, and pass that to dosa.migrate."

# Options by name, as text.
Options = tuple[tuple[str, str], ...]


@dataclasses.dataclass(frozen=True, eq=False)
class Slot:
    """A state array before it is allocated. All but a header start as zeros.

    Attributes:
      spec: how it is sharded, by what the user or Flax said.
      follows: the parameter whose axes it keeps, and whose placement it therefore takes.
      divisible: the axis to shard if the parameters are sharded and nothing says how.
    """

    shape: Shape
    dtype: DTypeLike = jnp.float32
    spec: Spec = ()
    follows: int | None = None
    divisible: int | None = None
    fill: ArrayLike = 0

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * jnp.dtype(self.dtype).itemsize


def beside(tensor: Tensor, shape: Shape, dtype: DTypeLike = jnp.float32) -> Slot:
    """An array with a tensor's axes, which shares the sharding of those that it keeps whole."""
    pairs = zip(tensor.spec, tensor.shape, shape, strict=False)
    spec = tuple(axes if kept == size else () for axes, size, kept in pairs)
    return Slot(shape, dtype, spec, follows=tensor.index)


def placeholder(tensor: Tensor) -> Slot:
    """Stands for a moment that a tensor lacks, in a tree that needs a leaf for every parameter."""
    return beside(tensor, (1,) * len(tensor.shape), jnp.int8)


def total_bytes(slots: Tree) -> int:
    return sum(slot.nbytes for slot in jax.tree.leaves(slots))


class PerTensor(tuple[Tree, ...]):
    """One entry for each parameter. In the state that users hold, it is a tree like theirs."""

    def updated(self, entries: dict[int, Tree]) -> "PerTensor":
        return PerTensor(entries.get(index, old) for index, old in enumerate(self))


jax.tree_util.register_pytree_node(
    PerTensor, lambda entries: (tuple(entries), None), lambda _, entries: PerTensor(entries)
)


@dataclasses.dataclass(frozen=True, eq=False)
class Blueprint:
    """A pytree node without leaves: it rides in the state's structure and costs no bytes.

    Subclasses are frozen dataclasses of plain values, so their `repr` identifies them.

    Attributes:
      made_with: the options that shaped it. An optimizer with others refuses the state.
    """

    layout: Layout
    made_with: Options = dataclasses.field(default=(), kw_only=True)

    def __init_subclass__(cls) -> None:
        jax.tree_util.register_static(cls)

    def __post_init__(self) -> None:
        _teach_flax(type(self))  # type: ignore[arg-type]

    def __setstate__(self, fields: dict[str, Any]) -> None:
        vars(self).update(fields)
        self.__post_init__()

    def __getstate__(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Blueprint) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._key[:8]})"

    @functools.cached_property
    def _key(self) -> str:
        values = [getattr(self, field.name) for field in dataclasses.fields(self) if field.compare]
        return hashlib.sha256(repr((type(self).__name__, values)).encode()).hexdigest()

    @functools.cached_property
    def slots(self) -> Tree:
        """The stage's state, with a `Slot` for every array."""
        return self.design()

    def design(self) -> Tree:
        raise NotImplementedError

    def describe(self) -> dict[str, object]:
        """Every choice that gives this stage's stored numbers their meaning."""
        raise NotImplementedError

    @functools.cached_property
    def header(self) -> Slot:
        """The description as JSON, so that a saved state says what it is."""
        text = json.dumps({"format": FORMAT_VERSION} | self.describe(), separators=(",", ":"))
        return Slot((len(text),), jnp.uint8, fill=np.frombuffer(text.encode(), np.uint8))

    @property
    def nbytes(self) -> int:
        return total_bytes(self.slots)

    def require_made_with(self, options: Options) -> None:
        theirs = dict(self.made_with)
        for name, ours in options:
            if theirs.get(name, ours) != ours:
                raise ValueError(
                    f"This state was made with another `{name}` than this optimizer's "
                    f"({theirs[name]}, not {ours}). Keep the old value, or move the state with "
                    "dosa.convert."
                )


@functools.cache
def _teach_flax(kind: Any) -> None:
    """`flax.serialization` rejects unknown nodes, and the user may import it at any time."""
    mark = f"format_{FORMAT_VERSION}"

    def restore(template: Blueprint, saved: dict[str, object]) -> Blueprint:
        if mark not in saved:
            raise ValueError(
                "Another release of dosa-optax saved this optimizer state. Read it with "
                "flax.serialization.msgpack_restore, and pass that to dosa.migrate."
            )
        return template

    with contextlib.suppress(ImportError):
        register = importlib.import_module("flax.serialization").register_serialization_state
        register(kind, lambda _: {mark: {}}, restore)
