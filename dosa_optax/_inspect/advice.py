"""Lines that `plan` and `report` add when a figure could mislead."""

import collections
from typing import Any

import jax

from dosa_optax._state.budget import format_bytes
from dosa_optax._state.layout import Layout, Tensor

_MOST_LAYERS = 512


def optax_size(params: Any, float32_bytes: int) -> list[str]:
    """Optax keeps both moments in the parameters' dtype."""
    leaves = [leaf for leaf in jax.tree.leaves(params) if hasattr(leaf, "dtype")]
    size = sum(2 * leaf.size * leaf.dtype.itemsize for leaf in leaves)
    if not 0 < size < float32_bytes:
        return []
    return [f"That is AdamW in float32. For these dtypes, optax.adamw keeps {format_bytes(size)}."]


def unmarked_stacks(layout: Layout) -> list[str]:
    """A subtree looks scanned if all its tensors share a first axis, and some have three axes."""
    subtrees: dict[str, list[Tensor]] = collections.defaultdict(list)
    for tensor in layout.tensors:
        parts = tensor.name.split("/")
        for depth in range(len(parts)):
            subtrees["/".join([*parts[:depth], "*"])].append(tensor)
    for pattern, tensors in subtrees.items():
        lengths = {tensor.shape[0] if tensor.shape else 0 for tensor in tensors}
        # A convolution's window is square.
        deep = any(len(t.shape) > 2 and t.shape[0] != t.shape[1] for t in tensors)
        unmarked = not any(tensor.matrix.stacked for tensor in tensors)
        if deep and unmarked and len(tensors) > 1 == len(lengths) < min(lengths) <= _MOST_LAYERS:
            return [
                f"If {pattern!r} holds {min(lengths)} scanned layers, pass stacked={pattern!r}."
            ]
    return []
