"""Assertions whose tolerances are derived. docs/accuracy.md gives the derivation."""

from __future__ import annotations

import math as _math

import torch as _torch

from transformer_fp8._core import checks as _checks
from transformer_fp8._core import specs as _specs
from transformer_fp8.recipe import Recipe as _Recipe
from transformer_fp8.recipe import _check_recipe

__all__ = ["assert_close", "expected_error"]

# The root-mean-square relative error of rounding to nearest, as a share of a format's epsilon.
_ROUNDING = 0.2123
_FP8_EPSILON = {_specs.Fp8Format.E4M3: 2.0**-3, _specs.Fp8Format.E5M2: 2.0**-2}
_PRODUCTS = {
    "forward": (_specs.Role.INPUT, _specs.Role.WEIGHT),
    "input_grad": (_specs.Role.GRAD_OUTPUT, _specs.Role.WEIGHT),
    "weight_grad": (_specs.Role.GRAD_OUTPUT, _specs.Role.INPUT),
}
_STANDARD_DEVIATIONS = 7


def expected_error(
    dtype: _torch.dtype,
    recipe: _Recipe | None = None,
    reduction_length: int = 4096,
    *,
    product: str = "forward",
    depth: int = 1,
) -> float:
    """Predicts the relative error that rounding causes in a matrix product.

    The prediction holds for data whose terms do not cancel, such as random values around zero.

    Args:
        dtype: The floating-point dtype of the operands and the result, outside FP8.
        recipe: The FP8 recipe that was used, or None if there was no FP8.
        reduction_length: The number of terms in each of a product's sums, such as `in_features` for
            a linear layer's forward product.
        product: Which of a linear layer's products it is: `"forward"`, `"input_grad"` or
            `"weight_grad"`.
        depth: The number of such products in a row. The error grows with its square root.

    Returns:
        The expected value of `norm(actual - exact) / norm(exact)`.
    """
    if not (isinstance(dtype, _torch.dtype) and dtype.is_floating_point):
        raise TypeError(f"dtype must be a floating-point dtype, not {dtype!r}")
    _check_recipe(recipe, "recipe")
    _checks.check_choice("product", product, _PRODUCTS)
    _checks.check_sizes(reduction_length=reduction_length, depth=depth)
    epsilon = _torch.finfo(dtype).eps
    # Two operands and the result are rounded, and so is each partial sum.
    variance = 3 * epsilon**2 + reduction_length * min(epsilon, 2.0**-23) ** 2
    if recipe is not None and not recipe._high_products[list(_PRODUCTS).index(product)]:
        formats = [recipe._plan.spec(role).format for role in _PRODUCTS[product]]
        variance += sum(_FP8_EPSILON[format] ** 2 for format in formats)
        variance += reduction_length * _specs.TENSOR_CORE_EPSILON**2
    elif recipe is not None and recipe._dequantizes:
        variance += _FP8_EPSILON[recipe._plan.input.format] ** 2  # of the input or the weight
    return _ROUNDING * _math.sqrt(depth * variance)


def assert_close(
    actual: _torch.Tensor,
    expected: _torch.Tensor,
    recipe: _Recipe | None = None,
    reduction_length: int = 4096,
    *,
    dtype: _torch.dtype | None = None,
    product: str = "forward",
    depth: int = 1,
    operands: tuple[_torch.Tensor, _torch.Tensor] | None = None,
) -> None:
    """Checks that two tensors differ by no more than rounding would make them.

    The tolerance comes from `expected_error`. It is applied to the tensors as a whole, and more
    loosely to each element.

    Args:
        actual: The result to check.
        expected: The reference result, of the same shape.
        recipe: The FP8 recipe that was used, or None if there was no FP8.
        reduction_length: The number of terms in each of a product's sums, such as `in_features` for
            a linear layer's forward product.
        dtype: The dtype in which they were computed, outside FP8. The default is the less precise
            of their two dtypes.
        product: Which of a linear layer's products it is: `"forward"`, `"input_grad"` or
            `"weight_grad"`.
        depth: The number of such products in a row. The error grows with its square root.
        operands: The pair `(left, right)` whose product `left @ right` the tensors are. Pass it
            where terms cancel, as with data that has an offset. Errors are then judged by the size
            of the terms, and `reduction_length` is taken from `left`.

    Raises:
        AssertionError: If they differ by more, or in shape, or in where they are not finite.
    """
    for name, tensor in (("actual", actual), ("expected", expected)):
        if not (isinstance(tensor, _torch.Tensor) and tensor.is_floating_point()):
            found = getattr(tensor, "dtype", tensor)
            raise TypeError(f"{name} must be a floating-point tensor, not {found!r}")
    dtype = dtype or max(actual.dtype, expected.dtype, key=lambda kind: _torch.finfo(kind).eps)
    if operands is not None:
        reduction_length = max(1, operands[0].shape[-1])
    relative = expected_error(dtype, recipe, reduction_length, product=product, depth=depth)
    if actual.shape != expected.shape:
        raise AssertionError(f"shapes differ: {tuple(actual.shape)} and {tuple(expected.shape)}")
    ours, theirs = actual.detach().double(), expected.detach().to(actual.device).double()
    # FP8 turns inf into NaN, so NaN may stand for it.
    finite = theirs.isfinite()
    if stray := int(((ours.isfinite() != finite) | (ours.isinf() & (ours != theirs))).sum()):
        raise AssertionError(f"{stray} values are not finite, and differ between the tensors")
    if not finite.any():
        return

    error, theirs = _torch.where(finite, ours - theirs, 0).abs(), _torch.where(finite, theirs, 0)
    overall, local = _sizes(theirs, operands)
    cause = f"{dtype}" + ("" if recipe is None else f" under {recipe}")
    # A few values sample the error poorly, and uneven ones count as fewer.
    weights = (local / local.max()).nan_to_num(1).square()
    samples = float(weights.sum().square() / weights.square().sum())
    allowed = relative * (1.2 + 4 / _math.sqrt(samples))
    if error.norm() > allowed * overall:
        raise AssertionError(
            f"the relative error is {error.norm() / overall:.3g}, but {cause} should give about "
            f"{relative:.3g}, and at most {allowed:.3g}. If the sums cancel, pass `operands`."
        )
    excess = error - _STANDARD_DEVIATIONS * relative * local
    if excess.max() > 0:
        where = tuple(int(i) for i in _torch.unravel_index(excess.argmax(), excess.shape))
        raise AssertionError(
            f"at {where}, {ours[where]:.6g} is further from {theirs[where]:.6g} than {cause} allows"
        )


def _sizes(
    expected: _torch.Tensor, operands: tuple[_torch.Tensor, _torch.Tensor] | None
) -> tuple[_torch.Tensor, _torch.Tensor]:
    """What the error is relative to: as a whole, and at each element."""
    if operands is not None:
        left, right = (x.detach().to(expected).nan_to_num(0, 0, 0).square() for x in operands)
        if (terms := left @ right).shape != expected.shape:
            raise ValueError(f"operands give shape {tuple(terms.shape)}, not that of the tensors")
        local = _torch.maximum(terms.sqrt(), expected.abs())
        return _torch.maximum(terms.sum().sqrt(), expected.norm()), local
    # An element's terms are about as large as its row's and its column's elements.
    squares = expected.square().reshape(-1, expected.shape[-1] if expected.dim() else 1)
    rows, cols, mean = squares.mean(1, True), squares.mean(0, True), squares.mean()
    local = _torch.maximum(_torch.maximum(rows, cols), (rows * cols / mean).nan_to_num(0))
    return expected.norm(), _torch.maximum(local, squares).sqrt().view(expected.shape)
