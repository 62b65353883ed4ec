"""`jaxq generate`."""

import json
import types

import jax.numpy as jnp
import pytest
import torch
import transformers

import jaxq
from jaxq.cli import generate
from tests.models.families import saved_with_tokenizer

pytestmark = pytest.mark.unoptimized


def greedy_reply(folder, text, count):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    inputs = tokenizer.apply_chat_template(
        [{"role": "user", "content": text}], add_generation_prompt=True, return_tensors="pt"
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    return model.generate(**inputs, do_sample=False, max_new_tokens=count)[0, inputs["input_ids"].shape[1] :].tolist()


@pytest.fixture(scope="module")
def tiny_model(tmp_path_factory):
    return saved_with_tokenizer(tmp_path_factory.mktemp("model"))


@pytest.mark.network
def test_smollm2s_greedy_reply_is_transformers(jaxq_command, real_model):
    question = "Explain in two sentences why the sky is blue."
    printed = jaxq_command("generate", real_model, question, "--dtype", "float32", "--max-new-tokens", 48, "--json")[1]
    assert json.loads(printed)["tokens"] == greedy_reply(real_model, question, 48)


@pytest.mark.slow
def test_the_reply_follows_the_template_and_stays_text(jaxq_command, tiny_model, monkeypatch):
    seconds, stream = [], jaxq.models.stream  # Only reading the prompt takes time.
    monkeypatch.setattr(generate, "time", types.SimpleNamespace(perf_counter=lambda: sum(seconds)))
    monkeypatch.setattr(jaxq.models, "stream", lambda *args, **options: seconds.append(4) or stream(*args, **options))
    status, printed, errors = jaxq_command("generate", tiny_model, "[é5]\x1b [é6]\x1b", "--max-new-tokens", 10)
    assert status == 0
    assert printed.split() == [rf"[é{each}]\x1b" for each in greedy_reply(tiny_model, "[é5]\x1b [é6]\x1b", 10)]
    assert "10 tokens at 2.5 a second" in errors
    assert "cut off" in errors


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("hi", "--format", "fp6"), "unknown format 'fp6'"),
        (("hi", "--max-new-tokens", 5000), "the model's context is 2048"),
        (("hi", "--top-p", 2), "top_p is 2"),
        (("hi", "--no-chat", "--system", "Be brief."), "--system needs a chat template"),
        (("", "--no-chat"), "finds 0 token"),
    ],
)
def test_bad_input(arguments, message, jaxq_command, tiny_model):
    status, printed, errors = jaxq_command("generate", tiny_model, *arguments)
    assert (status, printed) == (2, "")
    assert message in errors


def test_another_architecture_is_sent_to_transformers(jaxq_command, tmp_path):
    jaxq.save({"wte.weight": jnp.ones((4, 4))}, tmp_path, config={"model_type": "gpt2"})
    status, printed, errors = jaxq_command("generate", tmp_path, "hi")
    assert (status, printed) == (2, "")
    assert "its model_type is 'gpt2'" in errors
    assert "torch_bridge.load_model" in errors
