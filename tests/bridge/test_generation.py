"""jaxq's attention and cache inside transformers' models."""

import pytest
import torch
import transformers

import torch_bridge
from tests.support import on_a_gpu_but

# Its new name, `cache`, is unknown to earlier releases.
pytestmark = [pytest.mark.unoptimized, pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")]

_SIZES = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 32, "head_dim": 16, "initializer_range": 0.3}
_LAYERS = {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1}
CONFIGS = {
    "llama": lambda: transformers.LlamaConfig(**_SIZES, **_LAYERS),
    # It has sinks, and a sliding window in every other layer.
    "gpt_oss": lambda: transformers.GptOssConfig(**_SIZES, **_LAYERS, num_local_experts=4, sliding_window=4),
    "gemma2": lambda: transformers.Gemma2Config(**_SIZES, **_LAYERS),
}
TOKENS = torch.randint(3, 64, (2, 10), generator=torch.Generator().manual_seed(0))
LEFT = torch.arange(10) >= torch.tensor([[0], [3]])


def model_of(name, implementation, device="cpu"):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(CONFIGS[name](), attn_implementation=implementation)
    return model.to(device).eval()


@torch.no_grad()
def in_steps(model, cache, mask):
    """The real tokens' logits, from a prompt and then a token at a time."""
    tokens, mask = TOKENS.to(model.device), mask.to(model.device)
    logits = [
        model(tokens[:, start:end], attention_mask=mask[:, :end], past_key_values=cache).logits
        for start, end in ((0, 7), (7, 8), (8, 9), (9, 10))
    ]
    return torch.cat(logits, 1)[mask]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llama", "gpt_oss"])
def test_a_packed_cache_gives_the_logits_of_the_models_own_attention_over_it(name, device):
    models = [model_of(name, each, device) for each in ("jaxq", "eager")]
    caches = [torch_bridge.PackedCache(each.config, capacity=8, centred=False) for each in models]
    got, want = (in_steps(model, cache, LEFT) for model, cache in zip(models, caches, strict=True))
    torch.testing.assert_close(got, want, atol=2e-3, rtol=0)
    assert [each.layers[0].packed.lengths.tolist() for each in caches] == [[10, 7], [10, 10]]
    wide = in_steps(models[1], transformers.DynamicCache(config=models[1].config), LEFT)
    assert 1e-3 < (got - wide).norm() / wide.norm() < 0.2


@pytest.mark.slow
@pytest.mark.parametrize(("name", "mask"), [("llama", TOKENS % 4 > 0), ("gpt_oss", LEFT)], ids=["gaps", "left"])
def test_attention_over_transformers_own_caches(name, mask):
    ours, theirs = model_of(name, "jaxq_wide"), model_of(name, "eager")
    want = in_steps(theirs, transformers.DynamicCache(config=theirs.config), mask)
    for cache in transformers.DynamicCache(config=ours.config), transformers.StaticCache(ours.config, 16):
        torch.testing.assert_close(in_steps(ours, cache, mask), want, atol=1e-4, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("options", on_a_gpu_but([{}, {"num_beams": 2}, {"prompt_lookup_num_tokens": 1}], {}), ids=str)
def test_generate(options):
    def reply(implementation):
        model, rows = model_of("llama", implementation), slice("prompt_lookup_num_tokens" in options, None)
        cache = torch_bridge.PackedCache(model.config, capacity=8, centred=False)
        inputs = {"input_ids": TOKENS[rows, :7], "attention_mask": LEFT[rows, :7].long()}
        return model.generate(**inputs, past_key_values=cache, max_new_tokens=8, do_sample=False, **options)

    assert torch.equal(reply("jaxq"), reply("sdpa"))


@pytest.mark.slow
def test_a_bias_of_the_keys_costs_a_centred_cache_nothing():
    torch.manual_seed(0)
    config = transformers.Qwen2Config(**_SIZES, **_LAYERS, attn_implementation="jaxq")
    model = transformers.Qwen2ForCausalLM(config).eval()
    for layer in model.model.layers:
        layer.self_attn.k_proj.bias.data[[7, 15]] = torch.tensor([170.0, -130])  # These turn slowest.
    got = [in_steps(model, torch_bridge.PackedCache(config, capacity=8, centred=each), LEFT) for each in (True, False)]
    model.set_attn_implementation("eager")
    want = in_steps(model, transformers.DynamicCache(config=config), LEFT)
    centred, plain = ((each - want).norm() / want.norm() for each in got)
    assert centred < 0.15 < plain / 2


def test_what_it_cannot_compute_is_refused():
    llama, gaps = model_of("llama", "jaxq"), TOKENS % 4 > 0
    for call, message in [
        (lambda: llama(TOKENS, position_ids=torch.arange(10)[None] % 5, use_cache=False), "packed sequences"),
        (lambda: llama(TOKENS, attention_mask=torch.ones(2, 1, 10, 10)), "mask tensors"),
        (lambda: model_of("gemma2", "jaxq")(TOKENS), "softcap"),
        (lambda: model_of("gpt_oss", "jaxq")(TOKENS, attention_mask=gaps), "padding between tokens"),
        (lambda: torch_bridge.PackedCache("fp8"), "pass the config"),
        (lambda: torch_bridge.PackedCache(llama.config, "fp6"), "a cache takes"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            call()


@pytest.mark.parametrize("family", ["bloom", "mpt"])
def test_a_model_with_its_own_attention_is_refused(family):
    config = transformers.AutoConfig.for_model(
        family, vocab_size=8, hidden_size=32, num_attention_heads=2, num_hidden_layers=1
    )
    with pytest.raises((AttributeError, RuntimeError), match="computes its attention by itself"):
        transformers.AutoModelForCausalLM.from_config(config, attn_implementation="jaxq")(
            torch.ones(1, 3, dtype=torch.long)
        )


def test_a_cache_that_was_cropped_by_a_tensor_still_grows():
    config = transformers.LlamaConfig(num_hidden_layers=1)
    cache, tokens = torch_bridge.PackedCache(config, None, capacity=4), torch.ones(1, 2, 4, 16)
    cache.update(tokens, tokens, 0)
    cache.layers[0].crop(torch.tensor(-1))
    assert cache.update(tokens, tokens, 0)[0].shape[2] == 7
