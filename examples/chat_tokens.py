"""Turns chats into rows of tokens with a model's chat template, marking the assistant's."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import jinja2
import numpy as np
import transformers
from tqdm import tqdm

from examples import pretrained
from examples.chats import Chat, Json
from examples.cli import InputError
from examples.llama_task import Rows

Tokenizer = transformers.PreTrainedTokenizerBase


class Example(NamedTuple):
    text: str
    replies: list[tuple[int, int]]
    """Where in `text` each reply starts and ends."""


def load_tokenizer(folder: Path, chat_template: str | None) -> Tokenizer:
    with pretrained.reading_tokenizer(folder):
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    tokenizer.chat_template = chat_template or tokenizer.chat_template
    if not tokenizer.chat_template:
        raise InputError(
            "--model has no chat template. Choose its instruction-tuned version, or pass a Jinja "
            "file as --chat-template."
        )
    return tokenizer


def examples(tokenizer: Tokenizer, chat: Chat) -> Iterator[Example]:
    """Each reply follows exactly the text that a server would prompt the model with.

    Most templates only append, and then a chat is one example. One that rewrites earlier turns,
    as Qwen3's does, starts another example wherever it does so.
    """
    so_far = Example("", [])
    for index in chat.learned:
        prompt, reply = _turn(tokenizer, chat, chat.messages[: index + 1])
        if not prompt.startswith(so_far.text):
            yield so_far
            so_far = Example("", [])
        so_far = Example(prompt + reply, [*so_far.replies, (len(prompt), len(prompt + reply))])
    if so_far.replies:
        yield so_far


def _turn(tokenizer: Tokenizer, chat: Chat, messages: list[Json]) -> tuple[str, str]:
    """The prompt for the last message, and that message up to the token that ends the turn."""

    def render(messages: list[Json], prompting: bool) -> str:
        try:
            return str(
                tokenizer.apply_chat_template(
                    messages,
                    tools=[*chat.tools] if chat.tools else None,
                    add_generation_prompt=prompting,
                    tokenize=False,
                )
            )
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise InputError(
                f"{chat.origin} does not suit the chat template: {error}\nChange the line, or "
                "pass another --chat-template."
            ) from None

    prompt, whole = render(messages[:-1], True), render(messages, False)
    if "tool_calls" in messages[-1]:
        silent = {key: value for key, value in messages[-1].items() if key != "tool_calls"}
        if render([*messages[:-1], silent], False) == whole:
            raise InputError(
                f'{chat.origin} has "tool_calls", which the chat template leaves out. Write the '
                'calls in "content", or pass another --chat-template.'
            )
    if whole.startswith(prompt):
        return prompt, whole.removeprefix(prompt).rstrip()
    if messages[0]["role"] == "system" and len(messages) > 2:
        # Mistral's template shows the system message only while the user has the last word.
        return prompt, _turn(tokenizer, chat, messages[1:])[1]
    raise InputError(
        f"{chat.origin}: the chat template writes a reply that does not continue its own prompt, "
        f"which ends in {prompt[-40:]!r}. Pass a --chat-template that only appends."
    )


def _encode(tokenizer: Tokenizer, example: Example, origin: str) -> tuple[np.ndarray, np.ndarray]:
    """The tokens, and which of them belong to a reply."""
    try:
        # The template has written the special tokens already.
        encoded = tokenizer(
            example.text, add_special_tokens=False, return_offsets_mapping=True, verbose=False
        )
    except TypeError:
        raise InputError(
            f"{origin} holds half of a character, such as a lone \\ud83d. Remove it."
        ) from None
    starts, ends = np.transpose(encoded["offset_mapping"])
    inside = [(ends > start) & (starts < end) for start, end in example.replies]
    return np.array(encoded["input_ids"], np.int32), np.any(inside, axis=0)


def to_rows(tokenizer: Tokenizer, chats: Sequence[Chat], context: int, name: str) -> Rows:
    """One example to a row, cut to `context`. It prints how many were cut or dropped."""
    encoded = [
        _encode(tokenizer, example, chat.origin)
        for chat in tqdm(chats, "tokenizing", leave=False, mininterval=1)
        for example in examples(tokenizer, chat)
    ]
    if not encoded:
        raise InputError(f"The {name} chats have no message from the assistant. Add replies.")
    longest = max(len(tokens) for tokens, _ in encoded) - 1
    kept = [(tokens, marks) for tokens, marks in encoded if marks[1 : context + 1].any()]
    if not kept:
        raise InputError(
            f"No reply in the {name} chats starts within --context {context}. Raise it: the "
            f"longest example needs {longest}."
        )
    length = min(context, longest)
    rows = Rows(np.zeros((len(kept), length + 1), np.int32), np.zeros((len(kept), length), bool))
    for row, (tokens, marks) in enumerate(kept):
        rows.tokens[row, : len(tokens)] = tokens[: length + 1]
        rows.labelled[row, : len(marks) - 1] = marks[1 : length + 1]
    cut = sum(len(tokens) > context + 1 for tokens, _ in kept)
    print(
        f"{name}: {len(chats):,} chats give {len(kept):,} examples with "
        f"{rows.labelled.sum():,} tokens from the assistant. {cut:,} were cut at --context "
        f"{context}, and {len(encoded) - len(kept):,} more were dropped because no reply starts "
        f"within it (the longest needs {longest}). "
        f"{sum(not chat.learned for chat in chats):,} chats have no reply to learn."
    )
    return rows
