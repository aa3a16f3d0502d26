"""Moves arrays between safetensors files and devices a slab at a time, so the host holds little."""

import functools
import json
import math
import os
import struct
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import optax
import safetensors

SLAB_ELEMENTS = 2**25
Tree: TypeAlias = optax.Params


class Stored(NamedTuple):
    path: Path
    name: str
    shape: tuple[int, ...]

    def read(self, rows: slice | None = None) -> np.ndarray:
        # Opened anew each time, so that the pages read so far do not stay mapped.
        with safetensors.safe_open(self.path, "numpy") as file:
            return file.get_slice(self.name)[rows] if rows else file.get_tensor(self.name)


class Pending(NamedTuple):
    """A tensor to write, which need not exist before its turn."""

    like: jax.ShapeDtypeStruct
    make: Callable[[], jax.Array]


def slabs(shape: tuple[int, ...]) -> list[slice | None]:
    """Parts of the first axis. A small array has one slab, which is None."""
    if math.prod(shape) <= SLAB_ELEMENTS:
        return [None]
    rows = max(SLAB_ELEMENTS // math.prod(shape[1:]), 1)
    return [slice(start, min(start + rows, shape[0])) for start in range(0, shape[0], rows)]


def nbytes(tree: Tree) -> int:
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(tree))


def zeros(shapes: Tree, shardings: Tree | None) -> Tree:
    def make() -> Tree:
        return jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), shapes)

    return jax.jit(make, out_shardings=shardings)()


def to_device(source: Stored, like: jax.ShapeDtypeStruct) -> jax.Array:
    if slabs(like.shape) == [None]:
        return jax.device_put(source.read().astype(like.dtype, copy=False), like.sharding)
    return fill(jnp.zeros(like.shape, like.dtype, device=like.sharding), source)


def fill(array: jax.Array, source: Stored) -> jax.Array:
    """`source`, in the memory of `array`, which it consumes."""
    for rows in slabs(array.shape):
        slab, start = source.read(rows).astype(array.dtype, copy=False), rows and rows.start
        # Waiting keeps slabs from queueing on the host.
        array = _put(array, slab, start, array.sharding).block_until_ready()
    return array


@functools.partial(jax.jit, static_argnums=3, donate_argnums=0, keep_unused=True)
def _put(
    array: jax.Array, slab: jax.Array, start: int | None, sharding: jax.sharding.Sharding
) -> jax.Array:
    filled = slab if start is None else jax.lax.dynamic_update_slice_in_dim(array, slab, start, 0)
    return jax.lax.with_sharding_constraint(filled, sharding)


def _to_host(array: jax.Array) -> Iterator[np.ndarray]:
    for rows in slabs(array.shape):
        # An array keeps what the host has read of it, so only short-lived copies are read.
        if rows:
            slab = jax.lax.dynamic_slice_in_dim(array, rows.start, rows.stop - rows.start)
        else:
            slab = jax.device_put(array, array.sharding, may_alias=False)
        yield np.ascontiguousarray(slab)


def write(path: Path, tensors: Mapping[str, Pending]) -> None:
    """A safetensors file. That library's own writer needs all the tensors on the host at once."""
    # Wider types go first, which keeps every tensor aligned.
    ordered = sorted(tensors.items(), key=lambda entry: -entry[1].like.dtype.itemsize)
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, (like, _) in ordered:
        start, end = end, end + nbytes(like)
        header[name] = {
            "dtype": _code(like.dtype),
            "shape": like.shape,
            "data_offsets": [start, end],
        }
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        for _, (_, make) in ordered:
            for slab in _to_host(make()):
                file.write(slab.reshape(-1).view(np.uint8).data)
        file.flush()
        os.fsync(file.fileno())


def _code(dtype: np.dtype) -> str:
    named = {"bfloat16": "BF16", "bool": "BOOL"}
    return named.get(dtype.name) or f"{dtype.kind.upper()}{8 * dtype.itemsize}"
