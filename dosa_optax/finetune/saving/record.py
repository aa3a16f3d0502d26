"""What a run's folder remembers of it, so that only the same run resumes there."""

import dataclasses
import datetime

from dosa_optax.finetune.data.files import Json
from dosa_optax.finetune.errors import InputError, flag
from dosa_optax.finetune.options import Options

DECIDING = (
    *("optimizer", "dtype", "weight_bits", "momentum", "budget", "epochs", "steps"),
    *("learning_rate", "batch_size", "max_norm", "weight_decay", "seed"),
    *("context", "heldout_windows"),
)
"""The options that decide the result, beside the data and the model."""


@dataclasses.dataclass
class Record:
    """The saved form of this is a promise: later releases must read it."""

    format: int = 1
    written: list[str] = dataclasses.field(default_factory=list)
    """The names in the folder that the command made."""
    options: Json = dataclasses.field(default_factory=dict)
    """The `DECIDING` ones, as they were chosen."""
    data: str = ""
    """A digest of the tokens, and so of the data, the template and the tokenizer."""
    model: str = ""
    """A digest of the weights and the configuration that the run began with."""
    date: str = dataclasses.field(default_factory=lambda: datetime.date.today().isoformat())
    steps: int = 0
    row_length: int = 0
    devices: int = 0
    microbatches: int = 1
    promotion: bool = False
    shards_state: bool = True
    heldout_before: Json = dataclasses.field(default_factory=dict)
    diverged: bool = False

    def resumed(self, options: Options) -> Options:
        """`options`, with the run's own values for those that it leaves open."""
        kept = {}
        for name, saved in self.options.items():
            given = getattr(options, name)
            if given is None:
                kept[name] = saved
            elif given != saved and not (name == "learning_rate" and self.diverged):
                had = f"no {flag(name)}" if saved is None else f"{flag(name)} {saved}"
                raise InputError(
                    f"{options.folder} holds a run with {had}, not {given}. Repeat that, or "
                    "choose another --output."
                )
        return dataclasses.replace(options, **kept)

    def require_same(self, name: str, digest: str, options: Options) -> None:
        """Takes `digest` as that of the "data" or the "model", unless the run had another."""
        if getattr(self, name) not in ("", digest):
            other = "other data, or another template" if name == "data" else "another --model"
            raise InputError(
                f"{options.folder} holds a run that began with {other}. Put back what it had, or "
                "choose another --output."
            )
        setattr(self, name, digest)
