"""What `autocast` compiles to for an H100."""

import functools
import math
import re

import jax
import pytest

import jaxq
from benchmarks import llama
from tests.h100.compiler import compile_for_h100
from tests.oracle import BF16

pytest.importorskip("jax_plugins.xla_cuda13")

STACK = {name: jax.ShapeDtypeStruct((2, *shape), BF16) for name, shape in llama.SHAPES.items()}


@pytest.mark.parametrize("tokens", [(16, 1), (1, 300)])
def test_a_scan_over_packed_layers_copies_no_weight(tokens):
    x = jax.ShapeDtypeStruct((*tokens, llama.WIDTH), BF16)
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        packed = jax.eval_shape(functools.partial(jaxq.quantize_params, llama.run, format="nvfp4"), STACK, x)
        compiled = compile_for_h100(jaxq.autocast(llama.run), packed, x)
    made = re.findall(r"= (?:u8|f8e4m3fn)\[([\d,]+)\]\S* (?!parameter|get-tuple-element|bitcast)", compiled.hlo)
    assert all(math.prod(map(int, shape.split(","))) < 4096 for shape in made), made
    assert compiled.hlo.count('custom_call_target="mosaic_gpu') == len(STACK)
    assert not any(compiled.spilled_bytes.values())
