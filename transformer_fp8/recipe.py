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
    """E4M3 everywhere, or HYBRID: E5M2 for gradients. No product takes E5M2 on both sides."""

    E4M3 = _Limits(448.0, 448.0)
    E5M2 = _Limits(57344.0, 57344.0)
    HYBRID = _Limits(448.0, 57344.0)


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
    """`use_split_accumulator=False` lets Ada and Hopper keep partial sums in reduced precision."""

    use_split_accumulator: bool = True

    def __post_init__(self) -> None:
        _require_flags(self, "use_split_accumulator")


@_dataclasses.dataclass(frozen=True, kw_only=True)
class Recipe:
    """What all recipes share.

    `override_linear_precision` keeps the forward, input-gradient or weight-gradient product in high
    precision. `backward_override` keeps both backward products there: "high_precision" multiplies
    the original input and weight, and "dequantized" their rounded values, as the forward pass did.
    `fp8_dpa` and `fp8_mha` are accepted only at their defaults.

    A recipe is frozen. `dataclasses.replace` makes a changed copy.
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
        valid = isinstance(high, tuple | list) and [type(flag) for flag in high] == [bool] * 3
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
        return isinstance(self, DelayedScaling)

    def float8_current_scaling(self) -> bool:
        return isinstance(self, Float8CurrentScaling)

    def float8_block_scaling(self) -> bool:
        return isinstance(self, Float8BlockScaling)

    def mxfp8(self) -> bool:
        return isinstance(self, MXFP8BlockScaling)

    def float8_per_tensor_scaling(self) -> bool:
        return self.delayed() or self.float8_current_scaling()

    def nvfp4(self) -> bool:
        return False

    def custom(self) -> bool:
        return False


@_dataclasses.dataclass(frozen=True, repr=False)
class DelayedScaling(Recipe):
    """One scale for each tensor, taken from its amax in earlier steps: one pass over memory.

    The scale is `fp8_max / amax / 2**margin`. `amax_compute_algo` is "max", "most_recent" or
    `f(history) -> amax`, and `scaling_factor_compute_algo` is `f(amax, scale, fp8_max, recipe)`.
    Both callables get many layers at once, a column for each tensor.

    With `guard`, a tensor that the stored scale would clip or crush is cast again at its own scale.
    With `auto_update`, scales update after each optimizer step; without, call `update_scales()`.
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
    """One scale for each tensor, taken from its own amax: no state, and two passes over memory."""

    fp8_format: Format = Format.HYBRID  # type: ignore[misc]
    use_power_2_scales: bool = False

    def __post_init__(self) -> None:
        _require_flags(self, "use_power_2_scales")
        super().__post_init__()

    def _spec(self, role: _specs.Role) -> _specs.CastSpec:
        return _specs.CastSpec(power_of_two=self.use_power_2_scales)


@_dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class Float8RowwiseScaling(Recipe):
    """A power-of-two scale for each line along a product's contracted axis, such as each token."""

    fp8_format: Format = Format.E4M3  # type: ignore[misc]

    def _spec(self, role: _specs.Role) -> _specs.CastSpec:
        return _specs.CastSpec(grain=_specs.Grain.ROW, power_of_two=True)


@_dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class Float8BlockScaling(Recipe):
    """DeepSeek-V3's recipe, with power-of-two scales.

    A `*_block_scaling_dim` of 1 means blocks of 1 x 128, and 2 means 128 x 128. At most one is 2.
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
    """The microscaling format: a power-of-two scale for every 32 values. `margin` must be 0."""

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
