"""The decoder's logits are transformers'."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxq
from jaxq.checkpoint.conversion import with_stacks_joined
from tests import oracle
from tests.models.families import FAMILIES, logits_of, saved, some_tokens, transformers
from tests.oracle import F32
from tests.support import on_a_gpu_but

pytestmark = pytest.mark.unoptimized
TOKENS = some_tokens(2, 40)
_QUICK = "llama", "gpt_oss"
every_family = pytest.mark.parametrize(
    "family", [pytest.param(each, marks=() if each in _QUICK else pytest.mark.slow) for each in FAMILIES]
)


@pytest.fixture(autouse=True)
def _in_f32():
    with jax.default_matmul_precision("highest"):
        yield


def assert_close(got, want, tolerance):
    np.testing.assert_allclose(got, want, atol=tolerance * np.abs(want).max(), rtol=0)


def through_the_cache(model, format=None):
    """A prompt, one more token, and a few."""
    caches, parts, extend = model.empty_caches(2, 64, format), [], jax.jit(jaxq.models.Decoder.extend, donate_argnums=1)
    for tokens in np.split(TOKENS, [38, 39], 1):
        logits, caches = extend(model, caches, tokens)
        parts.append(logits)
    return np.concatenate(parts, 1)


def decoded(tensors, original, folder):
    """transformers' model of the packed weights' values."""
    wide = {
        name: oracle.decode(each).astype(F32) if isinstance(each, jaxq.QArray) else each
        for name, each in tensors.items()
    }
    jaxq.save(with_stacks_joined(wide, tensors.notes.stacks), folder, config=jaxq.load(original).config)
    return transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")


@every_family
def test_wide_logits(family, tmp_path):
    want, model = logits_of(saved(tmp_path, family), TOKENS), jaxq.models.load(tmp_path)
    assert_close(model(TOKENS), want, 1e-4)
    assert_close(through_the_cache(model), want, 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "format"),
    list(zip(FAMILIES, ["nvfp4", "fp8", "fp8_128x128", "int4_1x32", "nvfp4", "mxfp4"], strict=True)),
)
def test_packed_logits(family, format, tmp_path):
    saved(wide := tmp_path / "wide", family)
    original = jaxq.load(wide)
    jaxq.save(tensors := jaxq.quantize_weights(original, format), tmp_path / "packed", config=original.config)
    want, model = logits_of(decoded(tensors, wide, tmp_path / "decoded"), TOKENS), jaxq.models.load(tmp_path / "packed")
    assert model.nbytes < 0.5 * jaxq.models.load(wide).nbytes
    assert_close(got := model(TOKENS), want, 1e-3)
    assert_close(through_the_cache(model), want, 1e-3)
    assert_close(
        jaxq.models.load(wide, format=format)(TOKENS), np.asarray(got), 1e-5
    )  # Files hold NVFP4's scale inverted.


@pytest.mark.slow
@pytest.mark.parametrize("format", on_a_gpu_but([None, "fp8"], "fp8"))
def test_bf16_and_a_packed_cache(format, tmp_path):
    """Heads are wide enough for the kernels."""
    want, model = logits_of(saved(tmp_path, "qwen2", head_dim=64), TOKENS), jaxq.models.load(tmp_path, dtype="bfloat16")
    assert np.linalg.norm(through_the_cache(model, format) - want) < (0.15 if format else 0.05) * np.linalg.norm(want)


@pytest.mark.slow
def test_adapters_have_gradients(tmp_path):
    peer, name = saved(tmp_path, "llama"), "model.layers.0.mlp.down_proj"
    model = jaxq.models.load(tmp_path)

    def loss(delta):
        adapted = model.with_adapters({name: jax.tree_util.Partial(lambda w, x: x @ w.T, delta)})
        return adapted.with_adapters({name: lambda _: jnp.zeros(())})(TOKENS).var()  # The first one stays.

    peer(pytest.importorskip("torch").tensor(TOKENS)).logits.var(correction=0).backward()
    assert_close(jax.jit(jax.grad(loss))(jnp.zeros((64, 128))), peer.get_submodule(name).weight.grad.numpy(), 1e-2)
    with pytest.raises(ValueError, match="no module 'q_proj'"):
        model.with_adapters({"q_proj": jnp.sin})
    with pytest.raises(ValueError, match="no module 'q_proj'"):
        model.with_modules({"q_proj": model.modules()[name]})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "gemma"}, "model_type is 'gemma'"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "RoPE scaling is 'dynamic'"),
        ({"rope_scaling": {"rope_type": "yarn"}}, "has no 'factor'"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor is 0.5"),
        ({"hidden_act": "gelu"}, "hidden_act is 'gelu'"),
        ({"layer_types": ["chunked_attention"] * 2}, "chunked_attention"),
        ({"num_hidden_layers": 1, "layer_types": None}, r"has 'model\.layers\.1\."),
        ({"model_type": "qwen3", "head_dim": 16}, r"lacks '.*q_norm"),
        ({"num_key_value_heads": 1}, "gives it 1 heads of 16"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(change, message, tmp_path):
    saved(tmp_path, "qwen2")
    (path := tmp_path / "config.json").write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(jaxq.CheckpointError, match=message):
        jaxq.models.load(tmp_path)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"act_format": "fp8"}, "has none"), ({"skip": ["mlp"]}, "pass format"), ({"attention_format": "fp6"}, "fp6")],
)
def test_an_option_that_would_do_nothing_is_refused(options, message, tmp_path):
    saved(tmp_path, "llama")
    with pytest.raises(ValueError, match=message):
        jaxq.models.load(tmp_path, **options)
