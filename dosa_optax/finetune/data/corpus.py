"""The examples of a run as tokens, kept on the disk so that any number of them fits."""

import array
import bisect
import collections
import dataclasses
import hashlib
import itertools
import os
import tempfile
import weakref
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

from dosa_optax.finetune.data import chats, files
from dosa_optax.finetune.data.templates import Example, MissingTemplate, Template, Tokenizer
from dosa_optax.finetune.errors import InputError, flag
from dosa_optax.finetune.model.llama import LlamaConfig
from dosa_optax.finetune.options import Options

TEXT_WINDOW = 1024
MOST_HELD_OUT = 256
_CHARACTERS_AT_ONCE = 250_000


class Tokens(NamedTuple):
    ids: np.ndarray
    is_learned: np.ndarray


class Corpus:
    """Examples by number. An example's length leaves out its last token, which is only a label."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._ends = array.array("q", [0])
        self.label_counts = array.array("q")
        self.groups = array.array("q")
        """The examples of one chat share a number, so that they are held out together."""
        self.digest = hashlib.sha256()

    def __len__(self) -> int:
        return len(self.groups)

    def __getitem__(self, index: int) -> Tokens:
        self._file.seek(self._ends[index])
        stored = np.frombuffer(self._file.read(self._ends[index + 1] - self._ends[index]), np.int32)
        return Tokens(np.where(stored < 0, ~stored, stored), stored >= 0)

    def append(self, tokens: Tokens, group: int) -> None:
        stored = np.where(tokens.is_learned, tokens.ids, ~tokens.ids).astype(np.int32).tobytes()
        self._file.seek(0, os.SEEK_END)
        self._file.write(stored)
        self._ends.append(self._ends[-1] + len(stored))
        self.label_counts.append(int(tokens.is_learned[1:].sum()))
        self.groups.append(group)
        self.digest.update(f"{group},{len(stored)}".encode() + stored)

    def lengths(self) -> np.ndarray:
        return np.diff(self._ends) // 4 - 1


@dataclasses.dataclass(frozen=True)
class Data:
    corpus: Corpus
    train: np.ndarray
    heldout: np.ndarray
    stop_tokens: list[int]
    """The tokens that end the replies, the commonest first."""
    notes: list[str]
    """What was cut or left out."""

    def digest(self) -> str:
        return hashlib.sha256(self.corpus.digest.digest() + self.heldout.tobytes()).hexdigest()


def prepare(
    options: Options, config: LlamaConfig, tokenizer: Tokenizer, template: Template
) -> Data:
    reader = _Reader(options, config, tokenizer, template)
    name = "text" if options.text else "chats"
    train = reader.read(name)
    if getattr(options, f"heldout_{name}"):
        heldout = reader.read(f"heldout_{name}")
        heldout = heldout[_spread(len(heldout), options.heldout_windows or len(heldout))]
    else:
        train, heldout = _set_aside(reader.corpus, name, options.heldout_windows or MOST_HELD_OUT)
    stops = [token for token, _ in reader.stops.most_common()]
    notes = [f"{what}: {count:,}." for what, count in reader.losses.items()] + reader.refusals
    if reader.passed_over:
        notes.append(f"Passed over as metadata or repeats: {sorted(reader.passed_over)}.")
    return Data(reader.corpus, train, heldout, stops, notes)


def _spread(count: int, at_most: int) -> np.ndarray:
    return np.linspace(0, count - 1, min(at_most, count), dtype=int)


def _set_aside(corpus: Corpus, name: str, at_most: int) -> tuple[np.ndarray, np.ndarray]:
    """Up to a tenth: of chats from all over, and of a text from its end."""
    groups = np.unique(corpus.groups)
    if len(groups) < 2:
        raise InputError(
            f"--{name} gives only one example, so none can be held out. Pass more, "
            f"{'lower --context, ' * (name == 'text')}or pass --heldout-{name}."
        )
    count = min(at_most, max(len(groups) // 10, 1))
    held = groups[-count:] if name == "text" else groups[_spread(len(groups), count)]
    is_held = np.isin(corpus.groups, held)
    return np.flatnonzero(~is_held), np.flatnonzero(is_held)


class _Text(NamedTuple):
    """A chat's examples, or a document."""

    origin: str
    parts: list[Example] | str


class _Reader:
    def __init__(
        self, options: Options, config: LlamaConfig, tokenizer: Tokenizer, template: Template
    ) -> None:
        self.options, self.config = options, config
        self.tokenizer, self.template = tokenizer, template
        self.special = {*tokenizer.added_tokens_decoder, tokenizer.eos_token_id}
        first = tokenizer("")["input_ids"][:1]
        # Some tokenizers, such as Llama's, put a token of their own before any text.
        self.opening = first if first != [tokenizer.eos_token_id] else []
        self.corpus, self.groups = Corpus(), itertools.count()
        self.stops, self.losses = collections.Counter[int](), collections.Counter[str]()
        self.refusals, self.passed_over = list[str](), set[str]()

    def read(self, name: str) -> np.ndarray:
        """The numbers of the examples that the option `name` adds."""
        first, records = len(self.corpus), files.read(getattr(self.options, name), flag(name))
        with tqdm(records, "reading", unit=" rows", leave=False, delay=2) as rows:
            for texts in _batched(self._texts(rows)):
                self._add(texts)
        if len(self.corpus) == first:
            causes = "".join(f"\n{what}: {count:,}." for what, count in self.losses.items())
            raise InputError(
                "\n".join([f"{flag(name)} has nothing to learn.{causes}", *self.refusals])
            )
        return np.arange(first, len(self.corpus))

    def _refuse(self, error: InputError) -> None:
        if not self.options.skip_bad_rows or isinstance(error, MissingTemplate):
            raise error
        self.losses["Bad rows that were skipped"] += 1
        if len(self.refusals) < 3:
            self.refusals.append(f"Skipped {error}")

    def _texts(self, records: Iterable[files.Record]) -> Iterator[_Text]:
        for record in records:
            try:
                row = chats.parse(record, bool(self.options.text), self.options.ignore_keys)
                parts = self.template.examples(row) if isinstance(row, chats.Chat) else row.text
                _joined(parts).encode()
                self.passed_over.update(row.passed_over)
            except UnicodeEncodeError:
                lone = "holds half of a character, such as a lone \\ud83d. Remove it."
                self._refuse(InputError(f"{record.origin} {lone}"))
            except InputError as error:
                self._refuse(error)
            else:
                if parts:
                    yield _Text(record.origin, parts)
                else:
                    self.losses["Chats with no reply to learn"] += 1

    def _add(self, texts: list[_Text]) -> None:
        examples = [each for _, parts in texts if isinstance(parts, list) for each in parts]
        encoded = iter(self._encode(examples))
        for origin, parts in texts:
            if isinstance(parts, str):
                self._add_document(parts)
            else:
                self._add_chat([next(encoded) for _ in parts], origin)

    def _encode(self, examples: list[Example]) -> Iterator[Tokens]:
        # The template has written the special tokens already.
        encoded = self.tokenizer(
            [example.text for example in examples],
            add_special_tokens=False,
            return_offsets_mapping=True,
            return_attention_mask=False,
            verbose=False,
        )
        pairs = zip(encoded["input_ids"], encoded["offset_mapping"], strict=True)
        for example, (ids, spans) in zip(examples, pairs, strict=True):
            is_learned = np.zeros(len(ids), bool)
            for start, end in example.replies:
                first = bisect.bisect_right(spans, start, key=lambda span: span[1])
                is_learned[first : bisect.bisect_left(spans, end, key=lambda span: span[0])] = True
            yield Tokens(np.array(ids, np.int32), is_learned)

    def _add_chat(self, examples: list[Tokens], origin: str) -> None:
        context, longest = self.options.context, max(len(each.ids) for each in examples) - 1
        if context is None and longest > self.config.longest:
            self._refuse(
                InputError(
                    f"{origin} has {longest:,} tokens, and the model was made for "
                    f"{self.config.longest:,}. Shorten it, pass --context to cut all chats at a "
                    "length, or pass --skip-bad-rows."
                )
            )
            return
        group, end = next(self.groups), (context or longest) + 1
        for ids, is_learned in examples:
            self._count_stops(ids[is_learned & ~np.append(is_learned[1:], False)], origin)
            if not is_learned[1:end].any():
                self.losses[f"Examples dropped, with no reply within --context {context}"] += 1
                continue
            if len(ids) > end:
                self.losses[f"Examples cut at --context {context}"] += 1
            self._append(Tokens(ids[:end], is_learned[:end]), group)

    def _count_stops(self, ends: np.ndarray, origin: str) -> None:
        if not self.special.issuperset(ends.tolist()):
            raise InputError(
                f"{origin}: the chat template ends a reply with none of the model's special "
                "tokens, so the model would never stop. Pass a --chat-template that writes "
                "{{ eos_token }} after each reply."
            )
        self.stops.update(ends.tolist())

    def _add_document(self, text: str) -> None:
        """Windows overlap by one token, so that each token is predicted once."""
        end_token = self.tokenizer.eos_token_id
        if end_token is None:
            raise InputError(
                "--model's tokenizer has no eos_token to end a document with. Set one."
            )
        pieces = [np.array(self.opening, np.int32)]
        start = 0
        while start < len(text):
            # In pieces, because the tokenizer takes a hundred bytes for each character.
            end = text.find("\n", start + _CHARACTERS_AT_ONCE) + 1 or len(text)
            encoded = self.tokenizer(text[start:end], add_special_tokens=False, verbose=False)
            pieces.append(np.array(encoded["input_ids"], np.int32))
            start = end
        ids = np.concatenate([*pieces, [end_token]], dtype=np.int32)
        size = self.options.context or min(TEXT_WINDOW, self.config.longest)
        for start in range(0, len(ids) - 1, size):
            window = ids[start : start + size + 1]
            self._append(Tokens(window, np.ones(len(window), bool)), next(self.groups))

    def _append(self, tokens: Tokens, group: int) -> None:
        # JAX reads past the end of an embedding without an error.
        if (largest := tokens.ids.max()) >= self.config.vocabulary:
            raise InputError(
                f"--model: the tokenizer gives token {largest}, but the embedding has only "
                f"{self.config.vocabulary} rows. Use the model's own tokenizer, or save the model "
                "again after resize_token_embeddings."
            )
        self.corpus.append(tokens, group)


def _joined(parts: list[Example] | str) -> str:
    return parts if isinstance(parts, str) else "".join(example.text for example in parts)


def _batched(texts: Iterable[_Text]) -> Iterator[list[_Text]]:
    """The tokenizer works on a batch in parallel."""
    batch, size = list[_Text](), 0
    for text in texts:
        batch.append(text)
        if (size := size + len(_joined(text.parts))) > _CHARACTERS_AT_ONCE:
            yield batch
            batch, size = [], 0
    yield batch
