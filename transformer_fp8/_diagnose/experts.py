"""What a recipe should do to experts: the emulated casts, and a loop over the experts."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from transformer_fp8._convert import selection
from transformer_fp8._core.specs import ROLES, Role
from transformer_fp8._diagnose.emulation import Emulation, differentiated, weight_names
from transformer_fp8._integrations.experts.base import activated
from transformer_fp8._modules.grouped import GroupedModule
from transformer_fp8._modules.permutation import chunk_of_rows
from transformer_fp8._weights.store import store_of
from transformer_fp8.recipe import Float8RowwiseScaling, Recipe


def are_experts(module: nn.Module) -> bool:
    return isinstance(module, GroupedModule) or selection.expert_stacks(module) is not None


def recipe_as_run(recipe: Recipe) -> Recipe:
    return Float8RowwiseScaling(
        override_linear_precision=recipe.override_linear_precision,
        backward_override=recipe.backward_override,
    )


def run(
    emulation: Emulation, layer: Any, input: Tensor, routing: tuple[Any, ...], grad: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """As `Emulation.run`. `routing` is what the layer's forward takes after its input."""
    return differentiated(*forward(emulation, layer, input, routing), grad)


def forward(
    emulation: Emulation, layer: Any, input: Tensor, routing: tuple[Any, ...]
) -> tuple[Tensor, list[Tensor]]:
    """As `Emulation.forward`."""
    leaves = [input.detach().float().requires_grad_()]
    stacks = [_stack(layer, names) for names in weight_names(layer)]
    ids, weights = _choices(routing, input, len(stacks[0]))
    own = (ids >= 0) & (ids < len(stacks[0]))
    experts, order = ids[own].sort(stable=True)
    tokens = own.nonzero()[order, 0]
    counts = experts.bincount(minlength=len(stacks[0])).tolist()

    rows = leaves[0][tokens]
    for index, (names, stack) in enumerate(zip(weight_names(layer), stacks, strict=True)):
        leaves.append(stack.requires_grad_())
        rows = activated(layer, rows) if index else rows
        rows = _GroupedProduct.apply(rows, stack, counts, emulation, index * ROLES)
        if (bias := _bias(layer, names)) is not None:
            rows = rows + bias[experts]
        rows = rows.to(emulation.dtype).float()
    if getattr(layer, "has_post_expert_norm", False):
        rows = layer._apply_post_expert_norm(rows.to(emulation.dtype), experts).float()
    if weights is not None:
        rows = rows * weights[own][order, None].float()
    return rows.new_zeros(len(input), rows.shape[1]).index_add(0, tokens, rows), leaves


def weights_applied(layer: Any, input: Tensor, routing: tuple[Any, ...]) -> int:
    """Summed over the tokens, each of which meets only the weights of its own experts."""
    groups = [[getattr(layer, name) for name in names] for names in weight_names(layer)]
    experts = len(groups[0][0]) if groups[0][0].dim() > 2 else len(groups[0])
    ids, _ = _choices(routing, input, experts)
    # Llama 4's own code gives an expert a row of zeros for each token that did not choose it.
    rows = int(((ids >= 0) & (ids < experts) & input.any(1, keepdim=True)).sum())
    return rows * sum(part.numel() for parts in groups for part in parts) // experts


def _choices(routing: tuple[Any, ...], input: Tensor, experts: int) -> tuple[Tensor, Tensor | None]:
    if routing[1:] and isinstance(routing[1], Tensor):
        return routing[0], routing[1]
    # The rows are sorted: by counts, or in Llama 4 in equal shares.
    counts = routing[0] if routing else [len(input) // experts] * experts
    return chunk_of_rows(counts, input)[:, None], None


def _stack(layer: Any, names: list[str]) -> Tensor:
    """[experts, out, in]"""
    parts = [store_of(layer).dense(getattr(layer, name)).float() for name in names]
    stack = parts[0] if parts[0].dim() > 2 else torch.stack(parts)
    return (stack.mT if selection.is_flipped(layer) else stack).clone()


def _bias(layer: Any, names: list[str]) -> Tensor | None:
    if selection.expert_stacks(layer) is not None:
        bias = getattr(layer, f"{names[0]}_bias", None)
        return None if bias is None else bias.detach()
    _, biases = layer._parts()
    return torch.stack(biases).detach() if biases and not layer.return_bias else None


class _GroupedProduct(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, rows: Tensor, stack: Tensor, counts: list[int], emulation: Emulation, at: int
    ) -> Any:
        context.fields = counts, emulation, at
        weight = stack.detach().flatten(0, 1)
        emulation.operands |= {at + Role.INPUT: rows.detach(), at + Role.WEIGHT: weight}
        x, w = emulation.sides(0, (at + Role.INPUT, False), (at + Role.WEIGHT, False))
        return torch.cat(
            [a @ b.t() for a, b in zip(x.split(counts), w.view_as(stack), strict=True)]
        )

    @staticmethod
    def backward(context: Any, *grads: Tensor) -> Any:
        counts, emulation, at = context.fields
        x, w, g = range(at, at + ROLES)
        emulation.operands[g] = grads[0]
        dy, weight = emulation.sides(1, (g, False), (w, True))
        pairs = zip(dy.split(counts), weight.chunk(len(counts), 1), strict=True)
        input_grad = torch.cat([a @ b.t() for a, b in pairs])
        dy, rows = emulation.sides(2, (g, True), (x, True))
        pairs = zip(dy.split(counts, 1), rows.split(counts, 1), strict=True)
        return input_grad, torch.stack([a @ b.t() for a, b in pairs]), None, None, None
