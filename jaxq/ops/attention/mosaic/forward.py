"""The forward pass in 16 bits.

A warpgroup takes the steps of each tile of keys in order. While it works on the softmax, the others multiply.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Ref, lax

from jaxq.formats.dtypes import F32
from jaxq.formats.format import Format
from jaxq.formats.typing import PyTree
from jaxq.gpu.mosaic import ptx
from jaxq.gpu.mosaic.pipeline import Load
from jaxq.gpu.mosaic.scheduler import WorkTile
from jaxq.gpu.mosaic.simt import Window
from jaxq.ops.attention.mosaic import softmax, wgmma
from jaxq.ops.attention.mosaic.problem import Problem
from jaxq.ops.attention.mosaic.softmax import exp2, for_both_rows, spread
from jaxq.ops.attention.mosaic.sweep import Band, rows_of, staged, sweep
from jaxq.ops.attention.mosaic.wgmma import Product
from jaxq.ops.attention.reference import LEAST_TOP


class Running(NamedTuple):
    """Of the keys so far: the rows' tops, this thread's part of their totals, and each output's sums."""

    top: jax.Array
    total: jax.Array
    sums: Sequence[jax.Array]

    @staticmethod
    def empty(widths: Sequence[int]) -> "Running":
        return Running(for_both_rows(LEAST_TOP), for_both_rows(0), [ptx.zeros(each // 2) for each in widths])

    def raised_to(self, top: jax.Array) -> "Running":
        top = jnp.maximum(self.top, top)
        factor = exp2(self.top - top)
        return Running(top, self.total * factor, [softmax.rescaled(each, factor) for each in self.sums])

    def weight(self, band: Band, sinks_gmem: Ref | None) -> tuple[jax.Array, jax.Array]:
        """`reference.weight_of`, and the total."""
        total = softmax.over_the_quad(jnp.add, self.total)
        sunk = 0 if sinks_gmem is None else exp2(softmax.load_rows(sinks_gmem, band.head, band.row) - self.top)
        return jnp.where(total == 0, 0, ptx.elementwise("rcp.approx.ftz.f32 $0, $1;", total + sunk)), total


def in_16_bits(
    problem: Problem, operands: Sequence[jax.Array], sinks: jax.Array | None, formats: Sequence[Format | None]
) -> tuple[list[jax.Array], jax.Array, jax.Array]:
    """An output for each format of the probabilities, and then the rows' tops and totals."""
    width, dtype = problem.width, operands[0].dtype
    if width * len(formats) > 256:  # Their sums would not fit the registers.
        (first, *_), (rest, top, total) = (in_16_bits(problem, operands, sinks, [each]) for each in formats)
        return first + rest, top, total
    at_once = 64 if width * len(formats) > 128 or any(formats) else 128

    def mainloop(band: Band, _: PyTree) -> Running:
        factor = for_both_rows(problem.bits_per_unit)

        def add_tile(k: jax.Array, running: Running) -> Running:
            keys, values = band.wait(k)
            (scores,) = wgmma.multiply(dtype, Product(band.kept[0], keys, at_once, width))
            scores = softmax.masked(scores, band.mask, band.row, k * at_once, problem.run)

            top, total, sums = running.raised_to(softmax.top_of(softmax.largest(scores), factor))
            powers = softmax.powers_of(scores, factor, top)
            total += softmax.own_sum(powers)
            ps = [wgmma.as_operand(softmax.rounded(powers, each) if each else powers, dtype) for each in formats]

            products = (Product(p, values.transposed(), width, at_once, own) for p, own in zip(ps, sums, strict=True))
            sums = wgmma.multiply(dtype, *products)
            band.release(k)
            return Running(top, total, sums)

        return lax.fori_loop(*band.turn.k_range, add_tile, Running.empty([width] * len(formats)))

    def epilogue(band: Band, inputs: PyTree, out_gmem: Sequence[Ref], running: Running) -> None:
        weight, total = running.weight(band, inputs[2])
        for gmem, sums in zip(out_gmem, running.sums, strict=False):
            softmax.store(band.window(gmem, width), sums * spread(weight, sums))
        for gmem, rows in zip(out_gmem[-2:], (running.top, total), strict=True):
            softmax.store_rows(Window(gmem, band.head, band.row, width=problem.queries - band.row), rows)

    rows = jax.ShapeDtypeStruct((problem.batch * problem.heads, problem.queries), F32)
    *outputs, top, total = sweep(
        name="attention_16_bits",
        scheduler=problem.over_queries(3 if width * len(formats) + at_once <= 192 else 2, at_once),
        kept=operands[:1],
        inputs=(*operands[1:], sinks),
        out=[problem.like_q] * len(formats) + [rows] * 2,
        operands=[staged(at_once, width, dtype)] * 2,
        loads=functools.partial(keys_and_values, problem),
        mainloop=mainloop,
        epilogue=epilogue,
    )
    return outputs, top, total


def keys_and_values(problem: Problem, inputs: PyTree, work: WorkTile, k: jax.Array, stage: list[Ref]) -> list[Load]:
    """The loads of the first two inputs."""
    head, row = problem.kv_head(work.member), k * stage[0].shape[1]
    return rows_of(inputs[0], head, row, stage[0]) + rows_of(inputs[1], head, row, stage[1])
