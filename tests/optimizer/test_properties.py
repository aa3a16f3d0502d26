"""Invariants over seeded random models and options, and answers to mangled input."""

import contextlib
import random
import string

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import serialization

import dosa_optax as dosa
from tests.support import abstract, state_bytes

FORMATS = ["auto", None, "int2", "int4", "int8", "bfloat16", "rank1", "rank3"]


def random_case(seed, most_tensors, longest):
    """Shapes and options. A named format gets a budget that holds it."""
    rng = random.Random(seed)
    shapes, stacked, specs = {}, [], {}
    for name in string.ascii_lowercase[: rng.randint(1, most_tensors)]:
        shape = [8 * rng.randint(5, longest // 8), rng.randint(33, longest)]
        shape += rng.choice([[], [], [3]])
        specs[name] = rng.choice([jax.P(), jax.P("x")])
        if rng.random() < 0.4:
            shape, specs[name] = [rng.randint(1, 3), *shape], jax.P(None, *specs[name])
            stacked.append(name)
        dtype = rng.choice(["float32", "bfloat16", "float16"])
        shapes[name] = jax.ShapeDtypeStruct(tuple(shape), dtype)
    shapes["vector"], specs["vector"] = jax.ShapeDtypeStruct((rng.randint(1, 9),), "f4"), jax.P()
    momentum = FORMATS[seed % len(FORMATS)]
    return shapes, {
        "budget": rng.uniform(0.0 if momentum in ("auto", None) else 0.4, 0.9),
        "momentum": momentum,
        "stacked": stacked or None,
        "sharding": dosa.Sharding(specs) if seed % 3 == 1 else None,
        "promotion": {"interval": 1},
    }


def test_the_budget_holds():
    for seed in range(48):
        shapes, options = random_case(seed, most_tensors=6, longest=2000)
        size = state_bytes(jax.eval_shape(dosa.scale_by_dosa(**options).init, shapes))
        plan = dosa.plan(shapes, **options)
        assert size == plan.total_bytes <= max(plan.budget_bytes, plan.floor_bytes), seed


@pytest.mark.parametrize("seed", [1, 2, 7])
def test_updates_are_finite_zeros_are_fresh_and_a_restore_loses_nothing(seed):
    shapes, options = random_case(seed, most_tensors=2, longest=96)
    tx, rng = dosa.scale_by_dosa(**options), np.random.default_rng(seed)
    update = jax.jit(tx.update)

    def draw(like):
        values = rng.normal(size=like.shape) * 10.0 ** rng.integers(-6, 4)
        values.flat[rng.integers(like.size)] = rng.choice([0, np.nan, np.inf])
        return values.astype(like.dtype)

    def train(state, grads):
        for grad in grads:
            updates, state = update(grad, state)
            assert all(np.isfinite(np.float32(x)).all() for x in jax.tree.leaves(updates))
        return jax.device_get((updates, state))

    grads = [jax.tree.map(draw, shapes) for _ in range(6)]
    fresh = jax.device_get(jax.jit(lambda: tx.init(shapes))())
    unbroken, (_, halfway) = train(fresh, grads), train(fresh, grads[:3])
    restored = serialization.from_bytes(fresh, serialization.to_bytes(halfway))
    dosa.check_state(restored)
    for again in train(restored, grads[3:]), train(jax.tree.map(np.zeros_like, halfway), grads):
        chex.assert_trees_all_equal(again, unbroken)


def test_a_mangled_budget_is_read_exactly_or_refused():
    rng, shapes, accepted = random.Random(0), abstract((1024, 1024)), set()
    for _ in range(400):
        text = list(rng.choice(["12.5%", "640 KiB", "0.75MB"]))
        place = rng.randrange(len(text))
        text[place : place + rng.randint(0, 2)] = rng.choice(["", *"-+e%,_\0\n٣²", "9" * 5000])
        with contextlib.suppress(ValueError):
            dosa.scale_by_dosa("".join(text))
            accepted.add("".join(text))
    assert 5 < len(accepted) < 100
    units = {"%": 2**23 / 100, "kib": 1024, "kb": 1e3, "mb": 1e6, "b": 1}
    for text in sorted(accepted)[::4]:
        number = text.lower().strip().rstrip("%kimb")
        size = float(number) * units[text.lower().strip().removeprefix(number)]
        if size > 10**4:
            assert dosa.plan(shapes, text).budget_bytes == pytest.approx(size, abs=1)


def test_check_state_refuses_any_array_that_is_cut_or_reshaped_and_any_wrong_header():
    state = jax.device_get(
        dosa.dosa(0.1, budget=0.5, promotion=True, alpha="lcb").init(jnp.ones((64, 64)))
    )
    leaves, treedef = jax.tree.flatten(state)
    for place, leaf in enumerate(leaves):
        is_header = leaf.tobytes().startswith(b'{"format"')
        for mangled in leaf.ravel()[:-1], leaf[..., None], *[leaf + 1] * is_header:
            with pytest.raises(ValueError, match=r"shapes|would be misread"):
                dosa.check_state(
                    treedef.unflatten([*leaves[:place], mangled, *leaves[place + 1 :]])
                )
