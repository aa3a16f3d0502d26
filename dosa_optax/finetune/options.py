"""The command's options. One that is None is chosen for the run."""

import dataclasses
import math
import re
from pathlib import Path
from typing import Literal

from dosa_optax.finetune.errors import InputError, flag

Bits = Literal[8, 10, 12, 16]
UNPACKED: Bits = 16
_POSITIVE = (
    "epochs steps learning_rate batch_size context microbatches memory_gib heldout_windows "
    "evaluate_every checkpoint_every checkpoint_minutes"
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """Trains every weight of a Llama, Qwen or Mistral, and writes a Hugging Face folder.

    --model and --chats are enough. Repeat a command to resume it.
    """

    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    """A name on the Hugging Face Hub, or a folder."""
    chats: tuple[str, ...] = ()
    """Files, folders, or data sets on the Hub as OWNER/NAME[/SUBSET][:SPLIT]."""
    output: Path | None = None
    """The run's folder. None is runs/MODEL-DATA."""
    config: Path | None = None
    """A YAML file of these options. The command line overrides it."""
    dry_run: bool = False
    """Print the plan and one example, and train nothing."""

    heldout_chats: tuple[str, ...] = ()
    """Chats to evaluate on. Without them, a tenth of --chats is held out, up to 256."""
    text: tuple[str, ...] = ()
    """Text files, or data with a "text" column, in place of --chats."""
    heldout_text: tuple[str, ...] = ()
    """Text to evaluate on. Without it, the end of --text is held out."""
    heldout_windows: int | None = None
    """Evaluate on at most this many chats or windows of text."""
    chat_template: Path | None = None
    """A Jinja file that replaces the model's chat template, in the export too."""
    context: int | None = None
    """The most tokens in a row. Longer chats are cut. None keeps every chat whole."""
    ignore_keys: tuple[str, ...] = ()
    """Keys or columns to pass over, where a row would be refused for them."""
    skip_bad_rows: bool = False
    """Leave out and count the rows that would be refused."""

    epochs: float | None = None
    """Passes over the data. None is 2."""
    steps: int | None = None
    """Steps to take, in place of --epochs."""
    learning_rate: float | None = None
    """The peak of a linear warm-up and decay. None suits the model's width."""
    batch_size: int | None = None
    """Rows of whole examples in a step, over all devices. None suits the model and the data."""
    max_norm: float | None = None
    """The gradient is clipped to this norm, or not at all if it is 0. None is 1."""
    weight_decay: float = 0.01
    seed: int = 0
    optimizer: Literal["dosa", "adamw", "adafactor"] = "dosa"
    """DOSA, or a baseline to compare it with."""

    microbatches: int | None = None
    """Parts of a batch that go through each layer in turn. None is the fewest that fit."""
    weight_bits: Bits | None = None
    """The bits that hold a weight, where 16 is plain --dtype. None is the most that fit."""
    momentum: str | None = None
    """DOSA's momentum, such as int8, int4 or rank8. None is int4 if that fits."""
    budget: str | None = None
    """A cap on DOSA's state: a share of AdamW's, such as 1%, or a size, such as 2GiB."""
    dtype: Literal["bfloat16", "float32"] | None = None
    """Of the arithmetic and the export. None is bfloat16, or float32 for a baseline."""
    memory_gib: float | None = None
    """The memory to use on each device, if not all that it can give."""
    fused_attention: bool = True
    """Use cuDNN's attention on the cards where it works."""
    cpu: bool = False
    """Train a large model even if JAX finds only a CPU."""

    evaluate_every: int = 100
    """Steps between reports of the held-out loss."""
    checkpoint_every: int = 200
    """The most steps between checkpoints."""
    checkpoint_minutes: float = 20
    """The most minutes between checkpoints."""
    replies: int = 3
    """How many held-out prompts the model answers at the end."""

    def __post_init__(self) -> None:
        for name in _POSITIVE.split():
            if (value := getattr(self, name)) is not None and not 0 < value < math.inf:
                raise InputError(f"{flag(name)} must be positive, got {value}.")
        for name in ("seed", "weight_decay", "max_norm", "replies"):
            if not 0 <= (value := getattr(self, name) or 0) < math.inf:
                raise InputError(f"{flag(name)} must be zero or more, got {value}.")
        if self.text and (self.heldout_chats or self.chat_template):
            raise InputError("--heldout-chats and --chat-template need --chats, not --text.")
        if self.chats and self.heldout_text:
            raise InputError("--heldout-text needs --text. With --chats, pass --heldout-chats.")
        if bool(self.text) == bool(self.chats):
            raise InputError("Pass your data to either --chats or --text, not both.")
        if self.epochs and self.steps:
            raise InputError("Pass either --epochs or --steps, not both.")
        if self.batch_size and self.batch_size % (self.microbatches or 1):
            raise InputError("--batch-size must be a multiple of --microbatches.")
        for name, plain in (("microbatches", 1), ("weight_bits", UNPACKED), ("momentum", None)):
            if self.optimizer != "dosa" and getattr(self, name) not in (None, plain):
                raise InputError(f"{flag(name)} needs --optimizer dosa. Leave one of them out.")
        if (self.folder / "export").resolve() == Path(self.model).resolve():
            raise InputError("The export would replace --model. Choose another --output.")

    @property
    def folder(self) -> Path:
        data = Path((self.chats or self.text)[0]).absolute().name.partition(".")[0]
        name = re.sub(r"[^\w.]+", "-", f"{Path(self.model).absolute().name}-{data}")
        return self.output or Path("runs", name)

    @property
    def packed_bits(self) -> int | None:
        return None if self.weight_bits == UNPACKED else self.weight_bits
