"""Checkpoints go straight onto shardings."""

import jax
import numpy as np
import pytest

import jaxq
from tests.checkpoint import files
from tests.ops.experts.test_moe import matrices
from tests.support import assert_same_bits, assert_same_parts, normal

pytestmark = pytest.mark.unoptimized


@pytest.mark.parametrize("name", ["fp8", "fp8_row", "fp8_128x128", "nvfp4"])
def test_each_tensor_takes_the_first_sharding_that_matches(name, mesh, tmp_path):
    w, others = normal((256, 512)), {"a.bias": normal(256), "stack": normal((4, 2, 3, 2)), "step": normal(())}
    jaxq.save({"a.weight": jaxq.quantize(w, name), **others}, tmp_path)
    specs = {"*.weight": jax.P("data", "model"), "a.*": jax.P("data"), "stack": jax.P("model", "data"), "*": jax.P()}
    loaded = jaxq.load(tmp_path, shardings={glob: jax.NamedSharding(mesh, spec) for glob, spec in specs.items()})
    q, want = loaded["a.weight"], jaxq.load(tmp_path)["a.weight"]
    assert_same_parts(q, want)
    assert q.codes.addressable_shards[0].data.size == want.codes.size // 8
    for (key, value), shape in zip(others.items(), [(128,), (1, 1, 3, 2), ()], strict=True):
        assert_same_bits(loaded[key], value)
        assert [each.data.shape for each in loaded[key].addressable_shards] == [shape] * 8


@pytest.mark.parametrize(
    ("glob", "spec", "message"),
    [
        ("weight", (), "matches no tensor"),
        ("*", ("data",), r"a\.weight's axis 0.*counts are 1, 3$"),
        ("*", (None, None, "data"), "too few axes"),
    ],
)
def test_bad_shardings_are_refused_before_reading(glob, spec, message, mesh, tmp_path):
    jaxq.save({"a.weight": jaxq.quantize(normal((384, 128)), "fp8_128x128")}, tmp_path)
    with pytest.raises(ValueError, match=message):
        jaxq.load(tmp_path, shardings={glob: jax.NamedSharding(mesh, jax.P(*spec))})


def numbered(folder):
    tensors = {
        f"mlp.{module}.{name}.weight": jaxq.quantize(w[e], "nvfp4", scale=(1 + e) / 512)
        for name, w in zip(("w1", "w3", "w2"), matrices(3, None), strict=True)
        for e, module in enumerate(("experts.0", "experts.1", "shared_experts"))
    }
    jaxq.save(tensors, folder)


def interleaved(folder):
    random, tensors = np.random.default_rng(0), {}
    for name, rows, blocks in (("gate_up_proj", 256, 2), ("down_proj", 64, 4)):
        tensors[f"mlp.experts.{name}_blocks"] = random.integers(0, 256, (2, rows, blocks, 16), np.uint8)
        tensors[f"mlp.experts.{name}_scales"] = random.integers(120, 130, (2, rows, blocks), np.uint8)
        tensors[f"mlp.experts.{name}_bias"] = normal((2, rows))
    files.write_folder(folder, tensors, {"quant_method": "mxfp4"})


@pytest.mark.parametrize("write", [numbered, interleaved])
def test_expert_layers(write, mesh, tmp_path):
    write(tmp_path)
    checkpoint = jaxq.load(tmp_path)
    split = jaxq.load_experts(checkpoint, "mlp.experts", sharding=jax.NamedSharding(mesh, jax.P("data", "model")))
    jax.tree.map(assert_same_bits, split, jaxq.load_experts(checkpoint, "mlp.experts"))
    assert split.gate_up.codes.sharding.spec == jax.P("data", None, "model", None)
    assert split.down.codes.sharding.spec == jax.P("data", None, "model")
