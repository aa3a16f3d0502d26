"""Labelled images from local arrays, and their preprocessing."""

import zipfile
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from examples.cli import InputError

CROP_PADDING = 4


class Images(NamedTuple):
    pixels: np.ndarray
    labels: np.ndarray


def read_arrays(path: Path, option: str) -> Images:
    """An `.npz` file with `images` (uint8, NHWC) and `labels`. Errors name `option`."""
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file) as arrays:
            pixels, labels = arrays["images"], arrays["labels"]
    except (OSError, KeyError, ValueError, zipfile.BadZipFile) as error:
        raise InputError(
            f"{option}: cannot read {path} ({error}). "
            "Write it with numpy.savez(path, images=..., labels=...)."
        ) from None
    if pixels.dtype != np.uint8 or pixels.shape[3:] not in ((1,), (3,)) or not len(pixels):
        raise InputError(
            f"{option}: images in {path} must be uint8 [count, height, width, 1 or 3] and not "
            f"empty, got {pixels.dtype} {pixels.shape}."
        )
    if labels.dtype.kind not in "iu" or labels.size != len(pixels) or labels.min() < 0:
        raise InputError(
            f"{option}: labels in {path} must be {len(pixels)} integers of zero or more, one for "
            f"each image, got {labels.dtype} {labels.shape}."
        )
    return Images(pixels, labels.astype(np.int32).ravel())


def normalize(pixels: jax.Array) -> jax.Array:
    """About zero mean and unit variance for photographs."""
    return pixels.astype(jnp.float32) / 64 - 2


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
