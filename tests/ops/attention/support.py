"""Runs attention and its gradient beside the oracle."""

import functools

import jax
import numpy as np

import jaxq
from tests.ops.attention import oracle
from tests.oracle import BF16, F32
from tests.support import normal

NAMES = "out", "dq", "dk", "dv", "d_sinks"
# Rounding to bf16 costs 0.002. Whatever the keys have in common multiplies that in dq, where it should cancel.
TOLERANCES = {"out": 0.004, "dq": 0.025, "dk": 0.008, "dv": 0.004, "d_sinks": 0.02}
# Queries, keys, heads, KV heads and width, for two sequences; and the options.
CASES = {
    "full": ((256, 384, 2, 2, 128), {}),
    "causal": ((700, 700, 4, 2, 128), {"is_causal": True}),
    "everything": (
        (150, 203, 4, 2, 64),
        {
            "is_causal": True,
            "local_window_size": (140, 0),
            "query_seq_lengths": np.int32([150, 77]),
            "key_value_seq_lengths": np.int32([203, 66]),
            "query_offsets": np.int32([53, -11]),
            "sinks": F32([-1, 0, 2, 5]),
            "scale": 0.2,
        },
    ),
    "window": ((515, 601, 3, 1, 256), {"local_window_size": (130, 7), "sinks": F32([0, 1, 3])}),
    "no keys": ((300, 40, 2, 1, 80), {"local_window_size": 9, "key_value_seq_lengths": np.int32([0, 33])}),
    "one query": ((1, 1000, 8, 2, 128), {"is_causal": True, "query_offsets": np.int32([999, 127])}),
    "many tiles": ((1100, 1100, 18, 6, 64), {"is_causal": True}),
}


def inputs(queries, keys, heads, kv_heads, width, dtype=BF16):
    """q, k, v and a cotangent. The keys and values are off centre, as a model's are."""
    q, cotangent = (normal((2, queries, heads, width), dtype, seed) for seed in (0, 1))
    k, v = (normal((2, keys, kv_heads, width), F32, seed) + normal(width, F32, seed + 2) for seed in (2, 3))
    return q, k.astype(dtype), v.astype(dtype), cotangent


def both_passes(q, k, v, cotangent, sinks=None, **options):
    out, pull_back = jax.vjp(lambda q, k, v, sinks: jaxq.attention(q, k, v, sinks=sinks, **options), q, k, v, sinks)
    return out, *pull_back(cotangent)


def error(got, want):
    """The root mean square, relative to that of `want`."""
    got, want = (np.asarray(each).astype(np.float64) for each in (got, want))
    return float(np.linalg.norm(got - want) / np.linalg.norm(want))


def errors(case, format, backend, dtype=BF16):
    """Of the output and each gradient."""
    sizes, options = CASES[case] if isinstance(case, str) else case
    arrays = inputs(*sizes, dtype)
    got = jax.jit(functools.partial(both_passes, format=format, backend=backend, **options))(*arrays)
    want = oracle.attention(*arrays, format=format, **options)
    return {name: error(*pair) for name, *pair in zip(NAMES, got, want, strict=True) if pair[0] is not None}


def assert_kernels_agree(found, format):
    """FP8's backward pass holds q and k in bf16, so some probabilities round to their other neighbour."""
    tolerances = TOLERANCES | ({"dv": 0.03} if format == "fp8" else {})
    assert all(found[name] < tolerances[name] for name in found), found
