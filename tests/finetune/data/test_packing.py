import collections

import numpy as np
import pytest

from dosa_optax.finetune.data import corpus, packing

RNG = np.random.default_rng(0)
LENGTHS = {
    "uneven": RNG.integers(35, 612, 200),
    "one very long": np.append(RNG.integers(35, 612, 3000), 30_000),
    "all alike": np.full(500, 700),
    "all long": RNG.integers(600, 1000, 400),
    "long tail": RNG.lognormal(5, 1, 5000).astype(int) + 2,
    "few": RNG.integers(10, 80, 30),
}


@pytest.mark.parametrize("rows_in_step", [1, 4])
@pytest.mark.parametrize("name", LENGTHS)
def test_an_epoch_has_each_example_once_and_little_padding(name, rows_in_step):
    lengths = LENGTHS[name]
    examples, shortest = np.arange(len(lengths)), packing.shortest_row(lengths, None)
    length = packing.choose_length(lengths, examples, shortest, None, rows_in_step)
    rows = packing.pack(lengths, examples, length)
    deal = packing.Deal(rows, rows_in_step, len(rows), seed=0)
    dealt = [row for step in range(1, deal.steps + 1) for row in deal.at(step)]
    assert sorted(example for row in dealt for example in row) == examples.tolist()
    assert max(lengths[row].sum() for row in dealt) <= length
    assert deal.token_count(lengths) == lengths.sum() >= 0.95 * deal.steps * rows_in_step * length


def test_a_row_is_no_longer_than_the_named_limit():
    lengths = np.full(50, 60)
    shortest = packing.shortest_row(lengths, 100)
    assert packing.choose_length(lengths, np.arange(50), shortest, 100, 1) <= 100


def test_epochs_follow_one_another_in_new_orders():
    deal = packing.Deal([[k] for k in range(7)], rows_in_step=3, total=14, seed=1)
    dealt = [row[0] for step in range(1, deal.steps + 1) for row in deal.at(step)]
    assert (
        collections.Counter(dealt[:7])
        == collections.Counter(dealt[7:])
        == dict.fromkeys(range(7), 1)
    )
    assert dealt[:7] != dealt[7:]


def test_positions_restart_and_no_label_crosses_from_one_example_to_the_next():
    examples = corpus.Corpus()
    examples.append(corpus.Tokens(np.array([0, 5, 6]), np.array([False, False, True])), 0)
    examples.append(corpus.Tokens(np.array([7, 0, 9, 3]), np.ones(4, bool)), 1)
    rows = packing.to_arrays(examples, [[1, 0]], (2, 6))
    assert rows.tokens[0].tolist() == [7, 0, 9, 0, 5, 0]
    assert rows.labels.tolist() == [[0, 9, 3, -100, 6, -100], [-100] * 6]
    assert rows.positions.tolist() == [[0, 1, 2, 0, 1, 0], [0] * 6]
