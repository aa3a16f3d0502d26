"""The static half of a stage's state, from which its arrays, bytes and shardings all follow."""

import contextlib
import dataclasses
import functools
import hashlib
import importlib
import json
import math
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from dosa_optax._state.layout import Layout, Tensor
from dosa_optax._state.specs import Spec

FORMAT_VERSION = 2
HEADER_BYTES = 8


@dataclasses.dataclass(frozen=True, eq=False)
class Slot:
    """A state array before it is allocated. All but a header start as zeros.

    Attributes:
      spec: how it is sharded, by what the user or Flax said.
      follows: the parameter whose axes it keeps, and whose placement it therefore takes.
      divisible: the axis to shard if the parameters are sharded and nothing says how.
    """

    shape: tuple[int, ...]
    dtype: DTypeLike = jnp.float32
    spec: Spec = ()
    follows: int | None = None
    divisible: int | None = None
    fill: Any = 0

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * jnp.dtype(self.dtype).itemsize


def beside(tensor: Tensor, shape: tuple[int, ...], dtype: DTypeLike = jnp.float32) -> Slot:
    """An array with a tensor's axes, which shares the sharding of those that it keeps whole."""
    pairs = zip(tensor.spec, tensor.shape, shape, strict=False)
    spec = tuple(axes if kept == size else () for axes, size, kept in pairs)
    return Slot(shape, dtype, spec, follows=tensor.index)


def placeholder(tensor: Tensor, dtype: DTypeLike) -> Slot:
    """Stands for a moment that a tensor lacks, in a tree that needs a leaf for every parameter."""
    return beside(tensor, (1,) * len(tensor.shape), dtype)


def total_bytes(slots: Any) -> int:
    return sum(slot.nbytes for slot in jax.tree.leaves(slots))


class PerTensor(tuple[Any, ...]):
    """One entry for each parameter. In the state that users hold, it is a tree like theirs."""


jax.tree_util.register_pytree_node(
    PerTensor, lambda entries: (tuple(entries), None), lambda _, entries: PerTensor(entries)
)


@dataclasses.dataclass(frozen=True, eq=False)
class Blueprint:
    """A pytree node without leaves: it rides in the state's structure and costs no bytes.

    Subclasses are frozen dataclasses of plain values, so their `repr` identifies them.
    """

    layout: Layout

    def __init_subclass__(cls) -> None:
        jax.tree_util.register_static(cls)

    def __post_init__(self) -> None:
        _teach_flax_to_skip(cast(type, type(self)))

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
    def slots(self) -> Any:
        """The stage's state, with a `Slot` for every array."""
        return self.design()

    def design(self) -> Any:
        raise NotImplementedError

    def identity(self) -> list[Any]:
        """What gives this stage's stored numbers their meaning, beyond the layout."""
        raise NotImplementedError

    @functools.cached_property
    def header(self) -> Slot:
        """The format version and a fingerprint."""
        digest = hashlib.sha256(json.dumps([self.layout.identity(), self.identity()]).encode())
        words = [FORMAT_VERSION, int.from_bytes(digest.digest()[:4], "little")]
        return Slot((2,), jnp.uint32, fill=np.array(words, np.uint32))

    @property
    def nbytes(self) -> int:
        return total_bytes(self.slots)


@functools.cache
def _teach_flax_to_skip(kind: type) -> None:
    """`flax.serialization` rejects unknown nodes, and the user may import it at any time."""
    with contextlib.suppress(ImportError):
        register = importlib.import_module("flax.serialization").register_serialization_state
        register(kind, lambda _: {}, lambda template, _: template)
