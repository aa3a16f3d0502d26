import dataclasses
import functools
import http.server
import json
import tarfile
import threading

import jax
import numpy as np
import pytest

from examples import train_cifar
from examples.train_cifar import ResNet18

LABELS = np.arange(32) % 2
PIXELS = np.random.default_rng(0).integers(64, size=(32, 8, 8, 3), dtype=np.uint8)
PIXELS[LABELS == 1] += 160
SPLITS = {"train": range(24), "test": range(24, 32)}


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    """Where a local server expects the archive that it serves in place of CIFAR-100's."""
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/cifar.tar.gz"
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(train_cifar, "ARCHIVE_URL", url)
        yield tmp_path / "cifar.tar.gz"
        server.shutdown()


def test_tfds_downloads_prepares_and_reads_an_archive_exactly(tmp_path, mirror):
    pixels = np.random.default_rng(0).integers(256, size=(32, 32, 32, 3), dtype=np.uint8)
    labels = np.arange(32) + 60
    planes = pixels.transpose(0, 3, 1, 2).reshape(32, -1)
    records = np.column_stack([labels // 5, labels, planes]).astype(np.uint8)
    with tarfile.open(mirror, "w:gz") as archive:
        for split, rows in SPLITS.items():
            records[rows].tofile(tmp_path / split)
            archive.add(tmp_path / split, f"cifar-100-binary/{split}.bin")

    for index, rows in enumerate(SPLITS.values()):
        read = train_cifar.download(tmp_path / "tfds")[index]
        np.testing.assert_array_equal(read.pixels, pixels[rows])
        np.testing.assert_array_equal(read.labels, labels[rows])
        mirror.unlink(missing_ok=True)  # The second split must need no second download.


def test_a_failed_download_points_to_local_arrays(tmp_path, mirror):
    with pytest.raises(SystemExit, match="--arrays"):
        train_cifar.download(tmp_path / "tfds")


def test_a_damaged_download_is_named(tmp_path, mirror, monkeypatch):
    mirror.write_text("<html>Please sign in</html>")
    (real,) = train_cifar.cifar_builder().url_infos.values()
    monkeypatch.setattr(train_cifar.cifar_builder(), "url_infos", {train_cifar.ARCHIVE_URL: real})
    with pytest.raises(SystemExit, match="wrong checksum"):
        train_cifar.download(tmp_path / "tfds")


def test_the_real_archive_has_a_checksum():
    assert train_cifar.cifar_builder().url_infos[train_cifar.ARCHIVE_URL].checksum


@pytest.mark.slow
def test_training_on_arrays_separates_the_classes(tmp_path, monkeypatch):
    # One stage, because all four take long to compile.
    monkeypatch.setattr(train_cifar, "ResNet18", functools.partial(ResNet18, stage_strides=(2,)))
    for split, rows in SPLITS.items():
        np.savez(tmp_path / f"{split}.npz", images=PIXELS[rows], labels=LABELS[rows])
    options = train_cifar.Options(
        arrays=tmp_path, optimizer="adamw", width=4, steps=60, batch_size=8, learning_rate=0.01
    )
    train_cifar.main(dataclasses.replace(options, output=tmp_path))
    results = json.loads((tmp_path / "results.json").read_text())
    assert results["heldout_before"]["accuracy"] < results["heldout"]["accuracy"] == 1


def test_the_full_model_has_resnet18s_size():
    variables = jax.eval_shape(lambda: ResNet18(100).init(jax.random.key(0), PIXELS, False))
    assert sum(leaf.size for leaf in jax.tree.leaves(variables["params"])) == 11_220_132


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"x": PIXELS, "labels": LABELS}, "cannot read .*images"),
        ({"images": PIXELS / 255, "labels": LABELS}, "must be uint8"),
        ({"images": PIXELS.transpose(0, 3, 1, 2), "labels": LABELS}, "height, width"),
        ({"images": PIXELS, "labels": LABELS[1:]}, "must be 32 integers"),
        ({"images": PIXELS, "labels": LABELS - 1}, "zero or more"),
    ],
)
def test_malformed_arrays_are_refused(tmp_path, arrays, cause):
    np.savez(tmp_path / "train.npz", **arrays)
    with pytest.raises(SystemExit, match=f"--arrays.*{cause}"):
        train_cifar.read_arrays(tmp_path / "train.npz", "--arrays")
