import jax
import pytest


@pytest.fixture(autouse=True)
def _promotion_as_flax_needs_it():
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield
