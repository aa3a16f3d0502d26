"""Trains ResNet-18 on CIFAR-100."""

import dataclasses
from pathlib import Path
from typing import Any

import jax
import optax

from examples import cli, images, loop
from examples.images import Images
from examples.options import TrainOptions
from examples.resnet import ResNet18


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options(TrainOptions):
    """Trains ResNet-18 on CIFAR-100. On a CPU, add --width 16 --batch-size 32 --steps 600."""

    arrays: Path | None = None
    """A folder with train.npz and test.npz, to read in place of tensorflow-datasets."""
    data_dir: Path | None = None
    """Where tensorflow-datasets keeps its data."""
    width: int = 64
    """Channels in the first stage. The standard model has 64."""
    learning_rate: float = 2e-3
    steps: int = 20_000
    batch_size: int = 128

    def __post_init__(self) -> None:
        super().__post_init__()
        cli.require_positive(self, "width")


def read_split(options: Options, split: str) -> Images:
    if options.arrays is None:
        # Slow to import, and not needed for local arrays.
        from examples import cifar_tfds

        return cifar_tfds.read_split(split, options.data_dir)
    return images.read_arrays(options.arrays / f"{split}.npz", "--arrays")


def classification_task(model: ResNet18, train: Images, heldout: Images) -> loop.Task:
    cross_entropy = optax.softmax_cross_entropy_with_integer_labels

    def loss(params: Any, statistics: Any, batch: Any, key: jax.Array) -> tuple[jax.Array, Any]:
        inputs = images.augment(images.normalize(batch.pixels), key)
        logits, statistics = model.apply(
            {"params": params, **statistics}, inputs, training=True, mutable="batch_stats"
        )
        return cross_entropy(logits, batch.labels).mean(), statistics

    def evaluate(params: Any, statistics: Any, batch: Any) -> dict[str, jax.Array]:
        inputs = images.normalize(batch.pixels)
        logits: Any = model.apply({"params": params, **statistics}, inputs, training=False)
        return {
            "loss": cross_entropy(logits, batch.labels).mean(),
            "accuracy": (logits.argmax(axis=-1) == batch.labels).mean(),
        }

    return loop.Task(loss, evaluate, train, heldout)


def main(options: Options) -> dict[str, Any]:
    train, heldout = read_split(options, "train"), read_split(options, "test")
    if train.pixels.shape[1:] != heldout.pixels.shape[1:]:
        raise cli.InputError(
            f"--arrays: training images are {train.pixels.shape[1:]} and test images are "
            f"{heldout.pixels.shape[1:]}. Give them one shape."
        )
    model = ResNet18(int(max(train.labels.max(), heldout.labels.max())) + 1, options.width)
    batch = jax.ShapeDtypeStruct((1, *train.pixels.shape[1:]), "float32")
    variables = dict(model.lazy_init(jax.random.key(options.seed), batch, training=False))
    params = variables.pop("params")
    task = classification_task(model, train, heldout)
    return loop.train_and_report(task, params, variables, options)


if __name__ == "__main__":
    cli.run(main, Options)
