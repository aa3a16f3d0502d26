"""A run from its options to its export. Bad input is refused before the weights download."""

import datetime
import json
from collections.abc import Sequence
from pathlib import Path

import jax
import numpy as np

from dosa_optax.finetune import devices, fit, plan, samples, streaming
from dosa_optax.finetune.data import corpus, files, templates
from dosa_optax.finetune.data.files import Json
from dosa_optax.finetune.loop import Loop
from dosa_optax.finetune.model import llama, settings, weights
from dosa_optax.finetune.options import Options
from dosa_optax.finetune.saving import checkpoints, export, release_0_1
from dosa_optax.finetune.saving.folder import EXPORT, RESULTS, Folder
from dosa_optax.finetune.saving.record import DECIDING
from dosa_optax.finetune.trainer import State, Trainer


def run(options: Options, machine: Sequence[jax.Device]) -> Json:
    """Returns what `results.json` holds, which for a dry run is nothing."""
    folder = Folder(options)
    record = folder.record
    options = record.resumed(options)
    path = options.chat_template
    template = files.read_text(path, "--chat-template") if path else None
    source = weights.find_model(options.model, weights=False)
    config = settings.read(source)
    parameters = plan.parameter_count(config)
    print(f"Model: {options.model}, {parameters:,} parameters, on {devices.describe(machine)}.")
    devices.require_an_accelerator(machine[0], parameters, options)

    tokenizer = templates.load_tokenizer(source, template)
    date = datetime.date.fromisoformat(record.date)
    data = corpus.prepare(options, config, tokenizer, templates.Template(tokenizer, date))
    record.require_same("data", data.digest(), options)
    _print_counts(data)
    if folder.is_finished and not options.dry_run:
        record.require_same("model", weights.digest(weights.find_model(options.model)), options)
        print(f"This run has finished already. The model is in {folder.path / EXPORT}.")
        return _results(folder)

    def planned(config: llama.LlamaConfig) -> plan.Plan:
        limit = devices.usable_memory(machine, options.memory_gib)
        will_step = not folder.done or folder.done != record.steps
        made = plan.make(options, config, data, record, devices.mesh_of(machine), limit, will_step)
        print("\n".join(made.lines))
        folder.require_room(*_sizes(made.trainer), will_step)
        return made

    chosen = planned(config)
    if options.dry_run:
        example = samples.marked(tokenizer, data.corpus[data.train[0]])
        print(f"The first example, with the learned tokens between « and »:\n\n{example}")
        return {}

    source = weights.find_model(options.model)
    record.require_same("model", weights.digest(source), options)
    if (stored := weights.load_config(source)) != config:
        print("The stored head differs from the embedding, so the two are not tied.")
        chosen = planned(config := stored)
    trainer = chosen.trainer
    with folder.locked():
        # The download may have taken the room that there was.
        folder.require_room(*_sizes(trainer), folder.done < trainer.steps)
        record.options = {name: getattr(trainer.options, name) for name in DECIDING}
        record.steps, record.row_length = trainer.steps, trainer.row_length
        record.devices, record.microbatches = len(machine), trainer.microbatches
        record.diverged = False
        loop = Loop(chosen, data.corpus, folder)
        (params, opt_state), heldout = loop.train(_first_state(folder, source, trainer))
        _report(loop, heldout, streaming.nbytes(opt_state))
        # Its room serves the export and the replies.
        for leaf in jax.tree.leaves(opt_state):
            leaf.delete()
        folder.claim(EXPORT)
        with folder.drafting(folder.path / EXPORT) as draft:
            export.write(params, config, source, tokenizer, data.stop_tokens, draft)
    print(f"The model is in {folder.path / EXPORT}.")
    samples.print_replies(config, params, data, tokenizer, options.replies)
    return _results(folder)


def _sizes(trainer: Trainer) -> tuple[int, int]:
    """The bytes of a checkpoint and of the export."""
    exported = llama.param_shapes(trainer.model, trainer.shapes.params["norm"].dtype)
    return streaming.nbytes(trainer.shapes), streaming.nbytes(exported)


def _print_counts(data: corpus.Data) -> None:
    lengths, labels = data.corpus.lengths(), np.asarray(data.corpus.label_counts)
    for name, examples in (("Training", data.train), ("Held out", data.heldout)):
        print(
            f"{name}: {len(examples):,} example{'s' * (len(examples) > 1)} of up to "
            f"{lengths[examples].max():,} tokens. They have {lengths[examples].sum():,} in all, "
            f"and the loss counts {labels[examples].sum():,}."
        )
    for note in data.notes:
        print(note)


def _first_state(folder: Folder, source: Path, trainer: Trainer) -> State:
    if folder.done:
        print(f"Resuming {folder.path} from step {folder.done:,} of {trainer.steps:,}.")
        is_ours = checkpoints.is_one(folder.checkpoint)
        return (checkpoints if is_ours else release_0_1).restore(folder.checkpoint, trainer)
    print(f"Starting a new run in {folder.path}.")
    dtype, bits = trainer.shapes.params["norm"].dtype, trainer.options.packed_bits
    params = weights.load_params(source, trainer.model, dtype, bits, trainer.shardings.params)
    return trainer.init(params)


def _report(loop: Loop, heldout: float, state_bytes: int) -> None:
    folder, before = loop.folder, loop.folder.record.heldout_before
    speed = loop.tokens / loop.seconds if loop.seconds else None
    stats = [device.memory_stats() or {} for device in loop.plan.trainer.mesh.devices]
    peak = max(each.get("peak_bytes_in_use", 0) for each in stats) or None
    print(f"Held-out loss: {heldout:.4f}, from {before['loss']:.4f} at step {before['step']:,}.")
    if speed:
        print(f"It trained on {speed:,.0f} tokens a second, not counting padding.")
    if peak:
        print(f"At most {fit.size(peak)} were in use on a device.")
    if not (folder.path / RESULTS).exists():
        results = {
            "settings": folder.record.options,
            "heldout_before": before,
            "heldout": {"step": folder.done, "loss": heldout},
            "state_bytes": state_bytes,
            "adamw_state_bytes": 8 * plan.parameter_count(loop.plan.trainer.model),
            "tokens_per_second": speed,
            "peak_bytes": peak,
        }
        folder.claim(RESULTS)
        folder.write_json(RESULTS, results)


def _results(folder: Folder) -> Json:
    is_there = RESULTS in folder.record.written and (folder.path / RESULTS).exists()
    return json.loads((folder.path / RESULTS).read_bytes()) if is_there else {}
