"""Context parallelism: which tokens a rank holds, and the all-to-all around attention."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from transformer_fp8._core import checks, torch_internals
from transformer_fp8._core.extension import ops
from transformer_fp8._core.groups import find_group, group_name

_COMM_TYPES = ("p2p", "all_gather", "a2a", "a2a+p2p")


def _order(tokens: int, size: int, bounds: Tensor | None, device: Any) -> Tensor:
    """The place of each rank's tokens, one rank after another.

    Each sequence is cut into 2 * size chunks, and rank r holds chunks r and 2 * size - 1 - r.
    """
    chunks = 2 * size
    if tokens % chunks:
        raise ValueError(
            f"context parallelism on {size} ranks needs a multiple of {chunks} tokens, not {tokens}"
        )
    ends = torch.full((1,), tokens, device=device)
    # Tokens past the last bound are cut as one more sequence.
    bounds = torch.cat([torch.zeros_like(ends) if bounds is None else bounds.to(ends), ends])
    if len(bounds) > 2:
        torch_internals.assert_on_device(
            ((bounds % chunks == 0) & (bounds <= tokens)).all(),
            f"context parallelism on {size} ranks needs cu_seqlens that count all ranks' tokens, "
            f"and are multiples of {chunks}. Pad each sequence, and pass cu_seqlens_q_padded.",
        )
    held = torch.arange(tokens // size, device=device)
    sequence = torch.searchsorted(bounds // size, held, right=True) - 1
    start, end = bounds[sequence], bounds[sequence + 1]
    chunk, offset = (end - start) // chunks, held - start // size
    rank = torch.arange(size, device=device)[:, None]
    early, late = start + rank * chunk + offset, end - (rank + 2) * chunk + offset
    return torch.where(offset < chunk, early, late).flatten()


def context_indices(tokens: int, cp_group: Any, cu_seqlens: Tensor | None = None) -> Tensor:
    """Says which tokens this rank holds under context parallelism.

    With n ranks, each sequence is cut into 2n chunks, so its length must be a multiple of 2n. Rank
    r holds chunks r and 2n - 1 - r, which evens out the work of causal attention.

    Args:
        tokens: The length of the whole sequence, or for packed input the total length.
        cp_group: The process group for context parallelism. With None, this rank holds all the
            tokens.
        cu_seqlens: For packed input, the running total of the whole sequences' lengths. If there
            are gaps between them, pass the padded total.

    Returns:
        The indices of this rank's tokens along the sequence axis.
    """
    checks.check_sizes(0, tokens=tokens)
    device = None if cu_seqlens is None else cu_seqlens.device
    ranks = Ranks.of(cp_group, None, "a2a")
    if ranks is None:
        return torch.arange(tokens, device=device)
    return _order(tokens, ranks.size, cu_seqlens, device).chunk(ranks.size)[ranks.rank]


class Ranks(NamedTuple):
    group: str
    size: int
    rank: int

    @classmethod
    def of(cls, cp_group: Any, cp_global_ranks: Any, cp_comm_type: str | None) -> Ranks | None:
        """None on one rank."""
        checks.check_choice("cp_comm_type", cp_comm_type, (None, *_COMM_TYPES))
        if cp_group is None:
            return None
        if isinstance(cp_group, list | tuple):
            raise NotImplementedError(
                f"a cp_group of {len(cp_group)} groups is not implemented. Pass one group and "
                "cp_comm_type='a2a'."
            )
        name = group_name(cp_group, "cp_group")
        if cp_global_ranks is not None:
            members = torch.distributed.get_process_group_ranks(cp_group)
            if list(cp_global_ranks) != members:
                raise ValueError(f"cp_global_ranks={cp_global_ranks}, but cp_group has {members}")
        if cp_group.size() == 1:
            return None
        if cp_comm_type != "a2a":
            raise NotImplementedError(
                f"cp_comm_type={cp_comm_type!r} is not implemented. Pass cp_comm_type='a2a', which "
                "takes the tokens in the same order."
            )
        return cls(str(name), cp_group.size(), cp_group.rank())

    @property
    def members(self) -> list[int]:
        return torch.distributed.get_process_group_ranks(find_group(self.group))

    def whole(self, part: Tensor, format: str) -> Tensor:
        """An empty tensor with the leading axes of all ranks' tokens."""
        leading = part.shape[:1] if format == "thd" else part.shape[:2]
        shape = [*leading, 0]
        shape[_token_axis(format)] *= self.size
        return part.new_empty(shape)

    def own_heads(self, per_head: Tensor | None, axis: int) -> Tensor | None:
        """Of a tensor that has an entry for each head on `axis`, or is broadcast there."""
        if per_head is None or per_head.dim() < -axis or per_head.shape[axis] == 1:
            return per_head
        return per_head.chunk(self.size, axis)[self.rank]


def _token_axis(format: str) -> int:
    return 1 if format == "bshd" else 0


class Exchange(NamedTuple):
    """Moves one side's tokens, the queries' or the keys', between their two splits."""

    ranks: Ranks
    order: Tensor
    axis: int

    @classmethod
    def of(cls, ranks: Ranks, whole: Tensor, format: str, bounds: Tensor | None) -> Exchange:
        axis = _token_axis(format)
        bounds = bounds if format == "thd" else None
        return cls(ranks, _order(whole.shape[axis], ranks.size, bounds, whole.device), axis)

    def own(self, per_token: Tensor) -> Tensor:
        return per_token.index_select(self.axis, self.order.chunk(self.ranks.size)[self.ranks.rank])

    def by_heads(self, heads: Tensor) -> Tensor:
        """From this rank's tokens of all heads to all tokens of this rank's heads."""
        swapped: Tensor = ops.swap_split.default(
            heads, self.order, self.axis, True, self.ranks.group
        )
        return swapped

    def by_tokens(self, heads: Tensor) -> Tensor:
        swapped: Tensor = ops.swap_split.default(
            heads, self.order, self.axis, False, self.ranks.group
        )
        return swapped


def refuse_torch_context_parallel() -> None:
    """It works by replacing a Python function, which our operators do not call."""
    if torch_internals.in_context_parallel():
        raise NotImplementedError(
            "transformer_fp8's attention cannot run under torch's context_parallel: each rank "
            "would attend to its own tokens alone. Use set_context_parallel_group(cp_group, "
            "cp_comm_type='a2a')."
        )


class ContextParallel(nn.Module):
    """A module that attends, or holds one that does."""

    _cp: tuple[Any, ...] = ()  # the fields of `Ranks`, as plain values for pickles

    def set_context_parallel_group(
        self,
        cp_group: Any,
        cp_global_ranks: Any = None,
        cp_stream: Any = None,
        cp_comm_type: str = "p2p",
    ) -> None:
        """Starts or ends context parallelism, for this layer and the layers inside it.

        Args:
            cp_group: The process group whose ranks each pass a part of every sequence from now on.
                `distributed.context_indices` says which part. Its size must divide the number of
                key heads on a rank. None ends context parallelism.
            cp_global_ranks: The global ranks of `cp_group`. If given, they are only checked.
            cp_stream: Has no effect, since PyTorch's collectives choose their own stream.
            cp_comm_type: Must be `"a2a"` (all-to-all) if `cp_group` has more than one rank. The
                default and Transformer Engine's other kinds are not implemented.
        """
        ranks = Ranks.of(cp_group, cp_global_ranks, cp_comm_type)
        members = [module for module in self.modules() if isinstance(module, ContextParallel)]
        if ranks is not None:
            for module in members:
                module._check_context(ranks)
        for module in members:
            module._cp = tuple(ranks or ())

    def _check_context(self, ranks: Any) -> None:
        pass

    @property
    def _ranks(self) -> Ranks | None:
        return Ranks(*self._cp) if self._cp else None

    @property
    def _cp_rank(self) -> int:
        return Ranks(*self._cp).rank if self._cp else 0

    @property
    def cp_group(self) -> Any:
        """The process group for context parallelism, or None."""
        return find_group(self._cp[0]) if self._cp else None
