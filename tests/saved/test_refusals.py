"""Nothing is lost or misread in silence, and the options that a refusal names work."""

import functools

import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import serialization

import dosa_optax as dosa
from dosa_optax._saved.leaves import leaves_of
from tests.saved import release_0_1_0, saved_states
from tests.saved.opening import (
    CASES,
    FIXTURES,
    advised,
    assert_same_bits,
    listed,
    migrated,
    pickled,
    raw,
    recorded,
)
from tests.support import abstract, stages_of


def exact_elements(state):
    """By tensor, whether each element has a page."""
    select = stages_of(state).select
    candidates = select.blueprint.candidates
    held = np.split(np.asarray(select.ledger.pages) > 0, candidates.first_tiles[1:-1])
    return {
        tensor.name: np.broadcast_to(tiling.spread(each), tensor.shape)
        for (tensor, _, tiling), each in zip(candidates.members, held, strict=True)
    }


@pytest.mark.parametrize(
    ("name", "changes", "lost", "kept"),
    [
        ("0.1.0/pooled-momentum", {}, "momentum", {"momentum": "int4"}),
        ("0.1.0/unmarked-stack", {}, "needs 7 pages", {"momentum": "int4"}),
        ("0.1.0/pool", {"budget": "8.5%", "momentum": "int4"}, "the pool has 0", {}),
        ("0.1.0/pool", {"momentum": "rank4"}, "momentum", {"momentum": "int4"}),
        ("0.1.0/subspace", {"momentum": "rank2"}, "momentum", {"momentum": "rank4"}),
        ("format-2/long-memory", {}, "momentum", {"momentum": "int6"}),
        ("format-2/low-rank", {"anchor": "factored"}, "anchors", {"anchor": "rank2"}),
        ("format-1/full", {"budget": "10%"}, "moments of 'rows'", {"budget": "100%"}),
        ("format-1/wrapped", {}, "pages", {"momentum": None}),
    ],
)
def test_the_advice_keeps_what_would_be_lost(name, changes, lost, kept):
    case, expected = CASES[name], recorded(name)
    build = functools.partial(case.optimizer, **changes)
    options, state = advised(pickled(name), build, case.params, lost)
    assert options.items() >= kept.items()
    if case.options.get("promotion"):
        for tensor, has_v in exact_elements(state).items():
            assert np.all(has_v[expected[f"{tensor}/has_v"]])


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("0.1.0/fold", {}),
        ("0.1.0/fold", {"budget": 0.0}),
        ("0.1.0/fold", {"budget": None}),
        ("0.1.0/mesh", {"widths": None, "sketch": dosa.Sketch(seed=5)}),
        ("format-1/blend", {"promotion": True}),
    ],
)
def test_the_advice_keeps_the_sketches(name, changes):
    case = CASES[name]
    build = functools.partial(case.optimizer, **changes)
    _, state = advised(pickled(name), build, case.params, "sketches")
    assert_same_bits(state[0][1], migrated(name)[0][1])


def test_the_advice_keeps_the_first_formats_sketch_of_m():
    def build(**changes):
        return saved_states.optimizer("striped", **{"widths": None} | changes)

    params = abstract(saved_states.SHAPES)
    _, state = advised(listed("format-1-striped"), build, params, "sketches")
    np.testing.assert_array_equal(
        state[1].m["stack"], recorded("format-1-striped")["['state'][1].m[1]"]
    )


@pytest.mark.parametrize(
    ("name", "changes", "named"),
    [
        (
            "format-1/default",
            {
                "promotion": dosa.Promotion(
                    candidates={"a": True, "b": False, "c": False, "bias": False}
                )
            },
            "no candidate",
        ),
        ("format-1/wide", {"stacked": None}, "`stacked`"),
        ("format-1/striped", {"sharding": None}, "`sharding`"),
        ("0.1.0/moved-axes", {"kernel_axes": None}, "`kernel_axes`"),
        ("0.1.0/pins", {"pins": None}, "`pins`"),
        ("0.1.0/mesh", {"sketch": None}, "`Sketch.seed`"),
        ("0.1.0/fold", {"alpha": None, "sketch": None, "widths": None}, "`alpha`"),
    ],
)
def test_other_options_are_refused_by_name(name, changes, named):
    with pytest.raises(ValueError, match=named):
        migrated(name, **changes)


def test_a_pool_of_unknown_candidates_is_refused():
    stages = dosa.factored_anchor(), dosa.lcb_select("45%"), dosa.anchored_blend()
    with pytest.raises(ValueError, match="`promotion`'s candidates or seed"):
        dosa.migrate(
            pickled("0.1.0/three-stages"), optax.chain(*stages), abstract(release_0_1_0.SMALL)
        )


def test_other_models_wrappers_and_files_are_refused():
    name = "0.1.0/no-pool"
    case, tree = CASES[name], raw(name)
    tx, params, constant = case.optimizer(), case.params, dosa.dosa(1.0)
    for saved, optimizer, shapes, message in [
        (tree, tx, params | abstract({"a": (128, 96)}), "`params`"),
        (tree, constant, params, "wrappers and schedules"),
        (pickled(name), constant, params, "more arrays than the wrappers"),
        ({"opt_state": tree}, tx, params, "state alone"),
        (jax.tree.map(lambda x: x[None], tree), tx, params, "`pmap`"),
        (tree, optax.adamw(1.0), params, "must contain DOSA"),
        ((FIXTURES / f"{name}.msgpack").read_bytes(), tx, params, "msgpack_restore"),
        (pickled(name)[:-200], tx, params, "not a whole pickle"),
    ]:
        with pytest.raises(ValueError, match=message):
            dosa.migrate(saved, optimizer, shapes)


def old_leaves(name):
    return [np.array(leaf) for leaf in leaves_of(pickled(name), None)]


@pytest.mark.parametrize(
    "name", [pytest.param("format-1/blend", marks=pytest.mark.slow), "0.1.0/mesh"]
)
def test_a_damaged_state_is_refused_or_loses_only_its_evidence(name):
    leaves, case, whole = old_leaves(name), CASES[name], migrated(name)[0]
    fresh = case.upgraded().init(case.params)
    tx, refused = optax.GradientTransformation(lambda _: fresh, None), 0
    for place, leaf in enumerate(leaves):
        before, half, after = leaves[:place], leaf.ravel()[: leaf.size // 2], leaves[place + 1 :]
        for saved in (before, before + after, [*before, half, *after]):
            try:
                state = dosa.migrate(saved, tx, case.params)[0]
            except ValueError as error:
                assert "`saved`" in str(error)  # noqa: PT017
                refused += 1
                continue
            moments = ((x[0], x[1], x[2].pool, x[2].ledger, x[3]) for x in (state, whole))
            assert_same_bits(*moments)
    assert refused > 2 * len(leaves)


@pytest.mark.parametrize("name", ["format-1/default", "0.1.0/pool"])
def test_a_page_with_two_owners_is_refused(name):
    leaves = old_leaves(name)
    (table,) = (x for x in leaves if x.dtype == np.int32 and x.ndim == 3 and x.shape[1] == 2)
    table[table == 2] = 1
    with pytest.raises(ValueError, match="page table is damaged"):
        migrated(name, leaves)


@pytest.mark.parametrize("name", ["0.1.0/no-pool", "0.1.0/pool", "0.1.0/linen"])
def test_flax_says_to_migrate(name):
    template = CASES[name].upgraded().init(CASES[name].params)
    with pytest.raises(ValueError, match=r"msgpack_restore.*dosa\.migrate"):
        serialization.from_bytes(template, (FIXTURES / f"{name}.msgpack").read_bytes())


def test_orbax_refuses_an_old_checkpoint_in_a_template():
    case = CASES["0.1.0/pool"]
    template = jax.eval_shape(case.upgraded().init, case.params)
    with pytest.raises(ValueError, match=r"do not match|mismatch"):
        ocp.StandardCheckpointer().restore(release_0_1_0.FOLDER / "orbax", template)


def test_old_arrays_in_a_new_state_say_to_migrate():
    case = CASES["0.1.0/no-pool"]
    tx, params = case.optimizer(), case.params
    (first, *others), *rest = tx.init(params)
    old = raw("0.1.0/no-pool")["0"]["0"]
    state = (first._replace(header=old["header"], nu=old["nu"]), *others), *rest
    for use in (dosa.check_state, lambda state: tx.update(params, state, params)):
        with pytest.raises(ValueError, match=r"dosa\.migrate"):
            use(state)
