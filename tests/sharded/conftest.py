import jax
import pytest

import jaxq


@pytest.fixture
def mesh():
    return jax.make_mesh((2, 4), ("data", "model"), devices=jax.devices("cpu"))


@pytest.fixture
def put(mesh):
    return lambda value, *spec: jaxq.shard(value, jax.NamedSharding(mesh, jax.P(*spec)))
