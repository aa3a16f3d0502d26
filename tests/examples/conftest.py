import jax
import pytest


@pytest.fixture(autouse=True)
def quick_compilation():
    """These runs are tiny, so nearly all of their time goes to the compiler."""
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", before)
