import json
import re

import pytest

from examples import train_text


@pytest.mark.slow
def test_dosa_learns_the_bundled_text_inside_its_budget_and_shows_promotions(tmp_path, capsys):
    sizes = {"steps": 60, "width": 64, "depth": 1, "context": 8, "batch_size": 64}
    train_text.main(train_text.Options(**sizes, budget="25%", learning_rate=0.01, output=tmp_path))
    results = json.loads((tmp_path / "results.json").read_text())
    # Guessing among 256 bytes costs 5.5 nats, and knowing only their frequencies about 3.2.
    assert results["heldout"]["loss"] < 3.0
    assert results["state_bytes"] <= 0.25 * results["adamw_state_bytes"]
    printed = capsys.readouterr().out
    assert "block_0" in printed
    assert re.search(r"\b[1-9][\d,]* promotions", printed)
