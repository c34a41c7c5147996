"""What experts ask of a card."""

import host_grouped
import mixtures
import models
import pytest
import torch
from backends import host_card
from host_grouped import E4M3, Fault
from oracle import relative_error
from torch._subclasses.fake_tensor import FakeTensorMode

import transformer_fp8 as te
from transformer_fp8._core.extension import ops

pytestmark = pytest.mark.filterwarnings("ignore:transformer_fp8. an expert gets fewer")
WAITS = {"aten::_local_scalar_dense", "aten::nonzero", "aten::bincount", "aten::masked_select"}


def experts_and_step(count, name="gpt_oss", dtype=torch.bfloat16):
    experts = te.convert(
        mixtures.experts_of(mixtures.tiny(name, num_local_experts=count)).to(dtype)
    )
    batch = mixtures.batch_for(experts)
    leaves = [batch[0], batch[2], *experts.parameters()]
    return lambda: torch.autograd.grad(experts(*batch).sum(), leaves)


def launches(count, name):
    step = experts_and_step(count, name)
    with host_card() as (_, counts), models.profile() as profile:
        step()
        ours = counts.kernels, counts.products, host_grouped.calls()

    def is_ours(event):
        parent = event.cpu_parent
        return parent is None or (not parent.name.endswith("grouped_mm") and is_ours(parent))

    # On a CPU, `zero_` calls `fill_` only above some size.
    names = (event.name for event in profile.events() if is_ours(event))
    return ours, sorted(name for name in names if name != "aten::fill_")


@pytest.mark.parametrize("name", ["mixtral", "gpt_oss"])
def test_on_sm_90_a_step_never_waits_and_its_launches_do_not_grow(name):
    (ours, operators), more = launches(3, name), launches(19, name)
    assert (ours, operators) == more
    # No call of cuBLASLt, and fast accumulation only forward.
    assert ours[1:] == (0, [True, True, False, False, False, False])
    assert not WAITS & set(operators)
    with host_card():
        assert len(ops.route(torch.zeros(4, 2).long(), 3, True)) == 5, "it has a table for the host"
    with torch.device("meta"):  # which has no values for the host to read
        experts_and_step(3, name)()


@pytest.mark.parametrize(("arch", "dtype"), [(89, torch.bfloat16), (90, torch.float16)])
def test_other_routes_read_the_counts_once_for_a_layer(arch, dtype):
    """In FP16, sm_90 has no grouped product for the gradients of the biases."""
    with FakeTensorMode():
        routing = ops.route(torch.zeros(4, 2, dtype=torch.long, device="cuda"), 3, False)
    assert [tensor.device.type for tensor in routing] == 5 * ["cuda"] + ["cpu"]
    step = experts_and_step(3, dtype=dtype)
    with host_card(arch=arch), torch.profiler.profile(record_shapes=True) as profile:
        step()
    events = profile.events()
    assert [event.name for event in events].count("transformer_fp8::route") == 1
    products = [event for event in events if event.name.startswith("transformer_fp8::grouped_")]
    assert [[2, 3] in event.input_shapes for event in products] == 8 * [True], "all get its table"


@pytest.mark.parametrize("fault", Fault)
def test_a_wrong_grouped_product_falls_back_loudly(fault):
    step = experts_and_step(3)
    expected = step()
    with host_card(probe=True, grouped_fault=fault) as (_, counts):
        with pytest.warns(RuntimeWarning, match="GROUPED PRODUCT FAILED ITS SELF-TEST"):
            found = step()
        assert counts.products > 0
    assert max(map(relative_error, found, expected)) < 0.03


def test_the_model_refuses_what_the_real_product_does():
    a, b = torch.ones(48, 32).to(E4M3), torch.ones(2, 16, 32).to(E4M3).mT
    scales = torch.ones(48), torch.ones(2, 16)

    def product(*ends, right=b):
        return torch._scaled_grouped_mm(a, right, *scales, torch.tensor(ends, dtype=torch.int32))

    with host_grouped.active():
        assert product(16, 32)[:, 0].nan_to_num(-1).tolist() == 32 * [32] + 16 * [-1]
        with pytest.raises(RuntimeError, match="empty"):
            product(0, 48)
        with pytest.raises(RuntimeError, match="major"):
            product(16, 48, right=b.contiguous())
    with host_grouped.active(arch=100), pytest.raises(RuntimeError, match="only sm_90"):
        product(16, 48)


def test_a_card_warns_once_of_too_few_rows(recwarn):
    with FakeTensorMode(), torch.device("cuda"), torch.no_grad():
        layer = te.GroupedLinear(2, 16, 16, recipe=te.Float8CurrentScaling())
        for rows, warnings in ((1600, 0), (1598, 1), (2, 1)):
            layer(torch.ones(rows, 16), [rows, 0])
            assert sum("fewer than 800 rows" in str(each.message) for each in recwarn) == warnings


def test_a_step_makes_no_host_synchronisation_on_a_real_card(gpu):
    if torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("only sm_90 has the grouped product")
    step = experts_and_step(8)
    step()
    torch.cuda.set_sync_debug_mode("error")
    try:
        assert all(grad is not None for grad in step())
    finally:
        torch.cuda.set_sync_debug_mode("default")
