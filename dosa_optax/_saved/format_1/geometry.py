"""How format 1 cut a model into blocks and pages, and how it fingerprinted that."""

import collections
import dataclasses
import hashlib
import json
import math
from typing import Any

import numpy as np

from dosa_optax._state.layout import Layout, Tensor
from dosa_optax._state.specs import disjoint_axes
from dosa_optax._state.striping import Striping

QUARTERS = 4


@dataclasses.dataclass(frozen=True)
class Blocks:
    """Each stripe of each layer is flat, and cut into blocks of four quarters of `span`."""

    striping: Striping
    span: int

    @property
    def per_layer(self) -> int:
        return -(-self.striping.length // (QUARTERS * self.span))

    @property
    def count(self) -> int:
        return self.striping.layers * self.per_layer

    def to_tensor(self, blocks: np.ndarray) -> np.ndarray:
        """From anything that broadcasts to `[*stripes, blocks, 4, span]`."""
        striping = self.striping
        whole = np.broadcast_to(blocks, (*striping.stripes, self.count, QUARTERS, self.span))
        flat = whole.reshape(*striping.stripes, striping.layers, -1)[..., : striping.length]
        return np.asarray(striping.from_stripes(flat))  # type: ignore[arg-type]


@dataclasses.dataclass(frozen=True)
class Geometry:
    layout: Layout
    stripes: tuple[int, ...]
    page_words: int
    blocks: tuple[Blocks, ...]

    @classmethod
    def candidates(cls, layout: Layout) -> list["Geometry"]:
        """Those that the same options may have given. Flax's logical names got no stripes."""
        striped = cls._of(layout, layout.stripes, layout.stripe_axes)
        logical = len(disjoint_axes([tensor.spec for tensor in layout.tensors])) > 2
        return [striped, cls._of(layout, (), ())] if logical else [striped]

    @classmethod
    def _of(cls, layout: Layout, stripes: tuple[int, ...], stripe_axes: Any) -> "Geometry":
        words = max(min(layout.parameters // 256, 2**16), 256) // math.prod(stripes)
        words = max(2 ** (max(words, 1).bit_length() - 1), 32)
        if not stripes:
            words = _fit_to_rows(words, layout)

        def blocks(tensor: Tensor) -> Blocks:
            matrix, spec = tensor.matrix, tensor.spec
            axes = tuple(spec.index(each) if each in spec else None for each in stripe_axes)
            striping = Striping(tensor.shape, stripes, axes, 1 if 0 in axes else matrix.layers)
            rows = words // matrix.columns * matrix.columns if matrix.columns else 0
            return Blocks(striping, rows if not stripes and 8 * rows >= 7 * words else words)

        return cls(layout, stripes, words, tuple(map(blocks, layout.tensors)))

    def signed(self, header: np.ndarray, *identity: Any) -> bool:
        """Whether a stage of this identity wrote this header."""
        tensors = [
            [t.name, t.matrix, bool(t.why_exact), blocks.striping.sharded_axes, blocks.span]
            for t, blocks in zip(self.layout.tensors, self.blocks, strict=True)
        ]
        text = json.dumps([[*tensors, self.stripes, self.page_words], identity])
        return hashlib.sha256(text.encode()).digest()[:8] == header[1:].astype("<u4").tobytes()


def _fit_to_rows(words: int, layout: Layout) -> int:
    weights: collections.Counter[int] = collections.Counter()
    for tensor in layout.tensors:
        if tensor.why_exact in (None, "pinned"):
            weights[tensor.matrix.columns] += tensor.size
    common = 1
    for columns, _ in sorted(weights.items(), key=lambda item: (-item[1], item[0])):
        if math.lcm(common, columns) <= words:
            common = math.lcm(common, columns)
    return words // common * common
