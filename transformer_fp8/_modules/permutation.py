"""Transformer Engine's functions for sorting tokens by expert, and back.

A `row_id_map` is int32 [tokens, choices]: the row of each of a token's choices, or -1. With a mask,
every expert is a choice.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from transformer_fp8._core import checks, torch_internals
from transformer_fp8._core.extension import ops

_MAP_TYPES = ("mask", "index")


def moe_permute(
    inp: Tensor,
    routing_map: Tensor,
    num_out_tokens: int = -1,
    max_token_num: int = -1,
    map_type: str = "mask",
) -> tuple[Tensor, Tensor]:
    """Copies each token to the experts that it was routed to, as rows that are sorted by expert.

    Args:
        inp: The tokens, of shape `[tokens, width]`.
        routing_map: Where each token goes. As a mask it has shape `[tokens, experts]`, and is
            nonzero at each chosen expert. As indices it has shape `[tokens, top_k]`, and holds the
            chosen experts' numbers.
        num_out_tokens: The number of rows in the result. Choices that do not fit are dropped. With
            a mask you must give it. With indices, 0 or less means a row for every choice.
        max_token_num: Has no effect. It is accepted for Transformer Engine's programs.
        map_type: What `routing_map` holds, `"mask"` or `"index"`.

    Returns:
        The rows, and the `row_id_map` that `moe_unpermute` takes. That is an int32 tensor with the
        shape of `routing_map`, which holds the row of each choice, or -1.
    """
    checks.check_choice("map_type", map_type, _MAP_TYPES)
    if map_type == "index":
        rows = num_out_tokens if num_out_tokens > 0 else routing_map.numel()
        positions = ops.sort_tokens(routing_map, rows)
    else:
        rows, positions = num_out_tokens, _positions_of_mask(routing_map, num_out_tokens)
    return ops.gather_rows(inp, positions, rows), positions


def moe_permute_with_probs(
    inp: Tensor, probs: Tensor, routing_map: Tensor, num_out_tokens: int = -1
) -> tuple[Tensor, Tensor, Tensor]:
    """Sorts tokens by expert as `moe_permute` does, and their routing weights with them.

    Args:
        inp: The tokens, of shape `[tokens, width]`.
        probs: The router's weights, of shape `[tokens, experts]`.
        routing_map: A mask of shape `[tokens, experts]`, which is nonzero where a token goes to an
            expert.
        num_out_tokens: The number of rows in the result, which you must give. Choices that do not
            fit are dropped.

    Returns:
        The rows, each row's entry of `probs`, and the `row_id_map` for `moe_unpermute`.
    """
    rows, positions = moe_permute(inp, routing_map, num_out_tokens)
    return rows, _probs_of_rows(probs, positions, num_out_tokens), positions


def moe_permute_and_pad_with_probs(
    inp: Tensor, probs: Tensor, routing_map: Tensor, tokens_per_expert: Tensor, align_size: int
) -> tuple[Tensor, Tensor, Tensor, Tensor | None, Tensor]:
    """Does what `moe_permute_with_probs` does, and pads each expert's rows with zeros.

    It waits for the device, to learn the size of its result.

    Args:
        inp: The tokens, of shape `[tokens, width]`.
        probs: The router's weights, of shape `[tokens, experts]`.
        routing_map: A mask of shape `[tokens, experts]`, which is nonzero where a token goes to an
            expert.
        tokens_per_expert: A tensor with the number of tokens that go to each expert. It must agree
            with `routing_map`.
        align_size: The multiple to which each expert's number of rows is padded.

    Returns:
        The rows, each row's entry of `probs`, the `row_id_map` and the `pad_offsets` for
        `moe_unpermute`, and each expert's padded number of rows. `pad_offsets` is None if no row
        was added.
    """
    checks.check_sizes(align_size=align_size)
    if tokens_per_expert.shape != routing_map.shape[1:]:
        raise ValueError(
            f"tokens_per_expert has shape {tuple(tokens_per_expert.shape)}, but routing_map has "
            f"{routing_map.shape[-1]} experts"
        )
    added = -tokens_per_expert % align_size  # what each count lacks of the next multiple
    in_mask = (routing_map != 0).sum(0).to(tokens_per_expert)
    counts, expected = torch.stack([tokens_per_expert, in_mask]).tolist()
    if counts != expected:
        raise ValueError(f"tokens_per_expert is {counts}, but routing_map has {expected}")
    count, padding = sum(counts), sum(-each % align_size for each in counts)
    positions = _positions_of_mask(routing_map, count)
    offsets = (added.cumsum(0) - added).to(inp.device) if padding else None
    padded = _shifted(positions, offsets)
    return (
        ops.gather_rows(inp, padded, count + padding),
        _probs_of_rows(probs, padded, count + padding),
        positions,
        offsets,
        tokens_per_expert + added,
    )


def moe_unpermute(
    inp: Tensor,
    row_id_map: Tensor,
    merging_probs: Tensor | None = None,
    restore_shape: Sequence[int] | None = None,
    map_type: str = "mask",
    probs: Tensor | None = None,
    pad_offsets: Tensor | None = None,
) -> Tensor:
    """Brings the experts' results back to their tokens, and sums each token's rows.

    The sum is taken in FP32 and in a fixed order.

    Args:
        inp: The experts' results, of shape `[rows, width]`.
        row_id_map: The map that the permuting function returned.
        merging_probs: A weight for each row in the sum, with the shape of the routing map. By
            default all weights are 1.
        restore_shape: The shape of the result, `(tokens, width)`. If given, it is only checked.
        map_type: `"mask"` or `"index"`. Both kinds of `row_id_map` are read in the same way.
        probs: An older name for `merging_probs`. Pass only one of the two.
        pad_offsets: The offsets that `moe_permute_and_pad_with_probs` returned, if the rows are
            padded.

    Returns:
        A tensor of shape `[tokens, width]`.
    """
    checks.check_choice("map_type", map_type, _MAP_TYPES)
    if probs is not None and merging_probs is not None:
        raise ValueError("pass merging_probs or its old name probs, and not both")
    shape = (row_id_map.shape[0], inp.shape[-1])
    if restore_shape is not None and tuple(restore_shape) != shape:
        raise ValueError(f"restore_shape is {tuple(restore_shape)}, but the rows give {shape}")
    weights = probs if merging_probs is None else merging_probs
    positions, rows = _shifted(row_id_map, pad_offsets), inp.shape[0]
    _require((positions < rows).all(), "row_id_map names more rows than inp has", rows)
    output: Tensor = ops.combine_rows(inp, positions, weights)
    return output


def moe_sort_chunks_by_index(inp: Tensor, split_sizes: Tensor, sorted_index: Tensor) -> Tensor:
    """Cuts rows into chunks and reorders the chunks, as is needed after an all-to-all.

    Args:
        inp: The rows, of shape `[rows, width]`.
        split_sizes: A tensor with the number of rows in each chunk. They must add up to all the
            rows.
        sorted_index: A tensor with the chunks' numbers in their new order. It must name each chunk
            once.

    Returns:
        The rows in their new order.
    """
    output: Tensor = ops.gather_rows(
        inp, _positions_of_chunks(inp, split_sizes, sorted_index), inp.shape[0]
    )
    return output


def moe_sort_chunks_by_index_with_probs(
    inp: Tensor, probs: Tensor, split_sizes: Tensor, sorted_index: Tensor
) -> tuple[Tensor, Tensor]:
    """Reorders chunks as `moe_sort_chunks_by_index` does, and their routing weights with them.

    Args:
        inp: The rows, of shape `[rows, width]`.
        probs: A weight for each row, of shape `[rows]`.
        split_sizes: A tensor with the number of rows in each chunk. They must add up to all the
            rows.
        sorted_index: A tensor with the chunks' numbers in their new order. It must name each chunk
            once.

    Returns:
        The rows and the weights, both in their new order.
    """
    positions, rows = _positions_of_chunks(inp, split_sizes, sorted_index), inp.shape[0]
    return ops.gather_rows(inp, positions, rows), _probs_of_rows(probs[:, None], positions, rows)


def check_counts(name: str, counts: Sequence[int] | Tensor, rows: int, chunks: int) -> None:
    if len(counts) != chunks:
        raise ValueError(f"{name} must hold {chunks} counts, not {len(counts)}")
    if isinstance(counts, Tensor):
        if counts.dim() != 1 or counts.is_floating_point():
            raise TypeError(
                f"{name} must be a vector of integers, not {counts.dtype} {counts.shape}"
            )
        _require(
            (counts.sum() == rows) & (counts >= 0).all(), f"{name} must count all the rows", counts
        )
    elif any(isinstance(count, float) for count in counts):
        raise TypeError(f"{name} must hold integers, not {list(counts)}")
    elif sum(counts) != rows or min(counts, default=0) < 0:
        raise ValueError(f"{name}={list(counts)} does not divide {rows} rows")


def _require(condition: Tensor, fault: str, value: object) -> None:
    """On a card it is checked there, with no wait, and so cannot name the value."""
    if not condition.is_cpu or torch.compiler.is_compiling():
        torch_internals.assert_on_device(condition, fault)
    elif not condition:
        raise ValueError(f"{fault}: {value}")


def chunk_of_rows(counts: Sequence[int] | Tensor, rows: Tensor) -> Tensor:
    sizes = counts if isinstance(counts, Tensor) else torch.tensor(counts, device="cpu")
    ends = sizes.to(rows.device, non_blocking=not rows.is_cpu).cumsum(0)
    return torch.searchsorted(ends, torch.arange(rows.shape[0], device=rows.device), right=True)


def _positions_of_mask(mask: Tensor, rows: int) -> Tensor:
    checks.check_sizes(0, num_out_tokens=rows)
    experts = torch.arange(mask.shape[-1], device=mask.device)
    positions: Tensor = ops.sort_tokens(torch.where(mask != 0, experts, -1), rows)
    return positions


def _positions_of_chunks(rows: Tensor, sizes: Tensor, order: Tensor) -> Tensor:
    check_counts("split_sizes", sizes, rows.shape[0], len(order))
    chunks, places = order.sort()
    is_permutation = (chunks == torch.arange(len(order), device=order.device)).all()
    _require(is_permutation, "sorted_index must name each chunk once", order)
    places = places.to(rows.device)[chunk_of_rows(sizes, rows)]
    positions: Tensor = ops.sort_tokens(places[:, None], rows.shape[0])
    return positions


def _probs_of_rows(probs: Tensor, positions: Tensor, rows: int) -> Tensor:
    if probs.shape != positions.shape:
        raise ValueError(
            f"probs must have shape {tuple(positions.shape)}, not {tuple(probs.shape)}"
        )
    column: Tensor = ops.gather_rows(probs.reshape(-1, 1), positions.reshape(-1, 1), rows)
    return column.squeeze(1)


def _shifted(positions: Tensor, offsets: Tensor | None) -> Tensor:
    if offsets is None:
        return positions
    return torch.where(positions < 0, -1, positions + offsets).int()
