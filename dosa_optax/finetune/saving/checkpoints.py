"""A checkpoint is two safetensors files, with a tensor for each leaf of the state.

Orbax moves whole arrays through the host, and one stack of layers may be many gigabytes.
"""

from pathlib import Path

import jax
import safetensors

import dosa_optax as dosa
from dosa_optax.finetune import streaming
from dosa_optax.finetune.errors import InputError
from dosa_optax.finetune.trainer import State, Trainer

_FILES = "weights.safetensors", "optimizer.safetensors"


def is_one(folder: Path) -> bool:
    return all((folder / name).is_file() for name in _FILES)


def is_all_ours(folder: Path) -> bool:
    return {path.name for path in folder.glob("[!.]*")} == {*_FILES}


def save(state: State, folder: Path) -> None:
    folder.mkdir()
    for file, tree in zip(_FILES, state, strict=True):
        tensors = {
            name: streaming.Pending(jax.ShapeDtypeStruct(x.shape, x.dtype), x.block_until_ready)
            for name, x in _named(tree).items()
        }
        streaming.write(folder / file, tensors)


def restore(folder: Path, trainer: Trainer) -> State:
    """Onto the trainer's devices, however many saved it."""
    state = streaming.zeros(trainer.shapes, trainer.shardings)
    state = State._make(map(_filled, state, (folder / name for name in _FILES)))
    if trainer.options.optimizer == "dosa":
        dosa.check_state(state.opt_state)
    return state


def _filled(tree: streaming.Tree, path: Path) -> streaming.Tree:
    arrays = _named(tree)
    try:
        with safetensors.safe_open(path, "numpy") as file:
            shapes = {name: tuple(file.get_slice(name).get_shape()) for name in file.keys()}  # noqa: SIM118
    except safetensors.SafetensorError as error:
        raise InputError(f"--output: {path} is damaged ({error}). Put back a copy.") from None
    if shapes != {name: array.shape for name, array in arrays.items()}:
        raise InputError(f"--output: {path} belongs to another run. Put back this run's own.")
    filled = (
        streaming.fill(x, streaming.Stored(path, name, x.shape)) for name, x in arrays.items()
    )
    return jax.tree.unflatten(jax.tree.structure(tree), filled)


def _named(tree: streaming.Tree) -> dict[str, jax.Array]:
    """The number keeps the leaves' order, in which `dosa.migrate` takes them."""
    return {
        f"{number:04}/{jax.tree_util.keystr(path, simple=True, separator='/')}": leaf
        for number, (path, leaf) in enumerate(jax.tree.leaves_with_path(tree))
    }
