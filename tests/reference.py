"""The optimizer's formulas in float64 NumPy, written apart from the package."""

import numpy as np


def debiased_averages(samples, decay):
    average = 0.0
    for count, sample in enumerate(samples, start=1):
        average = decay * average + (1 - decay) * np.asarray(sample, np.float64)
        yield average / (1 - decay**count)


def factored_estimates(grads, b2=0.999):
    """Adafactor's `v` for matrices, over any leading axes."""
    for v in debiased_averages((np.square(g, dtype=np.float64) for g in grads), b2):
        rows, columns = v.sum(-1, keepdims=True), v.sum(-2, keepdims=True)
        yield rows * columns / v.sum((-2, -1), keepdims=True)


def clip(update, threshold):
    size = np.sqrt(np.mean(update**2, axis=(-2, -1), keepdims=True))
    return update / np.maximum(1, size / threshold)


def updates(grads, v_from=None, momentum_from=None, b1=0.9, b2=0.999, eps=1e-8, nesterov=False):
    """Unclipped updates of a matrix that gains exact `v` and momentum at the given indices."""
    exact, momentum = None, 0.0
    for index, (grad, v) in enumerate(zip(grads, factored_estimates(grads, b2), strict=True)):
        grad = np.asarray(grad, np.float64)
        if v_from is not None and index >= v_from:
            decay = min(b2, 1 - 1 / (index - v_from + 2))
            v = exact = decay * (v if exact is None else exact) + (1 - decay) * grad**2
        update = grad / (np.sqrt(v) + eps)
        if momentum_from is not None and index >= momentum_from:
            age = index - momentum_from
            decay = min(b1, age / (age + 3))
            momentum = decay * momentum + (1 - decay) * update
            update = decay * momentum + (1 - decay) * update if nesterov else momentum
        yield update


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
