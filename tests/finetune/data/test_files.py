"""The same chats in any container give the same tokens."""

import csv
import gzip
import io
import json

import datasets
import pyarrow
import pyarrow.parquet
import pytest

from dosa_optax.finetune.data import files
from dosa_optax.finetune.errors import InputError
from tests.finetune import tiny


def calling(**arguments):
    call = {
        "role": "assistant",
        "tool_calls": [{"function": {"name": "f", "arguments": arguments}}],
    }
    return {"messages": [{"role": "user", "content": "hi"}, call]}


RECORDS = [tiny.chat('a, "b"\nc', "007"), calling(x=1), calling(y="2"), tiny.chat("NA", "null")]
LINES = "".join(json.dumps(record) + "\n" for record in RECORDS)
TABLE = pyarrow.Table.from_pylist(RECORDS)


def as_csv(delimiter):
    text = io.StringIO()
    rows = [[json.dumps(record["messages"]), k] for k, record in enumerate(RECORDS)]
    csv.writer(text, delimiter=delimiter).writerows([["Messages ", "id"], [], *rows])
    return text.getvalue()


FILES = {
    "a.jsonl.gz": gzip.compress(LINES.encode()),
    "windows.jsonl": LINES.replace("\n", "\r\n").encode("utf-16"),
    "lines.json": LINES.encode("utf-8-sig"),
    "array.json": json.dumps(RECORDS, indent=2).encode("utf-8-sig"),
    "array.json.gz": gzip.compress(json.dumps(RECORDS).encode("utf-16")),
    "a.csv": as_csv(",").encode("utf-8-sig"),
    "semicolons.CSV": as_csv(";").encode(),
    "spaced.csv": as_csv(";").replace(";", "; ").encode(),
    "excel.csv": ("sep=;\n" + as_csv(";")).encode(),
    "a.tsv.gz": gzip.compress(as_csv("\t").encode()),
}


def test_every_container_gives_the_same_tokens(prepare, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, content in FILES.items():
        (tmp_path / name).write_bytes(content)
    pyarrow.parquet.write_table(TABLE, "a.parquet")
    (tmp_path / "shards").mkdir()
    (tmp_path / "shards" / "README.md").write_text("Some chats.")
    pyarrow.parquet.write_table(TABLE[:3], "shards/train-0.parquet")
    tiny.write_lines(tmp_path / "shards" / "train-1.jsonl", RECORDS[3])
    tiny.write_lines(tmp_path / "shards" / "test-0.jsonl", tiny.chat("not", "this"))
    splits = datasets.DatasetDict(test=datasets.Dataset(TABLE[:1]), train=datasets.Dataset(TABLE))
    splits.save_to_disk("saved")
    hub = {("who/what", None, None): splits, ("who/what", "part", "sft"): splits["train"]}
    monkeypatch.setattr(datasets, "load_dataset", lambda *name, split: hub[*name, split])

    expected = prepare(*RECORDS)[0].digest()
    for name in (
        *FILES,
        "a.parquet",
        "shards",
        "saved",
        "saved/train",
        "who/what",
        "who/what/part:sft",
    ):
        assert prepare(chats=(name,))[0].digest() == expected, name
    for name in ("shards", "saved", "who/what"):
        assert len([*files.read([name], "--heldout-chats")]) == 1


def test_the_cells_of_a_table_stay_text(show, tmp_path):
    (tmp_path / "a.csv").write_bytes(b'prompt,completion\r\nNA,007\r\n"a\r\n""b""",[1]\r\n')
    assert show(chats=(str(tmp_path / "a.csv"),)) == show(
        tiny.chat("NA", "007"), tiny.chat('a\n"b"', "[1]")
    )


def test_only_a_line_feed_ends_a_line(tmp_path):
    record = tiny.chat("a\u2028b\x85", "c")
    path = tiny.write_lines(tmp_path / "a.jsonl", json.dumps(record, ensure_ascii=False))
    assert [each.value for each in files.read([str(path)], "--chats")] == [record]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.jsonl", b"\xef\xbb\xbf \r\n", "a.jsonl is empty"),
        ("a.jsonl", LINES.encode() + "café".encode("cp1252"), "line 5 of .* not valid UTF-8"),
        ("a.jsonl", gzip.compress(LINES.encode()), "line 1 of .* unpack"),
        ("a.jsonl.gz", gzip.compress(LINES.encode())[:-20], "cannot read .*a.jsonl.gz"),
        ("a.json", json.dumps(RECORDS).encode()[:-9], "not valid JSON in UTF-8 after item 3"),
        ("a.json", json.dumps([*RECORDS, {"a": 1}]).encode(), "item 5 of .*a.json has values"),
        ("a.csv", b"prompt,completion\na,b\na,b,c\n", "row 3 of .*a.csv has more cells"),
        ("a.csv", b'prompt,completion\na,"b\na,b\n', "line 3 of .*a.csv is not valid CSV"),
        ("a.parquet", b"PAR1", "cannot read .*a.parquet"),
        ("absent/a.jsonl", None, "cannot read absent/a.jsonl: No such file"),
        ("model/..", None, "has no file that ends in"),
    ],
)
def test_a_bad_file_is_refused_with_the_place(prepare, tmp_path, monkeypatch, name, content, cause):
    (tmp_path / "data" / "model").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "data")
    if content is not None:
        (tmp_path / "data" / name).write_bytes(content)
    with pytest.raises(InputError, match=f"--chats: .*{cause}"):
        prepare(chats=(name,))
