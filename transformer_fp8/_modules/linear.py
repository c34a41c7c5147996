"""`Linear`."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

from transformer_fp8._core import checks, options
from transformer_fp8._core.attributes import derived
from transformer_fp8._core.extension import ops
from transformer_fp8._core.torch_internals import is_dtensor
from transformer_fp8._modules import inputs
from transformer_fp8._modules.base import Fp8Module
from transformer_fp8._parallel.tensor import GetTracker, TensorParallel
from transformer_fp8._precision.layer import FP8_OFF, Call
from transformer_fp8._weights.store import store_of
from transformer_fp8.recipe import Recipe

InitMethod = Callable[[Tensor], object]
Split = Sequence[str] | Mapping[str, int]


class Projection(TensorParallel, Fp8Module):
    """A weight and a bias, whole or split by rows into named parameters."""

    return_bias = False
    in_features: int
    out_features: int
    _prefixes: tuple[str, ...] = ("",)
    _sections: tuple[int, ...] = ()  # the rows of a whole weight that stacks several

    def _register_parts(
        self,
        in_features: int,
        sizes: dict[str, int],
        bias: bool,
        factory: dict[str, Any],
        sections: tuple[int, ...],
    ) -> None:
        """Takes the sizes of the whole layer, and keeps those of this rank's part."""
        if self.fuse_wgrad_accumulation and len(sizes) > 1:
            raise ValueError(f"fuse_wgrad_accumulation=True needs one weight, not {len(sizes)}")
        if self.parallel_mode == "row":
            in_features = self._share("in_features", in_features)
        elif self.parallel_mode == "column":
            sizes = {
                prefix: self._share(
                    f"the rows of {prefix}weight" if prefix else "out_features", rows
                )
                for prefix, rows in sizes.items()
            }
            self._sections = tuple(rows // self.tp_size for rows in sections)
        elif self.sequence_parallel and self.fuse_wgrad_accumulation:
            raise NotImplementedError(
                "fuse_wgrad_accumulation=True with sequence_parallel=True needs a parallel_mode"
            )
        self.in_features, self.out_features = in_features, sum(sizes.values())
        self._prefixes = tuple(sizes)
        for prefix, rows in sizes.items():
            weight = nn.Parameter(torch.empty(rows, in_features, **factory))
            self.register_parameter(f"{prefix}weight", weight)
        for prefix, rows in sizes.items():
            offset = nn.Parameter(torch.empty(rows, **factory)) if bias else None
            self.register_parameter(f"{prefix}bias", offset)
        self._mark_split_parameters()

    def _split_axes(self) -> dict[str, tuple[int, tuple[int, ...]]]:
        axes: dict[str, tuple[int, tuple[int, ...]]] = {}
        for prefix in self._prefixes:
            if self.parallel_mode == "row":
                axes[prefix + "weight"] = 1, (self.in_features,)
            elif self.parallel_mode == "column":
                rows = self._sections or (len(getattr(self, prefix + "weight")),)
                axes[prefix + "weight"] = axes[prefix + "bias"] = 0, rows
        return axes

    def _returned(self, biases: list[Tensor]) -> Tensor | None:
        """The caller adds it to the output, which may hold only this rank's tokens."""
        bias = joined(biases)
        own_tokens = self.sequence_parallel and self.parallel_mode != "column"
        return self._summing_gradient(bias) if own_tokens and bias is not None else bias

    @derived
    def use_bias(self) -> bool:
        return bool(self._parts()[1])

    def _weight_names(self) -> list[list[str]]:
        return [[prefix + "weight" for prefix in self._prefixes]]

    def _parts(self) -> tuple[list[Tensor], list[Tensor]]:
        weights, biases = [], []
        for prefix in self._prefixes:
            weights.append(getattr(self, prefix + "weight"))
            if (bias := getattr(self, prefix + "bias")) is not None:
                biases.append(bias)
        return weights, biases


def listed(*tensors: Tensor | None) -> list[Tensor]:
    return [tensor for tensor in tensors if tensor is not None]


def joined(biases: list[Tensor]) -> Tensor | None:
    if not biases:
        return None
    return biases[0] if len(biases) == 1 else torch.cat(biases)


class Linear(Projection, nn.Linear):
    """An `nn.Linear` that multiplies in FP8, inside `fp8_autocast` or when it has a `recipe`.

    With FP8 off, its results are those of `nn.Linear`, bit for bit. Under tensor parallelism, give
    the sizes of the whole layer.

    Args:
        in_features: The width of each input row.
        out_features: The width of each output row.
        bias: Whether the layer has a bias.
        device: Where the parameters are made. The default is PyTorch's default device.
        dtype: The parameters' dtype. The default is PyTorch's default dtype.
        recipe: The layer's own FP8 recipe. Without one, it uses FP8 only inside `fp8_autocast`.
        params_dtype: Another name for `dtype`. If both are given, they must agree.
        init_method: A function that fills the weight in place. The bias then starts at zero. By
            default both start as in `nn.Linear`.
        return_bias: Returns the bias beside the output instead of adding it, so that the caller can
            add it later.
        parameters_split: Stores the weight and the bias in pieces, as `<name>_weight` and
            `<name>_bias`. Give a sequence of names for equal pieces, or a mapping from each name to
            its number of output features. The pieces are still multiplied in one product.
        fuse_wgrad_accumulation: Adds the weight's gradient straight into `weight.main_grad`, a
            tensor that you must attach, instead of into `weight.grad`. It excludes splitting the
            weight with `parameters_split`.
        tp_group: The process group for tensor parallelism, whose ranks each hold a part of the
            weights.
        tp_size: The number of ranks in that group. It is needed only if you give the group later,
            with `set_tensor_parallel_group`.
        parallel_mode: How the weight is divided among the ranks. `"column"` gives each rank some of
            the output features. `"row"` gives each some of the input features, and sums the
            results. None leaves the weight whole.
        sequence_parallel: Gives each rank only its own slice of the first axis, in the input of a
            column layer and in the output of a row layer. With no `parallel_mode`, it sums the
            parameters' gradients over the ranks.
        get_rng_state_tracker: A function that returns a `CudaRNGStatesTracker`. Each rank then
            draws its own part of the weights from the tracker. Without one, the weights are drawn
            whole and then cut.
        rng_tracker_name: The tracker's stream to draw from, instead of `"model-parallel-rng"`. It
            needs `get_rng_state_tracker`.
        name: A label for the layer, which is kept as the attribute `name`.
        **unsupported: Transformer Engine's other options. Each is accepted at its default, and
            raises `NotImplementedError` at another value. An unknown name raises `TypeError`.
    """

    _init_method: InitMethod | None = None

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        recipe: Recipe | None = None,
        params_dtype: torch.dtype | None = None,
        init_method: InitMethod | None = None,
        return_bias: bool = False,
        parameters_split: Split | None = None,
        fuse_wgrad_accumulation: bool = False,
        tp_group: Any = None,
        tp_size: int = 1,
        parallel_mode: str | None = None,
        sequence_parallel: bool = False,
        get_rng_state_tracker: GetTracker | None = None,
        rng_tracker_name: str | None = None,
        name: str | None = None,
        _sections: tuple[int, ...] = (),
        **unsupported: Any,
    ) -> None:
        options.reject_unsupported("Linear", unsupported)
        checks.check_sizes(0, in_features=in_features, out_features=out_features)
        nn.Module.__init__(self)
        self._join(tp_group, tp_size, parallel_mode, sequence_parallel, get_rng_state_tracker)
        if rng_tracker_name is not None and get_rng_state_tracker is None:
            raise ValueError(f"rng_tracker_name={rng_tracker_name!r} needs get_rng_state_tracker")
        self.name, self.rng_tracker_name = name, rng_tracker_name
        self.return_bias = return_bias
        self.fuse_wgrad_accumulation = fuse_wgrad_accumulation
        self._init_method = init_method
        factory = {"device": device, "dtype": options.one_dtype(dtype, params_dtype)}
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
        with store_of(self).initialising(self), self._initialising():
            self._initialise()

    def _initialise(self) -> None:
        tracked = self.get_rng_state_tracker is not None and self.tp_size > 1
        if self._init_method is None and self._prefixes == ("",) and not tracked:
            # Through super(), because Lightning rebinds the name nn.Linear to this class.
            return super().reset_parameters()
        weights, biases = self._parts()
        fan_in = self.in_features * (self.tp_size if self.parallel_mode == "row" else 1)
        bound = 1 / math.sqrt(max(fan_in, 1))
        with torch.no_grad():
            for parameter in weights + biases:
                # A tracker draws differently on each rank, and the ranks' copies of a bias must
                # agree. So with a tracker the bias starts at zero.
                if self._init_method is None and not (tracked and parameter.dim() == 1):
                    parameter.uniform_(-bound, bound)
                elif self._init_method is None or parameter.dim() == 1:
                    parameter.zero_()
                else:
                    self._init_method(parameter)
        return None

    def forward(
        self,
        input: Tensor = None,  # type: ignore[assignment]
        is_first_microbatch: bool | None = None,
        *,
        inp: Tensor | None = None,
        _keep: Tensor | None = None,
        _adds_bias: bool = False,
        **unsupported: Any,
    ) -> Any:
        """Multiplies the input by the transposed weight, and adds the bias.

        Args:
            input: A tensor of shape `[..., in_features]`.
            is_first_microbatch: For gradient accumulation. True casts the weights to FP8 and keeps
                the result, at two bytes for each weight, and False reuses it. None casts on every
                call. With `fuse_wgrad_accumulation`, True also overwrites `main_grad` instead of
                adding to it.
            inp: Transformer Engine's name for `input`. Pass only one of the two.
            **unsupported: Transformer Engine's other options. Each is accepted at its default, and
                raises `NotImplementedError` at another value. An unknown name raises `TypeError`.

        Returns:
            The output, of shape `[..., out_features]`. With `return_bias` it is the pair
            `(output, bias)`, where the bias is None if the layer has none.
        """
        if input is None and inp is not None:
            input = inp
        elif input is None or isinstance(inp, Tensor):
            raise TypeError("Linear.forward takes one tensor, as either input or inp")
        if unsupported:
            options.reject_unsupported("Linear.forward", unsupported)
        if inputs.is_unusual(input) and not self._is_stock_for(input):
            return inputs.call(self, input, is_first_microbatch)
        weights, biases = self._parts()
        call = self._precision.call(input, self.training)
        # In FP8, the gradient of a bias that the product adds comes free with the gradient's cast.
        adds_bias = not self.return_bias or (_adds_bias and call is not None)
        added, returned = (biases, []) if adds_bias else ([], biases)
        if (
            call is None
            and len(weights) == 1
            and not self.fuse_wgrad_accumulation
            and _keep is None
            and self._store.stock_product
            and not self._parallel
        ):
            output = F.linear(input, weights[0], joined(added))
        elif is_dtensor(weights[0]):
            output = self._on_shards(call or FP8_OFF, input, weights, added, is_first_microbatch)
        else:
            product = self._product(call or FP8_OFF, weights, added, is_first_microbatch)
            output = self._operator(ops.linear.default)(input, *product, _keep, *self._parallel)
        return (output, self._returned(returned)) if self.return_bias else output

    def _is_stock_for(self, input: Any) -> bool:
        """With FP8 off, `F.linear` takes any nested tensor, and fx may trace this layer alone."""
        if isinstance(input, fx.Proxy) and input.tracer.root is not self:  # type: ignore[attr-defined]
            return False
        stock = self._store.stock_product and not self._parallel
        return stock and self._precision.is_off(self.training)

    def _on_shards(
        self,
        call: Call,
        input: Tensor,
        weights: list[Tensor],
        biases: list[Tensor],
        first: bool | None,
    ) -> Tensor:
        from transformer_fp8._parallel import dtensor

        if len(weights) > 1:
            raise NotImplementedError(
                f"parameters_split {self._prefixes} is not implemented for DTensors"
            )

        if self._parallel:
            raise NotImplementedError(
                f"a layer with tp_size={self.tp_size} cannot take a DTensor plan too"
            )

        def local(input: Tensor, weight: Tensor, bias: Tensor | None) -> Any:
            return ops.linear.default(input, *self._product(call, [weight], listed(bias), first))

        return dtensor.linear(input, weights[0], joined(biases), local)

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return (
            f"{sizes}, bias={bool(self._parts()[1])}, recipe={self.recipe}{self._parallel_repr()}"
        )
