"""Stacks of experts, which checkpoints hold as a matrix or two for each expert."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from transformer_fp8._core.specs import BLOCK_SIDE, Grain
from transformer_fp8._export.casting import Stored
from transformer_fp8._export.forms import COMPRESSED_TENSORS, Form

ONE_TENSOR = "on disk its experts are one tensor, which readers take only in high precision"
NO_ACTIVATION = "transformers cannot build its experts in FP8: pass format='compressed-tensors'"
_LLAMA_4_PARTS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}


class Piece(NamedTuple):
    """A matrix on disk: some of one expert's rows, as [out, in]."""

    key: str
    expert: int
    start: int
    shape: torch.Size

    def of(self, stack: Tensor) -> Tensor:
        return stack[self.expert, self.start : self.start + self.shape[0]]

    def of_stored(self, stack: Stored) -> Stored:
        codes, scale_inv = self.of(stack.codes).contiguous(), stack.scale_inv[self.expert]
        if stack.grain is Grain.TILE:
            if self.start % BLOCK_SIDE:  # each row takes a copy of its tiles' scales
                rows = scale_inv.repeat_interleave(BLOCK_SIDE, dim=0)[None]
                own = self._replace(expert=0).of(rows).clone()
                return stack._replace(codes=codes, scale_inv=own, grain=Grain.BLOCK)
            tiles = scale_inv[self.start // BLOCK_SIDE :][: len(range(0, len(codes), BLOCK_SIDE))]
            return stack._replace(codes=codes, scale_inv=tiles.clone())
        rows = self.of(stack.scale_inv).clone()
        if (rows == rows[0]).all():  # as it was published, if that was with one scale
            return stack._replace(codes=codes, scale_inv=rows[0, 0].clone(), grain=Grain.TENSOR)
        return stack._replace(codes=codes, scale_inv=rows)


Pieces = dict[str, list[Piece]]  # by the stack's attribute


def row_numbers(shape: torch.Size) -> Tensor:
    """Stands in for a stack, to find where a conversion sends each row.

    It has two columns, since transformers 5.17 squeezes a lone one away.
    """
    experts, rows, _ = shape
    return torch.arange(experts * rows, device="cpu").view(experts, rows, 1).expand(-1, -1, 2)


def pieces_from(numbers: dict[str, Tensor], shape: torch.Size) -> list[Piece] | None:
    """From what became of `row_numbers`, if that is matrices of neighbouring rows."""
    _, rows, cols = shape
    pieces = []
    for key, matrix in numbers.items():
        if not key.endswith(".weight") or matrix.shape[1:] != (2,):
            return None
        if (matrix.diff(dim=0) != 1).any():
            return None
        expert, start = divmod(int(matrix[0, 0]), rows)
        if start + len(matrix) > rows:
            return None
        pieces.append(Piece(key, expert, start, torch.Size((len(matrix), cols))))
    return pieces


def llama_4_pieces(disk_key: str, shape: torch.Size) -> list[Piece]:
    """As Meta publishes it in FP8, and as readers of compressed-tensors build it."""
    owner, _, attribute = disk_key.rpartition(".")
    experts, cols, rows = shape
    parts = _LLAMA_4_PARTS[attribute]
    size = torch.Size((rows // len(parts), cols))
    return [
        Piece(f"{owner}.{expert}.{part}.weight", expert, index * size[0], size)
        for expert in range(experts)
        for index, part in enumerate(parts)
    ]


def by_expert(pieces: list[Piece]) -> Iterator[list[Piece]]:
    """A server stacks each of these lists."""
    for expert in sorted({piece.expert for piece in pieces}):
        yield [piece for piece in pieces if piece.expert == expert]


def misfit(pieces: Pieces, form: Form) -> str | None:
    # transformers cannot spread finer scales over experts, and vLLM refuses one scale for a matrix
    # beside one for each token.
    if form.format == COMPRESSED_TENSORS and form.grain is not Grain.ROW:
        return (
            "in this format readers take experts only with row scales: pass "
            "Float8RowwiseScaling(), or for blocks format='fp8'"
        )
    for piece in (piece for stack in pieces.values() for piece in stack):
        if reason := form.misfit(piece.shape):
            return reason
        # transformers and servers join the scales of gate and up as they join the bytes.
        if form.grain is Grain.TILE and piece.start % BLOCK_SIDE:
            return f"its experts' width is not a multiple of {BLOCK_SIDE}"
    return None
