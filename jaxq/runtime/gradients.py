"""How rounded results are differentiated."""

import jax


@jax.custom_jvp
def straight_through(rounded: jax.Array, smooth: jax.Array) -> jax.Array:
    """The value of `rounded` with the derivative of `smooth`, which jit does not compute unless that needs it.

    `smooth + stop_gradient(rounded - smooth)` would lose negative zeros and saturated values.
    """
    del smooth
    return rounded


@straight_through.defjvp
def _(primals: tuple[jax.Array, jax.Array], tangents: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
    return straight_through(*primals), tangents[1].astype(primals[0].dtype)
