"""The optimizer's formulas in float64 NumPy, written apart from the package."""

import numpy as np


def debiased_averages(samples, decay):
    average = 0.0
    for count, sample in enumerate(samples, start=1):
        average = decay * average + (1 - decay) * np.asarray(sample, np.float64)
        yield average / (1 - decay**count)


def factored_estimates(grads, b2=0.999, forget_early=False):
    """Adafactor's `v` for matrices, over any leading axes."""
    v = 0.0
    for count, grad in enumerate(grads, start=1):
        weight = max((1 - b2) / (1 - b2**count), count**-0.8 * forget_early)
        v = (1 - weight) * v + weight * np.square(grad, dtype=np.float64)
        rows, columns = v.sum(-1, keepdims=True), v.sum(-2, keepdims=True)
        yield rows * columns / v.sum((-2, -1), keepdims=True)


def clip(update, threshold):
    size = np.sqrt(np.mean(update**2, axis=(-2, -1), keepdims=True))
    return update / np.maximum(1, size / threshold)


def updates(grads, v_from=None, b2=0.999, eps=1e-8, forget_early=False):
    """Unclipped directions of a matrix that has an exact `v` from the given index on."""
    exact, estimates = None, factored_estimates(grads, b2, forget_early)
    for index, (grad, v) in enumerate(zip(grads, estimates, strict=True)):
        grad = np.asarray(grad, np.float64)
        if v_from is not None and index >= v_from:
            decay = min(b2, 1 - 1 / (index - v_from + 2), 1 - (index + 1) ** -0.8 * forget_early)
            v = exact = decay * (v if exact is None else exact) + (1 - decay) * grad**2
        yield grad / (np.sqrt(v) + eps)


def averaged(directions, b1=0.9, nesterov=False):
    """The steps that momentum makes of them."""
    momentum = 0.0
    for index, direction in enumerate(directions):
        decay = min(b1, index / (index + 10))
        momentum = decay * momentum + (1 - decay) * direction
        yield decay * momentum + (1 - decay) * direction if nesterov else momentum


def scramble(x):
    for shift, multiplier in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        x = (x ^ x >> shift) * multiplier % 2**32
    return x ^ x >> 16


def sketch_matrix(length, width, seed, backend):
    """The explicit `[width, length]` CountSketch matrix."""
    matrix = np.zeros((width, length))
    for index in range(length):
        row, column = divmod(index, width)
        hashed = scramble((row * 0x9E3779B9 + seed + column) % 2**32)
        bucket = column if backend == "fold" else hashed % 2**31 % width
        matrix[bucket, index] = -1 if hashed >= 2**31 else 1
    return matrix
