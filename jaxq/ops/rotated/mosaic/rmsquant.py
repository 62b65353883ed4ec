"""rmsquant with the row in shared memory, where gathering is cheap, and the Hadamard transform in f32.

A thread holds 16 values, whose indices differ in four bits, and so can take four levels of the transform by itself.
Between such passes the row changes hands through shared memory. In the last, a thread has 16 neighbours.

    pass, in a row of 4096  index of value j of thread t
    first                   256 j + t
    second                  256 (t // 16) + 16 j + t % 16
    last                    16 t + j
"""

import functools
import operator
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Ref, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxq.formats.dtypes import F32
from jaxq.formats.rotation import Rotation, hadamard_block, within_row
from jaxq.formats.typing import Memory, PyTree
from jaxq.gpu.mosaic.indices import split
from jaxq.gpu.mosaic.pipeline import COMPILER_PARAMS
from jaxq.gpu.mosaic.ptx import THREADS, WARP
from jaxq.gpu.mosaic.threads import MOST_GROUPS, RUN, InterpretedThreads, Threads
from jaxq.ops.rotated.reference import norm_eps
from jaxq.runtime.device import Device
from jaxq.runtime.shapes import round_up

_BITS = 4
_HELD = 1 << _BITS
_MOST_THREADS = 1024
_RESIDENT = 512  # Threads on an SM. As one CTA, they hold ptxas to the registers with which they fit.
_MULTIPLE = 64
# Shared memory, in bytes: the bounds, two sums for each warp, the row as it is read, and the row being transformed.
_BOUNDS, _SUMS, _READ = 0, 128, 384

Offset = TypeVar("Offset", int, jax.Array)
Values = list[jax.Array]


def cannot_run(x: jax.Array, *_args: object, device: Device, **_options: object) -> str | None:
    if x.shape[1] % _MULTIPLE or x.shape[1] > _HELD * _MOST_THREADS:
        return f"needs a width that is a multiple of {_MULTIPLE}, up to {_HELD * _MOST_THREADS}, not {x.shape[1]}"
    return None if device.runs_mosaic_ptx else "needs jax 0.11"


def rmsquant(
    x: jax.Array, weight: jax.Array | None, rotation: Rotation, bounds: jax.Array, *, rms_eps: float, device: Device
) -> tuple[jax.Array, jax.Array]:
    (rows, size), parameters = x.shape, (None if weight is None else weight[None], rotation, bounds)
    count, shared = round_up(size // _HELD, WARP), _READ // F32.itemsize + size + _padded(size)
    if device.interprets:

        def interpret(row: jax.Array) -> tuple[jax.Array, jax.Array]:
            quantizer = _Quantizer(InterpretedThreads(count, shared), x, parameters, rms_eps)
            words, norm = quantizer.quantize(quantizer.scale_and_sum(quantizer.start_row(row)))
            return jnp.stack(words, 1).view(np.uint8).ravel()[: size // 2], norm[0]

        return jax.vmap(interpret)(jnp.arange(rows, dtype=np.int32))

    ctas, groups = (
        min(rows, device.sm_count),
        max(1, min(_RESIDENT // count, MOST_GROUPS, pl.cdiv(rows, device.sm_count))),
    )
    stride = ctas * groups

    def kernel(x_gmem: Ref, parameters_gmem: PyTree, packed_gmem: Ref, norms_gmem: Ref, smem: Ref) -> None:
        threads = Threads(count, smem)
        first = lax.axis_index("cta") + threads.group * ctas

        def take_turns() -> None:
            quantizer = _Quantizer(threads, x_gmem, parameters_gmem, rms_eps)

            def take_turn(turn: jax.Array, loaded: list[Values]) -> list[Values]:
                row, summed = first + turn * stride, quantizer.scale_and_sum(loaded)
                following = quantizer.start_row(jnp.minimum(row + stride, rows - 1)) if stride < rows else loaded
                words, norm = quantizer.quantize(summed)
                threads.store(packed_gmem, row, threads.index * (_HELD // 2), words, quantizer.is_needed)
                threads.store(norms_gmem, jnp.int32(0), row, [norm], threads.index == 0)
                return following

            turns = lax.div(rows - first + stride - 1, np.int32(stride)) if stride < rows else np.int32(1)
            lax.fori_loop(np.int32(0), turns, take_turn, quantizer.start_row(first))

        pl.when((first < rows) & (threads.group < groups))(take_turns)

    return plgpu.kernel(
        kernel,
        out_type=(jax.ShapeDtypeStruct((rows, size // 2), np.uint8), jax.ShapeDtypeStruct((rows,), F32)),
        scratch_types=(plgpu.SMEM((groups, round_up(shared, RUN)), F32),),
        grid=(ctas,),
        grid_names=("cta",),
        num_threads=pl.cdiv(groups * count, THREADS),
        thread_name="warpgroup",
        kernel_name="jaxq_rmsquant_hopper",
        compiler_params=COMPILER_PARAMS,
    )(x, parameters)


class _Quantizer:
    """One thread's part. Those that a row does not need repeat the last that it does, and store nothing."""

    def __init__(
        self, threads: Threads, x: Memory, parameters: tuple[Memory, Rotation, Memory], rms_eps: float
    ) -> None:
        weight, rotation, bounds = parameters
        self._threads, self._x, self._weight, self._rms_eps, self._size = threads, x, weight, rms_eps, x.shape[1]
        needed, levels = self._size // _HELD, hadamard_block(self._size).bit_length() - 1
        self._own = jnp.minimum(threads.index, needed - 1) if needed % WARP else threads.index
        self.is_needed = self._own == threads.index
        self._columns = [RUN * (self._own + run * needed) for run in range(_HELD // RUN)]
        # For each pass, the lowest of its four bits, and how many of them a later pass takes.
        lowest = [(low, min(low, levels - _BITS)) for low in reversed(range(0, levels, _BITS))]
        self._passes = [(held, low - held) for low, held in lowest]
        first, stride = self._first_index(self._passes[0][0]), 1 << self._passes[0][0]
        sources = [threads.load(rotation.permutation, first + index * stride) for index in range(_HELD)]
        self._sources = [(F32.itemsize * within_row(source, self._size), _READ) for source in sources]
        self._signs = [threads.load(rotation.signs, first + index * stride) for index in range(_HELD)]
        self._top_bounds = [threads.load(bounds, jnp.zeros_like(first) + index) for index in (3, 7, 11)]
        self._bound = threads.load(bounds, jnp.minimum(threads.index, 14))

    @jax.named_scope("load")
    def start_row(self, row: jax.Array) -> list[Values]:
        return self._start(self._x, row)

    @jax.named_scope("sum_squares")
    def scale_and_sum(self, loaded: list[Values]) -> Values:
        """Puts the row, times any weight, in shared memory. Returns this thread's sums of squares after and before."""
        values, sums = self._finish(self._x, loaded), []
        if self._weight is not None:
            weights = self._finish(self._weight, self._start(self._weight, jnp.int32(0)))
            values, sums = list(map(operator.mul, values, weights)), [self._sum_of_squares(values)]
        for run, column in enumerate(self._columns):
            self._threads.put((F32.itemsize * column, _READ), values[RUN * run : RUN * (run + 1)], self.is_needed)
        return [jnp.where(self.is_needed, each, np.float32(0)) for each in (self._sum_of_squares(values), *sums)]

    def quantize(self, sums: Values) -> tuple[Values, jax.Array]:
        """Two words of codes, and the norm."""
        threads, (warp, lane) = self._threads, split(self._threads.index, WARP)
        threads.put((8 * warp, _SUMS), [self._sum_over(WARP, each) for each in sums], lane == 0)
        threads.put((F32.itemsize * threads.index, _BOUNDS), [self._bound], threads.index < 15)
        threads.sync()
        norm, scale = self._norm_and_scale(lane, len(sums))
        codes = self._search([value * scale for value in self._rotate()])
        return [_word(codes[:8]), _word(codes[8:])], norm

    @jax.named_scope("rotate")
    def _rotate(self) -> Values:
        threads = self._threads
        values = list(map(operator.mul, threads.get(self._sources), self._signs))
        for (low, later), (following, _) in zip(self._passes, self._passes[1:], strict=False):
            for place, value in zip(self._places(low), _butterflies(values, later), strict=True):
                threads.put(place, [value], self.is_needed)
            threads.sync()
            values = threads.get(self._places(following)) if following else threads.get(self._places(0)[::RUN], RUN)
        return _butterflies(values, 0)

    def _start(self, ref: Ref, row: jax.Array) -> list[Values]:
        return [self._threads.start_run(ref, row, column) for column in self._columns]

    def _finish(self, ref: Ref, loaded: list[Values]) -> Values:
        return [value for words in loaded for value in self._threads.finish_run(words, ref.dtype)]

    def _first_index(self, low: int) -> jax.Array:
        above, below = split(self._own, 1 << low)
        return (above << (low + _BITS)) + below

    def _places(self, low: int) -> list[tuple[jax.Array, int]]:
        own, start = F32.itemsize * _padded(self._first_index(low)), _READ + F32.itemsize * self._size
        return [(own, start + F32.itemsize * _padded(index << low)) for index in range(_HELD)]

    def _sum_of_squares(self, values: Values) -> jax.Array:
        return functools.reduce(lambda sum, x: self._threads.multiply_add(x, x, sum), values[1:], values[0] * values[0])

    def _sum_over(self, lanes: int, value: jax.Array) -> jax.Array:
        for level in range(lanes.bit_length() - 1):
            value += self._threads.shuffle_xor(value, 1 << level)
        return value

    @jax.named_scope("norm")
    def _norm_and_scale(self, lane: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
        """Every step before the transform only scales the row, so the scale can come last."""
        warps = pl.cdiv(self._size, _HELD * WARP)
        lanes = pl.next_power_of_2(warps)
        warp = lane & (lanes - 1)
        parts = self._threads.get([(8 * jnp.minimum(warp, warps - 1), _SUMS)], count)
        total, *before = (self._sum_over(lanes, jnp.where(warp < warps, each, np.float32(0))) for each in parts)
        inverse_rms = lax.rsqrt(before[0] * (1 / self._size) + self._rms_eps) if before else np.float32(1)
        norm = jnp.sqrt(total) * inverse_rms
        return norm, inverse_rms / ((norm + norm_eps(bool(before))) * hadamard_block(self._size) ** 0.5)

    @jax.named_scope("encode")
    def _search(self, values: Values) -> Values:
        """Four times each value's code: the place of its bound. Only the first two steps' bounds are in registers."""
        low, middle, high = self._top_bounds
        places = [jnp.where(value > middle, np.int32(32), np.int32(0)) for value in values]
        bounds = [jnp.where(value > middle, high, low) for value in values]
        for step in (16, 8, 4):
            places = [jnp.where(v > bound, at + step, at) for v, bound, at in zip(values, bounds, places, strict=True)]
            if step > 4:
                bounds = self._threads.get([(at, _BOUNDS + step // 2 - 4) for at in places])
        return places


def _padded(index: Offset) -> Offset:
    """Gaps keep every pass's threads in different banks. They add up over indices that share no bit."""
    return index + 4 * (index >> 5) + 16 * (index >> 8)


def _butterflies(values: Values, first: int) -> Values:
    """The Hadamard transform's levels from this one up."""
    for bit in (1 << level for level in range(first, _BITS)):
        values = [values[i ^ bit] - value if i & bit else value + values[i ^ bit] for i, value in enumerate(values)]
    return values


def _word(places: Values) -> jax.Array:
    return functools.reduce(
        operator.add, (at << (4 * index - 2) if index else at >> 2 for index, at in enumerate(places))
    )
