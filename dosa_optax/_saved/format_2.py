"""Reading a state of format 2 whose budget was divided as release f2b3a43 divided it."""

import jax
import numpy as np
import optax

from dosa_optax._saved.convert import convert
from dosa_optax._saved.leaves import leaves_like
from dosa_optax._state.mirror import is_stage, shaped_like
from dosa_optax._states import check_state
from dosa_optax._step.layers import Tree


def is_format_2(leaves: list[np.ndarray]) -> bool:
    """A header has the version first. Format 1's have three words."""
    words = [np.asarray(x) for x in leaves if np.shape(x) in ((2,), (3,))]
    headers = {(len(x), int(x[0])) for x in words if x.dtype.kind in "iu"}
    return (2, 2) in headers and (3, 1) not in headers


def carry(
    saved: Tree, optimizer: optax.GradientTransformation, params: Tree, released: Tree, fresh: Tree
) -> Tree:
    """Stages that `optimizer` lays out as they were saved stay bit for bit."""
    try:
        return _restored(saved, fresh)
    except ValueError:
        old = _restored(saved, released)

    was, now = (jax.tree.leaves(each, is_leaf=is_stage) for each in (old, fresh))
    unchanged = [
        not is_stage(a) or _fingerprint(a) == _fingerprint(b) for a, b in zip(was, now, strict=True)
    ]
    # A stage that holds nothing but its header, as a pool that is gone does, needs no fitting.
    if any(len(jax.tree.leaves(b)) > 1 for b, same in zip(now, unchanged, strict=True) if not same):
        now = jax.tree.leaves(convert(old, optimizer, params), is_leaf=is_stage)
    nodes = (
        shaped_like(a, b) if same else b for a, b, same in zip(was, now, unchanged, strict=True)
    )
    return jax.tree.unflatten(jax.tree.structure(fresh, is_leaf=is_stage), nodes)


def _fingerprint(stage: Tree) -> list[int]:
    return stage.blueprint.header.fill.tolist()


def _restored(saved: Tree, template: Tree) -> Tree:
    leaves, slots = leaves_like(saved, template), jax.tree.leaves(template)
    if list(map(np.shape, leaves)) != list(map(np.shape, slots)):
        raise ValueError(
            "`saved` does not fit `optimizer`: its arrays have other shapes. Migrate a whole state "
            "with the model and the options that saved it; dosa.convert can then move it to others."
        )
    state = shaped_like(list(map(np.asarray, leaves)), template)
    check_state(state)
    return state
