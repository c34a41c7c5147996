"""`LayerNorm` and `RMSNorm`, and the norm at the front of a fused layer."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from transformer_fp8._core import checks, options
from transformer_fp8._core.extension import ops
from transformer_fp8._modules import inputs
from transformer_fp8._modules.base import TeModule
from transformer_fp8._parallel.tensor import TensorParallel


def _reset(weight: Tensor | None, bias: Tensor | None, zero_centered: bool) -> None:
    if weight is not None:
        nn.init.constant_(weight, 0 if zero_centered else 1)
    if bias is not None:
        nn.init.zeros_(bias)


class _Norm(TensorParallel, TeModule):
    _centered: bool
    weight: Any
    bias: Any

    def __init__(
        self,
        normalized_shape: int | Sequence[int] | None = None,
        eps: float = 1e-5,
        *,
        bias: bool | None = None,
        elementwise_affine: bool = True,
        zero_centered_gamma: bool = False,
        hidden_size: int | None = None,
        tp_group: Any = None,
        tp_size: int = 1,
        sequence_parallel: bool | None = None,
        device: Any = None,
        dtype: torch.dtype | None = None,
        params_dtype: torch.dtype | None = None,
        **unsupported: Any,
    ) -> None:
        options.reject_unsupported(type(self).__name__, unsupported)
        if (normalized_shape is None) == (hidden_size is None):
            raise TypeError(
                f"pass one of normalized_shape={normalized_shape} and hidden_size={hidden_size}"
            )
        if bias and not self._centered:
            raise ValueError("RMSNorm has no bias, but bias=True was passed")
        size: Any = hidden_size if normalized_shape is None else normalized_shape
        shape = tuple(size) if isinstance(size, Sequence) else (size,)
        for length in shape:
            checks.check_sizes(normalized_shape=length)
        checks.check_range(0, None, eps=eps)
        nn.Module.__init__(self)
        self._join(tp_group, tp_size, None, sequence_parallel)
        self.normalized_shape, self.eps = shape, eps
        self.elementwise_affine, self.zero_centered_gamma = elementwise_affine, zero_centered_gamma
        factory = {"device": device, "dtype": options.one_dtype(dtype, params_dtype)}
        for name, wanted in (("weight", True), ("bias", self._centered and bias is not False)):
            present = wanted and elementwise_affine
            self.register_parameter(
                name, nn.Parameter(torch.empty(shape, **factory)) if present else None
            )
        if sequence_parallel and tp_group is None and tp_size == 1:
            for parameter in self.parameters():
                vars(parameter)["sequence_parallel"] = True
        self.reset_parameters()
        self._is_built = True

    def reset_parameters(self, defer_init: bool = False) -> None:
        """Gives the parameters their initial values again.

        Parameters on the meta device are first given memory, on the current GPU if there is one.

        Args:
            defer_init: If True, the call does nothing.
        """
        if defer_init:
            return
        self._leave_meta_device()
        _reset(self.weight, self.bias, self.zero_centered_gamma)

    def forward(self, input: Tensor, *, _keep: Tensor | None = None) -> Tensor:
        """Normalises each token.

        Args:
            input: A tensor whose shape ends in `normalized_shape`.

        Returns:
            A tensor with the input's shape and dtype.
        """
        if inputs.is_unusual(input):
            return inputs.call(self, input)  # type: ignore[no-any-return]
        shape, axes = self.normalized_shape, len(self.normalized_shape)
        if input.shape[-axes:] != shape:
            raise RuntimeError(f"input of shape {tuple(input.shape)} does not end in {shape}")
        zero_centered = self.zero_centered_gamma and self.weight is not None
        gain = input.new_ones(shape) if self.weight is None else self.weight
        shift = None if self.bias is None else self.bias.flatten()
        if self.sequence_parallel:
            gain = self._summing_gradient(gain)
            shift = None if shift is None else self._summing_gradient(shift)
        output: Tensor = ops.norm.default(
            input.flatten(-axes),
            gain.flatten(),
            shift,
            self._centered,
            zero_centered,
            self.eps,
            _keep,
        )
        return output.view(input.shape) if axes > 1 else output


class LayerNorm(_Norm, nn.LayerNorm):
    """An `nn.LayerNorm` with Transformer Engine's options.

    It never uses FP8, and its output has the input's dtype.

    Args:
        normalized_shape: The size of the last axis, or the sizes of the last few, over which each
            token is normalised.
        eps: A small number that is added to the variance before the square root is taken.
        bias: False leaves out the bias.
        elementwise_affine: Whether the layer has any parameters.
        zero_centered_gamma: Makes the norm multiply by `1 + weight` instead of by `weight`, which
            then starts at zero.
        hidden_size: Another name for `normalized_shape`. Pass exactly one of the two.
        tp_group: The process group over which `sequence_parallel` sums gradients.
        tp_size: The number of ranks in that group. It is needed only if you give the group later,
            with `set_tensor_parallel_group`.
        sequence_parallel: Says that each rank holds different tokens, so the parameters' gradients
            are summed over `tp_group`. With no group and no `tp_size`, the parameters are only
            given the attribute `sequence_parallel`, and the sum is left to you.
        device: Where the parameters are made. The default is PyTorch's default device.
        dtype: The parameters' dtype. The default is PyTorch's default dtype.
        params_dtype: Another name for `dtype`. If both are given, they must agree.
        **unsupported: Transformer Engine's other options. Each is accepted at its default, and
            raises `NotImplementedError` at another value. An unknown name raises `TypeError`.
    """

    _centered = True


class RMSNorm(_Norm, nn.RMSNorm):  # type: ignore[misc]
    """An `nn.RMSNorm` with Transformer Engine's options.

    It divides each token by its root mean square. It never uses FP8, and its output has the input's
    dtype.

    Args:
        normalized_shape: The size of the last axis, or the sizes of the last few, over which each
            token is normalised.
        eps: A small number that is added to the mean square before the square root is taken.
        bias: Must be False or None, since this norm has no bias.
        elementwise_affine: Whether the layer has any parameters.
        zero_centered_gamma: Makes the norm multiply by `1 + weight` instead of by `weight`, which
            then starts at zero.
        hidden_size: Another name for `normalized_shape`. Pass exactly one of the two.
        tp_group: The process group over which `sequence_parallel` sums gradients.
        tp_size: The number of ranks in that group. It is needed only if you give the group later,
            with `set_tensor_parallel_group`.
        sequence_parallel: Says that each rank holds different tokens, so the parameters' gradients
            are summed over `tp_group`. With no group and no `tp_size`, the parameters are only
            given the attribute `sequence_parallel`, and the sum is left to you.
        device: Where the parameters are made. The default is PyTorch's default device.
        dtype: The parameters' dtype. The default is PyTorch's default dtype.
        params_dtype: Another name for `dtype`. If both are given, they must agree.
        **unsupported: Transformer Engine's other options. Each is accepted at its default, and
            raises `NotImplementedError` at another value. An unknown name raises `TypeError`.
    """

    _centered = False


NORMS = {"LayerNorm": LayerNorm, "RMSNorm": RMSNorm}


class LeadingNorm(nn.Module):
    """`layer_norm_weight` and `layer_norm_bias`, under Transformer Engine's names."""

    layer_norm_weight: Tensor
    layer_norm_bias: Tensor | None

    def _register_norm(
        self,
        size: int,
        kind: str,
        eps: float,
        zero_centered: bool,
        returned: bool,
        factory: dict[str, Any],
    ) -> None:
        checks.check_choice("normalization", kind, NORMS)
        checks.check_range(0, None, eps=eps)
        self.normalization, self.eps = kind, eps
        self.zero_centered_gamma, self.return_layernorm_output = zero_centered, returned
        self.layer_norm_weight = nn.Parameter(torch.empty(size, **factory))
        shift = nn.Parameter(torch.empty(size, **factory)) if kind == "LayerNorm" else None
        self.register_parameter("layer_norm_bias", shift)

    def _reset_norm(self) -> None:
        _reset(self.layer_norm_weight, self.layer_norm_bias, self.zero_centered_gamma)

    def _norm(self) -> tuple[Any, ...]:
        """The operator arguments."""
        centered = self.normalization == "LayerNorm"
        parameters = self.layer_norm_weight, self.layer_norm_bias
        return (
            *parameters,
            centered,
            self.zero_centered_gamma,
            self.eps,
            self.return_layernorm_output,
        )
