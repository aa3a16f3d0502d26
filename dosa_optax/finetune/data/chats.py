"""Reads a record of any usual form as a chat or a document, leaving nothing that it says unread."""

import json
import re
import shlex
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from dosa_optax.finetune.data.files import Json, Record
from dosa_optax.finetune.errors import InputError

MOST_REPLIES = 500
"""A template renders the whole chat again for each reply, so time grows with their square."""
_ROLES = {role: role for role in ("system", "developer", "user", "assistant", "tool", "ipython")}
_ROLES |= {"human": "user", "gpt": "assistant", "observation": "tool", "function": "tool"}
_ROLES |= {"function_call": "assistant"}
_TURNS = ("messages", "conversations", "conversation")
_PROMPTS = ("prompt", "instruction", "question", "query", "input")
_REPLIES = ("completion", "output", "response", "answer")
_PREFERENCES = {"chosen", "rejected", "chosen_response", "rejected_response", "preferred_output"}
_METADATA = re.compile(
    r"|unnamed: \d+|__index_level_\d+__|parallel_tool_calls|(num|n)_\w+|\w+_at|(\w+_)?("
    "id|uuid|uid|idx|index|hash|source|origin|dataset|subset|split|url|license|author|model|"
    "generator|category|topic|domain|tags|lang|language|date|time|timestamp|created|version|length|"
    "count|meta|metadata)"
)
_FORMS = (
    'A row needs "messages", "conversations", "prompt" and "completion", "instruction" and '
    '"output", or "text".'
)


class Chat(NamedTuple):
    messages: list[Json]
    learned: list[int]
    """The indices of the assistant's messages that the loss counts."""
    tools: list[Json] | None
    variables: Json
    """For the template, such as `enable_thinking`."""
    origin: str
    passed_over: tuple[str, ...]
    """The row's keys that are metadata, or that repeat its messages."""


class Document(NamedTuple):
    text: str
    passed_over: tuple[str, ...]


def parse(record: Record, as_text: bool, ignored: Collection[str]) -> Chat | Document:
    origin, value = record
    if isinstance(value, InputError):
        raise value
    if not isinstance(value, dict):
        raise InputError(f"{origin} is not a JSON object. {_FORMS}")
    # Each reader takes its keys out, and what is left must be harmless.
    rest = _present(value, ignored)
    if found := sorted(rest.keys() & _PREFERENCES):
        raise InputError(
            f"{origin} is preference data, since it has {_quoted(found)}. This command learns "
            'replies and does not compare them. Keep only the chosen reply, as "completion".'
        )
    is_chat = rest.keys() & _TURNS or (rest.keys() & _PROMPTS and rest.keys() & _REPLIES)
    if isinstance(rest.get("text"), str) and (as_text or not is_chat):
        whole = rest.pop("text")
        _require_read(rest, origin, lambda text: text.strip() in whole)
        return Document(whole, (*rest,))
    if as_text:
        raise InputError(f'{origin} has no "text", only {[*value]}. For chats, pass --chats.')
    if not is_chat:
        raise InputError(f"{origin} has values for {[*rest]}. {_FORMS}")
    return _chat(rest, origin, ignored)


def _chat(rest: Json, origin: str, ignored: Collection[str]) -> Chat:
    if key := _first(rest, _TURNS):
        prompt, turns = list[Json](), _listed(rest.pop(key), f'{origin}: "{key}"')
    else:
        prompt, turns = _pair(rest, origin)
    given = enumerate(prompt + turns, 1)
    messages = [_message(each, f"{origin}: message {k}", ignored) for k, each in given]
    weights = [message.pop("weight") for message in messages]
    if key := _first(rest, ("system", "system_prompt")):
        system = _message({"role": "system", "content": rest.pop(key)}, origin, ())
        del system["weight"]
        if messages[:1] != [system]:
            messages, weights, prompt = [system, *messages], [False, *weights], [system, *prompt]
    if "label" in rest and _truth(rest["label"]) is False:
        raise InputError(
            f'{origin} has "label": {rest["label"]}, which in preference data marks a bad reply. '
            "Remove such rows, or pass --ignore-keys label to learn them too."
        )
    if _truth(rest.get("label")):
        del rest["label"]
    counts = _weight(rest, origin) is not False
    learned = [k for k in range(len(prompt), len(messages)) if weights[k] and counts]
    if learned[:1] == [0]:
        raise InputError(
            f"{origin} starts with the assistant. Put a system or user message first, or give "
            'that message "weight": 0.'
        )
    if len(learned) > MOST_REPLIES:
        raise InputError(
            f"{origin} has {len(learned):,} replies, and a chat may have {MOST_REPLIES}. Split it."
        )
    tools = _listed(rest.pop("tools", []), f'{origin}: "tools"')
    variables = _decoded(rest.pop("chat_template_kwargs", {}))
    if not isinstance(variables, dict):
        raise InputError(f'{origin}: "chat_template_kwargs" must be an object.')

    contents = [message["content"].strip() for message in messages]
    # Alpaca's "text" is the other columns over again, in a template of its own.
    if isinstance(rest.get("text"), str) and all(
        part in rest["text"] for content in contents for part in content.split("\n\n")
    ):
        del rest["text"]
    _require_read(rest, origin, lambda text: text.strip() in contents)
    return Chat(messages, learned, tools or None, _present(variables, ()), origin, (*rest,))


def _pair(rest: Json, origin: str) -> tuple[list[Json], list[Json]]:
    """The messages of a prompt and of its completion. Alpaca's form is one of these."""

    def take(keys: tuple[str, ...], role: str) -> list[Json]:
        key = _first(rest, keys)
        given = rest.pop(key)
        # A table holds a list of messages as JSON.
        if isinstance(given, str) and not re.match(r'\[\s*\{\s*"(role|content)"', given):
            return [{"role": role, "content": given}]
        return _listed(given, f'{origin}: "{key}"', "a string or ")

    prompt, completion = take(_PROMPTS, "user"), take(_REPLIES, "assistant")
    key = _first(rest, ("input", "context"))
    if key and isinstance(rest[key], str) and isinstance(prompt[-1].get("content"), str):
        prompt[-1] = prompt[-1] | {"content": f"{prompt[-1]['content']}\n\n{rest.pop(key)}"}
    history = _decoded(rest.pop("history", []))
    if not isinstance(history, list) or not all(
        isinstance(pair, list) and len(pair) == 2 for pair in history
    ):
        raise InputError(f'{origin}: "history" must be a list of [prompt, reply] pairs.')
    earlier = [
        {"role": role, "content": content}
        for pair in history
        for role, content in zip(("user", "assistant"), pair, strict=True)
    ]
    return earlier + prompt, completion


def _message(given: Json, origin: str, ignored: Collection[str]) -> Json:
    """In OpenAI's form, with a boolean "weight". The template must account for any other key."""
    # Tables fill in absent fields, and templates ask only whether a key is there.
    message = _present(given, ignored)
    speaker = message.pop("role" if "role" in message else "from", None)
    if (role := _ROLES.get(str(speaker).lower())) is None:
        raise InputError(
            f'{origin} has the "role" {speaker!r}. Use system, developer, user, assistant or tool.'
        )
    key = "value" if "value" in message and "content" not in message else "content"
    content = message.pop(key, "" if "" in (given.get("content"), given.get("value")) else None)
    if speaker == "function_call":
        message["tool_calls"], content = content, None
    if "function_call" in message and "tool_calls" not in message:
        message["tool_calls"] = message.pop("function_call")
    if "tool_calls" in message:
        calls = _decoded(message["tool_calls"])
        calls = _listed([calls] if isinstance(calls, dict) else calls, f'{origin}: "tool_calls"')
        message["tool_calls"], content = [_call(each, origin) for each in calls], content or ""
    if isinstance(content, list) and all(_is_text_part(_decoded(part)) for part in content):
        content = "".join(_decoded(part)["text"] for part in content)
    if not isinstance(content, str):
        raise InputError(f'{origin} needs text as its "content", got {content!r:.60}.')
    weight = _weight(message, origin)
    if weight and role != "assistant":
        raise InputError(
            f"{origin} asks to be learned, but only the assistant's messages are. Remove its "
            "weight, or pass --ignore-keys weight."
        )
    is_learned = role == "assistant" and weight is not False
    return {"role": role, "content": content, **message, "weight": is_learned}


def _call(given: Json, origin: str) -> Json:
    call = _present(given, ())
    function = _decoded(call.pop("function", None)) or {
        key: call.pop(key) for key in ("name", "arguments") if key in call
    }
    if isinstance(function, dict) and isinstance(function.get("name"), str):
        arguments = _decoded(function.get("arguments") or {})
        unread = (call.keys() - {"id", "type", "index"}) | (function.keys() - {"name", "arguments"})
        if isinstance(arguments, dict) and not unread:
            named = {"name": function["name"], "arguments": arguments}
            return call | {"type": "function", "function": named}
    raise InputError(
        f'{origin}: a tool call needs just a "name", and "arguments" that are a JSON object, got '
        f"{given!r:.120}."
    )


def _weight(values: Json, origin: str) -> bool | None:
    """Takes out the keys that say whether to learn. None if there are none."""
    said = []
    for key in ("weight", "train"):
        if key in values:
            if (truth := _truth(values[key])) is None:
                raise InputError(
                    f'{origin} has "{key}": {values[key]!r}. Use 0 or 1, or pass --ignore-keys '
                    f"{key}."
                )
            said.append(truth)
            del values[key]
    return all(said) if said else None


def _truth(value: object) -> bool | None:
    said = str(value).strip().lower().removesuffix(".0")
    return {"0": False, "false": False, "1": True, "true": True}.get(said)


def is_metadata(key: str) -> bool:
    return bool(_METADATA.fullmatch(key.lower()))


def _require_read(rest: Json, origin: str, is_repeat: Callable[[str], bool]) -> None:
    unread = [
        key
        for key, value in rest.items()
        if not is_metadata(key) and not (isinstance(value, str) and is_repeat(value))
    ]
    if unread:
        raise InputError(
            f"{origin} has {_quoted(unread)}, which training would not see. Move that into the "
            f"text, or pass --ignore-keys {shlex.join(unread)}."
        )


def _present(values: Json, ignored: Collection[str]) -> Json:
    return {k: x for k, x in values.items() if x not in (None, "", [], {}) and k not in ignored}


def _first(values: Json, keys: tuple[str, ...]) -> str:
    return next((key for key in keys if key in values), "")


def _decoded(value: object) -> Any:
    """Tables and OpenAI's tool calls hold lists and objects as strings of JSON."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except json.JSONDecodeError:
        return value


def _listed(value: object, subject: str, other_form: str = "") -> list[Json]:
    items = _decoded(value)
    if isinstance(items, list) and all(isinstance(_decoded(each), dict) for each in items):
        return [_decoded(each) for each in items]
    raise InputError(f"{subject} must be {other_form}a list of objects, got {value!r:.60}.")


def _is_text_part(part: object) -> bool:
    return (
        isinstance(part, dict)
        and isinstance(part.get("text"), str)
        and _present(part, ("type", "text")) == {}
    )


def _quoted(keys: list[str]) -> str:
    return ", ".join(map(json.dumps, keys))
