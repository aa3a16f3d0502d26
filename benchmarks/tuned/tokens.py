"""Turns text into the token files that the language workloads read."""

import re
from pathlib import Path

import numpy as np
import tokenizers
import tyro

from benchmarks.harness import cli, text
from dosa_optax.finetune.model import weights as llama_weights

# The text is encoded in pieces of about this many characters, and every 100th is held out.
_PIECE, _HELD_OUT = 4000, 100


def corpus(texts: tuple[Path, ...], output: Path, vocabulary: int = 8192) -> None:
    """For the `lm` workloads: learns a byte-level BPE from the texts, and encodes them.

    Runs of spaces become one, so that indentation does not fill the corpus.
    """
    whole = re.sub(r"[ \t]+", " ", text.read_texts(texts, "--texts"))
    pieces = re.findall(rf"(?s).{{1,{_PIECE}}}[^\n]*\n?", whole)
    heldout, train = pieces[::_HELD_OUT], [x for k, x in enumerate(pieces) if k % _HELD_OUT]
    bpe = tokenizers.ByteLevelBPETokenizer()
    bpe.train_from_iterator(train[::10], vocabulary, show_progress=False)

    def encoded(pieces: list[str]) -> np.ndarray:
        return np.concatenate([np.array(bpe.encode(piece).ids, np.uint16) for piece in pieces])

    np.savez_compressed(output, train=encoded(train), heldout=encoded(heldout))


def finetune(
    texts: tuple[Path, ...],
    heldout: Path,
    unrelated: Path,
    output: Path,
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
) -> None:
    """For `finetune`: encodes the three kinds of text with the model's own tokenizer."""
    folder = llama_weights.find_model(model, weights=False)
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))

    def encoded(paths: tuple[Path, ...], option: str) -> np.ndarray:
        return np.array(tokenizer.encode(text.read_texts(paths, option)).ids, np.int32)

    np.savez_compressed(
        output,
        train=encoded(texts, "--texts"),
        heldout=encoded((heldout,), "--heldout"),
        unrelated=encoded((unrelated,), "--unrelated"),
    )


if __name__ == "__main__":
    try:
        tyro.extras.subcommand_cli_from_dict({"corpus": corpus, "finetune": finetune})
    except cli.InputError as error:
        raise SystemExit(f"error: {error}") from None
