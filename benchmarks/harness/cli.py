"""Command-line plumbing: bad input ends in one line, not a traceback."""

import sys
from collections.abc import Callable
from typing import TypeVar

import tyro

from dosa_optax.finetune.errors import InputError

Options = TypeVar("Options")


def run(main: Callable[[Options], object], options_type: type[Options]) -> None:
    try:
        main(tyro.cli(options_type))
    except InputError as error:
        sys.exit(f"error: {error}")
