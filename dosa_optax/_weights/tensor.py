"""One packed tensor: its format, on which saved weights depend, reading it and adding to it."""

import contextlib
import dataclasses
import functools
import importlib
import math

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from dosa_optax._core import xla
from dosa_optax._core.marking import Operands, per_row
from dosa_optax._core.numerics import TINY, pad_axis
from dosa_optax._core.packing import Packing
from dosa_optax._layout import placement

FORMAT_VERSION = 1
BITS = 8, 10, 12
GROUP = 64
# A new scale leaves the largest weight this much room to grow.
_HEADROOM = 1.1
# A group that uses no more than this share of its levels gets a finer scale.
_TOO_COARSE = 1 / 2


@jax.tree_util.register_pytree_with_keys_class
@dataclasses.dataclass(frozen=True, eq=False)
class Packed:
    """A tensor as `pack` holds it. `unpack` gives its values.

    A weight is its *level*, `codes * 2**(bits - 8) + low bits`, times its group's scale. All three
    arrays have the tensor's axes, so that one partition spec serves them all.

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


def values(packed: Packed, dtype: DTypeLike | None = None) -> jax.Array:
    def read(_: object, packed: Packed, *__: None) -> jax.Array:
        product = functools.partial(_values, dtype=jnp.dtype(dtype or packed.dtype))
        return placement.call_on_any_mesh(product, packed, like=packed.codes)

    return per_row(read, Operands(packed), unpacks=True)


def added(packed: Packed, update: jax.Array, dither: ArrayLike) -> Packed:
    """`packed + update`. A `dither` that is uniform in [0, 1) rounds it without bias."""

    def add(_: object, own: tuple[Packed, jax.Array, jax.Array], *__: None) -> Packed:
        return placement.call_on_any_mesh(_added, *own, like=own[0])

    return per_row(add, Operands((packed, update, jnp.asarray(dither))))


@functools.partial(jax.jit, static_argnames="dtype")
def _values(packed: Packed, dtype: jnp.dtype) -> jax.Array:
    return (_levels_of(packed) * _for_each_weight(packed.scales, packed)).astype(dtype)


@jax.jit
def _added(packed: Packed, update: jax.Array, dither: jax.Array) -> Packed:
    highest = 127 * 2 ** (packed.bits - 8)
    # Two passes read the update. XLA would store it in float32, ahead of its last cast.
    update = jax.lax.optimization_barrier(update)
    exact = _values(packed, jnp.dtype("float32")) + update.astype(jnp.float32)
    scales = _next_scales(packed.scales, _largest_in_groups(exact), highest)
    packed, update, scales = xla.read_again((packed, update, scales), scales)

    levels, old, new = _levels_of(packed), *(x.astype(jnp.float32) for x in (packed.scales, scales))
    change, inverse = (_for_each_weight(x, packed) for x in (old - new, 1 / jnp.maximum(new, TINY)))
    # Counted from the old level, a zero update is exactly no move, whatever the dither.
    move = jnp.floor((update.astype(jnp.float32) + levels * change) * inverse + dither)
    levels = jnp.clip(levels + move, -highest, highest).astype(jnp.int16)
    if packed.low_bits is not None:
        # Both arrays are then rewritten in place, although each was needed for the other.
        levels = jax.lax.optimization_barrier(levels)
    return _with_levels(packed, levels, scales)


def _next_scales(scales: jax.Array, largest: jax.Array, highest: int) -> jax.Array:
    """A new scale rounds the whole group again, so the old one stays for as long as it can.

    Both bounds are levels, which rounding cannot cross. So a zero update keeps every scale.
    """
    old = scales.astype(jnp.float32)
    suits = (largest <= highest * old) & (largest >= int(_TOO_COARSE * highest) * old)
    fitted = jax.lax.reduce_precision(largest * (_HEADROOM / highest), 8, 7)
    fitted = jnp.where(fitted < TINY, 0.0, fitted)
    return jnp.where(suits, scales, fitted.astype(scales.dtype))


def _largest_in_groups(x: jax.Array) -> jax.Array:
    groups = -(-x.shape[-1] // GROUP)
    # A CPU's maximum may pass over a NaN.
    padded = pad_axis(jnp.where(jnp.isnan(x), jnp.inf, jnp.abs(x)), x.ndim - 1, groups * GROUP)
    return padded.reshape(*x.shape[:-1], groups, GROUP).max(-1)


def _for_each_weight(of_groups: jax.Array, packed: Packed) -> jax.Array:
    wide = jnp.broadcast_to(of_groups.astype(jnp.float32)[..., None], (*of_groups.shape, GROUP))
    return wide.reshape(*packed.shape[:-1], -1)[..., : packed.shape[-1]]


def _levels_of(packed: Packed) -> jax.Array:
    codes = packed.codes.astype(jnp.int32)
    if packed.low_bits is None:
        return codes
    low = low_packing(packed.shape, packed.bits).unpack(packed.low_bits)
    return (codes << packed.bits - 8) + low


def _with_levels(packed: Packed, levels: jax.Array, scales: jax.Array) -> Packed:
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
