import gc
import os

import jax
import pytest

# Eight virtual CPU devices for the sharding tests. Other back ends ignore these flags.
FLAGS = " --xla_force_host_platform_device_count=8"
# The suite's time goes to LLVM, whose effort changes no buffer. The workers use the cores already.
FLAGS += " --xla_backend_optimization_level=1 --xla_cpu_parallel_codegen_split_count=1"
if jax.__version__.startswith("0.10."):
    # The older code generator compiles small programs several times faster. The README's code
    # is run without it.
    FLAGS += " --xla_cpu_use_fusion_emitters=false"
os.environ["XLA_FLAGS"] = os.environ.get("XLA_FLAGS", "") + FLAGS
os.environ.setdefault("MPLBACKEND", "Agg")
# On a GPU, workers share its memory, and references expect products in full float32.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
jax.config.update("jax_default_matmul_precision", "highest")


@pytest.fixture(autouse=True)
def quick_compilation(request):
    """Most tests are tiny and spend their time compiling. Those marked `optimized` opt out."""
    before = jax.config.read("jax_disable_most_optimizations")
    optimized = request.node.get_closest_marker("optimized") is not None
    jax.config.update("jax_disable_most_optimizations", not optimized)
    yield
    jax.config.update("jax_disable_most_optimizations", before)


@pytest.fixture(autouse=True, scope="module")
def release_executables():
    """Thousands of live kernels would exhaust the process's memory mappings."""
    yield
    jax.clear_caches()
    gc.collect()


@pytest.fixture
def strict_ranks():
    with jax.numpy_rank_promotion("raise"):
        yield


@pytest.fixture
def path(request, monkeypatch):
    """Runs the code that is written for the named platform, on whatever back end there is."""

    def choose(default, **paths):
        return paths.get(request.param, default)()

    monkeypatch.setattr(jax.lax, "platform_dependent", choose)
    jax.clear_caches()
    yield
    jax.clear_caches()
