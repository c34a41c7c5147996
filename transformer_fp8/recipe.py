"""Recipes: which FP8 formats a layer uses, and where its scales come from."""

from __future__ import annotations

import dataclasses as _dataclasses
import enum as _enum
import typing as _typing
from collections.abc import Callable as _Callable

import torch as _torch

from transformer_fp8._core import codec as _codec
from transformer_fp8._core import specs as _specs

__all__ = [
    "DelayedScaling",
    "Float8BlockScaling",
    "Float8CurrentScaling",
    "Float8RowwiseScaling",
    "Format",
    "MMParams",
    "MXFP8BlockScaling",
    "Recipe",
]


class _Limits(_typing.NamedTuple):
    max_fwd: float
    max_bwd: float


class Format(_enum.Enum):
    """The FP8 formats that a recipe uses.

    E4M3 has four exponent bits and three mantissa bits, and reaches 448. E5M2 has five and two, so
    it is half as precise but reaches 57,344.

    Attributes:
        E4M3: Every tensor is cast to E4M3.
        E5M2: Recipes refuse this, since no product takes E5M2 on both sides.
        HYBRID: Inputs and weights are cast to E4M3, and gradients to E5M2.
    """

    E4M3 = _Limits(448.0, 448.0)
    E5M2 = _Limits(57344.0, 57344.0)
    HYBRID = _Limits(448.0, 57344.0)

    def __repr__(self) -> str:
        return f"Format.{self.name}"


def _require(valid: bool, name: str, value: object, expected: str) -> None:
    if not valid:
        raise ValueError(f"{name} must be {expected}, not {value!r}")


def _require_flags(owner: object, *names: str) -> None:
    for name in names:
        value = getattr(owner, name)
        _require(isinstance(value, bool), name, value, "True or False")


def _require_range(name: str, value: object, lowest: int, highest: int) -> None:
    valid = isinstance(value, int) and not isinstance(value, bool) and lowest <= value <= highest
    _require(valid, name, value, f"an integer from {lowest} to {highest}")


@_dataclasses.dataclass(frozen=True)
class MMParams:
    """How one of a layer's matrix products adds up its terms.

    Args:
        use_split_accumulator: True moves partial sums into FP32 at intervals. False lets Ada and
            Hopper GPUs keep them in the tensor cores, which is faster but holds only about 14 bits.
    """

    use_split_accumulator: bool = True

    def __post_init__(self) -> None:
        _require_flags(self, "use_split_accumulator")


@_dataclasses.dataclass(frozen=True, kw_only=True)
class Recipe:
    """The base class of the recipes, which say how tensors are scaled and cast to FP8.

    A linear layer has three matrix products: the forward one, and one each for the gradients of its
    input and of its weight. Their operands are multiplied by a scale before they are cast, so that
    they fit FP8's narrow range. A scale is derived from an amax, which is the largest magnitude
    among some values.

    Build one of the subclasses. A recipe cannot be changed, but `dataclasses.replace` makes a
    changed copy.

    Args:
        override_linear_precision: Three booleans, for the forward product, the input's gradient and
            the weight's gradient. True keeps that product in high precision.
        fp8_gemm_fprop: The `MMParams` of the forward product.
        fp8_gemm_dgrad: The `MMParams` of the product that gives the input's gradient.
        fp8_gemm_wgrad: The `MMParams` of the product that gives the weight's gradient.
        fp8_dpa: Must be False, since attention always runs in high precision.
        fp8_mha: Must be False, for the same reason.
        backward_override: Keeps both backward products in high precision. With `"high_precision"`
            they multiply the original input and weight, and with `"dequantized"` the rounded values
            that the forward pass used.
    """

    override_linear_precision: tuple[bool, bool, bool] = (False, False, False)
    fp8_gemm_fprop: MMParams = MMParams(use_split_accumulator=False)
    fp8_gemm_dgrad: MMParams = MMParams()
    fp8_gemm_wgrad: MMParams = MMParams()
    fp8_dpa: bool = False
    fp8_mha: bool = False
    backward_override: str | None = None

    if _typing.TYPE_CHECKING:
        fp8_format: _typing.ClassVar[Format]
        _plan: _typing.ClassVar[_specs.Plan]
        _calibration_plan: _typing.ClassVar[_specs.Plan]
        _row_experts_plan: _typing.ClassVar[_specs.Plan]
        _tile_experts_plan: _typing.ClassVar[_specs.Plan]

    def __post_init__(self) -> None:
        if not hasattr(self, "fp8_format"):
            raise TypeError("Recipe is a base class: use one such as Float8CurrentScaling")
        usable = self.fp8_format in (Format.E4M3, Format.HYBRID)
        _require(usable, "fp8_format", self.fp8_format, "Format.E4M3 or Format.HYBRID")
        for name in ("fp8_dpa", "fp8_mha"):
            if value := getattr(self, name):
                raise NotImplementedError(f"{name}={value!r} is not implemented")
        high = self.override_linear_precision
        valid = isinstance(high, tuple | list) and list(map(type, high)) == [bool, bool, bool]
        _require(valid, "override_linear_precision", high, "three booleans")
        object.__setattr__(self, "override_linear_precision", tuple(high))
        known = self.backward_override in (None, "high_precision", "dequantized")
        expected = "None, 'high_precision' or 'dequantized'"
        _require(known, "backward_override", self.backward_override, expected)

        precisions = []
        for name, is_high in zip(("fprop", "dgrad", "wgrad"), self._high_products, strict=True):
            params = getattr(self, f"fp8_gemm_{name}")
            _require(isinstance(params, MMParams), f"fp8_gemm_{name}", params, "an MMParams")
            if name != "fprop" and self._dequantizes:
                precisions.append(_specs.Precision.DEQUANTIZED)
            elif is_high:
                precisions.append(_specs.Precision.HIGH)
            elif params.use_split_accumulator:
                precisions.append(_specs.Precision.FP8)
            else:
                precisions.append(_specs.Precision.FAST_FP8)
        input, weight, grad_output = map(self._spec, _specs.Role)
        if self.fp8_format is Format.HYBRID:
            grad_output = grad_output._replace(format=_specs.Fp8Format.E5M2)
        forward, input_grad, weight_grad = precisions
        plan = _specs.Plan(input, weight, grad_output, forward, input_grad, weight_grad)
        object.__setattr__(self, "_plan", _codec.encoded(plan))
        object.__setattr__(self, "_calibration_plan", _codec.in_high_precision(plan))
        row, block, tile = _specs.Grain.ROW, _specs.Grain.BLOCK, _specs.Grain.TILE
        object.__setattr__(self, "_row_experts_plan", _codec.for_experts(plan, row, row))
        object.__setattr__(self, "_tile_experts_plan", _codec.for_experts(plan, block, tile))

    @property
    def _high_products(self) -> tuple[bool, bool, bool]:
        """Which of the forward, input-gradient and weight-gradient products are not in FP8."""
        given = self.override_linear_precision
        return (given[0], True, True) if self.backward_override else given

    @property
    def _dequantizes(self) -> bool:
        return self.backward_override == "dequantized" and not self.override_linear_precision[0]

    def _spec(self, role: _specs.Role) -> _specs.CastSpec:
        """How that tensor is cast, its format aside."""
        return _specs.CastSpec(power_of_two=True)

    # Pickles hold only the public fields, so that the private ones may change.
    def __getstate__(self) -> dict[str, object]:
        return {field.name: getattr(self, field.name) for field in _dataclasses.fields(self)}

    def __setstate__(self, state: dict[str, _typing.Any]) -> None:
        type(self).__init__(self, **state)

    def __repr__(self) -> str:
        changed = (f for f in _dataclasses.fields(self) if getattr(self, f.name) != f.default)
        fields = ", ".join(f"{field.name}={getattr(self, field.name)}" for field in changed)
        return f"{type(self).__name__}({fields})"

    def delayed(self) -> bool:
        """Whether this is a `DelayedScaling`."""
        return isinstance(self, DelayedScaling)

    def float8_current_scaling(self) -> bool:
        """Whether this is a `Float8CurrentScaling`."""
        return isinstance(self, Float8CurrentScaling)

    def float8_block_scaling(self) -> bool:
        """Whether this is a `Float8BlockScaling`."""
        return isinstance(self, Float8BlockScaling)

    def mxfp8(self) -> bool:
        """Whether this is an `MXFP8BlockScaling`."""
        return isinstance(self, MXFP8BlockScaling)

    def float8_per_tensor_scaling(self) -> bool:
        """Whether each tensor has one scale, as under delayed and current scaling."""
        return self.delayed() or self.float8_current_scaling()

    def nvfp4(self) -> bool:
        """Always False, since there is no FP4 recipe."""
        return False

    def custom(self) -> bool:
        """Always False, since there is no recipe with custom quantizers."""
        return False


@_dataclasses.dataclass(frozen=True, repr=False)
class DelayedScaling(Recipe):
    """One scale for each tensor, taken from its amax (largest magnitude) in earlier steps.

    A cast then needs only one pass over the tensor, but each layer has a history to keep. The scale
    is `fp8_max / amax / 2**margin`, where `fp8_max` is the format's largest value.

    Args:
        margin: How many powers of two to leave free above amax, from 0 to 64.
        fp8_format: `Format.E4M3`, or `Format.HYBRID` to cast gradients to E5M2.
        amax_history_len: How many updates the history of amax covers, from 1 to `2**20`.
        amax_compute_algo: Which amax the scale is taken from: the history's `"max"`, or its
            `"most_recent"`. It may also be a function that takes a history of shape
            `[length, tensors]`, with the newest values in row 0, and returns an amax for each
            tensor.
        scaling_factor_compute_algo: A function `f(amax, scale, fp8_max, recipe)` that returns the
            new scales, in place of the formula. `amax` and `scale` are vectors that cover many
            layers at once.
        reduce_amax: Takes the largest amax over the ranks at each update, so that they all use the
            same scales.
        override_linear_precision: Three booleans, for the forward product, the input's gradient and
            the weight's gradient. True keeps that product in high precision.
        fp8_gemm_fprop: The `MMParams` of the forward product.
        fp8_gemm_dgrad: The `MMParams` of the product that gives the input's gradient.
        fp8_gemm_wgrad: The `MMParams` of the product that gives the weight's gradient.
        fp8_dpa: Must be False, since attention always runs in high precision.
        fp8_mha: Must be False, for the same reason.
        backward_override: `"high_precision"` keeps both backward products in high precision.
            `"dequantized"` is not implemented for this recipe.
        interval: Must be 1. To update less often, set `auto_update=False`.
        guard: Casts a tensor again, at a scale from its own amax, if the stored scale would clip it
            or leave it far too small. False gives Transformer Engine's arithmetic.
        auto_update: Updates the scales after each optimizer step. With False, call
            `update_scales()` yourself.
    """

    margin: int = 0
    fp8_format: Format = Format.HYBRID  # type: ignore[misc]
    amax_history_len: int = 1024
    amax_compute_algo: str | _Callable[[_torch.Tensor], _torch.Tensor] = "max"
    scaling_factor_compute_algo: _Callable[..., _torch.Tensor] | None = None
    reduce_amax: bool = True
    _: _dataclasses.KW_ONLY
    interval: int = 1
    guard: bool = True
    auto_update: bool = True

    def __post_init__(self) -> None:
        _require_range("margin", self.margin, 0, 64)
        _require_range("amax_history_len", self.amax_history_len, 1, 2**20)
        _require_flags(self, "reduce_amax", "guard", "auto_update")
        algo, scaler = self.amax_compute_algo, self.scaling_factor_compute_algo
        known = callable(algo) or algo in ("max", "most_recent")
        _require(known, "amax_compute_algo", algo, "'max', 'most_recent' or a callable")
        known = scaler is None or callable(scaler)
        _require(known, "scaling_factor_compute_algo", scaler, "None or a callable")
        if self.backward_override == "dequantized":
            raise NotImplementedError(
                "backward_override='dequantized' is not implemented for DelayedScaling. Use "
                "Float8CurrentScaling."
            )
        if self.interval != 1:
            raise NotImplementedError(
                f"interval={self.interval!r} is not implemented: set auto_update=False and call "
                "update_scales() when you want"
            )
        super().__post_init__()

    def _spec(self, role: _specs.Role) -> _specs.CastSpec:
        source = _specs.ScaleSource.GUARDED if self.guard else _specs.ScaleSource.STORED
        return _specs.CastSpec(source=source, margin=self.margin)


@_dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class Float8CurrentScaling(Recipe):
    """One scale for each tensor, taken from its own amax (largest magnitude).

    It keeps no state. A cast makes two passes over the tensor, one to measure it and one to round
    it.

    Args:
        fp8_format: `Format.E4M3`, or `Format.HYBRID` to cast gradients to E5M2.
        use_power_2_scales: Rounds each scale down to a power of two, so that scaling adds no
            rounding error.
        override_linear_precision: Three booleans, for the forward product, the input's gradient and
            the weight's gradient. True keeps that product in high precision.
        fp8_gemm_fprop: The `MMParams` of the forward product.
        fp8_gemm_dgrad: The `MMParams` of the product that gives the input's gradient.
        fp8_gemm_wgrad: The `MMParams` of the product that gives the weight's gradient.
        fp8_dpa: Must be False, since attention always runs in high precision.
        fp8_mha: Must be False, for the same reason.
        backward_override: Keeps both backward products in high precision. With `"high_precision"`
            they multiply the original input and weight, and with `"dequantized"` the rounded values
            that the forward pass used.
    """

    fp8_format: Format = Format.HYBRID  # type: ignore[misc]
    use_power_2_scales: bool = False

    def __post_init__(self) -> None:
        _require_flags(self, "use_power_2_scales")
        super().__post_init__()

    def _spec(self, role: _specs.Role) -> _specs.CastSpec:
        return _specs.CastSpec(power_of_two=self.use_power_2_scales)


@_dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class Float8RowwiseScaling(Recipe):
    """A power-of-two scale for each row or column that a product sums along.

    In the forward product, that is one scale for each token and one for each output feature. So a
    token's rounding does not depend on the rest of its batch. It keeps no state.

    Args:
        fp8_format: `Format.E4M3`, or `Format.HYBRID` to cast gradients to E5M2.
        override_linear_precision: Three booleans, for the forward product, the input's gradient and
            the weight's gradient. True keeps that product in high precision.
        fp8_gemm_fprop: The `MMParams` of the forward product.
        fp8_gemm_dgrad: The `MMParams` of the product that gives the input's gradient.
        fp8_gemm_wgrad: The `MMParams` of the product that gives the weight's gradient.
        fp8_dpa: Must be False, since attention always runs in high precision.
        fp8_mha: Must be False, for the same reason.
        backward_override: Keeps both backward products in high precision. With `"high_precision"`
            they multiply the original input and weight, and with `"dequantized"` the rounded values
            that the forward pass used.
    """

    fp8_format: Format = Format.E4M3  # type: ignore[misc]

    def _spec(self, role: _specs.Role) -> _specs.CastSpec:
        return _specs.CastSpec(grain=_specs.Grain.ROW, power_of_two=True)


@_dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class Float8BlockScaling(Recipe):
    """A power-of-two scale for each block of a tensor, with DeepSeek-V3's block shapes.

    It keeps no state. At most one of the three tensors may have square blocks, and all three
    products must keep `use_split_accumulator=True`.

    Args:
        fp8_format: `Format.E4M3`, or `Format.HYBRID` to cast gradients to E5M2.
        x_block_scaling_dim: The input's blocks: 1 means 1 x 128 values, and 2 means 128 x 128.
        w_block_scaling_dim: The same choice for the weight.
        grad_block_scaling_dim: The same choice for the output's gradient.
        use_f32_scales: Must be False, since the scales are always powers of two.
        override_linear_precision: Three booleans, for the forward product, the input's gradient and
            the weight's gradient. True keeps that product in high precision.
        fp8_gemm_fprop: The `MMParams` of the forward product.
        fp8_gemm_dgrad: The `MMParams` of the product that gives the input's gradient.
        fp8_gemm_wgrad: The `MMParams` of the product that gives the weight's gradient.
        fp8_dpa: Must be False, since attention always runs in high precision.
        fp8_mha: Must be False, for the same reason.
        backward_override: Keeps both backward products in high precision. With `"high_precision"`
            they multiply the original input and weight, and with `"dequantized"` the rounded values
            that the forward pass used.
    """

    fp8_format: Format = Format.E4M3  # type: ignore[misc]
    fp8_gemm_fprop: MMParams = MMParams()
    x_block_scaling_dim: int = 1
    w_block_scaling_dim: int = 2
    grad_block_scaling_dim: int = 1
    use_f32_scales: bool = False

    def __post_init__(self) -> None:
        names = [f"{operand}_block_scaling_dim" for operand in ("x", "w", "grad")]
        for name in names:
            _require_range(name, getattr(self, name), 1, 2)
        if len(square := [name for name in names if getattr(self, name) == 2]) > 1:
            raise ValueError(f"at most one block scaling dim may be 2, not {' and '.join(square)}")
        if self.use_f32_scales:
            raise NotImplementedError(f"use_f32_scales={self.use_f32_scales!r} is not implemented")
        super().__post_init__()
        for name in ("fp8_gemm_fprop", "fp8_gemm_dgrad", "fp8_gemm_wgrad"):
            params = getattr(self, name)
            _require(params.use_split_accumulator, name, params, "split under block scales")

    def _spec(self, role: _specs.Role) -> _specs.CastSpec:
        dims = self.x_block_scaling_dim, self.w_block_scaling_dim, self.grad_block_scaling_dim
        grain = _specs.Grain.BLOCK if dims[role] == 1 else _specs.Grain.TILE
        return _specs.CastSpec(grain=grain, power_of_two=True)


@_dataclasses.dataclass(frozen=True, repr=False)
class MXFP8BlockScaling(Recipe):
    """The microscaling (MX) format: a power-of-two scale for every 32 values.

    It keeps no state. Blackwell GPUs multiply this format directly, and older ones multiply the
    same values as BF16.

    Args:
        margin: Must be 0, since these scales never clip.
        fp8_format: `Format.E4M3`, or `Format.HYBRID` to cast gradients to E5M2.
        override_linear_precision: Three booleans, for the forward product, the input's gradient and
            the weight's gradient. True keeps that product in high precision.
        fp8_gemm_fprop: The `MMParams` of the forward product.
        fp8_gemm_dgrad: The `MMParams` of the product that gives the input's gradient.
        fp8_gemm_wgrad: The `MMParams` of the product that gives the weight's gradient.
        fp8_dpa: Must be False, since attention always runs in high precision.
        fp8_mha: Must be False, for the same reason.
        backward_override: Keeps both backward products in high precision. With `"high_precision"`
            they multiply the original input and weight, and with `"dequantized"` the rounded values
            that the forward pass used.
    """

    margin: int = 0
    fp8_format: Format = Format.E4M3  # type: ignore[misc]

    def __post_init__(self) -> None:
        if self.margin != 0:
            raise NotImplementedError(
                f"margin={self.margin!r} is not implemented: these scales never clip"
            )
        super().__post_init__()

    def _spec(self, role: _specs.Role) -> _specs.CastSpec:
        return _specs.CastSpec(grain=_specs.Grain.MICRO, power_of_two=True)


def _refuse_assignment(recipe: Recipe, name: str, value: object) -> None:
    """A user's subclass may still keep attributes of its own."""
    is_field = any(field.name == name for field in _dataclasses.fields(recipe))
    if is_field or type(recipe).__module__ == __name__:
        raise _dataclasses.FrozenInstanceError(
            f"a recipe is frozen, so {name} cannot be assigned. Make a changed copy: "
            f"dataclasses.replace(recipe, {name}={value!r})"
        )
    object.__setattr__(recipe, name, value)


# A frozen dataclass may not define this in its body.
for _kind in (Recipe, *Recipe.__subclasses__()):
    _kind.__setattr__ = _refuse_assignment  # type: ignore[assignment, method-assign]


def _check_recipe(recipe: object, name: str) -> None:
    if recipe is not None and not isinstance(recipe, Recipe):
        raise TypeError(f"{name} must be a recipe such as DelayedScaling(), not {recipe!r}")
