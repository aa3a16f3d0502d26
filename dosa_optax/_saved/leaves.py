"""A saved state, in whatever form it came, as a list of arrays in its format's order."""

import io
import pickle
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np

from dosa_optax._state.trees import spell
from dosa_optax._states import is_stage
from dosa_optax._step.layers import Tree

# The fields of format 1's named tuples. A raw tree has them as keys, in no particular order.
_RECORDS = (
    "header count finite mu nu anchors",
    "header m v",
    "header pool ledger probes record",
    "header alpha trial",
    "pages age peak energy",
    "v recent_square oscillation one_back two_back remembered",
    "m v direction true_direction step previous previous_batches displacement gain series batches",
    "count mean variance lag_covariance last",
    "count mean deviations",
    "rounds promotions evictions bounds separated",
    "score lower upper",
    "grad anchor decoded series",
)


def loaded(saved: Tree) -> Tree:
    """A tree of arrays, from that or from the bytes of a pickle."""
    saved = _unpickle(saved) if isinstance(saved, bytes) else saved
    try:
        jax.tree.leaves(saved)
    except Exception as error:
        raise ValueError(f"`saved` is not a tree of arrays: {error}") from error
    return saved


def leaves_of(saved: Tree, template: Tree) -> list[np.ndarray]:
    """Of format 1. `template` is a fresh state, whose wrappers order a raw tree's keys."""
    return _ordered(saved, _following(saved, template))


def leaves_like(saved: Tree, template: Tree) -> list[np.ndarray]:
    """Of a state that has the structure of `template`."""
    paths = (spell(path) for path, _ in jax.tree.leaves_with_path(template))
    return _ordered(saved, (_descend(saved, path) for path in paths))


def _ordered(saved: Tree, by_key: Iterator[np.ndarray]) -> list[np.ndarray]:
    leaves = jax.tree.leaves(saved)
    is_list = isinstance(saved, list | tuple) and len(saved) == len(leaves)
    keeps_order = (is_list and jax.tree_util.all_leaves(saved)) or _has_stage_types(saved)
    ordered = leaves if keeps_order else list(by_key)
    if len(ordered) != len(leaves):
        raise ValueError(
            f"`saved` has {len(leaves)} arrays, but the wrappers of `optimizer` have a place for "
            f"{len(ordered)}. Build it with the wrappers and schedules that the saved one had."
        )
    return ordered


def _has_stage_types(saved: Any) -> bool:
    def is_record(node: Any) -> bool:
        return hasattr(node, "header") or isinstance(node, _Record)

    return any(map(is_record, jax.tree.leaves(saved, is_leaf=is_record)))


def _following(raw: Any, template: Any) -> Iterator[Any]:
    for path, node in jax.tree.leaves_with_path(template, is_leaf=is_stage):
        part = _descend(raw, spell(path))
        if not is_stage(node):
            yield from jax.tree.leaves(part)
            continue
        names = [tensor.name for tensor in node.blueprint.layout.tensors]
        yield from _in_field_order(part, {name: place for place, name in enumerate(names)})


def _descend(raw: Any, path: tuple[str, ...]) -> Any:
    for depth, key in enumerate(path):
        children = _children(raw)
        if key in children:
            raw = children[key]
        # Some tools save what a Flax box holds without the box.
        elif children or key != "value":
            raise ValueError(
                f"`saved` has nothing at {'/'.join(path[: depth + 1])!r}. Pass the optimizer's "
                "state alone, and an `optimizer` with the wrappers and schedules that it had."
            )
    return raw


def _children(raw: Any) -> dict[str, Any]:
    if isinstance(raw, Mapping):
        return {str(key): value for key, value in raw.items()}
    return (
        dict(zip(map(str, range(len(raw))), raw, strict=True))
        if isinstance(raw, list | tuple)
        else {}
    )


def _in_field_order(raw: Any, place_of: dict[str, int]) -> list[Any]:
    children = {key: x for key, x in _children(raw).items() if jax.tree.leaves(x)}
    if not children:
        return jax.tree.leaves(raw)
    if all(key.isdecimal() for key in children):
        keys = sorted(children, key=int)
    else:
        fields = next((r.split() for r in _RECORDS if children.keys() <= set(r.split())), [])
        keys = [field for field in fields if field in children] or sorted(children)
    return [
        leaf
        for key in keys
        for leaf in (
            _like_params(children[key], place_of)
            if "header" in children and key in ("mu", "nu")
            else _in_field_order(children[key], place_of)
        )
    ]


def _like_params(raw: Any, place_of: dict[str, int]) -> list[Any]:
    """Adam's moments were a tuple, or if all tensors were exact, a tree like the parameters."""
    found = [("/".join(spell(path)), leaf) for path, leaf in jax.tree.leaves_with_path(raw)]

    def place(entry: tuple[str, Any]) -> int | None:
        return place_of.get(entry[0], place_of.get(entry[0].removesuffix("/value")))

    if None in map(place, found):
        return _in_field_order(raw, place_of)
    return [leaf for _, leaf in sorted(found, key=lambda entry: place(entry) or 0)]


class _Record:
    """Stands for any of our classes in a pickle. A named tuple's fields are its children."""

    def __new__(cls, *fields: Any) -> "_Record":
        record = super().__new__(cls)
        record.fields = fields
        return record

    def __setstate__(self, _: Any) -> None:
        """Blueprints hold no arrays, so their attributes are dropped."""

    fields: tuple[Any, ...]


jax.tree_util.register_pytree_node(_Record, lambda r: (r.fields, None), lambda _, x: _Record(*x))


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return _Record if module.startswith("dosa_optax.") else super().find_class(module, name)


def _unpickle(data: bytes) -> Any:
    try:
        return _Unpickler(io.BytesIO(data)).load()
    except Exception as error:
        raise ValueError(
            f"`saved` is bytes, but not a whole pickle ({error}). For Flax's bytes, pass "
            "flax.serialization.msgpack_restore(saved)."
        ) from error
