"""Attention and its gradient in NumPy, on whole matrices of float64."""

import numpy as np

from tests import oracle
from tests.oracle import E4M3, F32

TILE = 128


def attention(q, k, v, cotangent, *, format, scale=None, sinks=None, **mask):
    """The output, and the gradients of q, k, v and the sinks."""
    q, k, v, cotangent = (np.asarray(each).astype(np.float64) for each in (q, k, v, cotangent))
    out, dq, dk, dv, d_sinks = *map(np.zeros_like, (q, q, k, v)), np.zeros(q.shape[2])
    scale = scale or q.shape[-1] ** -0.5
    for batch, head in np.ndindex(len(q), q.shape[2]):
        sees = _mask(batch, q.shape[1], k.shape[1], **mask)
        own = np.s_[batch, : sees.shape[0], head]
        shared = np.s_[batch, : sees.shape[1], head // (q.shape[2] // k.shape[2])]
        if sees.size:
            sink = -np.inf if sinks is None else float(sinks[head])
            results = _head(q[own], k[shared], v[shared], cotangent[own], sees, sink, format, scale)
            out[own], dq[own] = results[:2]
            dk[shared] += results[2]
            dv[shared] += results[3]
            d_sinks[head] += results[4]
    return out, dq, dk, dv, d_sinks


def _mask(
    batch,
    queries,
    keys,
    is_causal=False,
    local_window_size=(np.inf, np.inf),
    query_seq_lengths=None,
    key_value_seq_lengths=None,
    query_offsets=None,
):
    queries = queries if query_seq_lengths is None else query_seq_lengths[batch]
    keys = keys if key_value_seq_lengths is None else key_value_seq_lengths[batch]
    ahead = np.arange(keys) - np.arange(queries)[:, None] - (0 if query_offsets is None else query_offsets[batch])
    before, after = np.broadcast_to(local_window_size, 2)
    return (-before <= ahead) & (ahead <= (0 if is_causal else after))


def _head(q, k, v, cotangent, sees, sink, format, scale):
    centre = _centre(k) if format == "fp8" else np.zeros(k.shape[1])
    sink = sink - scale * q @ centre[:, None]
    q, v = _rounded(q, format), _rounded(v, format, is_v=True)
    k = _keys_in_fp8(k - centre) if format == "fp8" else _rounded(k, format)
    scores = np.where(sees, scale * q @ k.T, -np.inf)
    shift = np.log(2) * np.ceil(np.where(sees.any(1), scores.max(1), 0) / np.log(2))[:, None]
    with np.errstate(over="ignore"):
        powers, sunk = np.exp(scores - shift), np.exp(sink - shift).clip(max=1e300)
    total = np.where(sees.any(1)[:, None], powers.sum(1, keepdims=True) + sunk, np.inf)
    p, rounded = powers / total, _rounded_powers(powers, format) / total
    dp = cotangent @ v.T
    delta = (p * dp).sum(1, keepdims=True)
    d_scores = p * (dp - delta) * scale
    whole = (rounded.sum(1, keepdims=True) + sunk / total).clip(1e-300) if format == "fp8" else 1
    return (
        rounded @ v / whole,
        d_scores @ (k + centre),
        d_scores.T @ q,
        rounded.T @ cotangent,
        -(sunk / total * delta).sum(),
    )


def _sample(k):
    return k[np.arange(128) * len(k) // 128]


def _centre(k):
    sizes = np.abs(_sample(k)).max(1)
    return np.average(_sample(k), 0, 1 / sizes.clip(np.sort(sizes)[32]))


def _keys_in_fp8(k):
    usual = 1 / np.mean(1 / np.abs(_sample(k)).max(1))
    scales = (np.abs(k).max(1, keepdims=True) / 448).clip(2.0 ** np.ceil(np.log2(8 * usual / 448)))
    return (k / scales).astype(E4M3).astype(np.float64) * scales


def _rounded(x, format, is_v=False):
    def of_tile(tile):
        name = "fp8_row" if format == "fp8" and not is_v else format
        scale = 2.0 ** np.ceil(np.log2(np.abs(tile).max() / 2688)) if format == "nvfp4" else None
        return _exact(tile.T, name, scale).T if is_v else _exact(tile, name, scale)

    return np.concatenate([of_tile(x[top : top + TILE]) for top in range(0, len(x), TILE)]) if format else x


def _rounded_powers(powers, format):
    if format != "fp8":
        return _exact(powers, format, 2.0**-11 if format == "nvfp4" else None) if format else powers
    largest = np.maximum.reduceat(powers, range(0, powers.shape[1], TILE), 1).repeat(TILE, 1)[:, : powers.shape[1]]
    unit = 2.0 ** (np.ceil(np.log2(largest.clip(2.0**-100))) - 8)
    return (powers / unit).astype(E4M3).astype(np.float64) * unit


def _exact(x, name, scale):
    even = np.pad(x, [(0, 0), (0, x.shape[1] % 2)]).astype(F32)
    return oracle.quantize(even, name, scale=scale).exact[:, : x.shape[1]].astype(np.float64)
