"""The kernel of the fused loss, against float64."""

import pytest
import torch
import torch.nn.functional as F

from transformer_fp8._core.extension import ops

FORMS = {
    "plain": {},
    "scaled and smoothed": {"scale": 0.3, "smoothing": 0.2},
    "capped": {"scale": 1.5, "cap": 4.0, "smoothing": 0.1},
}


def exact(logits, targets, weights, factors, scale=1.0, cap=0.0, smoothing=0.0):
    leaf = logits.double().requires_grad_()
    seen = cap * (leaf * scale / cap).tanh() if cap else leaf * scale
    weights = None if weights is None else weights.double()
    losses = F.cross_entropy(seen, targets, weights, reduction="none", label_smoothing=smoothing)
    return losses.detach(), *torch.autograd.grad(losses, leaf, factors.double())


@pytest.mark.parametrize(
    ("form", "dtype", "classes", "weighted"),
    [
        ("plain", torch.float32, 1, False),
        ("plain", torch.bfloat16, 4608, False),
        ("plain", torch.float16, 531, True),
        ("scaled and smoothed", torch.float32, 4099, True),
        ("scaled and smoothed", torch.bfloat16, 37, False),
        ("capped", torch.float32, 1030, False),
        ("capped", torch.bfloat16, 64, True),
    ],
)
def test_losses_and_gradients(form, dtype, classes, weighted, every_backend):
    room = (3 * torch.randn(4, classes + 16)).to(dtype)
    before, logits = room.clone(), room[:, :classes]
    targets = torch.tensor([0, -100, classes - 1, classes // 2])
    weights, factors = torch.rand(classes) if weighted else None, torch.randn(4)
    losses, grad = exact(logits, targets, weights, factors, **FORMS[form])

    alone = ops.cross_entropy_rows(logits, targets, weights, None, **FORMS[form])
    assert torch.equal(room, before)
    found = ops.cross_entropy_rows(logits, targets, weights, factors, **FORMS[form])
    assert torch.equal(found, alone)
    assert torch.equal(room[:, classes:], before[:, classes:])
    # Logits of up to 16 carry an FP32 error of 16 eps into the loss and into each exponential.
    fp32, facts = 2 * 16 * torch.finfo(torch.float32).eps, torch.finfo(dtype)
    torch.testing.assert_close(found.double(), losses, rtol=0, atol=2 * fp32)
    floor = facts.smallest_normal * facts.eps + fp32 * grad.abs().amax(1, keepdim=True)
    assert ((logits - grad).abs() <= (facts.eps / 2 + fp32) * grad.abs() + floor).all()


def test_extreme_logits_stay_in_their_rows(every_backend):
    logits = torch.randn(6, 600)
    logits[0, :550], logits[1, 7], logits[2, 9] = -torch.inf, 3e38, torch.nan
    logits[3, 9], logits[4] = torch.inf, torch.nan
    targets, factors = torch.tensor([560, 7, 1, 1, -100, 600]), torch.ones(6)
    losses, grad = exact(logits[:2], targets[:2], None, factors[:2])
    found = ops.cross_entropy_rows(logits, targets, None, factors)
    torch.testing.assert_close(found[:2], losses.float())
    torch.testing.assert_close(logits[:2], grad.float())
    assert (logits[0, :550] == 0).all()
    assert found.isnan().tolist() == [False, False, True, True, False, True]
    assert found[4] == 0
    assert (logits[4] == 0).all()
