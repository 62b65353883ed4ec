"""A CTA on the CPU: `vmap` runs its threads, and global memory is plain arrays."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxq.formats import minifloat
from jaxq.formats.typing import AnyArray, PyTree
from jaxq.gpu.mosaic.ptx import I32
from jaxq.gpu.mosaic.simt.cta import Cta, Runs, Slots

_THREADS = "jaxq_threads"


class InterpretedCta(Cta):
    def __init__(self, threads: int) -> None:
        self.threads, self.thread, self._is_active = threads, lax.axis_index(_THREADS), jnp.bool_(True)
        self.writes: dict[int, list[tuple[jax.Array, jax.Array]]] = {}  # By the output's `id`: indices and bits.

    def count(self, fragment: jax.Array) -> int:
        return fragment.size

    def register(self, fragment: jax.Array, index: int) -> jax.Array:
        return fragment[index]

    def divide(self, x: jax.Array, y: jax.Array) -> jax.Array:
        return x / y

    def logistic(self, x: jax.Array) -> jax.Array:
        return lax.logistic(x)

    def whole(self, x: jax.Array, *, upwards: bool) -> jax.Array:
        return jnp.ceil(x) if upwards else jnp.floor(x)

    def narrow_pairs(self, low: jax.Array, high: jax.Array, dtype: np.dtype) -> jax.Array:
        pairs = jnp.stack([low, high], 1)
        return _words(_unsigned(pairs.astype(dtype) if dtype.itemsize > 1 else minifloat.narrow(pairs, dtype)))

    def widen_pairs(self, pairs: jax.Array, dtype: np.dtype) -> list[jax.Array]:
        return list(minifloat.widen(lax.bitcast_convert_type(_elements(pairs, 2, dtype), dtype)).T)

    def of_all_threads(self, fragment: jax.Array) -> jax.Array:
        return lax.all_gather(fragment, _THREADS)

    def shuffle_xor(self, fragment: jax.Array, distance: int) -> jax.Array:
        return self.of_all_threads(fragment)[self.thread ^ distance]

    def exchange(self, fragment: jax.Array, size: int, written: Slots, read: Slots) -> jax.Array:
        to, source = (first + np.asarray(offsets, I32) for first, offsets in (written, read))
        memory = jnp.zeros(size, fragment.dtype).at[lax.all_gather(to, _THREADS)]
        return memory.set(lax.all_gather(fragment, _THREADS))[source]

    def load(self, runs: Runs) -> jax.Array:
        values = _unsigned(jnp.ravel(runs.ref)).at[self._indices(runs)].get(mode="fill", fill_value=0)  # type: ignore[arg-type]
        return _words(values.reshape(len(runs.offsets) * runs.words, -1))

    def prefetch(self, runs: Runs) -> None:
        """There is no cache."""

    def store(self, runs: Runs, words: jax.Array, *, evicts_first: bool = False) -> None:
        values = _elements(words, runs.length // runs.words, runs.ref.dtype)
        self.writes.setdefault(id(runs.ref), []).append((self._indices(runs).ravel(), values.ravel()))

    def when(self, condition: jax.Array, body: Callable[[], None]) -> None:
        before, self._is_active = self._is_active, self._is_active & condition
        body()
        self._is_active = before

    def _repeated(self, scalar: jax.Array, count: int) -> jax.Array:
        return lax.broadcast(scalar, [count])

    def _gathered(self, sources: Sequence[jax.Array], indices: Sequence[int]) -> jax.Array:
        return jnp.take(jnp.hstack(sources), np.asarray(indices, I32), mode="clip")

    def _indices(self, runs: Runs) -> jax.Array:
        """[runs, length], in the flat array; past its end for those that are left out."""
        down, across = np.asarray(runs.offsets, I32).T
        is_kept = self._is_active
        for offsets, limit in ((down, runs.height), (across, runs.width)):
            is_kept &= True if limit is None else offsets < limit
        first = jnp.where(is_kept, (runs.row + down) * runs.ref.shape[-1] + runs.column + across, runs.ref.size)
        return first[:, None] + np.arange(runs.length, dtype=I32)[None]


def interpret(
    kernel: Callable[..., None], inputs: PyTree, outputs: Sequence[AnyArray], programs: int, threads: int
) -> list[jax.Array]:
    """An output that is an array starts with its values."""
    refs = [jax.ShapeDtypeStruct(each.shape, each.dtype) for each in outputs]

    def run_thread(program: jax.Array) -> list[list[tuple[jax.Array, jax.Array]]]:
        kernel(cta := InterpretedCta(threads), program, inputs, refs)
        return [cta.writes.get(id(ref), []) for ref in refs]

    run_cta = jax.vmap(run_thread, None, axis_name=_THREADS, axis_size=threads)
    results = []
    for output, writes in zip(outputs, jax.vmap(run_cta)(jnp.arange(programs, dtype=I32)), strict=True):
        memory = _unsigned(output if isinstance(output, jax.Array) else jnp.zeros(output.shape, output.dtype)).ravel()
        for indices, values in writes:
            memory = memory.at[indices].set(values, mode="drop")
        results.append(lax.bitcast_convert_type(memory, output.dtype).reshape(output.shape))
    return results


def _unsigned(x: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(x, f"uint{8 * x.dtype.itemsize}")


def _words(elements: jax.Array) -> jax.Array:
    """Of unsigned [words, elements in each]."""
    shifts = 8 * elements.dtype.itemsize * np.arange(elements.shape[1], dtype=I32)
    return (elements.astype(I32) << shifts[None]).sum(1, I32)


def _elements(words: jax.Array, count: int, dtype: np.dtype) -> jax.Array:
    shifts = 8 * dtype.itemsize * np.arange(count, dtype=I32)
    return (words[:, None] >> shifts[None]).astype(f"uint{8 * dtype.itemsize}")
