"""What the optimizer step costs under XLA's GPU and TPU compilers, which need no device."""

import os

# These must precede JAX's back ends. Without them the TPU library looks for a cloud's metadata
# service, and refuses to load in two processes at once.
os.environ.update(
    JAX_PLATFORMS="cpu",
    TPU_SKIP_MDS_QUERY="1",
    TPU_ACCELERATOR_TYPE="v5litepod-8",
    TPU_WORKER_HOSTNAMES="localhost",
    ALLOW_MULTIPLE_LIBTPU_LOAD="1",
)
