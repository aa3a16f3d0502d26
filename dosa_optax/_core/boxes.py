"""Flax's boxes around arrays: Linen's `AxisMetadata` and NNX's `Variable`, without importing it."""

import dataclasses
from typing import Any

import jax

# Where the versions of NNX keep axis names. The first, if present, overrides the parameter's own.
_NNX_NAMES = ("optimizer_sharding", "out_sharding", "sharding_names", "sharding")


def is_box(node: Any) -> bool:
    return hasattr(type(node), "unbox") or _is_variable(node)


def axis_names(node: Any) -> Any:
    """How a box says that its optimizer state is partitioned, or None."""
    if _is_variable(node):
        metadata = node.get_metadata()
        return next((metadata[key] for key in _NNX_NAMES if metadata.get(key)), None)
    return getattr(node, "names", None) if is_box(node) else None


def boxed_like(box: Any, array: jax.Array, names: tuple[Any, ...]) -> Any:
    """`array` in a copy of `box` that has other axis names."""
    copy = jax.tree.unflatten(jax.tree.structure(box), [array])
    if not _is_variable(box):
        return dataclasses.replace(copy, names=names) if hasattr(box, "names") else copy
    for key in filter(box.get_metadata().get, _NNX_NAMES):
        # Flax 0.11 has no `set_metadata`.
        getattr(type(copy), "set_metadata", setattr)(copy, key, names)
    return copy


def with_blueprint(nodes: list[Any], header: jax.Array, blueprint: Any) -> Any:
    """`nnx.state` drops static nodes but keeps metadata, so among variables the header has it."""
    kind = next((type(node) for node in nodes if _is_variable(node)), None)
    return header if kind is None else kind(header, dosa_blueprint=blueprint)


def blueprint_of(header: Any) -> Any:
    return header.get_metadata().get("dosa_blueprint") if _is_variable(header) else None


def _is_variable(node: Any) -> bool:
    return hasattr(type(node), "get_metadata")
