from examples import train_text


def test_dosa_learns_the_bundled_text_inside_its_budget(capsys):
    options = train_text.Options(
        budget="25%", steps=60, width=64, depth=1, context=8, learning_rate=0.01, batch_size=64
    )
    results = train_text.main(options)
    # Guessing among 256 bytes costs 5.5 nats, and knowing only their frequencies about 3.2.
    assert results["heldout"]["loss"] < 3.0
    assert results["state_bytes"] <= 0.25 * results["adamw_state_bytes"]
    assert "block_0" in capsys.readouterr().out
