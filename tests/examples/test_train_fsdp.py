import jax
import pytest

from examples import cli, train_fsdp, train_text

pytestmark = pytest.mark.skipif(jax.device_count() != 8, reason="needs 8 devices")


def test_each_device_holds_a_part_of_the_state(tmp_path):
    options = train_text.Options(
        budget="50%", steps=12, width=64, depth=1, context=4, batch_size=512, output=tmp_path
    )
    results = train_fsdp.main(options)
    assert results["heldout"]["loss"] < results["heldout_before"]["loss"] - 1
    assert results["state_bytes_per_device"] < results["state_bytes"] / 4


def test_a_batch_that_the_devices_do_not_divide():
    with pytest.raises(cli.InputError, match="multiple of the 8 devices"):
        train_fsdp.main(train_text.Options(batch_size=12))
