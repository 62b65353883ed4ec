"""`attention`."""

import functools
import numbers

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxq.formats.dtypes import F32
from jaxq.formats.format import FORMATS, Format
from jaxq.ops.attention.gradient import Inputs, Settings, attend
from jaxq.ops.attention.mask import Mask
from jaxq.ops.attention.rounding import ROUNDINGS, Rounding
from jaxq.runtime import arguments
from jaxq.runtime.dispatch import target_for
from jaxq.runtime.gradients import varying_alike

_FARTHEST = 2**29  # Of offsets and windows, whose sums must fit int32.

Window = tuple[int | None, int | None]


def attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    *,
    format: str | Format | None = "fp8",
    is_causal: bool = False,
    scale: float | None = None,
    local_window_size: int | tuple[int, int] | None = None,
    query_seq_lengths: ArrayLike | None = None,
    key_value_seq_lengths: ArrayLike | None = None,
    query_offsets: ArrayLike | None = None,
    sinks: ArrayLike | None = None,
    backend: str | None = None,
) -> jax.Array:
    """Computes attention with both of its products in a narrow format, in place of `jax.nn.dot_product_attention`.

    For each head it is `softmax(scale * q @ k.T) @ v`. A query with nothing to attend to gives zeros. The gradient
    takes rounding as the identity.

    Args:
        q: `[batch, queries, heads, width]` in bf16, f16 or f32. The batch axis may be left out of q, k and v.
        k: `[batch, keys, kv_heads, width]`, of the same type. Each KV head serves `heads / kv_heads` neighbouring heads
            of q.
        v: Like k.
        format: "fp8" multiplies on the FP8 tensor cores. "nvfp4", "mxfp4" and "mxfp8" round q, k, v and the
            probabilities, and multiply in bf16, to train for those formats. None rounds nothing.
        is_causal: Whether a query sees no key after its own position.
        scale: A positive Python number; by default `width ** -0.5`.
        local_window_size: How many keys a query sees before and after its own position, or one number for both.
        query_seq_lengths: Integers `[batch]`. Later queries give zeros, whatever they hold.
        key_value_seq_lengths: Integers `[batch]`. Later keys and values are ignored, whatever they hold.
        query_offsets: Integers `[batch]`: the position of each sequence's first query among its keys; by default 0. It
            is the cache's length for a prompt that continues one, and negative for queries padded on the left.
        sinks: `[heads]`: for each head, one more score in every softmax, which has no value. gpt-oss has them.
        backend: "mosaic" or "xla"; by default the fastest.

    Returns:
        An array of q's shape and type.

    Example:
        ```python
        q, k, v = jax.random.normal(jax.random.key(0), (3, 1, 16, 2, 64), jnp.bfloat16)
        out = jaxq.attention(q, k, v, is_causal=True)  # [1, 16, 2, 64]
        ```
    """
    q, k, v = _operands(q, k, v)
    (queries, heads, width), keys, batch = q.shape[-3:], k.shape[-3], len(q) if q.ndim == 4 else 1
    if sinks is not None:
        sinks = arguments.shaped("sinks", arguments.array("sinks", sinks), (heads,), "one for each head of q")
        sinks = sinks.astype(F32)
    settings = Settings(
        target_for("attention", backend, q, k, v),
        _rounding(format),
        max(width, 1) ** -0.5 if scale is None else arguments.positive("scale", scale),
    )
    return _attention(
        settings,
        _window(local_window_size, is_causal),
        (q, k, v, sinks),
        arguments.for_each_sequence("query_seq_lengths", query_seq_lengths, batch, 0, queries),
        arguments.for_each_sequence("key_value_seq_lengths", key_value_seq_lengths, batch, 0, keys),
        arguments.for_each_sequence("query_offsets", query_offsets, batch, -_FARTHEST, _FARTHEST),
    )


@functools.partial(jax.jit, static_argnums=(0, 1))
def _attention(
    settings: Settings,
    window: Window,
    inputs: Inputs,
    queries: jax.Array | None,
    keys: jax.Array | None,
    offsets: jax.Array | None,
) -> jax.Array:
    (q, k, v), shape = (each if each.ndim == 4 else each[None] for each in inputs[:3]), inputs[0].shape
    if not q.size or not k.size:
        return jnp.zeros_like(inputs[0])

    def within(given: jax.Array | None, least: int, most: int, default: int) -> jax.Array:
        return jnp.full(len(q), default, np.int32) if given is None else given.astype(np.int32).clip(least, most)

    mask = Mask(
        within(queries, 0, q.shape[1], q.shape[1]),
        within(keys, 0, k.shape[1], k.shape[1]),
        within(offsets, -_FARTHEST, _FARTHEST, 0),
        *window,
    )
    inputs = _cleared(q, queries), _cleared(k, keys), _cleared(v, keys), inputs[3]
    return _cleared(attend(settings, *varying_alike((inputs, mask))), queries).reshape(shape)


def _cleared(x: jax.Array, lengths: jax.Array | None) -> jax.Array:
    """Padding must reach no scale and no sum. Clearing the output does the same for its cotangent."""
    places = jnp.arange(x.shape[1], dtype=np.int32)[None]
    lengths = None if lengths is None else lengths.astype(np.int32)
    return x if lengths is None else jnp.where((places < lengths[:, None])[..., None, None], x, 0)


def _operands(q: ArrayLike, k: ArrayLike, v: ArrayLike) -> tuple[jax.Array, jax.Array, jax.Array]:
    q, k, v = arguments.array("q", q), arguments.array("k", k), arguments.array("v", v)
    if not q.dtype == k.dtype == v.dtype:
        raise TypeError(f"q is {q.dtype}, k {k.dtype} and v {v.dtype}, but they must have one type; convert them first")
    if q.ndim not in (3, 4) or k.ndim != q.ndim or (q.shape[:-3], q.shape[-1]) != (k.shape[:-3], k.shape[-1]):
        raise ValueError(
            f"q has shape {q.shape} and k {k.shape}, but they must be [batch, tokens, heads, width], "
            "with the same batch and width"
        )
    if not k.shape[-2] or q.shape[-2] % k.shape[-2]:
        raise ValueError(
            f"q has {q.shape[-2]} heads, which is no multiple of k's {k.shape[-2]}; "
            "check that the axes are [batch, tokens, heads, width]"
        )
    return q, k, arguments.shaped("v", v, k.shape, "that of k")


def _rounding(format: str | Format | None) -> Rounding | None:
    if format is None:
        return None
    for name, rounding in ROUNDINGS.items():
        if format in (name, FORMATS[name]):
            return rounding
    raise ValueError(f"format is {format!r}, but attention takes None or one of: {', '.join(ROUNDINGS)}")


def _window(size: int | tuple[int, int] | None, is_causal: bool) -> Window:
    if not isinstance(is_causal, bool | np.bool_):
        raise TypeError(f"is_causal is {is_causal!r}; pass True or False, and make it static under jit")
    if size is None:
        return None, 0 if is_causal else None
    before, after = (min(each, _FARTHEST) for each in window_sides(size))
    return before, 0 if is_causal else after


def window_sides(size: int | tuple[int, int]) -> tuple[int, int]:
    sides = size if isinstance(size, tuple | list) else (size, size)
    if len(sides) != 2 or not all(isinstance(each, numbers.Integral) and each >= 0 for each in sides):
        raise ValueError(
            f"local_window_size is {size!r}, but must be a Python integer of 0 or more, or two: (before, after)"
        )
    return int(sides[0]), int(sides[1])
