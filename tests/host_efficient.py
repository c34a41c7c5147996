"""A strict model of PyTorch's CUDA memory-efficient attention operators, for CPU tensors.

Like host_flash.py, it refuses what they refuse or misread, and leaves NaN where they write nothing.
"""

import contextlib
import math

import torch
import torch.nn.functional as F


@contextlib.contextmanager
def active():
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_scaled_dot_product_efficient_attention", _forward, "CPU")
        library.impl("_scaled_dot_product_efficient_attention_backward", _backward, "CPU")
        yield


def _require(condition, complaint):
    if not condition:
        raise RuntimeError(f"efficient attention: {complaint}")


def _check_rows(name, tensor, dtype):
    _require(tensor.dtype == dtype != torch.float64, f"{name} is {tensor.dtype}")
    steps = [tensor.data_ptr(), *(stride * tensor.element_size() for stride in tensor.stride()[:3])]
    aligned = tensor.stride(3) == 1 and all(step % 16 == 0 for step in steps)
    _require(aligned, f"the rows of {name} are not aligned to 16 bytes")


def _scores(query, key, value, bias, dropout_p, is_causal, scale):
    """Tensors are [batch, heads, tokens, width]."""
    _require(dropout_p == 0, "dropout is not modelled")
    for name, tensor in {"query": query, "key": key, "value": value}.items():
        _check_rows(name, tensor, query.dtype)
        _require(tensor.shape[:2] == query.shape[:2], f"{name} differs in batch or heads")
        _require(tensor.numel() and tensor.shape[3] * tensor.element_size() % 16 == 0, "bad width")
    scores = query.float() @ key.float().mT * scale
    if bias is not None:
        _check_rows("the bias", bias, query.dtype)
        _require(bias.shape == scores.shape, f"the bias has shape {bias.shape}")
        scores += bias
    if is_causal:  # from the top left
        scores.masked_fill_(torch.ones(scores.shape[2:], dtype=torch.bool).triu(1), -math.inf)
    return scores


def _like(tensor, values):
    return values.to(tensor.dtype).transpose(1, 2).contiguous().transpose(1, 2)


def _forward(query, key, value, bias, keeps_lse, dropout_p=0.0, is_causal=False, *, scale):
    scores = _scores(query, key, value, bias, dropout_p, is_causal, scale)
    lse = F.pad(scores.logsumexp(-1), (0, -query.shape[2] % 32), value=math.nan)
    out = _like(query, scores.softmax(-1) @ value.float())
    seed, offset = torch.zeros(2, dtype=torch.int64)
    return out, lse if keeps_lse else lse[..., :0], seed, offset


def _backward(
    grad,
    query,
    key,
    value,
    bias,
    out,
    lse,
    _seed,
    _offset,
    dropout_p,
    wanted,
    is_causal=False,
    *,
    scale,
):
    scores = _scores(query, key, value, bias, dropout_p, is_causal, scale)
    queries = query.shape[2]
    shape = (*query.shape[:2], queries + -queries % 32)
    _require(lse.shape == shape and lse.is_contiguous(), f"the log-sum-exp is not a dense {shape}")
    _require(out.transpose(1, 2).is_contiguous(), "the output is not dense, with tokens first")
    _require(not wanted[3], "the bias's gradient is not modelled")
    weights, grad = (scores - lse[..., :queries, None]).exp(), grad.float()
    of_scores = weights * (grad @ value.float().mT - (grad * out).sum(-1, keepdim=True)) * scale
    grads = (of_scores @ key.float(), of_scores.mT @ query.float(), weights.mT @ grad)
    return *(_like(query, each) for each in grads), None
