"""The entry point. It imports the rest late, so that it can say what is missing."""

import argparse
import dataclasses
import importlib.util
import io
import os
import sys
from collections.abc import Sequence
from pathlib import Path

import jax

from dosa_optax.finetune.errors import InputError, Stopped, flag
from dosa_optax.finetune.options import Options

_EXTRA = (
    "datasets filelock huggingface_hub ijson jinja2 orbax psutil pyarrow safetensors tensorboardX "
    "tqdm transformers tyro yaml"
)


def main(arguments: Sequence[str] | None = None) -> None:
    if not all(map(importlib.util.find_spec, _EXTRA.split())):
        sys.exit('dosa-finetune needs its extra: pip install "dosa-optax[finetune]"')
    # Otherwise `transformers` warns that PyTorch is missing, which nothing here needs.
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    if isinstance(sys.stdout, io.TextIOWrapper):
        # The examples that it prints may hold any character, and a log should keep up with the run.
        sys.stdout.reconfigure(errors="backslashreplace", line_buffering=True)
    try:
        options = parse(sys.argv[1:] if arguments is None else arguments)

        from dosa_optax.finetune import devices, run

        devices.claim_the_cards(options.memory_gib)
        run.run(options, jax.local_devices())
    except InputError as error:
        sys.exit(f"error: {error}")
    except Stopped as stop:
        print(stop, file=sys.stderr)
        sys.exit(128 + stop.signal)
    except KeyboardInterrupt:
        sys.exit(130)


def parse(arguments: Sequence[str]) -> Options:
    import tyro

    finder = argparse.ArgumentParser("dosa-finetune", add_help=False, allow_abbrev=False)
    finder.add_argument("--config", type=Path)
    path = finder.parse_known_args(arguments)[0].config
    return tyro.cli(
        Options,
        args=[*(_from_yaml(path, arguments) if path else []), *arguments],
        prog="dosa-finetune",
    )


def _from_yaml(path: Path, arguments: Sequence[str]) -> list[str]:
    """The file's options as arguments, so that one parser checks both."""
    import yaml

    try:
        values = yaml.safe_load(path.read_bytes()) or {}
    except (OSError, yaml.YAMLError) as error:
        raise InputError(f"--config: cannot read {path}: {error}") from None
    if not isinstance(values, dict):
        raise InputError(f"--config: {path} must have lines such as `learning-rate: 1e-5`.")
    given = {each.partition("=")[0].replace("_", "-") for each in arguments}
    given |= {"--epochs", "--steps"} if given & {"--epochs", "--steps"} else set()
    known, found = {flag(field.name) for field in dataclasses.fields(Options)}, []
    for key, value in values.items():
        if (name := flag(str(key))) not in known - {"--config"}:
            raise InputError(f"--config: {path} has {key!r}, which is no option. See --help.")
        if isinstance(value, bool):
            found.append(name if value else name.replace("--", "--no-"))
        elif value is not None and name not in given:
            found += [name, *map(str, value if isinstance(value, list) else [value])]
    return found
