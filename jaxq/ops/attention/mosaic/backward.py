"""The backward pass in 16 bits: one kernel sweeps keys past queries for dq, and one queries past keys for dk and dv.

Each recomputes the probabilities. Nothing is added atomically, so every run gives the same bits.
"""

import functools
from collections.abc import Sequence

import jax
from jax import Ref, lax

from jaxq.formats.typing import PyTree
from jaxq.gpu.mosaic import ptx
from jaxq.gpu.mosaic.indices import split
from jaxq.gpu.mosaic.pipeline import Load
from jaxq.gpu.mosaic.scheduler import WorkTile
from jaxq.gpu.mosaic.tiling import WGMMA_M
from jaxq.ops.attention.mosaic import softmax, wgmma
from jaxq.ops.attention.mosaic.forward import keys_and_values
from jaxq.ops.attention.mosaic.problem import Problem
from jaxq.ops.attention.mosaic.softmax import fma, for_both_rows, spread
from jaxq.ops.attention.mosaic.sweep import Band, rows_of, staged, sweep
from jaxq.ops.attention.mosaic.wgmma import Product
from jaxq.ops.attention.reference import Rows


def of_queries(problem: Problem, operands: Sequence[jax.Array], d_out: jax.Array, rows: Rows) -> jax.Array:
    (q, k, v), width, dtype = operands, problem.width, d_out.dtype
    at_once = 128 if width < 256 else 64

    def mainloop(band: Band, inputs: PyTree) -> jax.Array:
        (q, d_out), rows = band.kept, _load_rows(inputs[2], band.head, band.row)

        def add_tile(k: jax.Array, dq: jax.Array) -> jax.Array:
            keys, values = band.wait(k)
            products = Product(q, keys, at_once, width), Product(d_out, values, at_once, width)
            scores, d_p = wgmma.multiply(dtype, *products)
            powers = _powers(problem, softmax.masked(scores, band.mask, band.row, k * at_once, problem.run), rows)
            d_scores = wgmma.as_operand(_d_scores(problem, powers, d_p, rows), dtype)
            (dq,) = wgmma.multiply(dtype, Product(d_scores, keys.transposed(), width, at_once, dq))
            band.release(k)
            return dq

        return lax.fori_loop(*band.turn.k_range, add_tile, ptx.zeros(width // 2))

    return sweep(
        name="attention_dq",
        scheduler=problem.over_queries(2 if width < 256 else 1, at_once),
        kept=[q, d_out],
        inputs=(k, v, rows),
        out=problem.like_q,
        operands=[staged(at_once, width, dtype)] * 2,
        loads=functools.partial(keys_and_values, problem),
        mainloop=mainloop,
        epilogue=lambda band, _, dq_gmem, dq: softmax.store(band.window(dq_gmem, width), dq),
    )


def of_keys_and_values(
    problem: Problem, operands: Sequence[jax.Array], d_out: jax.Array, rows: Rows, wanted: Sequence[str] = ("dk", "dv")
) -> list[jax.Array]:
    """Scores have a query in each row here too, so that a thread holds whole blocks of probabilities.

    These sums run over the queries, so their left operands go through shared memory, from which they can be transposed.
    """
    (q, k, v), width, dtype = operands, problem.width, d_out.dtype
    if width * len(wanted) > 256:  # Their sums would not fit the registers.
        return [of_keys_and_values(problem, operands, d_out, rows, [each])[0] for each in wanted]

    def locate(kv_head: jax.Array, step: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The head of a step's queries, and the first of them."""
        number, in_group = split(step, problem.group)
        return kv_head * problem.group + in_group, number * WGMMA_M

    def loads(inputs: PyTree, work: WorkTile, step: jax.Array, stage: list[Ref]) -> list[Load]:
        head, row = locate(work.member, step)
        return rows_of(inputs[0], head, row, stage[0]) + rows_of(inputs[1], head, row, stage[1])

    def mainloop(band: Band, inputs: PyTree) -> list[jax.Array]:
        (keys, values, *spare), mask = band.kept, band.mask.transposed()

        def add_tile(step: jax.Array, sums: list[jax.Array]) -> list[jax.Array]:
            head, row = locate(band.head, step)
            rows = _load_rows(inputs[2], head, row)
            q, d_out = band.wait(step)
            products = [Product(q, keys, WGMMA_M, width), Product(d_out, values, WGMMA_M, width)]
            scores, *d_p = wgmma.multiply(dtype, *products[: 1 + ("dk" in wanted)])
            powers = _powers(problem, softmax.masked(scores, mask, row, band.row, problem.run), rows)

            factors = [(_d_scores(problem, powers, each, rows), q) for each in d_p]
            if "dv" in wanted:
                rounded = softmax.rounded(powers, problem.rounding.p) if problem.rounding else powers
                factors.append((rounded * spread(rows.weight, powers), d_out))
            lefts = [wgmma.as_operand(left, dtype) for left, _ in factors]
            wgmma.sync(band.warpgroup)  # The last step's products have been read.
            for words, room in zip(lefts, spare, strict=True):
                wgmma.store_operand(words, room)
            wgmma.sync(band.warpgroup)

            products = [
                Product(left.transposed(), right.transposed(), width, WGMMA_M, own)
                for left, (_, right), own in zip(spare, factors, sums, strict=True)
            ]
            sums = wgmma.multiply(dtype, *products)
            band.release(step)
            return sums

        return lax.fori_loop(*band.turn.k_range, add_tile, [ptx.zeros(width // 2) for _ in wanted])

    def epilogue(band: Band, _: PyTree, out_gmem: Sequence[Ref], sums: Sequence[jax.Array]) -> None:
        for gmem, own in zip(out_gmem, sums, strict=True):
            softmax.store(band.window(gmem, width), own, problem.run)

    results = sweep(
        name=f"attention_{'_'.join(wanted)}",
        scheduler=problem.over_keys(2 if width < 256 else 1),
        kept=[k, v],
        inputs=(q, d_out, rows),
        out=[problem.like_k] * len(wanted),
        operands=[staged(WGMMA_M, width, dtype)] * 2,
        loads=loads,
        mainloop=mainloop,
        epilogue=epilogue,
        spare=len(wanted),
    )
    return list(results)


def _load_rows(rows_gmem: Rows, head: jax.Array, first: jax.Array) -> Rows:
    return jax.tree.map(lambda gmem: softmax.load_rows(gmem, head, first), rows_gmem)


def _powers(problem: Problem, scores: jax.Array, rows: Rows) -> jax.Array:
    return softmax.powers_of(scores, for_both_rows(problem.bits_per_unit), rows.top)


def _d_scores(problem: Problem, powers: jax.Array, d_p: jax.Array, rows: Rows) -> jax.Array:
    factor = rows.weight * problem.scale
    return powers * fma(d_p, spread(factor, d_p), spread(-rows.delta * factor, d_p))
