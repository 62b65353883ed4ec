"""The Hessians that GPTQ gets from the decoder."""

import numpy as np
import pytest

import jaxq
from jaxq.cli.language_model.in_jax import DecoderModel
from jaxq.models.calibration import Gptq
from tests.models.families import logits_of, saved, some_tokens


@pytest.mark.slow
@pytest.mark.unoptimized
@pytest.mark.parametrize("module", ["self_attn.o_proj", "mlp.router"])
def test_a_hessian_sums_the_inputs_of_every_batch(module, tmp_path, monkeypatch):
    peer, tokens, name = saved(tmp_path, "gpt_oss", num_hidden_layers=1), some_tokens(4, 8), f"model.layers.0.{module}"
    inputs, hessians = [], {}
    peer.get_submodule(name).register_forward_pre_hook(lambda _, args: inputs.append(args[0].flatten(0, -2).numpy()))
    logits_of(peer, tokens)

    def fit(_, name, w, format, *, hessian, scale):
        hessians[name] = hessian
        return jaxq.quantize(w, format)

    monkeypatch.setattr(jaxq.calibration.Fitting, "fit", fit)
    checkpoint = jaxq.load(tmp_path)
    plan = jaxq.plan_weights(checkpoint, {module: "fp8_row"})
    Gptq(checkpoint, plan).run(DecoderModel.load(checkpoint).decoder, np.split(tokens, 2), lambda *_: None)
    want = inputs[0].T @ inputs[0]
    assert np.linalg.norm(hessians[f"{name}.weight"] - want) < 1e-2 * np.linalg.norm(want)
