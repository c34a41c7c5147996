"""`LayerNormLinear` and `LayerNormMLP`."""

from __future__ import annotations

from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor, nn

from transformer_fp8._core import checks, options
from transformer_fp8._core.attributes import derived
from transformer_fp8._core.extension import ops
from transformer_fp8._core.specs import ACTIVATIONS
from transformer_fp8._modules import inputs
from transformer_fp8._modules.base import Fp8Module
from transformer_fp8._modules.linear import InitMethod, Projection, Split, listed
from transformer_fp8._modules.norm import LeadingNorm
from transformer_fp8._modules.shortcuts import Skip, passes_input
from transformer_fp8._parallel.tensor import GetTracker, TensorParallel
from transformer_fp8._precision.layer import FP8_OFF
from transformer_fp8._weights.store import store_of
from transformer_fp8.recipe import Recipe

_GATED = {
    "geglu": "gelu",
    "geglu_exact": "gelu_exact",
    "qgeglu": "qgelu",
    "swiglu": "silu",
    "reglu": "relu",
    "sreglu": "srelu",
    "glu": "sigmoid",
}


def te_init(weight: Tensor) -> None:
    nn.init.normal_(weight, std=0.023)


def _initialise(weights: list[Tensor], biases: list[Tensor], method: InitMethod | None) -> None:
    with torch.no_grad():
        for weight in weights:
            (method or te_init)(weight)
        for bias in biases:
            bias.zero_()


def _result(outputs: list[Tensor], return_bias: bool, bias: Tensor | None) -> Any:
    """The output, then the bias and the norm's output if they were asked for."""
    items = (outputs[0], bias, *outputs[1:]) if return_bias else tuple(outputs)
    return items if len(items) > 1 else items[0]


class LayerNormLinear(Projection, LeadingNorm):
    """A norm followed by a `Linear`, as one layer.

    In FP8 the norm is computed while its result is being cast, so that result is not stored in high
    precision unless you ask for it. The norm's parameters are `layer_norm_weight` and
    `layer_norm_bias`.

    Args:
        in_features: The width of each input row.
        out_features: The width of each output row.
        eps: A small number that the norm adds to the variance, or to the mean square, before it
            takes the square root.
        bias: Whether the linear part has a bias, which starts at zero. A LayerNorm always has its
            own.
        normalization: The kind of norm, `"LayerNorm"` or `"RMSNorm"`.
        zero_centered_gamma: Makes the norm multiply by `1 + weight` instead of by `weight`, which
            then starts at zero.
        return_bias: Returns the bias beside the output instead of adding it, so that the caller can
            add it later.
        return_layernorm_output: Also returns the norm's output.
        parameters_split: Stores the weight and the bias in pieces, as `<name>_weight` and
            `<name>_bias`. Give a sequence of names for equal pieces, or a mapping from each name to
            its number of output features. The pieces are still multiplied in one product.
        init_method: A function that fills a weight in place. The default draws from a normal
            distribution with a standard deviation of 0.023.
        fuse_wgrad_accumulation: Adds the weight's gradient straight into `weight.main_grad`, a
            tensor that you must attach, instead of into `weight.grad`. It excludes splitting the
            weight with `parameters_split`.
        tp_group: The process group for tensor parallelism, whose ranks each hold a part of the
            weights.
        tp_size: The number of ranks in that group. It is needed only if you give the group later,
            with `set_tensor_parallel_group`.
        parallel_mode: `"column"` gives each rank some of the output features, and None leaves the
            weight whole. `"row"` is refused on more than one rank, since a norm reads whole rows.
        sequence_parallel: Gives each rank only its own slice of the input's first axis. A column
            layer gathers the slices after the norm.
        get_rng_state_tracker: A function that returns a `CudaRNGStatesTracker`. Each rank then
            draws its own part of the weights from the tracker. Without one, the weights are drawn
            whole and then cut.
        params_dtype: The parameters' dtype. The default is PyTorch's default dtype.
        device: Where the parameters are made. The default is PyTorch's default device.
        recipe: The layer's own FP8 recipe. Without one, it uses FP8 only inside `fp8_autocast`.
        name: A label for the layer, which is kept as the attribute `name`.
        **unsupported: Transformer Engine's other options. Each is accepted at its default, and
            raises `NotImplementedError` at another value. An unknown name raises `TypeError`.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        eps: float = 1e-5,
        *,
        bias: bool = True,
        normalization: str = "LayerNorm",
        zero_centered_gamma: bool = False,
        return_bias: bool = False,
        return_layernorm_output: bool = False,
        parameters_split: Split | None = None,
        init_method: InitMethod | None = None,
        fuse_wgrad_accumulation: bool = False,
        tp_group: Any = None,
        tp_size: int = 1,
        parallel_mode: str | None = None,
        sequence_parallel: bool = False,
        get_rng_state_tracker: GetTracker | None = None,
        params_dtype: torch.dtype | None = None,
        device: Any = None,
        recipe: Recipe | None = None,
        name: str | None = None,
        _sections: tuple[int, ...] = (),
        **unsupported: Any,
    ) -> None:
        options.reject_unsupported("LayerNormLinear", unsupported)
        checks.check_sizes(in_features=in_features, out_features=out_features)
        super().__init__()
        self._join(tp_group, tp_size, parallel_mode, sequence_parallel, get_rng_state_tracker)
        if parallel_mode == "row" and self.tp_size > 1:
            raise NotImplementedError(
                "LayerNormLinear: parallel_mode='row' is not implemented, since a norm reads whole "
                "rows. Use LayerNorm and Linear."
            )
        self.name = name
        self.return_bias, self.fuse_wgrad_accumulation = return_bias, fuse_wgrad_accumulation
        self._init_method = init_method
        factory = {"device": device, "dtype": options.one_dtype(None, params_dtype)}
        self._register_norm(
            in_features, normalization, eps, zero_centered_gamma, return_layernorm_output, factory
        )
        sizes = options.split_sizes(parameters_split, out_features)
        self._register_parts(in_features, sizes, bias, factory, _sections)
        self.reset_parameters()
        self._finish_building(recipe, name)

    def reset_parameters(self, defer_init: bool = False) -> None:
        """Gives the parameters their initial values again.

        Parameters on the meta device are first given memory, on the current GPU if there is one.

        Args:
            defer_init: If True, the call does nothing.
        """
        if defer_init:
            return
        self._leave_meta_device()
        self._reset_norm()
        with store_of(self).initialising(self), self._initialising():
            _initialise(*self._parts(), self._init_method)

    def forward(
        self,
        inp: Tensor,
        is_first_microbatch: bool | None = None,
        *,
        _keep: Tensor | None = None,
        _skip: Skip | None = None,
        _split: tuple[int, ...] = (),
        **unsupported: Any,
    ) -> Any:
        """Normalises the input, and applies the linear part.

        Args:
            inp: A tensor of shape `[..., in_features]`.
            is_first_microbatch: For gradient accumulation. True casts the weights to FP8 and keeps
                the result, at two bytes for each weight, and False reuses it. None casts on every
                call. With `fuse_wgrad_accumulation`, True also overwrites `main_grad` instead of
                adding to it.
            **unsupported: Transformer Engine's other options. Each is accepted at its default, and
                raises `NotImplementedError` at another value. An unknown name raises `TypeError`.

        Returns:
            The output alone, or a tuple of the output, then the bias with `return_bias`, then the
            norm's output with `return_layernorm_output`.
        """
        options.reject_unsupported("LayerNormLinear.forward", unsupported)
        if inputs.is_unusual(inp):
            return inputs.call(self, inp, is_first_microbatch)
        weights, biases = self._parts()
        call = self._precision.call(inp, self.training) or FP8_OFF
        product = self._product(
            call, weights, [] if self.return_bias else biases, is_first_microbatch
        )
        passes = passes_input(_skip, inp)
        outputs = self._operator(ops.norm_linear.default)(
            inp, *self._norm(), *product, _keep, passes, _split, *self._parallel
        )
        if _skip is not None and passes:
            _skip.tensor = outputs.pop()
        if _split:
            outputs = [outputs[: len(_split)], *outputs[len(_split) :]]
        return _result(
            outputs, self.return_bias, self._returned(biases) if self.return_bias else None
        )

    def extra_repr(self) -> str:
        sizes = f"{self.in_features}, {self.out_features}"
        return f"{sizes}, {self.normalization}, recipe={self.recipe}{self._parallel_repr()}"


class LayerNormMLP(TensorParallel, Fp8Module, LeadingNorm):
    """A norm, a linear layer `fc1`, an activation and a linear layer `fc2`, as one layer.

    In FP8 the norm and the activation are computed while their results are being cast, so only the
    output of `fc1` is stored in high precision between them. With a gated activation, `fc1_weight`
    has twice as many rows: first the gate's, to which the activation is applied, and then those
    that multiply it.

    Args:
        hidden_size: The width of the input and of the output.
        ffn_hidden_size: The width inside the MLP, after the activation.
        eps: A small number that the norm adds to the variance, or to the mean square, before it
            takes the square root.
        bias: Whether `fc1` and `fc2` have biases, which start at zero.
        normalization: The kind of norm, `"LayerNorm"` or `"RMSNorm"`.
        activation: One of `"gelu"` (the tanh approximation), `"gelu_exact"`, `"qgelu"`
            (`x * sigmoid(1.702 * x)`), `"silu"`, `"relu"`, `"srelu"` (squared ReLU) and
            `"sigmoid"`. Their gated forms, in the same order, are `"geglu"`, `"geglu_exact"`,
            `"qgeglu"`, `"swiglu"`, `"reglu"`, `"sreglu"` and `"glu"`.
        zero_centered_gamma: Makes the norm multiply by `1 + weight` instead of by `weight`, which
            then starts at zero.
        return_bias: Returns the bias of `fc2` beside the output instead of adding it.
        return_layernorm_output: Also returns the norm's output.
        init_method: A function that fills `fc1_weight` in place. The default draws from a normal
            distribution with a standard deviation of 0.023.
        output_layer_init_method: The same for `fc2_weight`, with the same default.
        fuse_wgrad_accumulation: Adds each weight's gradient straight into `weight.main_grad`, a
            tensor that you must attach, instead of into `weight.grad`.
        checkpoint: Saves memory by keeping only the input, and running the layer again during the
            backward pass.
        tp_group: The process group for tensor parallelism, whose ranks each hold a part of the
            weights.
        tp_size: The number of ranks in that group. It is needed only if you give the group later,
            with `set_tensor_parallel_group`.
        set_parallel_mode: Divides `ffn_hidden_size` among the ranks of `tp_group`. It must be True
            if there is more than one.
        sequence_parallel: Gives each rank of `tp_group` only its own slice of the first axis of the
            input and of the output.
        get_rng_state_tracker: A function that returns a `CudaRNGStatesTracker`. Each rank then
            draws its own part of the weights from the tracker. Without one, the weights are drawn
            whole and then cut.
        seq_length: Has no effect. It is accepted for Transformer Engine's programs.
        micro_batch_size: Has no effect. It is accepted for Transformer Engine's programs.
        params_dtype: The parameters' dtype. The default is PyTorch's default dtype.
        device: Where the parameters are made. The default is PyTorch's default device.
        recipe: The layer's own FP8 recipe. Without one, it uses FP8 only inside `fp8_autocast`.
        name: A label for the layer, which is kept as the attribute `name`.
        **unsupported: Transformer Engine's other options. Each is accepted at its default, and
            raises `NotImplementedError` at another value. An unknown name raises `TypeError`.
    """

    fc1_bias: Tensor | None
    fc2_bias: Tensor | None

    def __init__(
        self,
        hidden_size: int,
        ffn_hidden_size: int,
        eps: float = 1e-5,
        *,
        bias: bool = True,
        normalization: str = "LayerNorm",
        activation: str = "gelu",
        zero_centered_gamma: bool = False,
        return_bias: bool = False,
        return_layernorm_output: bool = False,
        init_method: InitMethod | None = None,
        output_layer_init_method: InitMethod | None = None,
        fuse_wgrad_accumulation: bool = False,
        checkpoint: bool = False,
        tp_group: Any = None,
        tp_size: int = 1,
        set_parallel_mode: bool = False,
        sequence_parallel: bool = False,
        get_rng_state_tracker: GetTracker | None = None,
        seq_length: int | None = None,
        micro_batch_size: int | None = None,
        params_dtype: torch.dtype | None = None,
        device: Any = None,
        recipe: Recipe | None = None,
        name: str | None = None,
        **unsupported: Any,
    ) -> None:
        options.reject_unsupported("LayerNormMLP", unsupported)
        checks.check_sizes(hidden_size=hidden_size, ffn_hidden_size=ffn_hidden_size)
        checks.check_choice("activation", activation, (*ACTIVATIONS, *_GATED))
        super().__init__()
        self._join_as_pair(
            tp_group, tp_size, set_parallel_mode, sequence_parallel, get_rng_state_tracker
        )
        self.hidden_size, self.ffn_hidden_size, self.name = hidden_size, ffn_hidden_size, name
        self.activation, self.checkpoint = activation, checkpoint
        self.return_bias, self.fuse_wgrad_accumulation = return_bias, fuse_wgrad_accumulation
        self._init_methods = init_method, output_layer_init_method
        factory: dict[str, Any] = {"device": device, "dtype": options.one_dtype(None, params_dtype)}
        self._register_norm(
            hidden_size, normalization, eps, zero_centered_gamma, return_layernorm_output, factory
        )

        def parameter(*shape: int) -> nn.Parameter:
            return nn.Parameter(torch.empty(shape, **factory))

        width = self._share("ffn_hidden_size", ffn_hidden_size)
        rows = width * (2 if activation in _GATED else 1)
        self.fc1_weight = parameter(rows, hidden_size)
        self.register_parameter("fc1_bias", parameter(rows) if bias else None)
        self.fc2_weight = parameter(hidden_size, width)
        self.register_parameter("fc2_bias", parameter(hidden_size) if bias else None)
        self._mark_split_parameters()
        self.reset_parameters()
        self._finish_building(recipe, name)

    @derived
    def use_bias(self) -> bool:
        return self.fc1_bias is not None

    def _weight_names(self) -> list[list[str]]:
        return [["fc1_weight"], ["fc2_weight"]]

    def _split_axes(self) -> dict[str, tuple[int, tuple[int, ...]]]:
        width = self.ffn_hidden_size // self.tp_size
        rows = (width, width) if self.activation in _GATED else (width,)
        return {"fc1_weight": (0, rows), "fc1_bias": (0, rows), "fc2_weight": (1, (width,))}

    def reset_parameters(self, defer_init: bool = False) -> None:
        """Gives the parameters their initial values again.

        Parameters on the meta device are first given memory, on the current GPU if there is one.

        Args:
            defer_init: If True, the call does nothing.
        """
        if defer_init:
            return
        self._leave_meta_device()
        self._reset_norm()
        with store_of(self).initialising(self), self._initialising():
            _initialise([self.fc1_weight], listed(self.fc1_bias), self._init_methods[0])
            _initialise([self.fc2_weight], listed(self.fc2_bias), self._init_methods[1])

    def _activation(self) -> tuple[int, bool]:
        """Its number, and whether it is gated."""
        name = self.activation
        return ACTIVATIONS.index(_GATED.get(name, name)), name in _GATED

    def forward(
        self,
        inp: Tensor,
        is_first_microbatch: bool | None = None,
        *,
        _keep: Tensor | None = None,
        _skip: Skip | None = None,
        _adds_bias: bool = False,
    ) -> Any:
        """Applies the norm, `fc1`, the activation and `fc2`.

        Args:
            inp: A tensor of shape `[..., hidden_size]`.
            is_first_microbatch: For gradient accumulation. True casts the weights to FP8 and keeps
                the result, at two bytes for each weight, and False reuses it. None casts on every
                call. With `fuse_wgrad_accumulation`, True also overwrites `main_grad` instead of
                adding to it.

        Returns:
            The output alone, or a tuple of the output, then the bias with `return_bias`, then the
            norm's output with `return_layernorm_output`.
        """
        if inputs.is_unusual(inp):
            return inputs.call(self, inp, is_first_microbatch)
        call = self._precision.call(inp, self.training) or FP8_OFF
        adds_bias = not self.return_bias or (_adds_bias and call is not FP8_OFF)
        passes = passes_input(_skip, inp)

        # Reads the parameters each time, since FSDP may swap them before a recomputation.
        def run(input: Tensor) -> Any:
            last_bias = listed(self.fc2_bias) if adds_bias else []
            first = self._product(
                call, [self.fc1_weight], listed(self.fc1_bias), is_first_microbatch
            )
            second = self._product(call, [self.fc2_weight], last_bias, is_first_microbatch, index=1)
            return self._operator(ops.mlp.default)(
                input,
                *self._norm(),
                *self._activation(),
                *first,
                *second,
                _keep,
                passes,
                *self._parallel,
            )

        outputs = (
            torch.utils.checkpoint.checkpoint(run, inp, use_reentrant=False)
            if self.checkpoint
            else run(inp)
        )
        if _skip is not None and passes:
            _skip.tensor = outputs.pop()
        bias = None if adds_bias else self.fc2_bias
        if bias is not None and self.sequence_parallel:
            bias = self._summing_gradient(bias)
        return _result(outputs, self.return_bias, bias)

    def extra_repr(self) -> str:
        sizes = f"{self.hidden_size}, {self.ffn_hidden_size}"
        kinds = f"{self.normalization}, {self.activation}"
        return f"{sizes}, {kinds}, recipe={self.recipe}{self._parallel_repr()}"
