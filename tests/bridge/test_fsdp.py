"""Training under FSDP2. Each of two processes runs this file, beside an unsharded model."""

import copy
import gc
import os
import sys

import jax
import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import torch_bridge
from tests.bridge.support import assert_same, randn
from tests.bridge.test_trainer import history_of_x, trained
from tests.support import run_ranks

BF16 = MixedPrecisionPolicy(torch.bfloat16, torch.float32)


def test_two_ranks_train_as_one(tmp_path):
    run_ranks(__name__, tmp_path)


class Model(nn.Module):
    """33 rows do not divide between the ranks, and `thin` leaves the second rank none."""

    def __init__(self, run=lambda block, x: block(x)):
        super().__init__()
        torch.manual_seed(0)
        self.block = nn.Sequential(nn.Linear(32, 33, bias=False), transformers.pytorch_utils.Conv1D(32, 33))
        self.frozen = nn.Linear(32, 32).requires_grad_(False)
        self.thin = nn.Linear(32, 1)
        self.run = run

    def forward(self, x):
        return self.thin(self.frozen(self.run(self.block, x)))


def shard(model, units=("block", "frozen"), **options):
    for name in units:
        fully_shard(model.get_submodule(name), **options)
    return fully_shard(model, **options)


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def batch(step, rank, dtype=torch.float32):
    return (1 + step + 3 * rank) * randn(4, 32, dtype=dtype, seed=2 * step + rank)


def train(model, optimizer, steps):
    for step in steps:
        model(batch(step, torch.distributed.get_rank())).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        torch_bridge.advance(model)


def assert_trains_like(model, alone, dtype=torch.float32):
    """`alone` takes both ranks' batches, and after each step the sharded model's weights."""
    optimizer, rank = torch.optim.SGD(model.parameters(), 0.1), torch.distributed.get_rank()
    for step in range(2):
        inputs = [batch(step, each, dtype).requires_grad_() for each in (rank, 0, 1)]
        outputs, gradients = [], []
        for each, x in zip((model, alone, alone), inputs, strict=True):
            alone.zero_grad()
            outputs.append(each(x))
            outputs[-1].square().mean().backward()
            gradients.append({name: whole(p.grad).float() for name, p in each.named_parameters() if p.requires_grad})
        assert_same(outputs[0], outputs[1 + rank])
        assert_same(inputs[0].grad, inputs[1 + rank].grad)
        for name, got in gradients[0].items():
            assert torch.equal(got, (gradients[1][name] + gradients[2][name]) / 2), name
        optimizer.step()
        optimizer.zero_grad()
        alone.load_state_dict(
            {name: whole(p) for name, p in model.named_parameters()} | dict(alone.named_buffers()), False
        )
        for each in (model, alone):
            torch_bridge.advance(each)
        torch.testing.assert_close(dict(model.named_buffers()), dict(alone.named_buffers()), rtol=0, atol=0)


def assert_exports_like(model, alone):
    got, want = torch_bridge.export(model), torch_bridge.export(alone)
    assert got.keys() == want.keys()
    for name in got:
        for part, expected in zip(jax.tree.leaves(got[name]), jax.tree.leaves(want[name]), strict=True):
            assert_same(part.astype(expected.dtype), expected)


def converted(recipe="fp8_delayed", **options):
    return torch_bridge.train_model(Model(**options), recipe)


def one_layer():
    """Each shape takes seconds to compile."""
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(32, 33, bias=False))


def both_orders(build, recipe, fp8_gather=True, **sharding):
    yield shard(torch_bridge.train_model(build(), recipe, fp8_gather=fp8_gather), **sharding)
    yield torch_bridge.train_model(shard(build(), **sharding), recipe, fp8_gather=fp8_gather)


def check_either_order():
    for model in both_orders(Model, "fp8_delayed"):
        assert_trains_like(model, alone := converted())
        model(batch(0, 0))  # Which leaves the root's weights gathered.
        assert_exports_like(model, alone)


def check_mixed_precision_in_each_kind_of_recipe():
    for recipe in ("fp8", "nvfp4"):
        for model in both_orders(one_layer, recipe, units=(), mp_policy=BF16, reshard_after_forward=True):
            alone = torch_bridge.train_model(one_layer().bfloat16(), recipe)
            assert_exports_like(model, alone)
            assert_trains_like(model, alone, torch.bfloat16)


def check_layers_that_are_units_and_have_run():
    model, alone = shard(Model(), ("block.0", "block.1", "frozen")), Model()
    with torch.no_grad():
        model(batch(0, 0))
    for fp8_gather in (True, False):
        torch_bridge.train_model(model, "fp8_delayed", fp8_gather=fp8_gather)
        assert_trains_like(model, torch_bridge.train_model(alone, "fp8_delayed"))


def check_other_meshes_and_placements():
    for shape in ((2, 1), (1, 2)):
        mesh = init_device_mesh("cpu", shape, mesh_dim_names=("replicas", "shards"))
        assert_trains_like(shard(converted(), mesh=mesh), converted())
    assert_trains_like(
        shard(converted(), shard_placement_fn=lambda p: Shard(p.ndim - 1) if p.ndim > 1 else None), converted()
    )


def check_recomputation():
    for is_reentrant in (False, True):
        model = converted(run=lambda block, x, way=is_reentrant: checkpoint(block, x, use_reentrant=way))
        assert_trains_like(shard(model), converted())


def check_tied_weights():
    def tied(skip, is_tied_first):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 32))
        if is_tied_first:
            model[1].weight = model[0].weight
        torch_bridge.train_model(model, "fp8_delayed", skip=skip)[1].weight = model[0].weight
        return model

    for way in (([], True), (["1"], True), ([], False), (["0"], False), (["1"], False)):
        assert_trains_like(shard(tied(*way), ()), tied(*way))


def check_a_weight_that_other_code_reads():
    model, x = shard(torch_bridge.train_model(one_layer(), "fp8"), ()), batch(0, 0)
    rounded = torch_bridge.fake_quantize(one_layer()[0].weight.detach(), "fp8")
    model[0].register_forward_hook(lambda layer, inputs, _: nn.functional.linear(*inputs, layer.weight))
    (y := model(x.requires_grad_())).sum().backward()
    torch.testing.assert_close(y, x @ rounded.T)
    torch.testing.assert_close(x.grad, rounded.sum(0).expand_as(x))
    torch.testing.assert_close(whole(model[0].weight.grad), x.sum(0).expand_as(rounded))


def check_a_checkpoint_resumes_a_model_built_on_meta(folder):
    optimizer = torch.optim.AdamW((model := shard(converted())).parameters(), 0.01)
    train(model, optimizer, (0, 1))
    dcp.save(dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True)), checkpoint_id=folder)
    saved = {name: whole(value).clone() for name, value in model.state_dict().items()}
    assert {type(value.to_local()) for value in model.state_dict().values() if isinstance(value, DTensor)} == {
        torch.Tensor
    }
    train(model, optimizer, (2,))
    with torch.device("meta"):
        empty = shard(converted()), torch_bridge.train_model(shard(Model()), "fp8_delayed")
    for resumed in empty:
        optimizer = torch.optim.AdamW(resumed.to_empty(device="cpu").parameters(), 0.01)
        state = dict(zip(("model", "optimizer"), get_state_dict(resumed, optimizer), strict=True))
        dcp.load(state, checkpoint_id=folder)
        set_state_dict(resumed, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
        train(resumed, optimizer, (2,))
        for name, value in model.state_dict().items():
            assert_same(whole(resumed.state_dict()[name]), whole(value))
    for unsharded in (converted(), Model()):
        dcp.load({"model": (state := unsharded.state_dict())}, checkpoint_id=folder)
        for name, value in state.items():
            assert_same(value, saved[name])


def gathers(model):
    """The type and the bytes of what this rank sends to each all-gather of a step."""
    sent = []

    class Watcher(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func is torch.ops.c10d._allgather_base_.default:
                sent.append((args[1].dtype, args[1].nbytes))
            return func(*args, **kwargs or {})

    with Watcher():
        model(batch(0, 0).requires_grad_()).sum().backward()
    return sent


def check_what_is_gathered():
    size, sharding = 17 * 32, {"units": (), "reshard_after_forward": True, "mp_policy": BF16}
    for model in both_orders(one_layer, "fp8", **sharding):
        assert gathers(model) == [(torch.uint8, size)] * 2
        model.load_state_dict(copy.deepcopy(model.state_dict()), assign=True)
        assert gathers(model) == [(torch.uint8, size)] * 2
        assert gathers(model.to_empty(device="cpu")) == [(torch.uint8, size)] * 2
    for model in both_orders(Model, "fp8_delayed"):  # Beside their f32 biases.
        assert set(gathers(model)) == {(torch.uint8, each) for each in (2 * size + 64, 16 * 32 + 64, 32 + 4)}
    for recipe, fp8_gather in (("nvfp4", True), ("fp8", False)):
        for model in both_orders(one_layer, recipe, fp8_gather, **sharding):
            assert gathers(model) == [(torch.bfloat16, 2 * size)] * 2


def check_no_whole_weight_is_kept_between_the_passes():
    for fp8_gather in (True, False):
        model, saved = next(both_orders(Model, "fp8_delayed", fp8_gather, reshard_after_forward=True)), []
        with torch.autograd.graph.saved_tensors_hooks(lambda t, saved=saved: saved.append(t) or t, lambda t: t):
            model(batch(0, 0).requires_grad_())
        assert [each.untyped_storage().nbytes() for each in saved if each.numel() >= 32 * 32] == [0, 0, 0]


def check_compiled_blocks():
    for is_unit in (False, True):  # A unit's own hooks break the graph.
        model = shard(converted(), ["block"] if is_unit else [], reshard_after_forward=True)
        model.block.compile(backend="aot_eager", fullgraph=not is_unit)
        assert_trains_like(model, converted())


def check_refusals():
    model = shard(converted(), ())
    for pack in (torch_bridge.rotate_model, lambda model: torch_bridge.quantize_model(model, "fp8")):
        with pytest.raises(RuntimeError, match="only whole weights can be packed"):
            pack(model)
    with pytest.raises(RuntimeError, match="the weight is sharded"):
        model.thin.quantized_weight()
    for call in (torch_bridge.export, lambda block: torch_bridge.train_model(block, "fp8")):
        with pytest.raises(RuntimeError, match="that fully_shard was given"):
            call(model.block)
    model.block.register_forward_hook(lambda block, inputs, y: block[0].weight.detach().zero_())
    with pytest.raises(RuntimeError, match="pass fp8_gather=False"):
        model(batch(0, 0))
    split = parallelize_module(Model(), init_device_mesh("cpu", (2,)), {"frozen": ColwiseParallel()})
    with pytest.raises(RuntimeError, match="skip tensor-parallel layers"):
        torch_bridge.train_model(split, "fp8")


def check_the_trainer_shares_amaxes(folder):
    rank = str(torch.distributed.get_rank())
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE="2", LOCAL_WORLD_SIZE="2", MASTER_ADDR="127.0.0.1")
    assert history_of_x(trained(folder, (1, 2, 8, 3), save_strategy="no")) == [0, 8, 2, 0, 0]


def main(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
    torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=int(rank), world_size=2)
    check_either_order()
    check_layers_that_are_units_and_have_run()
    check_mixed_precision_in_each_kind_of_recipe()
    check_other_meshes_and_placements()
    check_recomputation()
    check_tied_weights()
    check_a_weight_that_other_code_reads()
    check_a_checkpoint_resumes_a_model_built_on_meta(f"{folder}/checkpoint")
    check_what_is_gathered()
    check_no_whole_weight_is_kept_between_the_passes()
    check_compiled_blocks()
    check_refusals()
    check_the_trainer_shares_amaxes(folder)
    gc.collect()  # See test_ddp.py.
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
