"""Writes chats out with a model's chat template, and finds the replies in the text."""

import datetime
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import jinja2
import transformers

from dosa_optax.finetune.data.chats import Chat, is_metadata
from dosa_optax.finetune.data.files import Json
from dosa_optax.finetune.errors import InputError

Tokenizer = transformers.PreTrainedTokenizerBase
_MARK = "\ue000{}\ue001"
_THINK, _END_THINK = "<think>", "</think>"
_DATE = re.compile(r"""strftime_now\(\s*(['"])(.*?)\1\s*\)""")


class Example(NamedTuple):
    text: str
    replies: list[tuple[int, int]]
    """Where in `text` each reply starts and ends."""


def load_tokenizer(folder: Path, chat_template: str | None = None) -> Tokenizer:
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # `tokenizers` raises nothing narrower.
        raise InputError(
            f"--model: cannot read the tokenizer in {folder}. Download it again.\n{error}"
        ) from None
    tokenizer.chat_template = chat_template or tokenizer.chat_template
    return tokenizer


class Template:
    """A template that prints the date prints `date`, so that a resumed run has the same tokens."""

    def __init__(self, tokenizer: Tokenizer, date: datetime.date) -> None:
        self._tokenizer = tokenizer
        self._checked: set[str] = set()
        self._sources = {
            has_tools: _DATE.sub(
                lambda call: json.dumps(date.strftime(call[2])),
                tokenizer.get_chat_template(tools=[{}] if has_tools else None),
            )
            for has_tools in (False, True)
            if tokenizer.chat_template
        }

    def examples(self, chat: Chat) -> list[Example]:
        """Each reply follows exactly the text that a server would prompt the model with.

        Most templates only append, and then a chat is one example. One that rewrites earlier
        turns, as Qwen3's does, starts another example wherever it does so.
        """
        if not self._sources:
            raise MissingTemplate(
                "--model has no chat template. Choose its instruction-tuned version, or pass a "
                "Jinja file as --chat-template."
            )
        if not chat.learned:
            return []
        source = self._sources[bool(chat.tools)]
        messages = [_in_its_terms(each, source) for each in chat.messages[: chat.learned[-1] + 1]]
        chat = chat._replace(messages=messages)
        if unread := [
            name for name in chat.variables if not re.search(rf"\b{re.escape(name)}\b", source)
        ]:
            raise InputError(
                f'{chat.origin} sets "{unread[0]}", which the chat template does not read. Pass '
                "another --chat-template, or --ignore-keys chat_template_kwargs."
            )
        examples = list(self._examples(chat))
        self._require_all_shown(chat)
        return examples

    def _examples(self, chat: Chat) -> Iterator[Example]:
        so_far = Example("", [])
        for index in chat.learned:
            prompt, reply = self._turn(chat, chat.messages[: index + 1])
            if not prompt.startswith(so_far.text):
                yield so_far
                so_far = Example("", [])
            so_far = Example(prompt + reply, [*so_far.replies, (len(prompt), len(prompt + reply))])
        yield so_far

    def _turn(self, chat: Chat, messages: list[Json]) -> tuple[str, str]:
        """The prompt for the last message, and that message up to the token that ends the turn."""
        prompt, whole = self._render(chat, messages[:-1], True), self._render(chat, messages, False)
        content = messages[-1]["content"]
        if whole.startswith(prompt) and _has_all_of(content, whole[len(prompt) :], prompt):
            return prompt, whole.removeprefix(prompt).rstrip()
        if _END_THINK in content:
            # DeepSeek-R1's template cuts out the thinking, and may open it in the prompt.
            mark = _MARK.format("reply")
            marked = self._render(chat, [*messages[:-1], messages[-1] | {"content": mark}], False)
            before, is_shown, after = marked.partition(mark)
            if is_shown and prompt.startswith(before):
                if opening := prompt.removeprefix(before).strip():
                    content = content.lstrip().removeprefix(opening).lstrip()
                if opening in ("", _THINK):
                    return prompt, (content + after).rstrip()
        if whole.startswith(prompt):
            raise InputError(
                f"{chat.origin}: the chat template leaves out a part of message {len(messages)}. "
                "Pass another --chat-template."
            )
        if messages[0]["role"] == "system" and len(messages) > 2:
            # Mistral's template shows the system message only while the user has the last word.
            return prompt, self._turn(chat, messages[1:])[1]
        if prompt.rstrip().endswith(_THINK):
            raise InputError(
                f"{chat.origin}: the chat template opens each reply with {_THINK}, and message "
                f"{len(messages)} has no {_END_THINK}. Add the thinking, or pass another "
                "--chat-template."
            )
        raise InputError(
            f"{chat.origin}: the chat template writes a reply that does not continue its own "
            f"prompt, which ends in {prompt[-40:]!r}. Pass a --chat-template that only appends."
        )

    def _render(self, chat: Chat, messages: list[Json], prompting: bool) -> str:
        try:
            return str(
                self._tokenizer.apply_chat_template(
                    messages,
                    tools=[*chat.tools] if chat.tools else None,
                    chat_template=self._sources[bool(chat.tools)],
                    add_generation_prompt=prompting,
                    tokenize=False,
                    **chat.variables,
                )
            )
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            # Some templates join a call's arguments to their text as they are.
            if isinstance(error, TypeError) and (other := _with_strings(messages)) != messages:
                return self._render(chat, other, prompting)
            raise InputError(
                f"{chat.origin} does not suit the chat template: {error}\nChange it, or pass "
                "another --chat-template."
            ) from None

    def _require_all_shown(self, chat: Chat) -> None:
        """Renders the chat with a mark for each thing that it says, and looks for the marks."""
        marked, subjects = _marked(chat)
        # Chats that differ only in their words look the same from here.
        if (shape := repr(marked._replace(origin=""))) in self._checked:
            return
        shown = "".join(example.text for example in self._examples(marked))
        for mark, (subject, key) in subjects.items():
            if mark not in shown:
                remedy = f", or --ignore-keys {key}" if key else ""
                raise InputError(
                    f"{chat.origin}: the chat template leaves out {subject}. Change the row, or "
                    f"pass another --chat-template{remedy}."
                )
        if len(self._checked) > 1000:
            self._checked.clear()
        self._checked.add(shape)


class MissingTemplate(InputError):
    """No row is at fault, so skipping rows does not help."""


def _in_its_terms(message: Json, source: str) -> Json:
    if message["role"] == "developer" and "developer" not in source:
        return message | {"role": "system"}
    if (
        "reasoning_content" in message
        and "reasoning_content" not in source
        and _END_THINK in source
    ):
        rest = dict(message)
        thinking = f"{_THINK}\n{rest.pop('reasoning_content')}\n{_END_THINK}\n\n"
        return rest | {"content": thinking + message["content"]}
    return message


def _has_all_of(content: str, reply: str, prompt: str) -> bool:
    """Templates may trim a reply, and space its thinking in their own way."""
    if _END_THINK in content and _END_THINK not in reply + prompt[-len(_END_THINK) - 4 :]:
        return False
    return all(part.strip() in reply for part in re.split(f"{_THINK}|{_END_THINK}", content))


def _with_strings(messages: list[Json]) -> list[Json]:
    def call(given: Json) -> Json:
        arguments = given["function"]["arguments"]
        text = (
            arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
        )
        return given | {"function": given["function"] | {"arguments": text}}

    return [
        each | {"tool_calls": [*map(call, each["tool_calls"])]} if "tool_calls" in each else each
        for each in messages
    ]


def _marked(chat: Chat) -> tuple[Chat, dict[str, tuple[str, str]]]:
    """With each mark, what it stands for, and the key that the user could ignore."""
    subjects: dict[str, tuple[str, str]] = {}

    def mark(subject: str, key: str = "") -> str:
        subjects[text := _MARK.format(len(subjects))] = subject, key
        return text

    def call(given: Json, subject: str) -> Json:
        function = {"name": mark(subject), "arguments": {"value": mark(subject)}}
        return given | {"function": function}

    def tool(given: Json) -> Json:
        name = {"name": mark('"tools"', "tools")}
        is_nested = isinstance(given.get("function"), dict)
        return given | ({"function": given["function"] | name} if is_nested else name)

    def message(index: int, given: Json) -> Json:
        marked = dict(given)
        for key, value in given.items():
            subject = f'the "{key}" of message {index + 1}'
            # A tool's name repeats the call, and servers drop earlier turns' reasoning too.
            is_spare = (key, given["role"]) == ("name", "tool") or (
                key == "reasoning_content" and index not in chat.learned
            )
            if key == "tool_calls":
                marked[key] = [call(each, subject) for each in value]
            elif key == "content":
                thinks = index in chat.learned and _END_THINK in value
                text = value and mark(f'message {index + 1}, from "{given["role"]}"')
                marked[key] = f"{_THINK}\n.\n{_END_THINK}\n\n{text}" if thinks else text
            elif key != "role" and not is_spare and not is_metadata(key):
                marked[key] = mark(subject, key)
        return marked

    messages = [message(index, each) for index, each in enumerate(chat.messages)]
    tools = chat.tools and [tool(each) for each in chat.tools]
    return chat._replace(messages=messages, tools=tools), subjects
