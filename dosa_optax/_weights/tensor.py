"""A packed tensor, and its format. Saved weights depend on everything in this file."""

import contextlib
import dataclasses
import functools
import importlib
import math

import jax
import jax.numpy as jnp

from dosa_optax._step.packing import Packing

FORMAT_VERSION = 1
BITS = 8, 10, 12
GROUP = 64


@jax.tree_util.register_pytree_with_keys_class
@dataclasses.dataclass(frozen=True, eq=False)
class Packed:
    """A weight is its *level*, `codes * 2**(bits - 8) + low bits`, times its group's scale.

    All three arrays have the tensor's axes, so that one partition spec serves them all.

    Attributes:
      codes: int8, in the tensor's shape.
      low_bits: int32 words of signed fields along the last axis, or None at 8 bits.
      scales: bfloat16, one for each `GROUP` neighbours along the last axis.
      dtype: the one that it unpacks to.
    """

    codes: jax.Array
    low_bits: jax.Array | None
    scales: jax.Array
    bits: int
    dtype: jnp.dtype

    def __post_init__(self) -> None:
        _teach_flax()

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return Packed, (self.codes, self.low_bits, self.scales, self.bits, self.dtype)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.codes.shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def arrays(self) -> dict[str, jax.Array | None]:
        """Their names carry the format, so a checkpoint cannot be read as another by mistake."""
        # Optax 0.2.6 casts injected hyperparameters to the first leaf's dtype, so it is a float.
        names = "scales", "codes", "low_bits"
        return {f"{x}_v{FORMAT_VERSION}_{self.bits}bit": getattr(self, x) for x in names}

    def tree_flatten_with_keys(self) -> tuple[list[tuple[object, object]], tuple[int, jnp.dtype]]:
        children = [(jax.tree_util.DictKey(name), x) for name, x in self.arrays().items()]
        return [*children], (self.bits, self.dtype)

    @classmethod
    def tree_unflatten(cls, static: tuple[int, jnp.dtype], arrays: list[jax.Array]) -> "Packed":
        return cls(arrays[1], arrays[2], arrays[0], *static)


def is_packed(node: object) -> bool:
    return isinstance(node, Packed)


def low_packing(shape: tuple[int, ...], bits: int) -> Packing:
    return Packing(shape, len(shape) - 1, bits - 8)


def levels_of(packed: Packed) -> jax.Array:
    codes = packed.codes.astype(jnp.int32)
    if packed.low_bits is None:
        return codes
    low = low_packing(packed.shape, packed.bits).unpack(packed.low_bits)
    return (codes << packed.bits - 8) + low


def with_levels(packed: Packed, levels: jax.Array, scales: jax.Array) -> Packed:
    """Each code is the nearest, so the low bits are as often negative as not."""
    codes, low, extra = levels, None, packed.bits - 8
    if extra:
        codes = levels + 2 ** (extra - 1) >> extra
        low = low_packing(packed.shape, packed.bits).pack(levels.astype(jnp.int32))
    return Packed(codes.astype(jnp.int8), low, scales, packed.bits, packed.dtype)


@functools.cache
def _teach_flax() -> None:
    """`flax.serialization` rejects unknown nodes, and the user may import it at any time."""

    def restore(like: Packed, saved: dict[str, jax.Array]) -> Packed:
        if saved.keys() != like.arrays().keys():
            raise ValueError(
                f"The saved tensor holds {sorted(saved)}, and the template {[*like.arrays()]}. "
                "Pack the template with the `bits` that the weights were saved in."
            )
        return Packed.tree_unflatten((like.bits, like.dtype), [saved[x] for x in like.arrays()])

    with contextlib.suppress(ImportError):
        register = importlib.import_module("flax.serialization").register_serialization_state
        register(Packed, Packed.arrays, restore)
