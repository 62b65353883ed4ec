"""What users stored with a release still opens. Each folder here holds what that release's `store.py` wrote."""

import importlib
import pathlib
import pickle

import jax
import numpy as np
import pytest

import jaxq
from tests.support import assert_same_bits, run_python

FIRST, SECOND = (pathlib.Path(__file__).with_name(name) for name in ("bf41fc1", "0.2.0"))
each_release = pytest.mark.parametrize("folder", [FIRST, SECOND], ids=lambda folder: folder.name)


def assert_same_functions(functions):
    assert {key: getattr(importlib.import_module(key[0]), key[1]) for key in functions} == functions


@pytest.mark.unoptimized
@each_release
def test_jax_objects(folder):
    stored = pickle.loads((folder / "jax.pickle").read_bytes())
    (q, values), (rotated, rows), (experts, y) = (stored[name] for name in ("qarray", "rotated", "experts"))
    assert q.format == jaxq.get_format("nvfp4")
    assert_same_bits(jaxq.dequantize(q), values)
    np.testing.assert_allclose(jaxq.dequantize_rotated(rotated).astype("float32"), rows.astype("float32"), 2**-7)
    np.testing.assert_allclose(jaxq.moe(stored["x"], experts, *stored["routing"]), y, atol=1e-3)
    kinds = jaxq.MarkovCache, jaxq.Explanation, jaxq.Codebook, jaxq.Rotation, jaxq.training.Recipe, jaxq.training.Saved
    assert tuple(map(type, stored["others"])) == kinds
    assert_same_functions(stored["functions"])


@pytest.mark.unoptimized
@jax.default_matmul_precision("highest")
def test_packed_params_a_cache_and_a_decoder():
    stored = pickle.loads((SECOND / "inference.pickle").read_bytes())
    (params, x, y), (cache, q, out), (decoder, tokens, logits) = (
        stored[name] for name in ("params", "cache", "decoder")
    )
    np.testing.assert_allclose(
        jaxq.autocast(lambda w, x: jax.nn.gelu(x @ w["up"]) @ w["down"])(params, x), y, atol=1e-4
    )
    np.testing.assert_allclose(jaxq.cached_attention(q, cache).astype("float32"), out.astype("float32"), atol=2**-5)
    np.testing.assert_allclose(decoder.extend(decoder.empty_caches(1, 4), tokens)[0], logits, atol=1e-3)
    assert_same_functions(stored["functions"])


@pytest.mark.unoptimized
@each_release
def test_a_flax_model(folder):
    pytest.importorskip("flax")
    model, x, y = pickle.loads((folder / "nnx.pickle").read_bytes())["model"]
    np.testing.assert_allclose(model(x), y, atol=1e-4)


@pytest.mark.unoptimized
@jax.numpy_dtype_promotion("standard")
@jax.numpy_rank_promotion("allow")
@each_release
def test_the_states_of_flax_models_with_attention(folder):
    """The first release left it wide."""
    nnx, attention = pytest.importorskip("flax.nnx"), pytest.importorskip("tests.releases.store").attention
    x, y, packed, trained = pickle.loads((folder / "attention.pickle").read_bytes())
    nnx.update(model := jaxq.nnx.quantize_model(attention(), "fp8"), packed)
    np.testing.assert_allclose(nnx.jit(lambda model: model(x))(model), y, atol=5e-3)  # A GPU multiplies in TF32.
    as_before = jaxq.nnx.quantize_model(attention(), "fp8", skip=["query", "key", "value", "out"] * (folder == FIRST))
    for each in (model, as_before):
        assert jax.tree.structure(nnx.to_pure_dict(nnx.state(each))) == jax.tree.structure(packed)
    nnx.update(model := jaxq.nnx.train_model(attention(), "fp8_delayed"), trained)
    assert_same_bits(model.layers[1].scaling[...], trained["layers"][1]["scaling"])
    assert_same_bits(model.layers[0].out.kernel[...], trained["layers"][0]["out"]["kernel"])


@pytest.mark.unoptimized
@each_release
def test_torch_models(folder):
    torch = pytest.importorskip("torch")
    stored = torch.load(folder / "torch.pt", weights_only=False)
    for model, inputs, y in (stored["model"], stored["experts"]):
        model.load_state_dict(model.state_dict())  # It runs the hooks, which are pickled by name.
        torch.testing.assert_close(model(*inputs), y)
    q, values = stored["qtensor"]
    assert torch.equal(importlib.import_module("torch_bridge").dequantize(q), values)
    assert_same_functions(stored["functions"])


@each_release
def test_allowing_a_class_allows_its_older_pickles(folder):
    torch = pytest.importorskip("torch")
    torch_bridge = importlib.import_module("torch_bridge")
    with torch.serialization.safe_globals([jaxq.RotatedArray]):
        rows = torch.load(folder / "rotated.pt", weights_only=True)
    assert (torch_bridge.dequantize_rotated(rows).diagonal() > 0.8).all()


def test_a_process_that_has_not_imported_jaxq_finds_a_moved_module():
    assert run_python("import pickle; print(pickle.loads(b'cjaxq.reference.variants\\nExpertVariant\\n.'))") == str(
        jaxq.ExpertVariant
    )


@pytest.mark.parametrize("name", ["jaxq", "jaxq.training", "jaxq.nnx", "torch_bridge", "torch_bridge.compat.dspark"])
def test_new_pickles_name_public_modules(name):
    module = pytest.importorskip(name, exc_type=ImportError)
    classes = [each for each in map(vars(module).get, module.__all__) if isinstance(each, type)]
    assert {each.__module__ for each in classes} == {name}
