"""Training through PyTorch."""

import copy

import pytest
import torch
import transformers
from torch import nn
from torch.utils.checkpoint import checkpoint

import jaxq
import torch_bridge
from tests import oracle
from tests.bridge.support import assert_same, randn, to_numpy
from tests.support import assert_product, exact_product, on_a_gpu_but
from torch_bridge.runtime import buckets, plans
from torch_bridge.runtime.cache import Cache

pytestmark = pytest.mark.unoptimized


def converted(recipe, device):
    torch.manual_seed(0)
    return torch_bridge.train_model(nn.Sequential(nn.Linear(64, 64)).to(device), recipe)


def test_gradients_under_autocast_from_saved_fp8(device):
    model, saved = converted("fp8", device), []
    x, g = randn(2, 8, 64, device=device).requires_grad_(), randn(2, 8, 64, device=device, seed=1)
    with (
        torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t),
        torch.autocast(x.device.type, torch.bfloat16),
    ):
        y = model(x.float())
    y.backward(g)
    assert {t.dtype for t in saved if t.numel() > 1} == {torch.float8_e4m3fn}
    qx, qg, qw = (oracle.quantize(to_numpy(each).reshape(-1, 64), "fp8").exact for each in (x, g, model[0].weight))
    assert_product(to_numpy(y).reshape(-1, 64), exact_product(qx, qw, to_numpy(model[0].bias)), 1e-3)
    assert_product(to_numpy(x.grad).reshape(-1, 64), exact_product(qg, qw.T), 1e-3)
    assert_product(to_numpy(model[0].weight.grad), exact_product(qg.T, qx.T), 1e-3)
    torch.testing.assert_close(model[0].bias.grad, g.float().sum((0, 1)))


def test_rounding_only_the_weight(device):
    model = converted(jaxq.training.get_recipe("fp8_row", activation=None), device)
    x, g = (randn(8, 64, device=device, seed=seed).float() for seed in (0, 1))
    (y := model(x.requires_grad_())).backward(g)
    qw = oracle.quantize(to_numpy(model[0].weight), "fp8_row").exact
    assert_product(to_numpy(y), exact_product(to_numpy(x), qw, to_numpy(model[0].bias)), 1e-3)
    assert_product(to_numpy(x.grad), exact_product(to_numpy(g), qw.T), 1e-3)
    assert_product(to_numpy(model[0].weight.grad), exact_product(to_numpy(g).T, to_numpy(x).T), 1e-3)


def train(model, call, amaxes, device):
    """Outputs and gradients. Each step has two micro-batches, the larger first."""
    optimizer, results = torch.optim.SGD(model.parameters(), 0.01), []
    for amax in amaxes:
        for factor in (amax, amax / 2):
            x = factor * torch.linspace(-0.7, 1, 256, device=device).view(4, 64)
            (y := call(x.requires_grad_())).square().mean().backward()
            results += map(to_numpy, (y, x.grad, model[0].weight.grad))
        optimizer.step()
        optimizer.zero_grad()
        torch_bridge.advance(model)
    return results


@pytest.mark.parametrize(
    "way",
    [
        lambda model: lambda x: checkpoint(model, x, use_reentrant=False),
        lambda model: lambda x: checkpoint(model, x, use_reentrant=True),
        lambda model: torch.compile(model, fullgraph=True, backend="aot_eager"),
    ],
    ids=["recomputed", "reentrant", "compiled"],
)
@pytest.mark.filterwarnings("ignore::DeprecationWarning:torch")  # TorchDynamo does that.
def test_delayed_scaling_however_it_is_run_and_resumed(way, device):
    plain, first, resumed = (converted("fp8_delayed", device) for _ in range(3))
    want = train(plain, plain, (1, 8, 2), device)
    got = train(first, way(first), (1, 8), device)
    resumed.load_state_dict(first.state_dict())
    got += train(resumed, way(resumed), (2,), device)
    for each, expected in zip(got, want, strict=True):
        assert_same(each, expected)
    for name, value in plain.state_dict().items():
        assert_same(resumed.state_dict()[name], value)
    assert plain.half()[0].scaling.view(torch.float32)[0, :5].tolist() == [0, 2, 8, 1, 0]


def step(model, shape, device, call=None):
    """The output, the gradients and the state."""
    model.zero_grad()
    x = randn(*shape, 64, device=device, dtype=torch.float32).requires_grad_()
    (y := (call or model)(x)).backward(randn(*shape, 64, device=device, dtype=torch.float32, seed=1))
    return [y, x.grad, *(each.grad for each in model.parameters()), *(each.clone() for each in model.buffers())]


def pad_from_now_on(monkeypatch):
    monkeypatch.setattr(buckets, "EXACT_SIZES", 0)
    for name in ("_exact_rows", "plans"):
        monkeypatch.setattr(plans, name, Cache(1000))


def assert_steps_agree(got, want):
    """Rows of zeros may change the order of a sum, and no rounding. FP8 tensor cores keep few bits of a sum."""
    for each, own in zip(got, want, strict=True):
        typical = own.square().mean().sqrt().item() if own.is_cuda and own.is_floating_point() else 0
        torch.testing.assert_close(each, own, rtol=1e-3, atol=1e-3 * max(typical, 1))


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["fp8_delayed", "fp8_row", "fp8_block", "nvfp4"])
@pytest.mark.usefixtures("nan_as_padding")
def test_padded_rows_train_as_their_own_shape(recipe, device, monkeypatch):
    """The bucket has as many rows as the weight, whose gradient must keep them."""
    monkeypatch.setattr(plans, "_exact_rows", Cache(1000))
    want = step(converted(recipe, device), (50,), device)
    pad_from_now_on(monkeypatch)
    assert_steps_agree(step(model := converted(recipe, device), (50,), device), want)
    model.zero_grad()
    x, g = (randn(50, 64, device=device, dtype=torch.float32, seed=seed) for seed in (0, 1))
    y = model(x)  # Without x's gradient, the weight's comes first.
    x.zero_()
    y.backward(g)
    assert_steps_agree([model[0].weight.grad], [want[2]])


@pytest.mark.slow
@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.filterwarnings("ignore::DeprecationWarning:torch")
def test_after_a_warm_up_no_length_compiles(is_compiled, device, compiles):
    torch.compiler.reset()
    model = torch.compile(converted("fp8", device), backend="aot_eager", disable=not is_compiled)
    torch_bridge.warm_up(step, model, (2, 2), device, max_rows=8)
    compiles.clear()
    for shape in ((1, 1), (1, 3), (1, 5), (2, 3), (1, 8)):
        step(model, shape, device)
    assert not compiles


@pytest.mark.slow
@pytest.mark.parametrize("recipe", on_a_gpu_but(["fp8_delayed", "fp8_block", "nvfp4"], "fp8_delayed"))
@pytest.mark.filterwarnings("ignore::DeprecationWarning:torch")
def test_one_graph_serves_every_length(recipe, device, monkeypatch):
    pad_from_now_on(monkeypatch)
    torch.compiler.reset()
    model, eager = converted(recipe, device), converted(recipe, device)
    compiled = torch.compile(model, dynamic=True, fullgraph=True, backend="aot_eager")
    for length in range(17, 28):
        with torch.compiler.set_stance("fail_on_recompile" if length > 17 else "default"):
            results = step(model, (2, length), device, compiled)
        for got, want in zip(results, step(eager, (2, length), device), strict=True):
            assert_same(got, want)


def test_stochastic_rounding_follows_torchs_seed(device):
    model, x = converted(jaxq.training.get_recipe("nvfp4", stochastic=True), device), randn(4, 64, device=device)

    def gradient(seed):
        torch.manual_seed(seed)
        return torch.autograd.grad(model(x).square().sum(), model[0].weight)[0]

    assert_same(gradient(1), gradient(1))
    assert not torch.equal(gradient(1), gradient(2))


def test_a_trained_model_is_saved_and_packed_as_it_ran(tmp_path):
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=32, hidden_size=64, intermediate_size=64, num_hidden_layers=1, num_attention_heads=2
    )
    model, tokens = torch_bridge.train_model(transformers.LlamaForCausalLM(config), "nvfp4"), torch.arange(8)[None]
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    (before := model(tokens, labels=tokens).loss).backward()
    optimizer.step()
    want = model(tokens, labels=tokens)
    assert want.loss < before
    jaxq.save(torch_bridge.export(model), tmp_path, config=config.to_dict())
    for packed in (
        torch_bridge.load_model(tmp_path, act_format="nvfp4"),
        torch_bridge.quantize_model(copy.deepcopy(model), "nvfp4", act_format="nvfp4"),
    ):
        torch.testing.assert_close(packed(tokens).logits, want.logits, atol=1e-4, rtol=0)


def test_gpt2s_transposed_layer():
    model, x = nn.Sequential(transformers.pytorch_utils.Conv1D(32, 64)), randn(4, 64, dtype=torch.float32)
    want = torch.autograd.grad(model(x).square().sum(), weight := model[0].weight)[0]
    got = torch.autograd.grad(torch_bridge.train_model(model, "fp8")(x).square().sum(), weight)[0]
    assert (got - want).norm() < 0.1 * want.norm()


def test_torchs_encoder_still_rounds_in_evaluation():
    layer = nn.TransformerEncoderLayer(32, 2, 32, batch_first=True)
    model = torch_bridge.train_model(nn.TransformerEncoder(layer, 1), "mxfp4").eval()
    x, padding = randn(1, 4, 32, dtype=torch.float32), torch.tensor([[False, False, False, True]])
    want = model(x, src_key_padding_mask=padding)
    with torch.no_grad():
        torch.testing.assert_close(model(x, src_key_padding_mask=padding), want)


def test_a_plain_checkpoint_loads_and_a_wrapper_exports():
    model = converted("fp8_delayed", "cpu")
    model.load_state_dict((plain := nn.Sequential(nn.Linear(64, 64))).state_dict())
    assert_same(model[0].weight, plain[0].weight)
    assert set(torch_bridge.export(torch.compile(model, backend="eager"))) == {"0.weight", "0.bias"}


def test_a_second_derivative_is_refused():
    x = randn(2, 64).requires_grad_()
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(converted("fp8", "cpu")(x).sum(), x, create_graph=True)
