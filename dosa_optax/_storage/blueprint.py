"""The static half of a stage's state, from which its arrays, bytes and shardings all follow."""

import dataclasses
import functools
import hashlib
import json
import math
import sys
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh, Mesh, PartitionSpec
from jax.typing import DTypeLike

from dosa_optax._storage.layout import Axes, Layout

FORMAT_VERSION = 1


@dataclasses.dataclass(frozen=True, eq=False)
class Slot:
    """A state array before it is allocated."""

    shape: tuple[int, ...]
    dtype: DTypeLike = jnp.float32
    spec: tuple[Axes, ...] = ()
    fill: Any = 0

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * jnp.dtype(self.dtype).itemsize

    def spec_on(self, mesh: Mesh | AbstractMesh) -> PartitionSpec:
        """The spec, less any axes that this mesh lacks or that do not divide the array."""
        entries = []
        for size, axes in zip(self.shape, self.spec, strict=False):
            present = tuple(axis for axis in axes if axis in mesh.axis_names)
            divides = size % math.prod(mesh.shape[axis] for axis in present) == 0
            entries.append(present if present and divides else None)
        return PartitionSpec(*entries)


def striped(layout: Layout, *shape: int, dtype: DTypeLike = jnp.float32) -> Slot:
    """An array with a part of `shape` in every stripe."""
    return Slot((*layout.stripes, *shape), dtype, layout.stripe_axes)


def total_bytes(slots: Any) -> int:
    return sum(slot.nbytes for slot in jax.tree.leaves(slots))


@dataclasses.dataclass(frozen=True, eq=False)
class Blueprint:
    """A pytree node without leaves: it rides in the state's structure and costs no bytes.

    Subclasses are frozen dataclasses of plain values, so their `repr` identifies them.
    """

    layout: Layout

    def __init_subclass__(cls) -> None:
        jax.tree_util.register_static(cls)

    def __post_init__(self) -> None:
        _teach_flax_to_skip(type(self))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Blueprint) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._key[:8]})"

    @functools.cached_property
    def _key(self) -> str:
        values = [getattr(self, field.name) for field in dataclasses.fields(self)]
        return hashlib.sha256(repr((type(self).__name__, values)).encode()).hexdigest()

    def slots(self) -> Any:
        """The stage's state, with a `Slot` for every array."""
        raise NotImplementedError

    def identity(self) -> list[Any]:
        """What gives this stage's stored numbers their meaning, beyond the layout."""
        raise NotImplementedError

    @functools.cached_property
    def header(self) -> Slot:
        """The format version, then 64 bits of fingerprint."""
        digest = hashlib.sha256(json.dumps([self.layout.identity(), self.identity()]).encode())
        words = [FORMAT_VERSION, *np.frombuffer(digest.digest()[:8], "<u4")]
        return Slot((3,), jnp.uint32, fill=np.array(words, np.uint32))

    @property
    def nbytes(self) -> int:
        return total_bytes(self.slots())


@functools.cache
def _register_with(serialization: Any, kind: type) -> None:
    serialization.register_serialization_state(kind, lambda _: {}, lambda template, _: template)


def _teach_flax_to_skip(kind: type) -> None:
    """`flax.serialization` rejects unknown nodes. Flax is optional, so it is never imported."""
    if serialization := sys.modules.get("flax.serialization"):
        _register_with(serialization, kind)
