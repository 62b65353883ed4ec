"""The product of two codebook-coded operands on the int8 tensor cores.

w is looked up in registers, as the dot's left operand. Many programs read each row of x, so it is looked up beforehand.
Each nibble of a byte has a dot of its own, since Triton misorders values that are interleaved on their way to one.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Ref, lax
from jax.experimental import pallas as pl

from jaxq.formats.codebook import Codebook
from jaxq.formats.dtypes import F32
from jaxq.gpu.triton import ptx
from jaxq.gpu.triton.launch import inside, launch, load, store
from jaxq.ops.matmul.triton.matmul import Tiling
from jaxq.ops.rotated.levels import look_up, select_levels
from jaxq.ops.rotated.reference import Coded, codebook_of, with_norms
from jaxq.runtime.device import Device


def codebook_linear(x: Coded, w: Coded, bias: jax.Array | None, *, out_dtype: np.dtype, device: Device) -> jax.Array:
    (x_codes, x_norms), (w_codes, w_norms), codebook = x, w, codebook_of(w[0])
    (m, length), n = x_codes.shape, len(w_codes)
    tile = Tiling(128, 128, 128, 3) if m > 64 else Tiling(max(16, pl.next_power_of_2(m)), 64, 256, 4)
    depth = tile.k // 2  # In bytes.
    decode = _selected if device.interprets else _decode_levels

    def kernel(even_ref: Ref, odd_ref: Ref, x_norms_ref: Ref, w_ref: Ref, w_norms_ref: Ref, *refs: Ref) -> None:
        bias_ref, out_ref = refs
        i, j = pl.program_id(0), pl.program_id(1)
        # Past an edge, any row will do.
        x_rows = jnp.minimum(i * tile.m + jnp.arange(tile.m, dtype=jnp.int32), m - 1)
        w_rows = jnp.minimum(j * tile.n + jnp.arange(tile.n, dtype=jnp.int32), n - 1)

        def add_step(step: jax.Array, sums: jax.Array) -> jax.Array:
            def tile_of(ref: Ref, rows: jax.Array) -> jax.Array:
                columns = step * depth + jnp.arange(depth, dtype=jnp.int32)
                mask = inside((len(rows), depth), (0, step), (len(rows), length))
                return load(ref.at[rows[:, None], columns[None, :]], mask)

            codes = tile_of(w_ref, w_rows)
            for shift, ref in ((0, even_ref), (4, odd_ref)):
                pair = decode(codes, shift, codebook), tile_of(ref, x_rows)
                sums += lax.dot_general(*pair, (((1,), (1,)), ((), ())), preferred_element_type=np.int32)
            return sums

        zeros = jnp.zeros((tile.n, tile.m), np.int32)
        sums = lax.fori_loop(np.int32(0), np.int32(pl.cdiv(length, depth)), add_step, zeros)
        shift = None if bias_ref is None else bias_ref[w_rows].astype(F32)[:, None]
        y = with_norms(sums, w_norms_ref[w_rows][:, None] * x_norms_ref[x_rows][None, :], shift, codebook, out_dtype)
        store(out_ref, y.T, inside((tile.m, tile.n), (i, j), (m, n)))

    inputs = *(_selected(x_codes, shift, codebook) for shift in (0, 4)), x_norms, w_codes, w_norms, bias
    return launch(
        kernel,
        [None if array is None else (array, pl.BlockSpec()) for array in inputs],
        [(jax.ShapeDtypeStruct((m, n), out_dtype), pl.BlockSpec((tile.m, tile.n), lambda i, j: (i, j)))],
        name="matmul_codebook",
        grid=(pl.cdiv(m, tile.m), pl.cdiv(n, tile.n)),
        device=device,
        warps=tile.warps,
        stages=tile.stages,
    )[0]


def _selected(codes: jax.Array, shift: int, codebook: Codebook) -> jax.Array:
    return select_levels((codes >> shift) & 15, codebook)


def _decode_levels(packed: jax.Array, shift: int, codebook: Codebook) -> jax.Array:
    """The int8 level of the nibble `shift` bits up in each byte."""
    code = look_up(["first", "second"], "$1", codebook) + f"prmt.b32 $0, first, second, {0x7531 if shift else 0x6420};"
    return ptx.on_registers(f"{{ .reg .b32 first, second; {code} }}", codebook.levels.dtype, packed)
