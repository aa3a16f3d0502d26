"""Parameter trees as named leaves, with or without Flax's boxes, and masks over them."""

import fnmatch
import importlib
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np
import optax

from dosa_optax._core.boxes import axis_names, is_box

# Any tree of arrays.
Tree: TypeAlias = Any
# A tree of booleans like the parameters, a prefix of one, a function that makes one from the
# parameters, patterns of their names, or an NNX filter.
Mask: TypeAlias = Any
Path = tuple[str, ...]
ROOT = "(root)"


class Leaf(NamedTuple):
    path: Path
    value: Any
    # The axis names that a Flax box attaches, if there is one.
    partitioning: Any

    @property
    def name(self) -> str:
        return "/".join(self.path) or ROOT


def named_leaves(tree: Tree) -> list[Leaf]:
    """The leaves in `jax.tree.leaves` order. A box adds nothing to the path of what it holds."""
    return [
        Leaf(spell(path) + (spell(inner) if len(contents) > 1 else ()), value, axis_names(node))
        for path, node in jax.tree.leaves_with_path(tree, is_leaf=is_box)
        for contents in [jax.tree.leaves_with_path(node)]
        for inner, value in contents
    ]


def per_leaf(name: str, option: Any, params: Tree) -> list[Any]:
    """An option's value for each parameter, from a tree, a prefix of it or a function."""
    leaves = named_leaves(params)
    if callable(option) and jax.tree_util.treedef_is_leaf(jax.tree.structure(option)):
        option = option(params)
    given = {
        spell(path): next(iter(jax.tree.leaves(node)), None) if is_box(node) else node
        for path, node in jax.tree.leaves_with_path(option, is_leaf=_is_box_or_gap)
    }
    # Gaps count as known, so that one mask serves every group of `optax.partition`.
    known = [spell(path) for path, _ in jax.tree.leaves_with_path(params, is_leaf=_is_box_or_gap)]
    prefixes = {path[:end] for path in known for end in range(len(path) + 1)}
    unknown = [path for path in given if path not in prefixes]
    if unknown:
        raise ValueError(
            f"`{name}` has an entry {'/'.join(unknown[0])!r} that matches no parameter. "
            "Give a tree with the structure of the parameters, or a prefix of it."
        )
    values = []
    for leaf in leaves:
        covering = [leaf.path[:end] for end in range(len(leaf.path) + 1)]
        found = [path for path in covering if path in given]
        if not found:
            raise ValueError(f"`{name}` has no entry for the parameter {leaf.name!r}; add one.")
        values.append(given[found[0]])
    return values


def resolve_mask(name: str, mask: Mask, params: Tree) -> list[bool]:
    """One boolean per parameter. A mask that selects nothing is taken for a misspelt pattern."""
    if mask is None or mask is False:
        return [False] * len(jax.tree.leaves(params))
    if patterns := _patterns(mask):
        return _matching(name, patterns, [leaf.name for leaf in named_leaves(params)])
    values = _filtered(mask, params) if _is_nnx_filter(mask) else per_leaf(name, mask, params)
    for value in values:
        if value is not None and (np.ndim(value) or value not in (True, False)):
            raise TypeError(f"`{name}` must hold one boolean per parameter; got {value!r}.")
    if values and not any(values):
        raise ValueError(f"`{name}` matches no parameter. Correct its pattern, or leave it out.")
    return [bool(value) for value in values]


def _is_nnx_filter(mask: Mask) -> bool:
    """A type of variable, one of NNX's predicates, or a sequence that has one."""
    if isinstance(mask, list | tuple):
        return any(map(_is_nnx_filter, mask))
    is_variable_type = isinstance(mask, type) and hasattr(mask, "get_metadata")
    return is_variable_type or type(mask).__module__ == "flax.nnx.filterlib"


def _filtered(nnx_filter: Any, params: Tree) -> list[bool]:
    predicate = importlib.import_module("flax.nnx.filterlib").to_predicate(nnx_filter)
    return [
        predicate(tuple(int(key) if key.isdecimal() else key for key in spell(path)), node)
        for path, node in jax.tree.leaves_with_path(params, is_leaf=is_box)
        for _ in jax.tree.leaves(node)
    ]


def as_optax_mask(name: str, mask: Mask) -> Mask:
    """Patterns or an NNX filter as a function of the parameters. Any other mask as it is."""
    if not _patterns(mask) and not _is_nnx_filter(mask):
        return mask
    return lambda tree: jax.tree.unflatten(jax.tree.structure(tree), resolve_mask(name, mask, tree))


def _patterns(mask: Mask) -> Sequence[str]:
    given = [mask] if isinstance(mask, str) else mask
    return given if isinstance(given, list | tuple) and set(map(type, given)) == {str} else ()


def _matching(name: str, patterns: Sequence[str], names: list[str]) -> list[bool]:
    found = [[fnmatch.fnmatchcase(each, pattern) for each in names] for pattern in patterns]
    for pattern, matches in zip(patterns, found, strict=True):
        if not any(matches):
            raise ValueError(
                f"The pattern {pattern!r} of `{name}` matches no parameter. It must match a whole "
                f"name, such as {names[-1]!r}; `*` stands for any text."
            )
    return list(map(any, zip(*found, strict=True)))


def spell(path: jax.tree_util.KeyPath) -> Path:
    return tuple(jax.tree_util.keystr((key,), simple=True) for key in path)


def _is_box_or_gap(node: object) -> bool:
    return node is None or isinstance(node, optax.MaskedNode) or is_box(node)
