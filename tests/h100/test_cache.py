"""A decoding loop over a cache, compiled for an H100."""

import re

import jax
import numpy as np
import pytest

import jaxq
from tests.h100.compiler import compile_for_h100
from tests.oracle import BF16

pytest.importorskip("jax_plugins.xla_cuda13")


def test_a_loop_writes_its_cache_in_place_and_loads_nothing_as_constant():
    def step(cache, x):
        cache = cache.append(x[:, :, :2], x[:, :, 2:4])
        return cache, jaxq.cached_attention(x, cache, local_window_size=999, sinks=x[0, 0, :, 0])

    cache = jax.eval_shape(lambda: jaxq.KVCache.empty(3, 5000, 2, 256).centred_on(np.zeros((3, 1, 2, 256), BF16)))
    compiled = compile_for_h100(
        lambda *args: jax.lax.scan(step, *args), cache, jax.ShapeDtypeStruct((9, 3, 2, 10, 256), BF16)
    )
    assert not re.search(
        r"\[3,2,5000,\d+\]\S* (copy|fusion)\(", compiled.hlo.partition("ENTRY")[0]
    )  # Nothing is donated.
    assert len(compiled.ptx) == 3
    assert not any(compiled.spilled_bytes.values()), compiled.spilled_bytes
    assert all("griddepcontrol.wait" in ptx and "ld.global.nc" not in ptx for ptx in compiled.ptx.values())
