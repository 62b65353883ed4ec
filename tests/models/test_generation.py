"""Replies."""

import jax
import numpy as np
import pytest

import jaxq
from jaxq.models.sampling import Sampler
from tests.models.families import logits_of, saved, some_tokens

pytestmark = pytest.mark.unoptimized
OPTIONS = {"capacity": 64, "chunk": 8}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return saved(folder := tmp_path_factory.mktemp("model"), "qwen2"), jaxq.models.load(folder)


def test_prompts_of_any_lengths_get_greedy_replies_from_the_same_programs(models, compiles):
    (peer, model), tokens = models, some_tokens(3, 30)
    for lengths, count in (((1, 8, 19), 6), ((30, 9, 16), 11)):
        compiles.clear()
        prompts = [row[:length].tolist() for row, length in zip(tokens, lengths, strict=True)]
        replies = np.asarray(jaxq.models.generate(model, prompts, count, **OPTIONS))
        assert replies.shape == (3, count)
        for prompt, reply in zip(prompts, replies, strict=True):
            np.testing.assert_array_equal(
                reply, logits_of(peer, [[*prompt, *reply]])[0, len(prompt) - 1 : -1].argmax(1)
            )
    assert not compiles


@pytest.mark.slow
def test_replies_end_and_stream(models):
    model, options = models[1], {"temperature": 1.0, "top_k": 20, "top_p": 0.9, "key": 3, **OPTIONS}
    free = np.asarray(jaxq.models.generate(model, some_tokens(2, 5), 12, **options))
    want, ends = free.copy(), [free[0, 2], free[1, 6]]
    stops = [np.isin(row, ends).argmax() for row in free]
    for row, stop in zip(want, stops, strict=True):
        row[stop:] = row[stop]
    np.testing.assert_array_equal(jaxq.models.generate(model, some_tokens(2, 5), 12, end_tokens=ends, **options), want)
    columns = list(jaxq.models.stream(model, some_tokens(2, 5), 12, end_tokens=ends, **options))
    np.testing.assert_array_equal(np.stack(columns, 1), want[:, : max(stops) + 1])


@pytest.mark.parametrize(
    ("settings", "shares"),
    [
        ((0.5, None, None), [4, 25, 1, 4]),
        ((1, 1, None), [0, 1, 0, 0]),
        ((1, 3, 0.75), [2, 5, 0, 0]),
        ((1, None, 0.75), [2, 5, 0, 2]),
    ],
)
def test_tokens_are_drawn_with_their_probabilities(settings, shares):
    logits = np.tile(np.log(np.float32([0.2, 0.5, 0.1, 0.2])), (20_000, 1))
    drawn = np.bincount(jax.jit(Sampler.__call__)(Sampler.of(*settings), logits, jax.random.key(0)), minlength=4)
    np.testing.assert_allclose(drawn / drawn.sum(), np.divide(shares, sum(shares)), atol=0.015)


@pytest.mark.parametrize(
    ("tokens", "options", "message"),
    [
        ([1, 2], {}, r"must be \[batch, tokens\]"),
        ([[1], []], {}, "needs a token"),
        ([[1], [96]], {}, "prompt 1 has tokens from 96"),
        ([[0.5]], {}, "float64"),
        ([[1]], {"capacity": 4}, "may have 5 tokens"),
        ([[1]], {"temperature": -1}, "temperature is -1"),
        ([[1]], {"top_p": 0}, "top_p is 0"),
        ([[1]], {"cache_format": "int8"}, "a cache takes"),
        ([[1]], {"end_tokens": [96]}, "end_tokens is"),
        ([[1]], {"key": None}, "key is None"),
    ],
)
def test_bad_calls(models, tokens, options, message):
    with pytest.raises(ValueError, match=message):
        jaxq.models.stream(models[1], tokens, 4, **options)
