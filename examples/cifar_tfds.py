"""CIFAR-100 through tensorflow-datasets, with no TensorFlow installed.

The stock `cifar100` builder needs TensorFlow to read the archive and to encode PNGs. This one
downloads the same archive, checks it against the same checksum and stores raw pixels.
"""

import tarfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow_datasets as tfds
from tensorflow_datasets.core.download.download_manager import NonMatchingChecksumError

from examples.cli import InputError
from examples.images import Images

ARCHIVE_URL = "https://www.cs.toronto.edu/~kriz/cifar-100-binary.tar.gz"
_RECORD = np.dtype([("coarse_label", "u1"), ("label", "u1"), ("planes", "u1", (3, 32, 32))])


class Cifar100Raw(tfds.core.GeneratorBasedBuilder):
    VERSION = tfds.core.Version("1.0.0")
    url_infos = tfds.image_classification.Cifar100.url_infos

    def _info(self) -> tfds.core.DatasetInfo:
        image = tfds.features.Tensor(shape=(32, 32, 3), dtype=np.uint8, encoding="bytes")
        label = tfds.features.ClassLabel(num_classes=100)
        return tfds.core.DatasetInfo(
            builder=self,
            features=tfds.features.FeaturesDict({"image": image, "label": label}),
            homepage="https://www.cs.toronto.edu/~kriz/cifar.html",
            citation="Krizhevsky, Learning Multiple Layers of Features from Tiny Images, 2009.",
            disable_shuffling=True,
        )

    def _split_generators(self, dl_manager: tfds.download.DownloadManager) -> dict[str, Any]:
        path = Path(dl_manager.download(ARCHIVE_URL))
        return {split: self._generate_examples(path, split) for split in ("train", "test")}

    def _generate_examples(self, path: Path, split: str) -> Iterator[tuple[int, dict[str, Any]]]:
        with tarfile.open(path) as archive:
            member: Any = archive.extractfile(f"cifar-100-binary/{split}.bin")
            records = np.frombuffer(member.read(), _RECORD)
        for index, record in enumerate(records):
            yield index, {"image": record["planes"].transpose(1, 2, 0), "label": record["label"]}


def read_split(split: str, data_dir: Path | None) -> Images:
    """A whole split, downloaded and prepared on first use."""
    builder = Cifar100Raw(data_dir=data_dir, file_format="array_record")
    try:
        builder.download_and_prepare()
    except (OSError, tfds.download.DownloadError) as error:
        raise InputError(
            f"Could not prepare CIFAR-100 in {builder.data_dir} ({error}). "
            "Check the connection and --data-dir, or pass local files with --arrays."
        ) from None
    except NonMatchingChecksumError:
        raise InputError(
            f"What {ARCHIVE_URL} served has the wrong checksum: it was cut short, or a proxy sent "
            "another page. Try again, or pass local files with --arrays."
        ) from None
    source = builder.as_data_source(split=split)
    examples = [source[index] for index in range(len(source))]
    pixels = np.stack([example["image"] for example in examples])
    return Images(pixels, np.array([example["label"] for example in examples], np.int32))
