"""Clears the rows that no expert has, in place, so that the others cost no pass over memory."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Ref
from jax.experimental import pallas as pl

from jaxq.gpu.mosaic import simt
from jaxq.gpu.mosaic.indices import split
from jaxq.gpu.mosaic.ptx import THREADS
from jaxq.gpu.mosaic.simt import Cta, Layout, Window
from jaxq.runtime.device import Device

_HEIGHT, _WIDTH = 32, 1024


def clear_rows(y: jax.Array, first: jax.Array, *, device: Device) -> jax.Array:
    (rows, columns), across = y.shape, pl.cdiv(y.shape[1], _WIDTH)
    layout = Layout.strided((_HEIGHT, _WIDTH), THREADS, _WIDTH // THREADS)

    def kernel(cta: Cta, program: jax.Array, first_gmem: Ref, outs: Sequence[Ref]) -> None:
        down, part = split(program, across)
        top = simt.load(cta, Window(first_gmem), Layout(())).scalar + down * _HEIGHT

        def clear() -> None:
            zeros = simt.apply(cta, lambda: jnp.zeros(layout.shape, y.dtype)).moved(layout)
            simt.store(Window(outs[0], top, part * _WIDTH, rows - top, columns - part * _WIDTH), zeros)

        cta.when(top < rows, clear)

    programs = pl.cdiv(rows, _HEIGHT) * across
    return simt.launch(kernel, first[None], [y], name="clear_rows", programs=programs, device=device)[0]
