import codecs
import gzip

import numpy as np
import pytest

from benchmarks.harness import text
from benchmarks.harness.cli import InputError
from examples import train_text

SAMPLE = "Café society\nnaïve résumé\n"


@pytest.mark.parametrize(
    "raw",
    [
        SAMPLE.encode(),
        SAMPLE.encode("utf-8-sig"),
        SAMPLE.replace("\n", "\r\n").encode(),
        SAMPLE.replace("\n", "\r").encode(),
        codecs.BOM_UTF16_LE + SAMPLE.replace("\n", "\r\n").encode("utf-16-le"),
        codecs.BOM_UTF16_BE + SAMPLE.encode("utf-16-be"),
        codecs.BOM_UTF32_LE + SAMPLE.encode("utf-32-le"),
        SAMPLE.encode("utf-16-le"),
    ],
    ids=["utf-8", "bom", "crlf", "cr", "utf-16-le", "utf-16-be", "utf-32", "unmarked"],
)
def test_every_way_of_saving_gives_the_same_text(tmp_path, raw):
    (tmp_path / "notes.txt").write_bytes(raw)
    assert text.read_text(tmp_path / "notes.txt", "--text") == SAMPLE
    assert train_text.read_text((tmp_path / "notes.txt",)) == SAMPLE


@pytest.mark.parametrize(
    ("raw", "cause"),
    [
        (b"", "is empty"),
        (codecs.BOM_UTF8 + b" \r\n", "is empty"),
        (gzip.compress(SAMPLE.encode()), "not plain text"),
        (b"notes.txt" + bytes(503), "not plain text"),
        (("Title\n" + SAMPLE).encode("cp1252"), "line 2 .* not valid UTF-8"),
        (SAMPLE.encode("utf-16")[:-1], "line 2 .* not valid UTF-16"),
    ],
    ids=["empty", "blank", "gzip", "tar", "cp1252", "truncated"],
)
def test_unreadable_text_is_refused_with_the_cause(tmp_path, raw, cause):
    (tmp_path / "notes.txt").write_bytes(raw)
    with pytest.raises(InputError, match=f"--text.*{cause}"):
        text.read_text(tmp_path / "notes.txt", "--text")
    with pytest.raises(SystemExit, match=r"notes\.txt.*plain text"):
        train_text.read_text((tmp_path / "notes.txt",))


@pytest.mark.parametrize("name", ["absent.txt", "."])
def test_a_path_that_is_no_file_is_refused(tmp_path, name):
    with pytest.raises(InputError, match="--text: cannot read"):
        text.read_text(tmp_path / name, "--text")


def test_windows_predict_each_token_once():
    for windows in (train_text.windows(np.arange(90), 4), text.windows(np.arange(90), 4, "--text")):
        np.testing.assert_array_equal(windows[:, 1:].ravel(), np.arange(1, 89))
    with pytest.raises(SystemExit, match="only 4 tokens"):
        train_text.windows(np.arange(4), 4)
