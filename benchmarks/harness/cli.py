"""Command-line plumbing: bad input ends in one line, not a traceback."""

import sys
from collections.abc import Callable, Collection, Iterable
from typing import TypeVar

import tyro

from dosa_optax.finetune.errors import InputError

Options = TypeVar("Options")


def require_known(option: str, given: Iterable[str], known: Collection[str]) -> None:
    if unknown := [name for name in given if name not in known]:
        sys.exit(f"error: {option}: {unknown[0]} is unknown. Choose from {', '.join(known)}.")


def run(main: Callable[[Options], object], options_type: type[Options]) -> None:
    try:
        main(tyro.cli(options_type))
    except InputError as error:
        sys.exit(f"error: {error}")
