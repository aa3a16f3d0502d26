import json

import pytest

from examples import chat_tokens, chats
from examples.cli import InputError
from tests.examples import tiny_chat
from tests.examples.tiny_chat import chat

HELLO = chat("hi", "yo")
USER, ASSISTANT = HELLO["messages"]
SHOWN = "<s><user>hi</s>\n<assistant>«yo</s>»"


@pytest.fixture
def read(tmp_path):
    def read(*records):
        path = tiny_chat.write_lines(tmp_path / "chats.jsonl", *records)
        return chats.read_chats([path], "--chats")

    return read


@pytest.fixture
def show(tmp_path, read):
    """Each row's text up to its last label, with what the loss counts in guillemets."""

    def show(*records, template=tiny_chat.APPENDING, context=99):
        tiny_chat.save_tokenizer(tmp_path, template)
        tokenizer = chat_tokens.load_tokenizer(tmp_path, None)
        shown = []
        rows = chat_tokens.to_rows(tokenizer, read(*records), context, "training")
        for tokens, labelled in zip(*rows, strict=True):
            pieces = zip(map(tiny_chat.VOCABULARY.__getitem__, tokens), [0, *labelled], strict=True)
            text = "".join(f"«{piece}»" if counts else piece for piece, counts in pieces)
            shown.append(text.replace("»«", "").rpartition("»")[0] + "»")
        return shown

    return show


def test_the_loss_counts_each_reply_and_the_token_that_ends_it(show):
    assert show(chat("a", "b", "b", "cd", "e", system="b"), HELLO) == [
        "<s><system>b</s>\n<user>a</s>\n<assistant>«b</s>»\n<user>b</s>\n<assistant>«cd</s>»",
        SHOWN,
    ]


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": "hi", "completion": "yo", "id": 7},
        {"prompt": [USER], "completion": [ASSISTANT], "messages": None},
        {"messages": [USER, ASSISTANT | {"tool_calls": None}], "tools": None},
        {"messages": [USER, ASSISTANT | {"tool_calls": []}]},
        chat([{"type": "text", "text": "h"}, {"type": "text", "text": "i"}], "yo"),
        "\ufeff\r\n" + json.dumps(HELLO) + "\r\n\r\n",
    ],
)
def test_every_form_of_a_chat_gives_the_same_tokens(show, record):
    assert show(record) == [SHOWN]


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": [USER, ASSISTANT, USER], "completion": "yo"},
        {"messages": [USER, ASSISTANT | {"weight": 0}, USER, ASSISTANT]},
    ],
)
def test_a_reply_in_the_prompt_or_without_weight_is_not_learned(show, record):
    assert show(record) == ["<s><user>hi</s>\n<assistant>yo</s>\n" + SHOWN.removeprefix("<s>")]


def test_tool_calls_are_learned_and_their_results_are_not(show):
    call = {"role": "assistant", "content": None, "tool_calls": [{"name": "f"}]}
    messages = [USER, call, {"role": "tool", "content": "4"}, ASSISTANT]
    assert show({"messages": messages, "tools": [{"name": "f"}]}) == [
        "<s>f:<user>hi</s>\n<assistant>«f()</s>»\n<tool>4</s>\n<assistant>«yo</s>»"
    ]
    with pytest.raises(InputError, match=r"line 1 .*tool_calls.*template leaves out"):
        show({"messages": messages}, template=tiny_chat.FORGETTING)


def test_a_template_that_rewrites_earlier_turns_gives_each_reply_its_own_prompt(show):
    assert show(chat("a", "hm|b", "c", "ah|d"), template=tiny_chat.FORGETTING) == [
        "<user>a</s><assistant>«hm|b</s>»",
        "<user>a</s><assistant>b</s><user>c</s><assistant>«ah|d</s>»",
    ]
    assert show(chat("a", "b", "c", "d", system="S"), template=tiny_chat.MOVING) == [
        "[S:a]«b</s>»",
        "[a]b</s>[S:c]«d</s>»",
    ]


def test_it_says_how_many_were_cut_or_dropped(show, capsys):
    records = HELLO, chat("hi", "yo!"), chat("hi!!", "yo"), chat("hi!!!", "yo"), chat("hi")
    assert show(*records, context=9) == [
        SHOWN,
        "<s><user>hi</s>\n<assistant>«yo!»",
        "<s><user>hi!!</s>\n<assistant>«y»",
    ]
    assert capsys.readouterr().out == (
        "training: 5 chats give 3 examples with 7 tokens from the assistant. 2 were cut at "
        "--context 9, and 1 more were dropped because no reply starts within it (the longest "
        "needs 12). 1 chats have no reply to learn.\n"
    )
    with pytest.raises(InputError, match=r"--context 6\. Raise it: the longest example needs 9"):
        show(HELLO, context=6)


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ('{"messages": [', "not valid JSON at column 15"),
        ([HELLO], "not a JSON object"),
        ({"conversations": []}, r"has the keys \['conversations'\]"),
        ({"messages": "hi"}, '"messages" must be a list'),
        ({"prompt": "2 + 2", "completion": 4}, '"completion" must be a string'),
        ({"messages": [USER, {"role": "gpt", "content": "yo"}]}, "message 2 has the .*'gpt'"),
        (chat("hi", None), "message 2 needs text"),
        (chat([{"type": "image"}], "yo"), "message 1 needs text"),
        ({"messages": [ASSISTANT]}, "starts with the assistant"),
        (chat("hi", "\ud83d"), "half of a character"),
    ],
)
def test_a_bad_line_is_refused_with_its_number(show, record, cause):
    with pytest.raises(InputError, match=f"--chats: line 3 of .*chats.jsonl.*{cause}"):
        show(HELLO, "", record)


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        (None, "no chat template.*--chat-template"),
        ("{{ raise_exception('Roles must alternate') }}", "line 1 .*Roles must alternate"),
        (tiny_chat.APPENDING.replace("<assistant>", "<assistant>?"), "line 1 .*does not continue"),
    ],
)
def test_a_template_that_cannot_serve_is_refused(show, template, cause):
    with pytest.raises(InputError, match=cause):
        show(HELLO, template=template)


def test_only_a_line_feed_ends_a_line(read):
    (only,) = read(json.dumps(chat("a\u2028b\x85", "c"), ensure_ascii=False))
    assert only.messages[0]["content"] == "a\u2028b\x85"


def test_held_out_chats_are_not_trained_on(read):
    given = read(chat("no reply"), *(chat(str(k), "yo") for k in range(40)))
    train, heldout = chats.split(given, [], at_most=32)
    assert [each.messages[0]["content"] for each in heldout] == ["0", "13", "26", "39"]
    assert train == [each for each in given if each not in heldout]
    assert len(chats.split(given, [], at_most=3)[0]) == 38
    assert chats.split(given, heldout, at_most=2) == (given, heldout[::3])
    with pytest.raises(InputError, match="--heldout-chats"):
        chats.split(given[:2], [], at_most=32)
