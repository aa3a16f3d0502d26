"""The paper's measurements of Adam's moments (section 4.1), in float64 on the host.

They take plain `optax.adamw` states too, so you can look at a model before you switch. Where an
argument is a tree, its leaves are read as one vector.
"""

from typing import Literal, NamedTuple

import jax
import numpy as np
import optax

from dosa_optax._core.checks import require_choice, require_integer, require_number
from dosa_optax._core.trees import Tree, named_leaves
from dosa_optax._layout.matrix import Marks, Matrix, read_sides
from dosa_optax._layout.mirror import bare, is_stage
from dosa_optax._moments.state import AnchorState, BlendState
from dosa_optax._sketch.count_sketch import relative_variance

__all__ = [
    "BlendErrors",
    "Summary",
    "blend_errors",
    "hoyer",
    "moments",
    "rho",
    "summary",
    "tail_mass",
    "top_mass",
    "weighted_tail_mass",
]


class Summary(NamedTuple):
    """A row of Table 1, and the concentration `rho`."""

    hoyer: float
    top_1_percent: float
    top_0_1_percent: float
    tail_mass: float
    rho: float


class BlendErrors(NamedTuple):
    """Section 3.3's relative errors: `r` of the factored anchor, and `e` of a sketch."""

    r: float
    e: float


def moments(state: Tree, which: Literal["m", "v"] = "v") -> dict[str, np.ndarray]:
    """The exact moments in an optimizer state, by tensor name and without bias correction.

    Adam has them for every tensor. DOSA has them for its exact tensors, which at
    `budget="100%"` is all of them. Every function here also takes a state directly, and then
    reads `v`.

    Examples:
      >>> import jax.numpy as jnp, optax
      >>> from dosa_optax import diagnostics
      >>> list(diagnostics.moments(optax.adamw(1e-3).init({"w": jnp.ones(3)})))
      ['w']
    """
    require_choice("which", which, ("m", "v"))
    field = "mu" if which == "m" else "nu"
    found: dict[str, np.ndarray] = {}
    for node in jax.tree.leaves(state, is_leaf=_holds_moments):
        if isinstance(node, optax.ScaleByAdamState):
            found |= _by_name(getattr(node, field))
        elif isinstance(node, BlendState if which == "m" else AnchorState):
            arrays = getattr(bare(node), field)
            found |= {
                t.name: np.asarray(t.in_own_axes(arrays[t.index]))
                for t in node.blueprint.layout.exact
            }
    if not found:
        raise ValueError(
            "`state` holds no exact moments. Pass the state of optax.adamw, or of DOSA at "
            "budget='100%'."
        )
    return found


def hoyer(x: Tree) -> float:
    """Hoyer sparsity: 0 if all magnitudes are equal, 1 if one coordinate has everything.

    Examples:
      >>> from dosa_optax import diagnostics
      >>> import numpy as np
      >>> diagnostics.hoyer(np.eye(1, 4)), diagnostics.hoyer(np.ones(4))
      (1.0, 0.0)
    """
    tensors = _tensors(x).values()
    root = np.sqrt(sum(tensor.size for tensor in tensors))
    l1, squares = (sum(_magnitudes(t, power).sum() for t in tensors) for power in (1, 2))
    return 0.0 if squares == 0 or root == 1 else float((root - l1 / np.sqrt(squares)) / (root - 1))


def top_mass(x: Tree, share: float, power: int = 1) -> float:
    """The part of `sum(|x|**power)` on the largest `share` of coordinates, such as 0.01.

    Examples:
      >>> from dosa_optax import diagnostics
      >>> import numpy as np
      >>> diagnostics.top_mass(np.array([7.0, 1.0, 1.0, 1.0]), share=0.25)
      0.7
    """
    require_number("share", share, "(0, 1]")
    require_integer("power", power, 1)
    values = np.concatenate([_magnitudes(tensor, power) for tensor in _tensors(x).values()])
    total = values.sum()
    return float(1 - _tail(values, max(1, round(share * values.size))) / total) if total else 0.0


def tail_mass(x: Tree, width: int) -> float:
    """`tau(W)`: the part of `|x|**2` outside the `width` largest coordinates.

    Examples:
      >>> from dosa_optax import diagnostics
      >>> import numpy as np
      >>> diagnostics.tail_mass(np.array([3.0, 4.0]), width=1)
      0.36
    """
    values = np.concatenate([tensor.ravel() for tensor in _tensors(x).values()])
    return weighted_tail_mass(values, width)


def weighted_tail_mass(x: Tree, width: int) -> float:
    """Figure 1: `sum(|x_T|**2 tau_T) / sum(|x_T|**2)`, with `width` coordinates per tensor."""
    total = sum(_magnitudes(tensor, 2).sum() for tensor in _tensors(x).values())
    return float(sum(_tails(x, width)) / total) if total else 0.0


def rho(x: Tree, width: int = 1024) -> float:
    """Theorem 2's concentration: the largest tensor's share of `|x_T|**2 tau_T`."""
    tails = _tails(x, width)
    return float(max(tails) / sum(tails)) if sum(tails) else 0.0


def summary(x: Tree, width: int = 1024) -> Summary:
    """Table 1's columns for one moment."""
    x = _tensors(x)
    tops = top_mass(x, 0.01), top_mass(x, 0.001)
    return Summary(hoyer(x), *tops, weighted_tail_mass(x, width), rho(x, width))


def blend_errors(v: Tree, width_share: float = 0.1) -> dict[str, BlendErrors]:
    """`r` and `e` of each matrix, for a scatter sketch of `width_share` of its size.

    A large `r` marks a tensor whose second moment does not factor.

    Examples:
      >>> from dosa_optax import diagnostics
      >>> import numpy as np
      >>> errors = diagnostics.blend_errors({"w": np.eye(10)})["w"]
      >>> round(errors.r, 3), round(errors.e, 3)
      (0.949, 3.146)
    """
    require_number("width_share", width_share, "(0, 1]")
    errors, tensors = {}, _tensors(v)
    shapes = [tensor.shape for tensor in tensors.values()]
    readings = read_sides(shapes, [Marks((), None)] * len(shapes))
    for (name, tensor), sides in zip(tensors.items(), readings, strict=True):
        matrix = Matrix.of(tensor.shape, sides)
        if min(matrix.rows, matrix.columns) > 1:
            exact, residual = tensor.astype(np.float64), 0.0
            if exact.any():
                sums = (exact.sum(a, keepdims=True) for a in (*matrix[:2], matrix.axes))
                anchor = next(sums) * next(sums) / np.maximum(next(sums), np.finfo(float).tiny)
                residual = float(np.linalg.norm(exact - anchor) / np.linalg.norm(exact))
            variance = relative_variance(exact.size, max(1, round(width_share * exact.size)))
            errors[name] = BlendErrors(residual, variance**0.5)
    return errors


def _holds_moments(node: object) -> bool:
    return isinstance(node, optax.ScaleByAdamState) or is_stage(node)


def _by_name(tree: Tree) -> dict[str, np.ndarray]:
    return {leaf.name: np.asarray(leaf.value) for leaf in named_leaves(tree)}


def _tensors(x: Tree) -> dict[str, np.ndarray]:
    is_state = any(map(_holds_moments, jax.tree.leaves(x, is_leaf=_holds_moments)))
    tensors = moments(x) if is_state else _by_name(x)
    if not any(tensor.size for tensor in tensors.values()):
        raise ValueError("There are no values to measure. Pass an array, a tree or a state.")
    return tensors


def _magnitudes(tensor: np.ndarray, power: int) -> np.ndarray:
    return np.abs(tensor.ravel().astype(np.float64)) ** power


def _tail(values: np.ndarray, width: int) -> float:
    rest = values.size - width
    return float(np.partition(values, rest - 1)[:rest].sum()) if rest > 0 else 0.0


def _tails(x: Tree, width: int) -> list[float]:
    require_integer("width", width, 0, 2**62)
    return [_tail(_magnitudes(tensor, 2), width) for tensor in _tensors(x).values()]
