"""A saved state, in whatever form it came, as a list of arrays in its format's order."""

import collections
import io
import itertools
import pickle
from typing import NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from dosa_optax._core.trees import ROOT, Path, Tree, spell
from dosa_optax._layout.mirror import is_stage
from dosa_optax._moments.state import AnchorState, BlendState
from dosa_optax._weights.tensor import Packed

# The fields of every format's named tuples, in an order that suits them all. A raw tree has them
# as keys, in no particular order.
_FIELDS = """header count finite not_finite alpha trial mu nu anchors factors factor norm rule
    pool ledger probes observed record pages age written peak energy m v
    recent_square oscillation one_back two_back remembered
    direction true_direction step previous previous_batches displacement grad anchor decoded
    gain series batches mean variance lag_covariance last deviations
    rounds promotions evictions bounds separated score lower upper""".split()  # noqa: SIM905
_LIKE_PARAMS = "nu", "factors", "mu", "factor", "m", "v"
_WRAPPERS = "Pass the optimizer's state alone, and an `optimizer` with the wrappers and schedules "
_WRAPPERS += "that it had."


def refuse(reason: str) -> NoReturn:
    raise ValueError(
        f"`saved` does not fit `optimizer`: {reason}. Migrate a whole state with the model and the "
        "options that saved it; dosa.convert can then move it to others."
    )


def format_of(leaf: np.ndarray | None) -> int | None:
    """If it is a stage's header: 1, 2, or 3 for any that describes itself."""
    if leaf is None or leaf.ndim != 1 or leaf.dtype.kind not in "iu":
        return None
    if leaf.dtype == np.uint8:
        return 3 if leaf.tobytes().startswith(b'{"format":') else None
    # A pool's flags are bytes, and may look like a header.
    version = {3: 1, 2: 2}.get(len(leaf)) if leaf.itemsize > 1 else None
    return version if version and leaf[0] == version else None


class Reader:
    """Hands out the saved arrays in turn, each checked against the shape that it should have."""

    def __init__(self, leaves: list[Tree]) -> None:
        self.left = collections.deque(leaves)

    def peek(self, ahead: int = 0) -> np.ndarray | None:
        return np.asarray(self.left[ahead]) if ahead < len(self.left) else None

    def shape_at(self, ahead: int) -> tuple[int, ...]:
        return np.shape(self.left[ahead]) if ahead < len(self.left) else ()

    def take(self, what: str, *shape: int | None, dtype: str | None = None) -> np.ndarray:
        """None in `shape` takes any length."""
        if not self.left:
            refuse(f"it ends before {what}")
        array = np.asarray(self.left.popleft())
        pairs = zip(shape, array.shape, strict=False)
        if array.ndim != len(shape) or any(n not in (None, m) for n, m in pairs):
            refuse(f"{what} has shape {array.shape}, not {shape}")
        # NumPy's own files keep bfloat16 as two raw bytes.
        if dtype == "bfloat16" and array.dtype.itemsize == 2 and array.dtype.kind in "uV":
            array = array.view(jnp.bfloat16)
        if not (jnp.issubdtype(array.dtype, jnp.number) or array.dtype == bool):
            refuse(f"{what} holds {array.dtype}")
        return array if dtype is None else array.astype(dtype, copy=False)

    def header(self, version: int) -> np.ndarray:
        if format_of(self.peek()) != version:
            refuse(f"a header of format {version} is missing")
        return self.take("a header", None)

    def until_header(self) -> list[np.ndarray]:
        ends = (n for n in itertools.count() if n == len(self.left) or format_of(self.peek(n)))
        return [np.asarray(self.left.popleft()) for _ in range(next(ends))]


def holds_moments(node: Tree) -> bool:
    """A stage, or what stands for one where masks have left an optimizer no parameters."""
    return is_stage(node) or isinstance(node, AnchorState | BlendState)


def leaves_of(saved: Tree, template: Tree) -> list[Tree]:
    """`template` is a fresh state, whose wrappers and parameters order a raw tree's keys."""
    saved = _unpickled(saved) if isinstance(saved, bytes) else saved
    try:
        found = [(spell(path), leaf) for path, leaf in jax.tree.leaves_with_path(saved)]
    except Exception as error:
        raise ValueError(f"`saved` is not a tree of arrays: {error}") from error
    is_list = isinstance(saved, list | tuple) and all(len(path) == 1 for path, _ in found)
    if is_list or any(map(_has_order, jax.tree.leaves(saved, is_leaf=_has_order))):
        return [leaf for _, leaf in found]

    # The saved optimizer may have had a stage where this one has None.
    nodes = jax.tree.leaves_with_path(template, is_leaf=lambda x: x is None or holds_moments(x))
    under: dict[Path, list[tuple[Path, Tree]]] = {_unboxed(spell(path)): [] for path, _ in nodes}
    for path, leaf in found:
        ends = (end for end in range(len(path), -1, -1) if path[:end] in under)
        if (end := next(ends, None)) is None:
            raise ValueError(f"`optimizer` has no place for {'/'.join(path)!r}. {_WRAPPERS}")
        under[path[:end]].append((path[end:], leaf))

    ordered, names = [], []
    for (path, entries), (_, node) in zip(under.items(), nodes, strict=True):
        if node is not None and not entries:
            raise ValueError(f"`saved` has nothing at {'/'.join(path)!r}. {_WRAPPERS}")
        if is_stage(node):
            names = [tensor.name for tensor in node.blueprint.layout.tensors]
        ordered += _in_field_order(entries, names)
    return ordered


def _unboxed(path: Path) -> Path:
    """Some tools save what a Flax box holds without the box, and NNX adds boxes of its own."""
    return _unboxed(path[:-1]) if path[-1:] == ("value",) else path


def _in_field_order(entries: list[tuple[Path, Tree]], names: list[str]) -> list[Tree]:
    fields = {path[0]: leaf for path, leaf in entries if path}
    places = {name: place for place, name in enumerate(names)}
    version = format_of(np.asarray(fields.get("header")))
    # Format 1 kept tuples, unless every tensor was exact. Format 2's pool ended in `observed`.
    by_name = version != 1 or ("finite" in fields and "anchors" not in fields)
    order = sorted(_FIELDS, key=lambda field: version == 2 and field == "observed")

    def place_of(key: str) -> int:
        return int(key) if key.isdecimal() else order.index(key) if key in order else 0

    def rank(entry: tuple[Path, Tree]) -> list[int]:
        path = entry[0]
        if by_name and path and path[0] in _LIKE_PARAMS:
            for end in range(len(path), 0, -1):
                if (name := "/".join(path[1:end]) or ROOT) in places:
                    return [place_of(path[0]), places[name], *map(place_of, path[end:])]
        return list(map(place_of, path))

    return [leaf for _, leaf in sorted(entries, key=rank)]


class _Record(tuple[Tree, ...]):
    """Stands for any of our classes in a pickle. A named tuple's fields are its children."""

    def __new__(cls, *fields: Tree) -> "_Record":
        return super().__new__(cls, fields)

    def __setstate__(self, _: object) -> None:
        """Blueprints hold no arrays, so their attributes are dropped."""


jax.tree_util.register_pytree_node(_Record, lambda x: (tuple(x), None), lambda _, x: _Record(*x))


def _has_order(node: Tree) -> bool:
    return isinstance(node, _Record) or is_stage(node)


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type:
        if not module.startswith("dosa_optax."):
            return super().find_class(module, name)
        return Packed if name == "Packed" else _Record


def _unpickled(data: bytes) -> Tree:
    try:
        return _Unpickler(io.BytesIO(data)).load()
    except Exception as error:
        raise ValueError(
            f"`saved` is bytes, but not a whole pickle ({error}). For Flax's bytes, pass "
            "flax.serialization.msgpack_restore(saved)."
        ) from error
