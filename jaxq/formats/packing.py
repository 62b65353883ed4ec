"""How codes that are narrower than a byte are stored: along the last axis, from each byte's low bits up."""

import jax
import jax.numpy as jnp


def pack(codes: jax.Array, bits: int = 4) -> jax.Array:
    """int32 codes of 4, 6 or 8 bits to uint8. Only the low byte of each counts."""
    if bits == 8:
        return codes.astype(jnp.uint8)
    if bits == 4:
        even, odd = _dealt(codes, 2)
        return (even + odd * 16).astype(jnp.uint8)
    a, b, c, d = _dealt(codes & 63, 4)
    return _interleaved([a | b << 6, b >> 2 | c << 4, c >> 4 | d << 2]).astype(jnp.uint8)


def unpack(packed: jax.Array, bits: int = 4) -> jax.Array:
    wide = packed.astype(jnp.int32)
    if bits == 8:
        return wide
    if bits == 4:
        return _interleaved([wide & 15, wide >> 4])
    low, middle, high = _dealt(wide, 3)
    return _interleaved([low, low >> 6 | middle << 2, middle >> 4 | high << 4, high >> 2]) & 63


def _dealt(x: jax.Array, count: int) -> tuple[jax.Array, ...]:
    return jnp.unstack(x.reshape(*x.shape[:-1], x.shape[-1] // count, count), axis=-1)


def _interleaved(parts: list[jax.Array]) -> jax.Array:
    return jnp.stack(parts, axis=-1).reshape(*parts[0].shape[:-1], len(parts) * parts[0].shape[-1])
