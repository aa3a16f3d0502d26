"""One of two processes that train a sharded matrix together: `ADDRESS INDEX`."""

import sys

import jax
import numpy as np
from jax.experimental import multihost_utils

if __name__ == "__main__":
    jax.config.update("jax_disable_most_optimizations", True)
    address, index = sys.argv[1], int(sys.argv[2])
    jax.distributed.initialize(address, 2, index, coordinator_bind_address=address)

    import dosa_optax as dosa
    from tests.support import gradient_stream, run, stages_of

    promotion = dosa.Promotion(interval=2, tiers=("v",))
    tx = dosa.scale_by_dosa(
        "30%", momentum=None, promotion=promotion, sharding=dosa.Sharding(jax.P("x"))
    )
    grads = gradient_stream((128, 128), 4)
    expected, _ = run(tx, grads)

    mesh = jax.make_mesh((4,), ("x",), (jax.sharding.AxisType.Auto,))
    rows = jax.NamedSharding(mesh, jax.P("x"))
    shards = [jax.make_array_from_callback(g.shape, rows, g.__getitem__) for g in grads]
    updates, state = run(tx, shards, state=tx.init(shards[0]))
    assert not stages_of(state).select.pool.is_fully_addressable
    gathered = multihost_utils.process_allgather(updates[-1], tiled=True)
    np.testing.assert_allclose(gathered, expected[-1], atol=1e-4)
    dosa.check_state(state)
    print(dosa.report(state))
