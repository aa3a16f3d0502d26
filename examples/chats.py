"""Reads chats from JSON Lines files."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from examples import text
from examples.cli import InputError

Json = dict[str, Any]
ROLES = ("system", "developer", "user", "assistant", "tool", "ipython")
_FORMS = 'Write one JSON object on each line, with "messages" or with "prompt" and "completion".'


class Chat(NamedTuple):
    messages: list[Json]
    learned: list[int]
    """The indices of the assistant's messages that the loss counts."""
    tools: list[Json] | None
    origin: str
    """The option, line and file, for errors."""


def read_chats(paths: Iterable[Path], option: str) -> list[Chat]:
    return [
        _parse(line, f"{option}: line {number} of {path}")
        for path in paths
        # Not `splitlines`, which also breaks at characters that a JSON string may hold.
        for number, line in enumerate(text.read_text(path, option).split("\n"), 1)
        if line.strip()
    ]


def split(train: list[Chat], heldout: list[Chat], at_most: int) -> tuple[list[Chat], list[Chat]]:
    """The chats to train on and to evaluate on. Without `heldout`, up to a tenth is set aside."""
    if heldout:
        return train, [heldout[k] for k in text.spread_evenly(np.arange(len(heldout)), at_most)]
    usable = np.flatnonzero([bool(chat.learned) for chat in train])
    if len(usable) < 2:
        raise InputError(
            "--chats has fewer than two chats with a message from the assistant, so none can be "
            "held out. Pass more, or pass --heldout-chats."
        )
    count = min(at_most, max(int(text.HELDOUT_SHARE * len(usable)), 1))
    held = text.spread_evenly(usable, count).tolist()
    return [chat for k, chat in enumerate(train) if k not in held], [train[k] for k in held]


def _parse(line: str, origin: str) -> Chat:
    try:
        record = json.loads(line)
    except json.JSONDecodeError as error:
        raise InputError(
            f"{origin} is not valid JSON at column {error.colno} ({error.msg}). {_FORMS}"
        ) from None
    if not isinstance(record, dict):
        raise InputError(f"{origin} is not a JSON object. {_FORMS}")
    if record.get("messages") is not None:
        prompt, rest = [], _messages(record, "messages", None, origin)
    elif record.keys() >= {"prompt", "completion"}:
        prompt = _messages(record, "prompt", "user", origin)
        rest = _messages(record, "completion", "assistant", origin)
    else:
        raise InputError(f"{origin} has the keys {list(record)}. {_FORMS}")
    learned = [
        index
        for index, message in enumerate(rest, len(prompt))
        if message["role"] == "assistant" and message.get("weight") != 0
    ]
    if learned[:1] == [0]:
        raise InputError(
            f"{origin} starts with the assistant. Put a system or user message first, or give "
            'that message "weight": 0.'
        )
    return Chat(prompt + rest, learned, record.get("tools"), origin)


def _messages(record: Json, key: str, role: str | None, origin: str) -> list[Json]:
    """A plain string stands for one message from `role`."""
    given = record[key]
    if role and isinstance(given, str):
        return [{"role": role, "content": given}]
    if not isinstance(given, list) or not all(isinstance(each, dict) for each in given):
        raise InputError(
            f'{origin}: "{key}" must be {"a string or " if role else ""}a list of objects with '
            f'"role" and "content", got {given!r:.60}.'
        )
    return [_checked(each, f"{origin}: message {number}") for number, each in enumerate(given, 1)]


def _checked(message: Json, origin: str) -> Json:
    # Tables fill in absent fields, and templates ask only whether a key is there.
    message = {key: value for key, value in message.items() if value not in (None, [])}
    if message.get("role") not in ROLES:
        raise InputError(
            f'{origin} has the "role" {message.get("role")!r}. Use one of {", ".join(ROLES)}.'
        )
    content = message.get("content", "" if "tool_calls" in message else None)
    if isinstance(content, list) and all(map(_is_text_part, content)):
        content = "".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise InputError(f'{origin} needs text as its "content", got {content!r:.60}.')
    return message | {"content": content}


def _is_text_part(part: object) -> bool:
    return isinstance(part, dict) and isinstance(part.get("text"), str)
