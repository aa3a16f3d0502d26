import json

import jax
import pytest

from examples import train_fsdp

pytestmark = pytest.mark.skipif(jax.device_count() != 8, reason="needs 8 devices")


@pytest.mark.slow
def test_each_device_holds_a_part_of_the_state(tmp_path):
    options = train_fsdp.Options(
        budget="50%", steps=12, width=64, depth=1, context=4, batch_size=512, output=tmp_path
    )
    leaves = jax.tree.leaves(train_fsdp.main(options).opt_state)
    results = json.loads((tmp_path / "results.json").read_text())
    assert results["heldout"]["loss"] < results["heldout_before"]["loss"] - 1
    assert sum(x.addressable_data(0).nbytes for x in leaves) < results["state_bytes"] / 4


def test_a_batch_that_the_devices_do_not_divide():
    with pytest.raises(SystemExit, match="multiple of the 8 devices"):
        train_fsdp.main(train_fsdp.Options(batch_size=12, width=4, depth=1))
