"""Orbax checkpoints that resume only the run that wrote them."""

import contextlib
import dataclasses
import json
from collections.abc import Iterator
from typing import Any, TypeVar

import jax
import numpy as np
import optax
import orbax.checkpoint as ocp

import dosa_optax as dosa
from examples.cli import InputError
from examples.options import TrainOptions

Options = TypeVar("Options", bound=TrainOptions)

MAY_CHANGE = {"may_change": True}
"""The metadata of an option that may differ when a run resumes."""


def settings(options: TrainOptions) -> dict[str, Any]:
    """The options that decide the result, as JSON values."""
    values = json.loads(json.dumps(dataclasses.asdict(options), default=str))
    del values["output"], values["checkpoint_every"]
    free = [field.name for field in dataclasses.fields(options) if field.metadata == MAY_CHANGE]
    return {name: value for name, value in values.items() if name not in free}


@contextlib.contextmanager
def open_checkpoints(options: TrainOptions) -> Iterator[ocp.CheckpointManager | None]:
    """The manager for `options.output`, or `None` without one. Leaving waits for pending saves."""
    if options.output is None:
        yield None
        return
    try:
        options.output.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"--output: cannot create {options.output}: {error.strerror}.") from None
    # Orbax removes a checkpoint only once the next is whole. A killed save leaves a draft behind.
    policy = ocp.CheckpointManagerOptions(max_to_keep=1, cleanup_tmp_directories=True)
    with ocp.CheckpointManager(options.output.resolve() / "checkpoints", options=policy) as manager:
        yield manager


def resuming(options: Options) -> tuple[Options, int]:
    """The options, with the saved budget if they name none, and the steps that are done.

    It refuses another run's folder before any slow work.
    """
    with open_checkpoints(options) as manager:
        if manager is None or (done := manager.latest_step()) is None:
            return options, 0
        saved = _saved_settings(manager)
    options = dataclasses.replace(options, budget=options.budget or saved["budget"])
    _require_same_run(saved, options)
    return options, done


def save(manager: ocp.CheckpointManager, step: int, state: Any, options: TrainOptions) -> None:
    items = ocp.args.Composite(
        state=ocp.args.StandardSave(state), settings=ocp.args.JsonSave(settings(options))
    )
    manager.save(step, args=items)


def restore(
    manager: ocp.CheckpointManager,
    state: Any,
    tx: optax.GradientTransformation,
    options: TrainOptions,
) -> tuple[int, Any]:
    """The latest step and its state, or step 0 and `state` if nothing was saved yet.

    It consumes `state`, since a device that the model fills has no room for two.
    """
    step = manager.latest_step()
    if step is None:
        return 0, state
    _require_same_run(_saved_settings(manager), options)
    state = _released(state)
    if options.optimizer == "dosa" and _is_format_1(manager, step):
        return step, _migrated(manager, step, state, tx)
    restored = manager.restore(step, args=ocp.args.Composite(state=ocp.args.StandardRestore(state)))
    if options.optimizer == "dosa":
        dosa.check_state(restored["state"])
    return step, restored["state"]


def _saved_settings(manager: ocp.CheckpointManager) -> dict[str, Any]:
    items = ocp.args.Composite(settings=ocp.args.JsonRestore())
    return manager.restore(manager.latest_step(), args=items)["settings"]


def _require_same_run(saved: dict[str, Any], options: TrainOptions) -> None:
    # An option that is newer than the checkpoint had its default.
    defaults = {field.name: field.default for field in dataclasses.fields(options)}
    saved = json.loads(json.dumps(defaults, default=str)) | saved
    for name, value in settings(options).items():
        if saved[name] != value:
            raise InputError(
                f"{options.output} holds a run with --{name.replace('_', '-')} {saved[name]}, "
                f"not {value}. Repeat it or choose another --output."
            )


def _released(state: Any) -> Any:
    """Frees the arrays, and returns their shapes and placements."""
    shapes = jax.tree.map(ocp.utils.to_shape_dtype_struct, state)
    for leaf in jax.tree.leaves(state):
        if isinstance(leaf, jax.Array):
            leaf.delete()
    return shapes


def _saved_shapes(manager: ocp.CheckpointManager, step: int) -> Any:
    return (
        ocp.StandardCheckpointer().metadata(manager.directory / f"{step}/state").item_metadata.tree
    )


def _is_format_1(manager: ocp.CheckpointManager, step: int) -> bool:
    """Its headers had three words."""
    leaves = jax.tree.leaves_with_path(_saved_shapes(manager, step))
    return any("header" in jax.tree_util.keystr(path) and x.shape == (3,) for path, x in leaves)


def _migrated(
    manager: ocp.CheckpointManager, step: int, state: Any, tx: optax.GradientTransformation
) -> Any:
    shapes = _saved_shapes(manager, step)["opt_state"]
    template = state._replace(opt_state=jax.tree.map(lambda x: np.empty(x.shape, x.dtype), shapes))
    items = ocp.args.Composite(state=ocp.args.StandardRestore(template))
    old = manager.restore(step, args=items)["state"]
    return old._replace(opt_state=dosa.migrate(old.opt_state, tx, old.params))
