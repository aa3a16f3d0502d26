"""Whatever a row says reaches the tokens or the loss mask, or the row is refused by its number."""

import json

import pytest

from dosa_optax.finetune.data import chats
from dosa_optax.finetune.errors import InputError
from tests.finetune.tiny import chat

HELLO = chat("hi", "yo")
USER, ASSISTANT = HELLO["messages"]
SHOWN = "<s><user>hi</s>\n<assistant>«yo</s>»"
SECOND_ONLY = "<s><user>hi</s>\n<assistant>yo</s>\n" + SHOWN.removeprefix("<s>")
TOOL = {"name": "f"}


def sharegpt(*turns):
    return {"conversations": [{"from": speaker, "value": value} for speaker, value in turns]}


def calling(call):
    return {"messages": [USER, {"role": "assistant", "content": None, "tool_calls": [call]}]}


def test_the_loss_counts_each_reply_and_the_token_that_ends_it(show):
    assert show(chat("a", "b", "b", "cd", "e", system="b"), HELLO) == [
        "<s><system>b</s>\n<user>a</s>\n<assistant>«b</s>»\n<user>b</s>\n<assistant>«cd</s>»",
        SHOWN,
    ]


def test_every_form_of_a_chat_gives_the_same_tokens(show):
    records = [
        {"prompt": "hi", "completion": "yo", "id": 7, "data_source": "x", "label": True},
        {"prompt": [USER], "completion": [ASSISTANT], "messages": None},
        {"instruction": "hi", "input": "", "output": "yo", "text": "### hi ### yo"},
        {"question": "hi", "answer": "yo"},
        {"input": "hi", "output": "yo"},
        sharegpt(("human", "hi"), ("gpt", "yo")),
        HELLO | {"prompt": "hi", "prompt_id": "a1"},
        {"messages": json.dumps(HELLO["messages"])},
        {"messages": [USER, ASSISTANT | {"tool_calls": None, "weight": "1"}], "tools": None},
        {"messages": [USER | {"weight": 0.0, "id": "m1"}, ASSISTANT | {"tool_calls": []}]},
        chat([{"type": "text", "text": "h"}, {"type": "text", "text": "i"}], "yo"),
        "\ufeff\r\n" + json.dumps(HELLO) + "\r\n\r\n",
    ]
    assert show(*records) == [SHOWN] * len(records)


def test_a_reply_in_the_prompt_or_without_weight_is_not_learned(show):
    marks = [{"weight": 0}, {"weight": "0"}, {"weight": False}, {"train": False}]
    records = [{"messages": [USER, ASSISTANT | mark, USER, ASSISTANT]} for mark in marks]
    records.append({"prompt": [USER, ASSISTANT, USER], "completion": "yo"})
    records.append({"instruction": "hi", "output": "yo", "history": [["hi", "yo"]]})
    assert show(*records, HELLO | {"weight": "0"}) == [SECOND_ONLY] * len(records)


def test_a_system_column_and_an_input_reach_the_prompt(show):
    expected = "<s><system>S</s>\n<user>a\n\nb</s>\n<assistant>«c</s>»"
    records = [
        {"system": "S", "prompt": "a\n\nb", "completion": "c"},
        {"system": "S", "instruction": "a", "input": "b", "output": "c"},
        {"system_prompt": "S", "instruction": "a", "context": "b", "response": "c"},
        {"system": "S"} | chat("a\n\nb", "c"),
        {"system": "S"} | chat("a\n\nb", "c", system="S"),
    ]
    assert show(*records) == [expected] * len(records)


def test_every_form_of_a_tool_call_is_learned_as_an_object(show):
    arguments = {"x": 1, "y": None}
    flat, as_string = TOOL | {"arguments": arguments}, TOOL | {"arguments": json.dumps(arguments)}
    records = [
        calling(flat) | {"tools": [TOOL]},
        calling({"id": "c1", "type": "function", "function": as_string}) | {"tools": [TOOL]},
        calling({"function": flat}) | {"tools": json.dumps([TOOL])},
        sharegpt(("human", "hi"), ("function_call", json.dumps(flat))) | {"tools": [TOOL]},
    ]
    expected = '<s>{"name": "f"}:<user>hi</s>\n<assistant>«f{"x": 1, "y": null}</s>»'
    assert show(*records) == [expected] * len(records)


def test_a_tools_result_is_not_learned(show):
    result = {"role": "tool", "content": "4", "name": "f", "tool_call_id": "c1"}
    assert show({"messages": [*calling(TOOL)["messages"], result, ASSISTANT]}) == [
        "<s><user>hi</s>\n<assistant>«f{}</s>»\n<tool>4</s>\n<assistant>«yo</s>»"
    ]


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ('{"messages": [', "not valid JSON at column 15"),
        ([HELLO], "not a JSON object"),
        ({"dialogue": "hi"}, r"has values for \['dialogue'\]"),
        ({"prompt": "hi", "completion": ""}, r"has values for \['prompt'\]"),
        ({"messages": "hi"}, '"messages" must be a list'),
        ({"prompt": "2 + 2", "completion": 4}, '"completion" must be a string'),
        ({"messages": [USER, {"role": "bot", "content": "yo"}]}, "message 2 has the .*'bot'"),
        (chat("hi", None), "message 2 needs text"),
        (chat([{"type": "image"}], "yo"), "message 1 needs text"),
        ({"messages": [ASSISTANT]}, "starts with the assistant"),
        (chat("hi", "\ud83d"), "half of a character"),
        ({"prompt": "hi", "chosen": "a", "rejected": "b"}, 'preference data.*"chosen"'),
        ({"prompt": "hi", "completion": "yo", "label": False}, "preference data"),
        (HELLO | {"hint": "be brief"}, '"hint", which training would not see.*--ignore-keys hint'),
        (HELLO | {"prompt": "another"}, '"prompt", which training would not see'),
        (HELLO | {"images": ["a.png"]}, '"images", which training'),
        ({"messages": [USER, ASSISTANT | {"weight": 0.5}]}, '"weight": 0.5'),
        ({"messages": [USER | {"weight": 1}, ASSISTANT]}, "message 1 asks to be learned"),
        ({"messages": [USER | {"name": "Al"}, ASSISTANT]}, 'leaves out the "name" of message 1'),
        ({"messages": [USER, ASSISTANT | {"mask": True}]}, 'leaves out the "mask" of message 2'),
        (calling(TOOL | {"arguments": "{broken"}), "arguments.* that are a JSON object"),
        (HELLO | {"chat_template_kwargs": {"effort": 1}}, '"effort", which the chat template'),
        (chat(*"ab" * (chats.MOST_REPLIES + 1)), "501 replies, and a chat may have 500"),
        (chat("hi", "a" * 3000), "3,007 tokens, and the model was made for 2,048"),
    ],
)
def test_a_bad_line_is_refused_with_its_number_or_skipped_on_request(show, record, cause):
    with pytest.raises(InputError, match=f"--chats: line 3 of .*chats.jsonl.*{cause}"):
        show(HELLO, "", record)
    assert show(HELLO, record, HELLO, skip_bad_rows=True) == [SHOWN] * 2


def test_keys_are_passed_over_on_request(show):
    record = {"messages": [USER | {"name": "Al"}, ASSISTANT], "hint": "be brief"}
    assert show(record, ignore_keys=("hint", "name")) == [SHOWN]
