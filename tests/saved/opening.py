"""Opening the saved states, and reading what comes out."""

import re

import chex
import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import serialization

import dosa_optax as dosa
from dosa_optax._optimizer.state import find
from tests.saved import format_1, format_2, release_0_1_0
from tests.support import moments

RELEASES = {"format-1": format_1, "format-2": format_2, "0.1.0": release_0_1_0}
CASES = {f"{folder}/{k}": x for folder, each in RELEASES.items() for k, x in each.CASES.items()}
FIXTURES = format_1.FOLDER.parent


def pickled(name):
    return (FIXTURES / f"{name}.pickle").read_bytes()


def raw(name):
    return serialization.msgpack_restore((FIXTURES / f"{name}.msgpack").read_bytes())


def recorded(name):
    return np.load(FIXTURES / f"{name}.npz")


def listed(name):
    """The leaves of one of `saved_states`, in order."""
    return [array for key, array in recorded(name).items() if key.startswith("['state']")]


def migrated(name, saved=None, **changes):
    case, saved = CASES[name], pickled(name) if saved is None else saved
    return dosa.migrate(saved, case.upgraded(**changes), case.params)


def through_orbax(tree, folder):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / "state", tree)
        checkpointer.wait_until_finished()
        return checkpointer.restore(folder / "state")


def advised(saved, build, params, lost):
    """The options that a refusal names, and the state that they give."""
    with pytest.raises(ValueError, match=f"would lose .*{lost}") as refusal:
        dosa.migrate(saved, build(), params)
    options = eval(f"dict({re.search('build it with `(.*?)`', str(refusal.value))[1]})")
    return options, dosa.migrate(saved, build(**options), params)


def own_moments(state, b1=0.9):
    """What every optimizer in a state knows of each tensor, in the parameter's axes."""
    return {
        tensor.name: jax.tree.map(lambda x: np.moveaxis(x, 0, tensor.layer_axis), known)  # noqa: B023
        for stages in find(state)
        for by_name in [jax.device_get(moments(stages, b1))]
        for tensor in stages.anchor.blueprint.layout.tensors
        for known in [by_name[tensor.name]]
    }


def assert_same_bits(ours, theirs):
    chex.assert_trees_all_equal(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True)
