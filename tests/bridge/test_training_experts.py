"""transformers' experts under `train_model`."""

import copy
import pathlib
import pickle

import jax
import numpy as np
import pytest
import torch

import jaxq
import torch_bridge
from tests.bridge.architectures import TOKENS, outputs, tiny
from tests.bridge.support import assert_same, randn
from torch_bridge import TrainingExperts
from torch_bridge.runtime import plans
from torch_bridge.runtime.cache import Cache

pytestmark = pytest.mark.unoptimized

SLOW, GPU = pytest.mark.slow, pytest.mark.gpu
DEVICE = "cuda" if jax.default_backend() == "gpu" and torch.cuda.is_available() else "cpu"


def experts_of(model):
    return next(each for name, each in model.named_modules() if name.endswith(".experts"))


def linear_layers(model):
    return [name for name, each in model.named_modules() if isinstance(each, torch.nn.Linear)]


def only_experts(name, recipe="fp8_block"):
    model = tiny(name).to(DEVICE)
    return torch_bridge.train_model(model, recipe, skip=linear_layers(model))


def routed(tokens):
    """No token goes to the last expert."""
    ids = torch.stack([torch.arange(tokens) % 3, (torch.arange(tokens) + 1) % 3], 1)
    x, weights = randn(tokens, 64, dtype=torch.float32), randn(tokens, 2, dtype=torch.float32, seed=1).abs()
    return x.to(DEVICE), ids.to(DEVICE), weights.to(DEVICE)


def both_passes(experts, x, *routing, run=None):
    """The result, and each gradient."""
    inputs = [each.clone().requires_grad_(each.is_floating_point()) for each in (x, *routing)]
    y = (experts if run is None else run)(*inputs)
    leaves = [each for each in (*inputs, *experts.parameters()) if each.requires_grad]
    return y, *torch.autograd.grad(y, leaves, x.cos())


def assert_near(got, want, tolerance):
    for each, other in zip(got, want, strict=True):
        assert (each.dtype, each.shape) == (other.dtype, other.shape)
        assert (each - other).norm() <= tolerance * other.norm()


@SLOW
def test_both_passes_are_those_of_transformers_but_for_rounding():
    """gpt-oss has biases, and its stacks are transposed and interleaved."""
    experts, plain = experts_of(only_experts("gpt_oss")), experts_of(tiny("gpt_oss").to(DEVICE))
    got = both_passes(experts, *routed(6))
    assert_near(got, both_passes(plain, *routed(6)), 0.12)
    assert (got[0] - plain(*routed(6))).norm() > 0.01 * got[0].norm()
    assert not any(each[-1].any() for each in got[3:])


@GPU
def test_spare_blocks_do_not_keep_it_from_being_replayed():
    """No kernel writes them, so they hold what an earlier call left. A `SlowPathWarning` fails the test."""
    experts = experts_of(only_experts("gpt_oss"))
    for tokens in (1024, 512):
        x, ids, weights = routed(tokens)
        ids[tokens // 8 :] = 4  # No expert.
        assert not both_passes(experts, x, ids, weights)[0][tokens // 8 :].any()


@GPU
def test_a_whole_model_learns():
    """Llama 4 gives its experts every token."""
    model, tokens = only_experts("llama4").train(), TOKENS.to(DEVICE)
    optimizer, losses = torch.optim.SGD(experts_of(model).parameters(), 0.05), []
    for _ in range(10):
        with torch.autocast(DEVICE, torch.bfloat16):
            losses.append(model(tokens, labels=tokens).loss)
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    assert abs(losses[0] - tiny("llama4")(TOKENS, labels=TOKENS).loss.item()) < 0.2
    assert losses[-1] < losses[0] - 0.3


@GPU
@pytest.mark.filterwarnings("ignore:.*should not be instantiated:DeprecationWarning")  # TorchDynamo does that.
def test_padding_recomputing_and_compiling_change_nothing():
    experts, inputs = experts_of(only_experts("gpt_oss")), routed(6)
    want = both_passes(experts, *inputs)
    assert_near(both_passes(experts, *inputs, run=torch.compile(experts, fullgraph=True, backend="aot_eager")), want, 0)
    plans.exact_rows((64, 2, experts._kind))._admitted.clear()
    plans.exact_rows((64, 2, experts._kind)).close()
    assert_near(both_passes(experts, *inputs), want, 1e-6)
    compiled = len(plans.executables)
    both_passes(experts, *routed(7))
    assert len(plans.executables) == compiled
    experts._is_fsdp_managed_module = True
    assert_near(both_passes(experts, *inputs), want, 1e-6)


def test_the_module_keeps_its_parameters_and_its_class():
    model = tiny("qwen3_moe")
    kind, parameters = type(experts_of(model)), dict(model.named_parameters())
    torch_bridge.train_model(torch_bridge.train_model(model, "nvfp4"), "fp8_row")
    assert all(each is parameters[name] for name, each in model.named_parameters())
    for each in (experts_of(model), copy.deepcopy(experts_of(model)), pickle.loads(pickle.dumps(experts_of(model)))):
        assert type(each).__bases__ == (TrainingExperts, kind)
        assert each.recipe == jaxq.training.get_recipe("fp8_row")
        assert_same(each.down_proj, experts_of(model).down_proj)


def test_a_state_from_the_first_release_loads_whole():
    """It left stacked experts wide, and converted the shared one's layers. Only a history adds to a state."""
    stored = torch.load(pathlib.Path(__file__).parents[1] / "releases/bf41fc1/mixture.pt")["afmoe_trained"][0]
    stateless = {name: each for name, each in stored.items() if not name.endswith(".scaling")}
    for recipe, state in (("fp8_block", stateless), ("fp8_delayed", stored)):
        model = torch_bridge.train_model(tiny("afmoe"), recipe)
        model.load_state_dict(state)
        assert isinstance(experts_of(model), TrainingExperts) == (recipe == "fp8_block")
        torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0, check_dtype=False)


@pytest.mark.parametrize(
    ("name", "recipe", "skip", "reason"),
    [
        ("mixtral", "fp8_delayed", None, "use fp8_block"),
        ("gelu_mixtral", "fp8_block", None, "their activation"),
        ("mixtral", "fp8_block", ["down_proj"], "one of their projections is skipped"),
        ("mixtral", "fp8_block", ["experts"], ""),
    ],
)
def test_experts_that_stay_wide_say_why(name, recipe, skip, reason, caplog):
    assert not isinstance(experts_of(torch_bridge.train_model(tiny(name), recipe, skip=skip)), TrainingExperts)
    assert [reason in each.message for each in caplog.records if each.name == "jaxq"] == ([True] if reason else [])


@SLOW
def test_the_rounded_weights_are_exported_and_packed(tmp_path):
    model = only_experts("mixtral", jaxq.training.get_recipe("nvfp4", activation=None))
    want = outputs(model)
    jaxq.save(torch_bridge.export(model), tmp_path, config=model.config)
    packed = torch_bridge.quantize_model(model, "nvfp4", skip=linear_layers(model))
    loaded = experts_of(torch_bridge.load_model(tmp_path).to(DEVICE))
    for each, other in zip(experts_of(packed).stacked()[:2], loaded.stacked()[:2], strict=True):
        assert_same(*(torch_bridge.dequantize(q, torch.float32) for q in (each, other)))
    np.testing.assert_allclose(outputs(packed), want, atol=0.01 * want.abs().max())


@SLOW
def test_after_a_warm_up_no_length_compiles(compiles, monkeypatch):
    monkeypatch.setattr(plans, "_exact_rows", Cache(1000))
    experts = experts_of(only_experts("qwen3_moe"))
    torch_bridge.warm_up(both_passes, experts, *routed(2), max_rows=3)
    compiles.clear()
    for tokens in (1, 3, 4):
        both_passes(experts, *routed(tokens))
    assert not compiles
