"""DCP saves a tensor-parallel model, and loads it on another number of ranks."""

import backends
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from oracle import relative_error
from ranks import run_ranks
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_state_dict,
    set_model_state_dict,
    set_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import transformer_fp8 as te

# Delayed state, but no rounding to FP8 that would differ with the split.
RECIPE = te.DelayedScaling(override_linear_precision=(True, True, True), amax_history_len=4)
STACKED = {"fuse_qkv_params": True, "qkv_weight_interleaved": False, "activation": "swiglu"}


def build(seed, tensor, fsdp):
    options = {"hidden_dropout": 0, "attention_dropout": 0, "recipe": RECIPE}
    if tensor > 1:
        mesh = init_device_mesh("cpu", (fsdp, tensor), mesh_dim_names=("data", "tensor"))
        options |= {"tp_group": mesh["tensor"].get_group(), "set_parallel_mode": True}
    torch.manual_seed(seed)
    with torch.device("meta" if fsdp > 1 else "cpu"):
        model = nn.Sequential(
            te.TransformerLayer(32, 20, 8, 4, **STACKED, **options),
            te.TransformerLayer(32, 20, 4, **options),
        )
    if fsdp > 1:
        fully_shard(model, mesh=mesh["data"]).to_empty(device="cpu")
        for module in model.modules():
            if hasattr(module, "reset_parameters"):
                module.reset_parameters()
    # A large eps, so that gradients which are rounding alone move nothing.
    return model, torch.optim.Adam(model.parameters(), lr=0.01, eps=0.01)


def train(model, optimizer, step):
    input = torch.randn(6, 2, 32, generator=torch.Generator().manual_seed(step))
    output = model(input)
    output.square().sum().backward()
    te.distributed.clip_grad_norm_(model, 5)
    optimizer.step()
    optimizer.zero_grad()
    return output.detach() - input


def state_of(model, optimizer):
    weights, moments = get_state_dict(model, optimizer)
    return {"model": weights, "optimizer": moments, "fp8": te.ScalingState(model)}


def resumed(folder, tensor, fsdp):
    model, optimizer = build(1 + tensor, tensor, fsdp)
    state = state_of(model, optimizer)
    dcp.load(state, checkpoint_id=folder)
    set_state_dict(
        model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
    )
    return model, optimizer


def _pass_it_on(rank, folder):
    """One rank's checkpoint goes to 2 x 2 ranks, then to 4, and back. Each makes two steps."""
    outputs = []
    for stage, (tensor, fsdp) in enumerate([(2, 2), (4, 1)]):
        model, optimizer = resumed(f"{folder}/{stage}", tensor, fsdp)
        outputs += [train(model, optimizer, 2 * stage + step) for step in (2, 3)]
        state, target = state_of(model, optimizer), f"{folder}/{stage + 1}"
        if stage == 0:
            dcp.async_save(state, checkpoint_id=target).result()
        else:
            dcp.save(state, checkpoint_id=target)
        dist.barrier()

    whole, model = build(0, 1, 1)[0].state_dict(), build(1, 2, 2)[0]
    set_model_state_dict(model, dict(whole), options=StateDictOptions(full_state_dict=True))
    assert all(torch.equal(v.full_tensor(), whole[k]) for k, v in model.state_dict().items())
    return outputs


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_training_goes_on_through_other_degrees(tmp_path):
    model, optimizer = build(0, 1, 1)
    expected = [train(model, optimizer, step) for step in range(2)]
    dcp.save(state_of(model, optimizer), checkpoint_id=tmp_path / "0")
    expected += [train(model, optimizer, step) for step in range(2, 8)]

    by_rank = run_ranks(4, _pass_it_on, str(tmp_path))
    last = resumed(tmp_path / "2", 1, 1)
    ending = [train(*last, step) for step in (6, 7)]
    for outputs in by_rank:
        errors = list(map(relative_error, outputs + ending, expected[2:]))
        assert all(error < 2e-5 for error in errors), errors


def test_a_ranks_part_of_version_1_loads():
    """Both files hold rank 0's half of a column-parallel weight that counts from 0 to 11."""
    data = backends.ROOT / "tests/data"
    pickled = torch.load(data / "split-layer-v1.pt", weights_only=False)
    loaded = te.Linear(3, 4, bias=False, tp_size=2, parallel_mode="column")
    state = torch.load(data / "split-state-v1.pt", weights_only=True)
    loaded.load_state_dict(state)
    for layer in (pickled, loaded):
        entry = layer.state_dict()["weight"]
        assert entry.shape == (4, 3)
        assert entry.to_local().tolist() == [[0, 1, 2], [3, 4, 5]]
        with pytest.raises(RuntimeError, match="tp_size=2 needs its group"):
            layer(torch.ones(1, 3))

    state["weight"].tensor_parallel_part[0] = 2
    with pytest.raises(ValueError, match=r"version 2\. Upgrade"):
        loaded.load_state_dict(state)
