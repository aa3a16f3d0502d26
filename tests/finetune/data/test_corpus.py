import json

import pytest

from dosa_optax.finetune.data import corpus, templates
from dosa_optax.finetune.errors import InputError
from dosa_optax.finetune.model import settings
from dosa_optax.finetune.options import Options
from tests.finetune import tiny
from tests.finetune.tiny import chat


def test_no_reply_is_cut_unless_a_limit_is_named(show, prepare):
    assert show(chat("hi", "word " * 150 + "end")) == [
        f"<s><user>hi</s>\n<assistant>«{'word ' * 150}end</s>»"
    ]
    records = chat("hi", "yo"), chat("hi", "yo!"), chat("hi!!", "yo"), chat("hi!!!", "yo")
    assert [each.partition("<assistant>")[2] for each in show(*records, context=9)] == [
        "«yo</s>»",
        "«yo!»",
        "«y»",
    ]
    assert prepare(*records, chat("hi") | {"id": 1}, context=9)[0].notes == [
        "Chats with no reply to learn: 1.",
        "Examples cut at --context 9: 2.",
        "Examples dropped, with no reply within --context 9: 1.",
        "Passed over as metadata or repeats: ['id'].",
    ]
    with pytest.raises(InputError, match=r"nothing to learn.\nExamples dropped.*: 4"):
        prepare(*records, context=6)


def test_text_is_the_text_column_with_an_end_after_each_document(show, tmp_path):
    lines = tiny.write_lines(tmp_path / "a.jsonl", {"text": "one", "url": "u"}, {"text": "two"})
    assert show(text=(str(lines),)) == show(chats=(str(lines),)) == ["«<s>one</s>»", "«<s>two</s>»"]
    (tmp_path / "a.txt").write_bytes(b"abc\r\ndefg")
    assert show(text=(str(tmp_path / "a.txt"),), context=4) == ["«<s>abc\n»", "«\ndefg»", "«g</s>»"]
    with pytest.raises(InputError, match=r'line 1 .* no "text".*pass --chats'):
        show(text=(str(tiny.write_lines(lines, chat("hi", "yo"))),))


def test_a_chat_is_held_out_with_all_of_its_examples(prepare):
    records = (chat(str(k), "hm|a", "b", "ah|c") for k in range(40))
    data, _ = prepare(chat("no reply"), *records, template=tiny.FORGETTING)
    assert data.heldout.tolist() == [0, 1, 26, 27, 52, 53, 78, 79]
    assert sorted([*data.train, *data.heldout]) == [*range(80)]
    with pytest.raises(InputError, match="--heldout-chats"):
        prepare(chat("hi", "yo"))


def test_all_held_out_chats_that_the_user_gave_are_used(prepare, tmp_path):
    given = (str(tiny.write_lines(tmp_path / "b.jsonl", *(chat(str(k), "a") for k in range(300)))),)
    assert len(prepare(chat("hi", "yo"), heldout_chats=given)[0].heldout) == 300
    assert len(prepare(chat("hi", "yo"), heldout_chats=given, heldout_windows=7)[0].heldout) == 7


def test_a_tokenizer_that_outgrows_the_embedding_or_is_damaged_is_named(tmp_path):
    tiny.save_tokenizer(tmp_path)
    largest = tiny.VOCABULARY.index("\n")
    (tmp_path / "config.json").write_text(json.dumps(tiny.SETTINGS | {"vocab_size": largest}))
    options = Options(text=(str(tiny.write_lines(tmp_path / "a.txt", "a")),))
    with pytest.raises(InputError, match=f"tokenizer gives token {largest}, .* {largest} rows"):
        corpus.prepare(options, settings.read(tmp_path), templates.load_tokenizer(tmp_path), None)
    (tmp_path / "tokenizer.json").write_text("{}")
    with pytest.raises(InputError, match="cannot read the tokenizer"):
        templates.load_tokenizer(tmp_path)
