"""`Fp8Padding` and `Fp8Unpadding`. Our layers need neither, but ported programs call them."""

from __future__ import annotations

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from transformer_fp8._core import checks
from transformer_fp8._core.specs import ALIGNMENT, MICRO_WIDTH
from transformer_fp8._modules.permutation import check_counts
from transformer_fp8._precision import regions


class _Padding(nn.Module):
    def __init__(self, num_gemms: int, align_size: int | None = None) -> None:
        checks.check_sizes(num_gemms=num_gemms, align_size=1 if align_size is None else align_size)
        super().__init__()
        self.num_gemms, self.align_size = num_gemms, align_size

    def _padded(self, counts: Sequence[int]) -> list[int]:
        # Kept from the first call: a recomputation runs outside the context that decides it.
        if self.align_size is None:
            setting = regions.current()
            is_mx = setting is not None and setting.recipe is not None and setting.recipe.mxfp8()
            self.align_size = MICRO_WIDTH if is_mx else ALIGNMENT
        multiple = self.align_size
        return [(int(count) + multiple - 1) // multiple * multiple for count in counts]


class Fp8Padding(_Padding):
    """Appends rows of zeros to each group of rows, up to a multiple of `align_size`.

    `GroupedLinear` takes groups of any size, so only programs written for Transformer Engine need
    this.

    Args:
        num_gemms: The number of groups, which is the number of experts.
        align_size: The multiple to which each group is padded. The default is 16, or 32 if the
            first call runs inside an `fp8_autocast` with `MXFP8BlockScaling`.
    """

    def forward(self, inp: Tensor, m_splits: Sequence[int]) -> tuple[Tensor, list[int]]:
        """Pads each group.

        Args:
            inp: A tensor of shape `[rows, width]`, with one group after another.
            m_splits: The number of rows in each group.

        Returns:
            The padded rows, and the list of the groups' new sizes.
        """
        rows = inp.reshape(-1, inp.shape[-1])
        check_counts("m_splits", m_splits, rows.shape[0], self.num_gemms)
        padded = self._padded(m_splits)
        if sum(padded) == rows.shape[0]:
            return inp, padded
        groups = zip(rows.split(list(m_splits)), padded, strict=True)
        return torch.cat([F.pad(group, (0, 0, 0, n - len(group))) for group, n in groups]), padded


class Fp8Unpadding(_Padding):
    """Removes the rows that an `Fp8Padding` with the same arguments added.

    Args:
        num_gemms: The number of groups, which is the number of experts.
        align_size: The multiple to which each group is padded. The default is 16, or 32 if the
            first call runs inside an `fp8_autocast` with `MXFP8BlockScaling`.
    """

    def forward(self, inp: Tensor, m_splits: Sequence[int]) -> Tensor:
        """Drops each group's padding.

        Args:
            inp: The padded rows, of shape `[rows, width]`.
            m_splits: The number of rows that each group had before it was padded.

        Returns:
            The rows without their padding.
        """
        rows, padded = inp.reshape(-1, inp.shape[-1]), self._padded(m_splits)
        check_counts("the padded m_splits", padded, rows.shape[0], self.num_gemms)
        if sum(m_splits) == rows.shape[0]:
            return inp
        return torch.cat([group[:n] for group, n in zip(rows.split(padded), m_splits, strict=True)])
