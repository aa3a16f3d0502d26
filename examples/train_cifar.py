"""Trains ResNet-18 on CIFAR-100, with a 3x3 stem and no early pooling."""

import contextlib
import dataclasses
import functools
import json
import math
import operator
import sys
import tarfile
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeAlias

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import tyro
from tqdm import trange

import dosa_optax as dosa

Tree: TypeAlias = optax.Params
CROP_PADDING = 4
ARCHIVE_URL = "https://www.cs.toronto.edu/~kriz/cifar-100-binary.tar.gz"
RECORD = np.dtype([("coarse_label", "u1"), ("label", "u1"), ("planes", "u1", (3, 32, 32))])


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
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
    optimizer: Literal["dosa", "adamw", "adafactor"] = "dosa"
    budget: str = "10%"
    """DOSA's state: a share of AdamW's, such as 10%, or a size, such as 512MiB."""
    weight_decay: float = 0.01
    seed: int = 0
    output: Path | None = None
    """A folder for checkpoints and results.json. The same command then resumes from it."""
    checkpoint_every: int = 200

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            may_be_zero = name in ("seed", "weight_decay")
            if isinstance(value, int | float) and not (value >= 0 if may_be_zero else value > 0):
                least = "zero or more" if may_be_zero else "positive"
                sys.exit(f"--{name.replace('_', '-')} must be {least}, got {value}.")


def _conv_norm(
    x: jax.Array, features: int, size: int, stride: int, training: bool, name: str
) -> jax.Array:
    init = nn.initializers.variance_scaling(2.0, "fan_in", "normal")
    x = nn.Conv(features, (size, size), stride, use_bias=False, kernel_init=init, name=name)(x)
    return nn.BatchNorm(not training, momentum=0.9, name=f"{name}_norm")(x)


class ResidualBlock(nn.Module):
    features: int
    stride: int

    @nn.compact
    def __call__(self, x: jax.Array, training: bool) -> jax.Array:
        y = nn.relu(_conv_norm(x, self.features, 3, self.stride, training, "conv_1"))
        y = _conv_norm(y, self.features, 3, 1, training, "conv_2")
        if x.shape != y.shape:
            x = _conv_norm(x, self.features, 1, self.stride, training, "shortcut")
        return nn.relu(x + y)


class ResNet18(nn.Module):
    classes: int
    width: int = 64
    stage_strides: tuple[int, ...] = (1, 2, 2, 2)

    @nn.compact
    def __call__(self, images: jax.Array, training: bool) -> jax.Array:
        x = nn.relu(_conv_norm(images, self.width, 3, 1, training, "stem"))
        for stage, stride in enumerate(self.stage_strides):
            features = self.width * 2**stage
            x = ResidualBlock(features, stride, name=f"stage_{stage}_a")(x, training)
            x = ResidualBlock(features, 1, name=f"stage_{stage}_b")(x, training)
        return nn.Dense(self.classes, name="head")(x.mean(axis=(1, 2)))


class State(NamedTuple):
    params: Tree
    model_state: Tree
    opt_state: optax.OptState


def make_optimizer(options: Options) -> optax.GradientTransformation:
    peak, warmup, decay = options.learning_rate, options.steps // 20, options.weight_decay
    rise = optax.linear_schedule(peak / (warmup + 1), peak, warmup)
    fall = optax.linear_schedule(peak, 0.0, options.steps - warmup)
    rate = optax.join_schedules([rise, fall], [warmup])
    if options.optimizer == "dosa":
        tx = dosa.dosa(rate, weight_decay=decay, budget=options.budget, promotion=True)
    elif options.optimizer == "adamw":
        tx = optax.adamw(rate, weight_decay=decay)
    else:
        # Set up so that the rate and the weight decay mean what they do for the other two.
        plain = optax.adafactor(min_dim_size_to_factor=2, multiply_by_parameter_scale=False)
        tx = optax.chain(plain, optax.add_decayed_weights(-decay), optax.scale_by_schedule(rate))
    return optax.chain(optax.clip_by_global_norm(1.0), tx)


def restore(
    manager: ocp.CheckpointManager,
    settings: dict[str, object],
    tx: optax.GradientTransformation,
    state: State,
) -> State:
    step = manager.latest_step()
    saved = manager.restore(step, args=ocp.args.Composite(settings=ocp.args.JsonRestore()))[
        "settings"
    ]
    for name, value in settings.items():
        if saved.get(name, value) != value:
            sys.exit(f"--output holds a run with {name} {saved[name]}, not {value}.")
    if is_dosa := settings["optimizer"] == "dosa":
        # Read as plain arrays, the state of any release opens.
        folder = manager.directory / str(step) / "state"
        stored = ocp.StandardCheckpointer().metadata(folder).item_metadata.tree["opt_state"]
        state = state._replace(opt_state=jax.tree.map(lambda x: np.empty(x.shape, x.dtype), stored))
    state = manager.restore(step, args=ocp.args.Composite(state=ocp.args.StandardRestore(state)))[
        "state"
    ]
    return (
        state._replace(opt_state=dosa.migrate(state.opt_state, tx, state.params))
        if is_dosa
        else state
    )


def train(
    options: Options,
    loss_fn: Callable[..., tuple[jax.Array, Tree]],
    evaluate: Callable[[State], dict[str, float]],
    state: State,
    examples: Tree,
) -> State:
    """`loss_fn` maps `(params, model_state, batch, key)` to `(loss, model_state)`."""

    @functools.partial(jax.jit, donate_argnums=0)
    def advance(state: State, batch: Tree, step: int) -> tuple[State, jax.Array]:
        key = jax.random.fold_in(jax.random.key(options.seed), step)
        (loss, model_state), grads = jax.value_and_grad(loss_fn, has_aux=True)(
            state.params, state.model_state, batch, key
        )
        updates, opt_state = tx.update(grads, state.opt_state, state.params)
        return State(optax.apply_updates(state.params, updates), model_state, opt_state), loss

    count, size = len(jax.tree.leaves(examples)[0]), options.batch_size
    if count < size:
        sys.exit(f"--batch-size is {size}, but the data make only {count} examples. Lower it.")
    try:
        tx = make_optimizer(options)
        state = state._replace(opt_state=jax.jit(tx.init)(state.params))
    except ValueError as error:
        sys.exit(f"--budget: {error}")
    settings = json.loads(json.dumps(vars(options), default=str))
    del settings["output"], settings["checkpoint_every"]
    before, done = evaluate(state), 0
    policy = ocp.CheckpointManagerOptions(max_to_keep=1, cleanup_tmp_directories=True)
    with contextlib.ExitStack() as stack:
        if options.output:
            manager = ocp.CheckpointManager(
                options.output.resolve() / "checkpoints", options=policy
            )
            if done := stack.enter_context(manager).latest_step() or 0:
                state = restore(manager, settings, tx, state)
        for step in (bar := trange(done + 1, options.steps + 1, mininterval=1)):
            # A step's batch does not depend on where the run resumed.
            epoch, place = divmod(step - 1, count // size)
            if place == 0 or step == done + 1:
                order = np.random.default_rng([options.seed, epoch]).permutation(count)
            rows = operator.itemgetter(order[place * size : (place + 1) * size])
            state, loss = advance(state, jax.tree.map(rows, examples), step)
            bar.set_postfix(loss=float(loss), refresh=False)
            if not math.isfinite(loss):
                sys.exit(f"The loss is {loss} at step {step}. Lower --learning-rate.")
            if options.output and (step == options.steps or step % options.checkpoint_every == 0):
                items = ocp.args.StandardSave(state), ocp.args.JsonSave(settings)
                manager.save(step, args=ocp.args.Composite(state=items[0], settings=items[1]))

    after = evaluate(state)
    for name, value in after.items():
        print(f"held-out {name}: {value:.4f} (before training: {before[name]:.4f})")
    used = sum(x.nbytes for x in jax.tree.leaves(state.opt_state))
    adamw = 8 * sum(x.size for x in jax.tree.leaves(state.params))
    print(f"optimizer state: {used:,} bytes, {used / adamw:.1%} of AdamW's {adamw:,}")
    if options.optimizer == "dosa":
        print(dosa.report(state.opt_state, state.params))
    if options.output and not (path := options.output / "results.json").exists():
        results = {"settings": settings, "heldout_before": before, "heldout": after}
        path.write_text(json.dumps(results | {"state_bytes": used, "adamw_state_bytes": adamw}))
    return state


class Images(NamedTuple):
    pixels: np.ndarray
    labels: np.ndarray


def read_arrays(path: Path, option: str) -> Images:
    """An `.npz` file with `images` (uint8, NHWC) and `labels`. Errors name `option`."""
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file) as arrays:
            pixels, labels = arrays["images"], arrays["labels"]
    except (OSError, KeyError, ValueError, zipfile.BadZipFile) as error:
        sys.exit(
            f"{option}: cannot read {path} ({error}). "
            "Write it with numpy.savez(path, images=..., labels=...)."
        )
    if pixels.dtype != np.uint8 or pixels.shape[3:] not in ((1,), (3,)) or not len(pixels):
        sys.exit(
            f"{option}: images in {path} must be uint8 [count, height, width, 1 or 3] and not "
            f"empty, got {pixels.dtype} {pixels.shape}."
        )
    if labels.dtype.kind not in "iu" or labels.size != len(pixels) or labels.min() < 0:
        sys.exit(
            f"{option}: labels in {path} must be {len(pixels)} integers of zero or more, one for "
            f"each image, got {labels.dtype} {labels.shape}."
        )
    return Images(pixels, labels.astype(np.int32).ravel())


def normalize(pixels: jax.Array | np.ndarray) -> jax.Array:
    """About zero mean and unit variance for photographs."""
    return jnp.asarray(pixels, jnp.float32) / 64 - 2


def augment(images: jax.Array, key: jax.Array) -> jax.Array:
    """A random shift and a random horizontal flip of each image."""

    def shift_and_flip(image: jax.Array, offset: jax.Array, flip: jax.Array) -> jax.Array:
        padded = jnp.pad(image, ((CROP_PADDING,) * 2, (CROP_PADDING,) * 2, (0, 0)))
        shifted = jax.lax.dynamic_slice(padded, (offset[0], offset[1], 0), image.shape)
        return jnp.where(flip, shifted[:, ::-1], shifted)

    offset_key, flip_key = jax.random.split(key)
    offsets = jax.random.randint(offset_key, (len(images), 2), 0, 2 * CROP_PADDING + 1)
    flips = jax.random.bernoulli(flip_key, shape=(len(images),))
    return jax.vmap(shift_and_flip)(images, offsets, flips)


@functools.cache
def cifar_builder() -> type:
    """The stock `cifar100` builder needs TensorFlow. This one stores the archive's raw pixels."""
    import tensorflow_datasets as tfds  # Slow to import, and local arrays do not need it.

    class Cifar100Raw(tfds.core.GeneratorBasedBuilder):
        VERSION = tfds.core.Version("1.0.0")
        url_infos = tfds.image_classification.Cifar100.url_infos

        def _info(self) -> tfds.core.DatasetInfo:
            image = tfds.features.Tensor(shape=(32, 32, 3), dtype=np.uint8, encoding="bytes")
            label = tfds.features.ClassLabel(num_classes=100)
            features = tfds.features.FeaturesDict({"image": image, "label": label})
            return tfds.core.DatasetInfo(builder=self, features=features, disable_shuffling=True)

        def _split_generators(self, manager: tfds.download.DownloadManager) -> dict[str, Iterator]:
            path = Path(manager.download(ARCHIVE_URL))
            return {split: self._generate_examples(path, split) for split in ("train", "test")}

        def _generate_examples(self, path: Path, split: str) -> Iterator[tuple[int, dict]]:
            with tarfile.open(path) as archive:
                member: Any = archive.extractfile(f"cifar-100-binary/{split}.bin")
                for index, row in enumerate(np.frombuffer(member.read(), RECORD)):
                    yield index, {"image": row["planes"].transpose(1, 2, 0), "label": row["label"]}

    return Cifar100Raw


def download(data_dir: Path | None) -> tuple[Images, Images]:
    from tensorflow_datasets.core.download.download_manager import NonMatchingChecksumError
    from tensorflow_datasets.core.download.util import DownloadError

    builder = cifar_builder()(data_dir=data_dir, file_format="array_record")
    try:
        builder.download_and_prepare()
    except (OSError, DownloadError) as error:
        sys.exit(f"Could not prepare CIFAR-100 in {builder.data_dir} ({error}). Try --arrays.")
    except NonMatchingChecksumError:
        sys.exit(f"What {ARCHIVE_URL} served has the wrong checksum. Try again, or pass --arrays.")

    def read(split: str) -> Images:
        source = builder.as_data_source(split=split)
        examples = [source[index] for index in range(len(source))]
        pixels = np.stack([example["image"] for example in examples])
        return Images(pixels, np.array([example["label"] for example in examples], np.int32))

    return read("train"), read("test")


def classification_loss(
    model: ResNet18, params: Tree, statistics: Tree, batch: Images, key: jax.Array
) -> tuple[jax.Array, Tree]:
    variables, inputs = {"params": params, **statistics}, augment(normalize(batch.pixels), key)
    logits, statistics = model.apply(variables, inputs, training=True, mutable="batch_stats")
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch.labels).mean(), statistics


def scores(model: ResNet18, params: Tree, statistics: Tree, batch: Images) -> dict[str, jax.Array]:
    logits: Any = model.apply({"params": params, **statistics}, normalize(batch.pixels), False)
    loss = optax.softmax_cross_entropy_with_integer_labels(logits, batch.labels).mean()
    return {"loss": loss, "accuracy": (logits.argmax(axis=-1) == batch.labels).mean()}


def main(options: Options) -> State:
    folder, size = options.arrays, options.batch_size
    if folder is None:
        examples, heldout = download(options.data_dir)
    else:
        examples, heldout = (
            read_arrays(folder / f"{x}.npz", "--arrays") for x in ("train", "test")
        )
    if examples.pixels.shape[1:] != heldout.pixels.shape[1:]:
        sys.exit("--arrays: the training images and the test images must have one shape.")
    model = ResNet18(int(max(examples.labels.max(), heldout.labels.max())) + 1, options.width)
    batch = jax.ShapeDtypeStruct((1, *examples.pixels.shape[1:]), "float32")
    variables = dict(model.lazy_init(jax.random.key(options.seed), batch, training=False))
    score = jax.jit(functools.partial(scores, model))

    def evaluate(state: State) -> dict[str, float]:
        totals = {"loss": 0.0, "accuracy": 0.0}
        for start in range(0, len(heldout.labels), size):
            part = Images(*(array[start : start + size] for array in heldout))
            for name, mean in score(state.params, state.model_state, part).items():
                totals[name] += float(mean) * len(part.labels) / len(heldout.labels)
        return totals

    state = State(variables.pop("params"), variables, None)
    return train(options, functools.partial(classification_loss, model), evaluate, state, examples)


if __name__ == "__main__":
    main(tyro.cli(Options))
