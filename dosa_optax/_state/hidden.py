"""Which tensors `orthogonalize` selects, and how long the steps then are."""

import itertools
import re
from typing import NamedTuple

import jax
from jax.tree_util import PyTreeDef

from dosa_optax._checks import GUESSED
from dosa_optax._options import Mask
from dosa_optax._state.layout import Layout, Tensor
from dosa_optax._state.trees import resolve_mask

# Attention's biases and some norms have two axes, so only their names tell them from kernels.
_NO_KERNEL = re.compile(r"(bias|scale)$", re.IGNORECASE)
_NORM = re.compile(r"norm[^/]*(/[^/]*)?$", re.IGNORECASE)
_EMBEDDING = re.compile(r"(?<!un)embed|(^|[/.])(wte|wpe|pos|positions?)([/.]|$)", re.IGNORECASE)
_HEAD = re.compile(
    r"(^|[/._])(head|classifier|logits|unembed\w*)([/._]|$)|^(params/)?out(put)?(/|$)",
    re.IGNORECASE,
)


# With a mask, the best rate is one to four times AdamW's. The other tensors gain from the higher
# rate too: lengthening the hidden matrices' steps alone trained worse.
_AUTO_GAIN = 2.0


class Hidden(NamedTuple):
    """The selected matrices, and a factor for the updates of all tensors."""

    indices: frozenset[int]
    gain: float = 1.0


def hidden_tensors(orthogonalize: Mask, layout: Layout, treedef: PyTreeDef) -> Hidden:
    """A mask may name whole layers: what is no matrix is left out."""
    if orthogonalize is None:
        return Hidden(frozenset())
    if isinstance(orthogonalize, str) and orthogonalize in ("auto", GUESSED):
        indices = frozenset(tensor.index for tensor in _hidden(_kernels(list(layout.tensors))))
        return Hidden(indices, _AUTO_GAIN if indices and orthogonalize == "auto" else 1.0)
    shapes = treedef.unflatten(jax.ShapeDtypeStruct(t.own_shape, "float32") for t in layout.tensors)
    mask = resolve_mask("orthogonalize", orthogonalize, shapes)
    chosen = list(itertools.compress(layout.tensors, mask))
    if chosen and not _kernels(chosen):
        raise ValueError(
            f"`orthogonalize` selects only vectors, such as {chosen[0].name!r}. Select the hidden "
            "layers' matrices."
        )
    return Hidden(frozenset(tensor.index for tensor in _kernels(chosen)))


def _kernels(tensors: list[Tensor]) -> list[Tensor]:
    matrices = (t for t in tensors if t.why_exact not in ("vector", "empty"))
    return [t for t in matrices if not _NO_KERNEL.search(t.name)]


def _hidden(kernels: list[Tensor]) -> list[Tensor]:
    embeddings = [t for t in kernels if _EMBEDDING.search(t.name)]
    rest = [t for t in kernels if t not in embeddings and not _NORM.search(t.name)]
    heads = [t for t in rest if _HEAD.search(t.name)] or _unnamed_head(rest, embeddings)
    return [t for t in rest if t not in heads]


def _unnamed_head(kernels: list[Tensor], embeddings: list[Tensor]) -> list[Tensor]:
    """The last of the outermost kernels. If an embedding lies further out, it is the head too."""

    def depth(tensor: Tensor) -> int:
        return tensor.name.count("/")

    def by_number(tensor: Tensor) -> list[str]:
        return [
            part.zfill(9) if part.isdecimal() else part for part in re.split(r"(\d+)", tensor.name)
        ]

    outermost = min(map(depth, kernels + embeddings), default=0)
    candidates = [t for t in kernels if depth(t) == outermost and not t.matrix.stacked]
    return [max(candidates, key=by_number)] if candidates and len(kernels) > 1 else []
