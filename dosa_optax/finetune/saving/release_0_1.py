"""Opens the Orbax checkpoints of `examples.finetune_llama`, which release 0.1.0 had."""

import json
from pathlib import Path

import jax
import numpy as np

import dosa_optax as dosa
from dosa_optax.finetune.data.files import Json
from dosa_optax.finetune.errors import InputError, flag
from dosa_optax.finetune.options import UNPACKED, Options
from dosa_optax.finetune.saving.record import DECIDING, Record
from dosa_optax.finetune.trainer import State, Trainer

_SOURCES = "model", "chats", "heldout_chats", "chat_template", "text", "heldout_text"


def wrote(checkpoint: Path) -> bool:
    return _settings(checkpoint).keys() >= {"optimizer", "model", "dtype", "microbatches"}


def record(checkpoint: Path, options: Options) -> Record:
    """That release knew the data and the model only by their names."""
    saved = _settings(checkpoint)
    for name in _SOURCES:
        if _paths(saved.get(name)) != _paths(getattr(options, name)):
            raise InputError(
                f"{options.folder} holds a run with {flag(name)} "
                f"{' '.join(_paths(saved.get(name))) or 'left out'}. Repeat that, or choose "
                "another --output."
            )
    kept = {name: saved.get(name) for name in DECIDING} | {"max_norm": 1.0}
    kept["weight_bits"] = kept["weight_bits"] or UNPACKED
    kept["momentum"] = "auto" if saved["optimizer"] == "dosa" else None
    # A budget then meant a pool.
    has_pool = saved["budget"] is not None
    return Record(options=kept, steps=saved["steps"], promotion=has_pool, shards_state=False)


def restore(checkpoint: Path, trainer: Trainer) -> State:
    import orbax.checkpoint as ocp  # It takes seconds to import, and only these need it.
    from etils import epath

    handler = ocp.StandardCheckpointHandler(restore_concurrent_gb=2)
    checkpointer, path = ocp.Checkpointer(handler), (checkpoint / "state").resolve()
    shapes, is_dosa = trainer.shapes, trainer.options.optimizer == "dosa"
    opt_state = shapes.opt_state
    if is_dosa:
        stored = handler.metadata(epath.Path(path)).tree["opt_state"]
        opt_state = jax.tree.map(lambda x: np.empty(x.shape, x.dtype), stored)
    template = {"params": shapes.params, "model_state": None, "opt_state": opt_state}
    saved = checkpointer.restore(path, args=ocp.args.StandardRestore(template))
    opt_state = saved["opt_state"]
    if is_dosa:
        # On the host, since the device has no room for two states.
        with jax.default_device(jax.devices("cpu")[0]):
            unplaced = jax.tree.map(lambda x: x.update(sharding=None), shapes.params)
            opt_state = dosa.migrate(opt_state, trainer.tx, unplaced)
    return State(saved["params"], jax.device_put(opt_state, trainer.shardings.opt_state))


def _settings(checkpoint: Path) -> Json:
    try:
        settings = json.loads((checkpoint / "settings" / "metadata").read_bytes())
    except (OSError, ValueError):
        return {}
    return settings if isinstance(settings, dict) else {}


def _paths(names: str | Path | list[str] | tuple[str, ...] | None) -> list[str]:
    return [str(Path(x)) for x in ([names] if isinstance(names, str | Path) else names or [])]
