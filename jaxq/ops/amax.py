"""`amax`."""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jaxq.ops import arguments
from jaxq.ops.dispatch import Target, target_for
from jaxq.ops.sharded import Axes, over_shards, shared_maximum


def amax(x: ArrayLike, *, backend: str | None = None) -> jax.Array:
    """The largest magnitude in x as an f32 scalar: NaN if x holds one, and 0 if it is empty. It has no gradient."""
    x = arguments.array("x", x, min_ndim=0)
    return _amax(target_for("amax", backend, x), x)


@functools.partial(jax.jit, static_argnums=0)
def _amax(target: Target, x: jax.Array) -> jax.Array:
    def shard(axes: Axes, x: jax.Array) -> jax.Array:
        return shared_maximum(target.run("amax", jnp.atleast_2d(x)).reshape(()), axes("*"))

    return over_shards(shard, "", x=(lax.stop_gradient(x), "*"))
