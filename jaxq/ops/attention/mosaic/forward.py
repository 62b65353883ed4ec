"""The forward pass, on the FP8 tensor cores and in 16 bits.

A warpgroup takes the steps of each tile of keys in order. While it works on the softmax, the others multiply.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Ref, lax

from jaxq.formats.dtypes import E4M3, F32
from jaxq.formats.format import Format
from jaxq.formats.typing import PyTree
from jaxq.gpu.mosaic import ptx
from jaxq.gpu.mosaic.fragments import QUAD, accumulator_index
from jaxq.gpu.mosaic.pipeline import Load, Staged
from jaxq.gpu.mosaic.scheduler import WorkTile
from jaxq.gpu.mosaic.simt import Window
from jaxq.ops.attention.mosaic import order, softmax, wgmma
from jaxq.ops.attention.mosaic.casts import Fp8
from jaxq.ops.attention.mosaic.problem import Problem
from jaxq.ops.attention.mosaic.softmax import exp2, fma, for_both_rows, spread
from jaxq.ops.attention.mosaic.sweep import Band, rows_of, staged, sweep
from jaxq.ops.attention.mosaic.wgmma import Product
from jaxq.ops.attention.reference import LEAST_TOP
from jaxq.ops.attention.rounding import TILE

_HEADROOM = 8  # A tile's largest power is at most 2**8, near the top of E4M3.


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


def in_fp8(problem: Problem, codes: Fp8, sinks: jax.Array | None) -> jax.Array:
    """The tensor cores keep 14 bits of an FP8 sum, so each tile's is promoted to f32, with its scales."""
    width = problem.width
    columns = min(width, 128)  # Of v, in one product.

    def loads(inputs: PyTree, work: WorkTile, k: jax.Array, stage: list[Ref]) -> list[Load]:
        gmem, head = inputs[0], problem.kv_head(work.member)
        keys, values = rows_of(gmem.k, head, k * TILE, stage[0]), rows_of(gmem.v, head, k * width, stage[1])
        return [*keys, *values, Load(gmem.k_scales.at[head, k], stage[2])]

    def mainloop(band: Band, inputs: PyTree) -> Running:
        gmem = inputs[0]
        factor = softmax.load_rows(gmem.q_scales, band.head, band.row) * problem.bits_per_unit
        factor = jnp.maximum(factor, jnp.finfo(F32).tiny)  # A masked score times zero would be NaN.
        k_scales = ptx.shared_address(band.pipeline.smem[2]) + (ptx.thread_index() & (QUAD - 1)) * 16
        first_scale = problem.kv_head(band.head) * gmem.v_scales.shape[1]

        def add_tile(k: jax.Array, running: Running) -> Running:
            v_scale = ptx.as_f32(ptx.load_bits(gmem.v_scales, first_scale + k), F32)
            keys, values = band.wait(k)
            (scores,) = wgmma.multiply(E4M3, Product(band.kept[0], keys, TILE, width))
            scores = _times_key_scales(scores, k_scales + band.stage(k) * (TILE * F32.itemsize))
            scores = softmax.masked(scores, band.mask, band.row, k * TILE, order.FOR_FP8)

            own_top = softmax.top_of(scores, factor, _HEADROOM)
            top, total, sums = running.raised_to(own_top)
            powers, unit = softmax.powers_of(scores, factor, own_top), exp2(own_top - top)
            total, p = fma(softmax.own_sum(powers), unit, total), wgmma.as_operand(powers, E4M3)

            def promoted(index: int) -> jax.Array:
                some = values._replace(address=values.address + index * columns * TILE)
                (part,) = wgmma.multiply(E4M3, Product(p, some, columns, TILE))
                if index == len(sums) - 1:
                    band.release(k)
                return fma(part, spread(unit * v_scale, part), sums[index])

            return Running(top, total, list(map(promoted, range(len(sums)))))

        return lax.fori_loop(*band.turn.k_range, add_tile, Running.empty([columns] * (width // columns)))

    def epilogue(band: Band, inputs: PyTree, out_gmem: Ref, running: Running) -> None:
        sums = ptx.take(running.sums, range(width // 2))
        softmax.store(band.window(out_gmem, width), sums * spread(running.weight(band, inputs[1])[0], sums))

    return sweep(
        name="attention_fp8",
        scheduler=problem.over_queries(3 if width < 256 else 2, TILE),
        kept=[codes.q],
        inputs=(codes._replace(q=None, k_scales=codes.k_scales.reshape(len(codes.k), -1, TILE)), sinks),  # type: ignore[arg-type]
        out=problem.like_q,
        operands=[staged(TILE, width, E4M3), staged(width, TILE, E4M3), Staged((TILE,), F32)],
        loads=loads,
        mainloop=mainloop,
        epilogue=epilogue,
    )


def _times_key_scales(scores: jax.Array, address: jax.Array) -> jax.Array:
    lines = [".reg .f32 scale<4>;"]
    for first in range(0, TILE, 16):
        lines.append(f"ld.shared.v4.f32 {{scale0, scale1, scale2, scale3}}, [$address + {first * F32.itemsize}];")
        for key, column in enumerate((0, 1, 8, 9)):
            registers = (f"$scores[{accumulator_index(half, first + column)}]" for half in (0, 1))
            lines += [f"mul.rn.f32 {each}, {each}, scale{key};" for each in registers]
    return ptx.run("\n".join(lines), {"scores": scores}, scores=scores, address=address)[0]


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

            top, total, sums = running.raised_to(softmax.top_of(scores, factor))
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
