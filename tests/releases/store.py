"""Stores small objects as a user would. From the root of a release: `python -m tests.releases.store FOLDER`."""

import functools
import pathlib
import pickle
import sys
import tempfile

import jax
import jax.numpy as jnp
import torch
from flax import nnx

import jaxq
import torch_bridge


def jax_objects():
    x, gate, down = (jax.random.normal(jax.random.key(0), shape) for shape in ((2, 32), (2, 32, 32), (2, 32, 32)))
    q, rotated = jaxq.quantize(x, "nvfp4"), jaxq.quantize_rotated(x)
    gate, down = jaxq.quantize(gate, "mxfp4"), jaxq.quantize(down, "fp8_row")
    experts = jaxq.Experts(gate, gate, down, variant="gpt_oss")
    routing = jnp.int32([[0, 1], [1, -1]]), jnp.ones((2, 2))
    return {
        "x": x,
        "routing": routing,
        "qarray": (q, jaxq.dequantize(q)),
        "rotated": (rotated, jaxq.dequantize_rotated(rotated)),
        "experts": (experts, jaxq.moe(x, experts, *routing)),
        "others": [
            jaxq.markov_cache(x, x, [1]),
            jaxq.explain(jaxq.amax, x),
            jaxq.lloyd_max(32),
            rotated.rotation,
            jaxq.training.get_recipe("fp8_delayed"),
            jaxq.training.forward(x, x)[1],
        ],
        "functions": functions_of(jaxq, jaxq.training, jaxq.tile),
    }


def nnx_objects():
    rngs, x = nnx.Rngs(0), jnp.ones((1, 32))
    packed = jaxq.nnx.quantize_model(nnx.Sequential(nnx.Linear(32, 32, rngs=rngs)), "mxfp8")
    model = nnx.Sequential(packed, jaxq.nnx.RotatedLinear(nnx.Linear(32, 4, rngs=rngs)))
    return {"model": (model, x, model(x))}


def attention():
    rngs = nnx.Rngs(0)
    return nnx.Sequential(nnx.MultiHeadAttention(2, 16, decode=False, rngs=rngs), nnx.Linear(16, 4, rngs=rngs))


def attention_states():
    """A packed model's with its outputs, and a trained one's after a step."""
    x = jax.random.normal(jax.random.key(0), (1, 3, 16))
    packed, trained = jaxq.nnx.quantize_model(attention(), "fp8"), jaxq.nnx.train_model(attention(), "fp8_delayed")
    nnx.grad(lambda model: model(x).sum())(trained)
    jaxq.nnx.advance(trained)
    states = (jax.tree.map(lambda leaf: leaf[...], nnx.to_pure_dict(nnx.state(each))) for each in (packed, trained))
    return x, packed(x), *states


def torch_objects():
    torch.manual_seed(0)
    layers, x = functools.partial(torch.nn.Linear, 32, 32), torch.randn(2, 32)
    model = torch.nn.Sequential(
        torch_bridge.quantize_model(torch.nn.Sequential(layers()), "nvfp4", act_format="fp8_row"),
        torch_bridge.rotate_model(torch.nn.Sequential(layers())),
        torch_bridge.train_model(torch.nn.Sequential(layers()), "fp8_delayed"),
    )
    q = torch_bridge.quantize(torch.randn(2, 32, 32), "mxfp4")
    experts, routing = torch_bridge.Experts(q, q, q), (torch.tensor([[0], [1]]), torch.ones(2, 1))
    return {
        "model": (model, (x,), model(x).detach()),
        "experts": (experts, (x, *routing), experts(x, *routing)),
        "qtensor": (q, torch_bridge.dequantize(q)),
        "stacked": experts.stacked(),
        "functions": functions_of(torch_bridge),
    }


def mixture_states():
    """Each with its logits."""
    from tests.bridge.architectures import outputs, tiny

    with tempfile.TemporaryDirectory() as folder:
        tiny("afmoe").save_pretrained(folder)
        wide = jaxq.load(folder)
        jaxq.save(dict(jaxq.quantize_weights(wide, "fp8")), folder, config=wide.config)
        models = {
            "afmoe_loaded": torch_bridge.load_model(folder),
            "afmoe_packed": torch_bridge.quantize_model(tiny("afmoe"), "nvfp4"),
            "afmoe_trained": torch_bridge.train_model(tiny("afmoe"), "fp8_delayed"),
        }
    for each in (each for model in models.values() for each in model.parameters()):  # They are stored in bf16.
        each.data.copy_(each.data.bfloat16())
    return {
        name: (
            {key: each.bfloat16() if each.is_floating_point() else each for key, each in model.state_dict().items()},
            outputs(model),
        )
        for name, model in models.items()
    }


def mlp(params, x):
    return jax.nn.gelu(x @ params["up"]) @ params["down"]


def inference_objects():
    """Each with an input, and its output."""
    from tests.models.families import saved

    x, up, down = jax.random.normal(jax.random.key(0), (3, 32, 32)) / 4
    params = jaxq.quantize_params(mlp, {"up": up, "down": down}, x, format={"up": "mxfp6", "down": "nvfp4"})
    q, k, v = jax.random.normal(jax.random.key(1), (3, 1, 2, 1, 64), jnp.bfloat16)
    cache = jaxq.KVCache.empty(batch=1, capacity=4, kv_heads=1, width=64, format="nvfp4").centred_on(k).append(k, v)
    with tempfile.TemporaryDirectory() as folder:
        saved(folder, "gpt_oss", num_hidden_layers=1)
        decoder, tokens = jaxq.models.load(folder, format="mxfp4", dtype=jnp.float32), jnp.int32([[1, 2, 3]])
    return {
        "params": (params, x, jaxq.autocast(mlp)(params, x)),
        "cache": (cache, q, jaxq.cached_attention(q, cache)),
        "decoder": (decoder, tokens, decoder.extend(decoder.empty_caches(1, 4), tokens)[0]),
        "functions": functions_of(jaxq.calibration, jaxq.models, jaxq.plan),
    }


def functions_of(*modules):
    """A model may hold one as an attribute."""
    named = {(module.__name__, name): getattr(module, name) for module in modules for name in module.__all__}
    return {key: value for key, value in named.items() if callable(value)}


if __name__ == "__main__":
    folder = pathlib.Path(sys.argv[1])
    (folder / "jax.pickle").write_bytes(pickle.dumps(jax_objects()))
    (folder / "nnx.pickle").write_bytes(pickle.dumps(nnx_objects()))
    (folder / "attention.pickle").write_bytes(pickle.dumps(attention_states()))
    (folder / "inference.pickle").write_bytes(pickle.dumps(inference_objects()))
    torch.save(torch_objects(), folder / "torch.pt")
    torch.save(mixture_states(), folder / "mixture.pt")
    torch.save(torch_bridge.quantize_rotated(torch.eye(32)), folder / "rotated.pt")
