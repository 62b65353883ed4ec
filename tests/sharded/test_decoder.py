"""Tensor parallelism gives the decoder's own logits and replies."""

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh

import jaxq
from tests.models.families import saved, some_tokens
from tests.support import run_sharded

pytestmark = pytest.mark.unoptimized
_EIGHT = {"num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 16, "num_hidden_layers": 1}


@pytest.mark.parametrize(
    ("family", "changes", "kind"),
    [("llama", {}, AxisType.Explicit), ("gpt_oss", {"num_local_experts": 8}, AxisType.Auto)],
    ids=["llama", "gpt_oss"],
)
def test_eight_devices(family, changes, kind, tmp_path):
    saved(tmp_path, family, **_EIGHT, **changes)
    mesh, tokens = Mesh(jax.devices(), ("model",), axis_types=(kind,)), some_tokens(2, 9)
    whole, split = (jaxq.models.load(tmp_path, format="nvfp4", mesh=each) for each in (None, mesh))
    assert sum(leaf.addressable_shards[0].data.nbytes for leaf in jax.tree.leaves(split.layers)) < whole.nbytes / 8
    logits, collectives = run_sharded(lambda model: model(tokens), split)
    np.testing.assert_allclose(logits, whole(tokens), atol=1e-4)
    assert [each.split()[0] for each in collectives] == ["all-reduce"] * 2
    reply = np.asarray(jaxq.models.generate(split, tokens[:, :-1], 3, capacity=16, chunk=8))
    want = np.asarray(whole(np.concatenate([tokens[:, :-1], reply[:, :1]], 1)))[:, -2:]
    np.testing.assert_array_equal(reply[:, :2], want.argmax(-1))


def test_heads_must_divide(tmp_path):
    saved(tmp_path, "llama")
    with pytest.raises(ValueError, match="8 devices, which cannot share 2 KV heads"):
        jaxq.models.load(tmp_path, mesh=Mesh(jax.devices(), ("model",)))
