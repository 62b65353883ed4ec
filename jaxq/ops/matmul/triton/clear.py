"""Clears the rows that no expert has, in place, so that the others cost no pass over memory."""

import jax
import jax.numpy as jnp
from jax import Ref, lax
from jax.experimental import pallas as pl

from jaxq.gpu.triton.launch import launch, store
from jaxq.runtime.device import Device

_BLOCK, _PROGRAMS_PER_SM = 1024, 4


def clear_rows(y: jax.Array, first: jax.Array, *, device: Device) -> jax.Array:
    (rows, columns), whole = y.shape, pl.BlockSpec()
    programs = 2 if device.interprets else min(rows, _PROGRAMS_PER_SM * device.sm_count)
    width = pl.next_power_of_2(min(columns, _BLOCK) + 1) // 2

    def kernel(_y_ref: Ref, first_ref: Ref, out_ref: Ref) -> None:
        @pl.loop(first_ref[0] + pl.program_id(0), jnp.int32(rows), step=programs)
        def _(row: jax.Array) -> None:
            @pl.loop(jnp.int32(0), jnp.int32(columns), step=width)
            def _(column: jax.Array) -> None:  # The last block overlaps its neighbour.
                store(
                    out_ref.at[row, pl.ds(lax.min(column, jnp.int32(columns - width)), width)],
                    jnp.zeros(width, y.dtype),
                    None,
                )

    inputs, outputs = [(y, whole), (first[None], whole)], [(jax.ShapeDtypeStruct(y.shape, y.dtype), whole)]
    return launch(kernel, inputs, outputs, name="clear_rows", grid=(programs,), device=device, in_place=True)[0]
