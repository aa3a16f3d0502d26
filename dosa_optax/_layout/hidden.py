"""Which tensors `orthogonalize` selects, and how long the steps then are."""

import collections
import fnmatch
import glob
import itertools
import re
from typing import NamedTuple, NoReturn

import jax
from jax.tree_util import PyTreeDef

from dosa_optax._core.trees import Mask, resolve_mask
from dosa_optax._layout.tensors import Layout, Tensor

# Attention's biases and some norms have two axes, so only their names tell them from kernels.
_NO_KERNEL = re.compile(r"(bias|scale)$", re.IGNORECASE)
# The rest are searched for in a tensor's own module, never in the scopes around it.
_NORM = re.compile(r"norm|(^|_)ln($|_|\d)")
_POSITIONS = re.compile(r"(^|_)(pos|position(al|s)?|wpe|pe|cls)($|_|emb|enc)")
_TABLE = re.compile(r"(?<!un)embed|(^|_)(emb|wte|table|vocab|tokens?)($|_|\d)")
_HEAD = re.compile(r"(^|_)(head|classifier|logits?|readout|unembed\w*)(_dense|_proj|_?\d+)?$")
_OUTPUT = re.compile(r"(fc_|linear_|dense_)?(out|output|final)(_layer|_dense)?$")
_PROJECTION = re.compile(
    r"linear|dense|proj|conv|fc|attn|attention|mlp|ffn|expert|query|key|value|qkv|gate|hidden"
    r"|(^|_)(w?[qkvo]|w[i\d]|up|down|in|out(put)?)($|_)"
)
_ARRAY_NAMES = "kernel", "weight", "w", "value"
# Libraries that call an array so have another name for an embedding's.
_KERNEL_NAMES = "kernel", "w"
# A convolution with fewer outputs may give an image's colours.
_FEWEST_FEATURES = 16

# With a mask, the best rate is one to four times AdamW's. The other tensors gain from the higher
# rate too: lengthening the hidden matrices' steps alone trained worse.
_AUTO_GAIN = 2.0


class Hidden(NamedTuple):
    """The selected matrices, and a factor for the updates of all tensors."""

    indices: frozenset[int]
    gain: float = 1.0


class _Kernel(NamedTuple):
    """For `block_0/mlp/up/kernel`, the scope is `block_0/mlp` and the module `up`."""

    tensor: Tensor
    scope: tuple[str, ...]
    module: str
    array: str

    @classmethod
    def of(cls, tensor: Tensor) -> "_Kernel":
        parts = [part for part in re.split("[/.]", tensor.name.lower()) if part != "~"]
        array = parts.pop() if len(parts) > 1 and parts[-1] in _ARRAY_NAMES else ""
        # An index in a list belongs to the list's name.
        own = 2 if len(parts) > 1 and parts[-1].isdecimal() else 1
        return cls(tensor, tuple(parts[:-own]), "_".join(parts[-own:]), array)

    @property
    def depth(self) -> int:
        """The scopes around its module. Flax and Haiku name an embedding's array for its kind."""
        return len(self.scope) - (self.module in ("embedding", "embeddings") and bool(self.scope))

    @property
    def sides(self) -> set[int]:
        return {self.tensor.matrix.rows, self.tensor.matrix.columns}


def hidden_tensors(orthogonalize: Mask, layout: Layout, treedef: PyTreeDef) -> Hidden:
    """A mask may name whole layers: what is no matrix is left out."""
    if orthogonalize is None:
        return Hidden(frozenset())
    if isinstance(orthogonalize, str) and orthogonalize == "auto":
        return Hidden(frozenset(each.tensor.index for each in _by_name(layout)), _AUTO_GAIN)
    shapes = treedef.unflatten(jax.ShapeDtypeStruct(t.own_shape, "float32") for t in layout.tensors)
    mask = resolve_mask("orthogonalize", orthogonalize, shapes)
    chosen = list(itertools.compress(layout.tensors, mask))
    if chosen and not _matrices(chosen):
        raise ValueError(
            f"`orthogonalize` selects only vectors, such as {chosen[0].name!r}. Select the hidden "
            "layers' matrices."
        )
    return Hidden(frozenset(tensor.index for tensor in _matrices(chosen)))


def _matrices(tensors: list[Tensor]) -> list[Tensor]:
    matrices = (t for t in tensors if t.why_exact not in ("vector", "empty"))
    return [t for t in matrices if not _NO_KERNEL.search(t.name)]


def _by_name(layout: Layout) -> list[_Kernel]:
    """Neither embeddings nor the output layer. It refuses where the names leave that open."""
    matrices = list(map(_Kernel.of, _matrices(list(layout.tensors))))
    matrices = [k for k in matrices if not (_NORM.search(k.module) or _POSITIONS.search(k.module))]
    tables = [k for k in matrices if _TABLE.search(k.module) and not _HEAD.search(k.module)]
    kernels = [k for k in matrices if k not in tables]
    inner = _in_repeated_blocks(kernels)

    named = list(filter(_is_named_head, kernels))
    heads = named or _last_layers([k for k in kernels if k not in inner], kernels, tables)
    hidden = [k for k in kernels if k not in heads]
    if len(heads) > 1 and not named:
        _refuse(f"which of {[k.tensor.name for k in heads]} is the output layer", hidden, layout)
    names = {tensor.name for tensor in layout.tensors}
    if unknown := [k for k in hidden if k not in inner and not _is_projection(k, names)]:
        rest = [k for k in hidden if k not in unknown]
        _refuse(f"whether {unknown[0].tensor.name!r} is an embedding", rest, layout)
    if not hidden:
        _refuse("of any matrix that it is a hidden one", hidden, layout)
    return hidden


def _in_repeated_blocks(kernels: list[_Kernel]) -> set[_Kernel]:
    """Those that have a twin in another numbered scope, or are a stack of layers in a scope."""
    scopes = collections.defaultdict(set)

    def kind(kernel: _Kernel) -> tuple[object, ...]:
        return _unnumbered("/".join(kernel.scope)), kernel.module, kernel.tensor.shape

    for kernel in kernels:
        scopes[kind(kernel)].add(kernel.scope)
    stacks = {k for k in kernels if k.tensor.is_stack and k.tensor.shape[0] > 1}
    return {k for k in kernels if len(scopes[kind(k)]) > 1} | stacks


def _is_named_head(kernel: _Kernel) -> bool:
    is_outermost = kernel.scope in ((), ("params",))
    return bool(_HEAD.search(kernel.module) or (is_outermost and _OUTPUT.match(kernel.module)))


def _last_layers(
    outer: list[_Kernel], kernels: list[_Kernel], tables: list[_Kernel]
) -> list[_Kernel]:
    """Among the outermost kernels, the last of each numbered series."""
    depth = min((len(kernel.scope) for kernel in outer), default=0)
    series = {}
    for kernel in sorted((k for k in outer if len(k.scope) == depth), key=_by_number):
        series[kernel.scope, _unnumbered(kernel.module)] = kernel
    lasts = [k for k in series.values() if not _is_stem(k, kernels)] or list(series.values())
    if not any(table.depth < depth for table in tables):
        return lasts
    # An embedding that lies further out is the output layer too, unless a kernel ends in the
    # width of a vocabulary, or in one that no other has.
    widths = collections.Counter(side for kernel in kernels + tables for side in kernel.sides)
    ends = {width for width, count in widths.items() if count == 1}
    ends |= {max(table.sides) for table in tables if len(table.sides) > 1}
    return [kernel for kernel in lasts if kernel.sides & ends]


def _is_stem(kernel: _Kernel, kernels: list[_Kernel]) -> bool:
    """Whether it is a convolution whose many outputs another layer reads."""
    matrix = kernel.tensor.matrix
    outputs = matrix.columns if len(matrix.column_axes) == 1 else matrix.rows
    is_read = any(outputs in other.tensor.shape for other in kernels if other != kernel)
    return len(matrix.axes) > 3 and outputs >= _FEWEST_FEATURES and is_read


def _is_projection(kernel: _Kernel, names: set[str]) -> bool:
    has_bias = re.sub("weight$", "bias", kernel.tensor.name) in names - {kernel.tensor.name}
    return kernel.array in _KERNEL_NAMES or has_bias or bool(_PROJECTION.search(kernel.module))


def _unnumbered(name: str) -> str:
    return re.sub(r"_?\d+", "", name)


def _by_number(kernel: _Kernel) -> list[str]:
    parts = re.split(r"(\d+)", "/".join((*kernel.scope, kernel.module)))
    return [part.zfill(9) if part.isdecimal() else part for part in parts]


def _refuse(doubt: str, sure: list[_Kernel], layout: Layout) -> NoReturn:
    names = {kernel.tensor.name for kernel in sure}
    others = [tensor.name for tensor in _matrices(list(layout.tensors)) if tensor.name not in names]

    def pattern(name: str) -> str:
        general = re.sub(r"\d+", "*", glob.escape(name))
        return glob.escape(name) if fnmatch.filter(others, general) else general

    patterns = sorted(set(map(pattern, names))) or ["NAME_OF_A_HIDDEN_LAYER/*"]
    raise ValueError(
        f'`orthogonalize="auto"` cannot tell from the names {doubt}. Pass the hidden matrices as '
        f"a mask, and double the rate. Start from orthogonalize={patterns}, which leaves out "
        f"{others[:8]}."
    )
