"""Which weight gets which format."""

import json
import re

import numpy as np
import pytest

import jaxq
from tests import oracle
from tests.checkpoint import files
from tests.oracle import F32
from tests.support import normal

pytestmark = pytest.mark.unoptimized

SHAPES = {
    "embed.weight": (8, 32),
    "norm.weight": (32,),
    **{f"layers.0.attention.to_{each}.weight": (32, 32) for each in "qkv"},
    **{f"layers.0.dense.{each}.weight": (64, 32) for each in ("gate", "up")},
    "layers.0.indexer.weights_proj.weight": (4, 32),
    "layers.0.mlp.gate.weight": (2, 32),
    "layers.0.mlp.experts.gate_up_proj": (2, 128, 32),
    "layers.0.mlp.experts.down_proj": (2, 32, 64),
    "lm_head.weight": (8, 32),
}
TENSORS = {name: (1 + index) * normal(shape).astype(F32) for index, (name, shape) in enumerate(SHAPES.items())}


def wide(plan):
    return {step.weight.module.removeprefix("layers.0."): step.reason for step in plan.values() if not step.format}


def test_the_default_and_its_reasons():
    assert wide(jaxq.plan_weights(TENSORS, "fp8")) == {
        "embed": "matches *embed*",
        "indexer.weights_proj": "engines need it wide",
        "mlp.gate": "matches gate",
        "lm_head": "matches *head",
    }


def test_an_explicit_skip_replaces_the_default():
    assert wide(jaxq.plan_weights(TENSORS, "fp8", skip=["embed", "norm"])) == {"embed": "matches embed"}
    assert "attention.to_q" in wide(jaxq.plan_weights(TENSORS, "fp8", skip=[*jaxq.NOT_QUANTIZED, "to_q"]))


def test_the_first_pattern_wins_and_only_its_own_name_moves_a_head():
    plan = jaxq.plan_weights(TENSORS, {"down_proj": "fp8_row", "mlp": "nvfp4", "lm_head": "fp8", "to_q": None})
    assert {name.split(".")[-1]: format.name for name, format in plan.formats.items()} == {
        "gate_up_proj": "nvfp4",
        "down_proj": "fp8_row",
        "weight": "fp8",
    }
    assert (wide(plan)["attention.to_q"], wide(plan)["attention.to_k"]) == ("matches to_q", "no pattern matches it")


@pytest.mark.parametrize("arguments", [{"format": "fp8", "skip": ["polar"]}, {"format": {"polar": None, "*": "fp8"}}])
def test_a_pattern_that_matches_nothing_warns(arguments):
    with pytest.warns(UserWarning, match="'polar' matches no module"):
        jaxq.quantize_weights(TENSORS, **arguments)


@pytest.mark.parametrize(
    ("value", "message"), [({"weight": TENSORS["embed.weight"]}, "flatten it"), ([1.0], "is a list")]
)
def test_what_is_no_array_is_refused(value, message):
    with pytest.raises(TypeError, match=message):
        jaxq.quantize_weights({"layer": value}, "fp8")


def test_a_plan_tells_the_bytes_and_prints_as_a_table():
    plan, tensors = jaxq.plan_weights(TENSORS, "nvfp4"), jaxq.quantize_weights(TENSORS, "nvfp4")
    assert plan.bytes_after == sum(each.nbytes for each in tensors.values() if each.ndim > 1)
    assert re.search(r"layers\.\*\.mlp\.experts\.down_proj +1 +16\.4 kB +2\.3 kB +nvfp4\n", str(plan))
    assert str(plan).endswith(f"saves {1 - plan.bytes_after / plan.bytes_before:.0%}")
    assert len({float(tensors[f"layers.0.attention.to_{each}.weight"].global_scale) for each in "qkv"}) == 1


def test_the_table_says_which_layers_differ():
    names = [f"layers.{layer}.experts.{expert}.up_proj.weight" for layer in (0, 2, 3, 10) for expert in (0, 1)]
    weights = [jaxq.plan.Weight(name, (32, 32), 2) for name in names]
    rows = str(jaxq.plan.make_plan(weights, {"layers.0": None, "layers.3": "fp8_row", "*": "nvfp4"})).splitlines()
    outcomes = [row.rpartition("  ")[2] for row in rows[1:-1]]
    assert outcomes == ["wide in layers 0: matches layers.0", "nvfp4 in layers 2, 10", "fp8_row in layers 3"]


@pytest.mark.parametrize("model_type", [None, "llama4_text", "gpt_oss"])
def test_stacks_are_parted(model_type):
    gate_up, down = (TENSORS[f"layers.0.mlp.experts.{name}_proj"] for name in ("gate_up", "down"))
    stacks = {"experts.gate_up_proj": gate_up, "experts.down_proj": down}
    stacks = {name: each.swapaxes(1, 2) if model_type else each for name, each in stacks.items()}
    tensors = jaxq.quantize_weights(stacks, "fp8_row", config={"model_type": model_type})
    up = gate_up[1, 1::2] if model_type == "gpt_oss" else gate_up[1, 64:]
    np.testing.assert_array_equal(
        oracle.decode(tensors["experts.1.up_proj.weight"]).astype(F32), oracle.quantize(up, "fp8_row").exact.astype(F32)
    )
    assert len(tensors) == 6


def test_notes_follow_their_weights_through_a_plain_dict(tmp_path):
    q, fp8 = jaxq.quantize(TENSORS["embed.weight"], "fp8"), jaxq.get_format("fp8")
    merged = jaxq.Notes().on({"a.weight": q}) | jaxq.Notes({"b": fp8}).on({"b.weight": q, "c.weight": q})
    jaxq.save({f"model.{name}": value for name, value in merged.items()}, tmp_path)
    assert jaxq.load(tmp_path).notes.act_formats == {"model.b": fp8}


def test_trained_weights_keep_scales_that_engines_cannot_fuse(tmp_path):
    tensors = {
        f"{each}.weight": jaxq.quantize(scale * normal((8, 32)), "nvfp4") for each, scale in (("w1", 1), ("w3", 1.3))
    }
    with pytest.warns(UserWarning, match="vLLM and SGLang keep only one"):
        jaxq.save(jaxq.Notes(is_trained=True).on(tensors), tmp_path)
    np.testing.assert_allclose(
        oracle.decode(jaxq.load(tmp_path)["w1.weight"]), oracle.decode(tensors["w1.weight"]), 1e-6
    )


def test_biased_stacks_need_a_config():
    tensors = TENSORS | {"layers.0.mlp.experts.gate_up_proj_bias": np.ones((2, 128), F32)}
    assert wide(jaxq.plan_weights(tensors, "fp8"))["mlp.experts.down_proj"] == "its layout is unknown without a config"


@pytest.fixture
def convert(jaxq_command, tmp_path):
    files.write_folder(tmp_path / "source", TENSORS)

    def run(*options):
        status, printed, errors = jaxq_command("convert", tmp_path / "source", tmp_path / "out", "--force", *options)
        config = tmp_path / "out/config.json"
        return errors if status else printed, config.exists() and json.loads(config.read_text())["quantization_config"]

    return run


@pytest.mark.parametrize(
    ("format", "arguments"),
    [
        ("fp8", {"strategy": "tensor"}),
        ("fp8_row", {"strategy": "token"}),
        pytest.param("fp8_128x128", {"strategy": "group", "group_size": 128}, marks=pytest.mark.slow),
        pytest.param(
            "mxfp8", {"strategy": "group", "group_size": 32, "scale_dtype": "torch.uint8"}, marks=pytest.mark.slow
        ),
    ],
)
def test_activations_are_declared_as_engines_need_them(format, arguments, convert):
    printed, settings = convert("--format", format)
    assert settings["config_groups"]["group_0"]["input_activations"] is None
    assert "refuse FP8 experts" in printed
    assert "--activations dynamic" in printed
    printed, settings = convert("--format", format, "--activations", "dynamic")
    want = {"num_bits": 8, "type": "float", "symmetric": True, "dynamic": True, **arguments}
    assert (settings["config_groups"]["group_0"]["input_activations"], "vLLM" in printed) == (want, False)


def test_wide_experts_and_split_groups_are_named(convert):
    printed, settings = convert("--format", "fp8", "--skip", "experts", "--skip", "to_k")
    patterns = [each.removeprefix("re:") for each in settings["ignore"] if each.startswith("re:")]
    assert any(re.match(each, "model.layers.0.mlp.experts.0.up_proj") for each in patterns)
    assert "fuse layers.0.attention.to_q" in printed


def test_nothing_is_written_by_a_dry_run_or_a_refusal(convert):
    printed, settings = convert("--format", "nvfp4", "--dry-run")
    assert (set(printed.splitlines()), settings) == (set(str(jaxq.plan_weights(TENSORS, "nvfp4")).splitlines()), False)
    for options, message in [(("nvfp4", "--activations", "dynamic"), "calibrated"), (("polar=fp8",), "matches no")]:
        errors, settings = convert("--format", *options)
        assert (message in errors, settings) == (True, False)
