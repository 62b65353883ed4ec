import json

import jax
import numpy as np
import pytest

import jaxq
from jaxq.cli import check

pytestmark = pytest.mark.unoptimized


@pytest.mark.slow
@pytest.mark.gpu  # On a CPU, `tests/install` runs the command.
def test_every_op_passes(jaxq_command, monkeypatch):
    # Those that its products need. Each takes seconds to compile.
    names = "fp8", "fp8_row", "fp8_128x128", "fp8_32x32", "mxfp8", "mxfp4", "nvfp4"
    monkeypatch.setattr(jaxq, "format_names", lambda: names)
    status, printed, _ = jaxq_command("check", "--json")
    results = json.loads(printed)["results"]
    assert status == 0
    ops = {"quantize", "dequantize", "fake_quantize", "amax", "act_qdq", "swiglu_qdq", "rmsquant", "linear"}
    assert {result["op"].split()[0] for result in results} == ops | {
        "batched_linear",
        "grouped_linear",
        "markov_logits",
        "moe",
        "moe_combine",
        "rotated_linear",
        "lossless_twin",
    }
    assert ({result["backend"] for result in results} == {"xla"}) == (jax.default_backend() == "cpu")


def test_a_wrong_op_fails(jaxq_command, monkeypatch):
    def wrong(x, backend=None):
        return jaxq.act_qdq(x if backend else -x)

    monkeypatch.setattr(check, "_cases", lambda: [check.Case("wrong", wrong, (np.ones(32, np.float32),))])
    status, printed, _ = jaxq_command("check")
    assert status == 1
    assert "FAILED" in printed
