"""The checks of casts, norms and products that `check` runs, on the default device."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from transformer_fp8._cli import declines
from transformer_fp8._cli.outcomes import Outcome, differences, relative, with_portable, worst
from transformer_fp8._core import codec, specs
from transformer_fp8._core.extension import ops
from transformer_fp8._core.specs import (
    CastSpec,
    Fp8Format,
    Grain,
    Producer,
    ScaleSource,
)
from transformer_fp8._delayed.history import blank_rows
from transformer_fp8._delayed.update import update_scales
from transformer_fp8._modules.linear import Linear
from transformer_fp8.recipe import (
    DelayedScaling,
    Float8BlockScaling,
    Float8CurrentScaling,
    Float8RowwiseScaling,
    Format,
    MXFP8BlockScaling,
    Recipe,
)

_DTYPES = {"FP32": torch.float32, "BF16": torch.bfloat16, "FP16": torch.float16}
E4M3, E5M2 = Fp8Format
_PRODUCERS = {
    "norm": Producer.NORM,
    "activation": Producer.ACTIVATION,
    "activation gradient": Producer.ACTIVATION_GRAD,
}
_FORMATS = {"E4M3": E4M3, "E5M2": E5M2}
_GRAINS = {"row": Grain.ROW, "block": Grain.BLOCK, "tile": Grain.TILE, "MX": Grain.MICRO}
_PAIRS = (("row", "row"), ("block", "block"), ("block", "tile"), ("tile", "block"), ("MX", "MX"))
_RECIPES = {
    Float8CurrentScaling(): "tensor",
    DelayedScaling(): "tensor",
    Float8RowwiseScaling(): "row",
    Float8BlockScaling(): "block",
    MXFP8BlockScaling(): "MX",
}
_FP8_DTYPES = (torch.float8_e4m3fn, torch.float8_e5m2)
# Several tiles each way: once on the vector path, once ragged.
_SHAPES = ((256, 384), (131, 275))
# On CUDA these have kernels of their own, in BF16. Each is an activation and whether it is gated.
_COMMON_ACTIVATIONS = {
    "GELU": ("gelu", False),
    "exact GELU": ("gelu_exact", False),
    "SwiGLU": ("silu", True),
    "GeGLU": ("gelu", True),
}
_GATE_HALF = 1


def all_checks() -> Iterator[tuple[str, Callable[[], Outcome]]]:
    for name, format in _FORMATS.items():
        yield f"cast of every BF16 and FP16 value to {name}", partial(_every_value, format)
    for name, dtype in _DTYPES.items():
        yield f"cast from {name}: layouts, amax, guard and hint", partial(_cast, dtype)
        yield f"cast of {name} parts that lie side by side", partial(_side_by_side, dtype)
        yield f"halves of a gated gradient from {name}", partial(_halves, dtype)
        yield f"bias gradient in {name}", partial(_column_sums, dtype)
        for producer, kind in _PRODUCERS.items():
            yield f"{producer} fused into a cast from {name}", partial(_fused_cast, dtype, kind)
        yield f"norm forward and backward in {name}", partial(_norm, dtype)
        yield f"norm backward with a skip gradient in {name}", partial(_norm_skip, dtype)
        yield f"rotary embedding in {name}", partial(_rotation, dtype)
        yield f"residual step in {name}", partial(_residual, dtype)
        for left, right in (("E4M3", "E4M3"), ("E5M2", "E4M3"), ("E4M3", "E5M2")):
            product = partial(_product, (left, right), ("tensor", "tensor"), name)
            yield f"product {left} x {right} -> {name}", product
    for name, activation in _COMMON_ACTIVATIONS.items():
        yield f"{name} and its gradient in whole tiles", partial(_whole_tiles, *activation)
        yield f"bias gradient through {name}", partial(_activation_sums, *activation)
    yield "transpose of FP8 bytes", _transposition
    for name, grain in _GRAINS.items():
        yield f"cast with {name} scales", partial(_block_cast, grain)
    for left, right in _PAIRS:
        title = f"product with {left} x {right} scales"
        yield title, partial(_product, ("E4M3", "E4M3"), (left, right), "BF16")
        # A gradient under Format.HYBRID, for a master weight.
        gradient = partial(_product, ("E5M2", "E4M3"), (left, right), "FP32")
        yield f"{title}, E5M2 x E4M3 -> FP32", gradient
    yield "scale update", _update
    for recipe, scales in _RECIPES.items():
        yield f"Linear with {recipe} against float64", partial(_linear, recipe, scales)


def _every_value(format: Fp8Format) -> Outcome:
    bits = torch.arange(-(2**15), 2**15).short().view(256, 256)
    rule, stored = (
        codec.rule(CastSpec(format, source=ScaleSource.STORED)),
        blank_rows(1, 0, bits.device)[0],
    )
    casts = (partial(ops.cast, [bits.view(d)], rule, stored) for d in (torch.bfloat16, torch.half))
    return sum(map(differences, casts)), 0


def _cast(dtype: torch.dtype) -> Outcome:
    def cast(
        values: Tensor, source: ScaleSource, scale: float, mark: int = 1
    ) -> tuple[Tensor, ...]:
        state = torch.tensor([1 / scale, scale, 0, mark])
        rule = codec.rule(CastSpec(source=source, power_of_two=source == ScaleSource.HINTED))
        if source == ScaleSource.MEASURED:
            return tuple(ops.cast([values], rule, transposed=True))
        return *ops.cast_recording([values], rule, state, transposed=True), state

    cases = (
        (ScaleSource.MEASURED, 1),
        (ScaleSource.STORED, 500),
        (ScaleSource.GUARDED, 50),
        (ScaleSource.GUARDED, 500),
        (ScaleSource.GUARDED, 50, 0),  # no history
        (ScaleSource.HINTED, 64),  # right for an amax of 3.5 to 7
        (ScaleSource.HINTED, 512),
    )
    inputs = [torch.randn(shape).to(dtype) for shape in _SHAPES]
    return sum(differences(partial(cast, values, *case)) for values in inputs for case in cases), 0


def _side_by_side(dtype: torch.dtype) -> Outcome:
    parts = [torch.randn(131, width).to(dtype) for width in (144, 48, 80)]
    beside = (Producer.IDENTITY, 0, False, False, True)
    cast = partial(ops.cast, parts, codec.rule(CastSpec(E5M2)), transposed=True, producer=beside)
    return differences(cast), 0


def _transposition() -> Outcome:
    wrong = 0
    for rows, cols in _SHAPES:
        codes = torch.randint(256, (rows, cols), dtype=torch.uint8)
        expected = torch.nn.functional.pad(codes.t(), (0, -rows % 16, 0, -cols % 16))
        wrong += int((ops.transpose_bytes(codes) != expected).sum())
    return wrong, 0


def _uneven(rows: int, cols: int) -> Tensor:
    """Magnitudes differ along both axes, so that a misplaced scale shows."""
    return torch.randn(rows, cols) * 2 ** (torch.randn(rows, 1) + torch.randn(cols))


def _block_cast(grain: int) -> Outcome:
    inputs = [_uneven(*shape).to(dtype) for shape in _SHAPES for dtype in _DTYPES.values()]
    casts = (partial(ops.cast_blocks, [x], i % 2, grain, True, True) for i, x in enumerate(inputs))
    return sum(map(differences, casts)), 0


def _column_sums(dtype: torch.dtype) -> Outcome:
    inputs = [torch.randn(shape).to(dtype) for shape in _SHAPES]
    sums = [ops.cast([values], codec.rule(CastSpec(E5M2)), sums=dtype)[3] for values in inputs]
    errors = [
        relative(ours, values.double().sum(0)) for ours, values in zip(sums, inputs, strict=True)
    ]
    return worst(errors), torch.finfo(dtype).eps + 1e-6


def _steps_apart(call: Callable[[], tuple[Tensor, ...]]) -> list[Tensor]:
    """For each output in FP8. An error in the last bit of FP32 may tip a rounding by one step."""

    def rank(codes: Tensor) -> Tensor:
        return torch.where(codes < 128, codes.int(), 128 - codes.int())

    pairs = zip(*with_portable(call), strict=True)
    return [(rank(a) - rank(b)).abs() for a, b in pairs if a.dtype == torch.uint8 and a.numel()]


def _fused_cast(dtype: torch.dtype, kind: int) -> Outcome:
    steps = []
    for activation in range(1 if kind == Producer.NORM else len(specs.ACTIVATIONS)):
        # The shapes take turns, and two activations in three are gated.
        rows, half = _SHAPES[activation % 2]
        cols, gated = 2 * half, activation % 3 != 1
        values = torch.randn(rows, cols).to(dtype)
        extra = {}
        if kind == Producer.NORM:
            gain, shift = torch.randn(2, cols).to(dtype)
            extra = {"aux": ops.norm_stats(values, True, 1e-5), "gain": gain, "shift": shift}
        elif kind == Producer.ACTIVATION_GRAD:
            extra = {"aux": torch.randn(rows, half if gated else cols).to(dtype)}
        cast = partial(
            ops.cast,
            [values],
            codec.rule(CastSpec()),
            producer=(kind, activation, gated, 0),
            **extra,
        )
        steps += _steps_apart(cast)
    return worst(steps), 1


def _whole_tiles(activation: str, gated: bool) -> Outcome:
    *parts, grad = (torch.randn(131, 272).bfloat16() for _ in range(3 if gated else 2))
    cast = partial(ops.cast, parts, codec.rule(CastSpec()), transposed=True)
    formula = (specs.ACTIVATIONS.index(activation), gated, False, True)
    steps = _steps_apart(partial(cast, producer=(Producer.ACTIVATION, *formula)))
    backward = partial(cast, producer=(Producer.ACTIVATION_GRAD, *formula), aux=grad)
    # Summing takes another kernel, which writes only at a stored scale.
    state, stored = torch.tensor([1 / 8, 8, 0, 1]), codec.rule(CastSpec(source=ScaleSource.STORED))
    summing = partial(ops.cast, parts, stored, state, sums=torch.float32, **backward.keywords)
    return worst([*steps, *_steps_apart(backward), *_steps_apart(summing)]), 1


def _activation_sums(activation: str, gated: bool) -> Outcome:
    """A slope is good to about 16 FP32 steps, since 1 - sigmoid cancels. The sum adds as many."""
    *parts, grad = (torch.randn(131, 272).bfloat16() for _ in range(3 if gated else 2))
    producer = (Producer.ACTIVATION_GRAD, specs.ACTIVATIONS.index(activation), gated, False, True)
    cast = partial(ops.cast, parts, codec.rule(CastSpec()), producer=producer, aux=grad)
    ours, portable = with_portable(lambda: cast(sums=torch.float32)[3])
    return worst([relative(ours, portable.double())]), 32 * torch.finfo(torch.float32).eps


def _halves(dtype: torch.dtype) -> Outcome:
    """The gate's stored scale holds, and the guard casts the value's half again."""
    *parts, grad = (torch.randn(131, 272).to(dtype) for _ in range(3))
    states = [torch.tensor([1 / scale, scale, 0, 1]) for scale in (8, 4096)]
    rule = codec.rule(CastSpec(source=ScaleSource.GUARDED))
    silu = specs.ACTIVATIONS.index("silu")
    producer = (Producer.ACTIVATION_GRAD, silu, True, False, True, _GATE_HALF)
    cast = partial(ops.cast_halves, parts, rule, *states, True, True, None, producer, grad)
    return worst(_steps_apart(cast)), 1


def _norm(dtype: torch.dtype) -> Outcome:
    errors: list[Tensor] = []
    for shape, centered in zip(_SHAPES, (False, True), strict=True):
        leaves = [torch.randn(size).to(dtype) for size in (shape, shape[1], shape[1])]
        grad, results = torch.randn(shape).to(dtype), []
        for precision in (dtype, torch.float64):
            inputs = [leaf.to(precision).detach().requires_grad_() for leaf in leaves]
            output = ops.norm(*inputs, centered, False, 1e-5)
            results.append([output, *torch.autograd.grad(output, inputs, grad.to(precision))])
        errors += map(relative, *results)
    return worst(errors), torch.finfo(dtype).eps + 1e-6


def _norm_skip(dtype: torch.dtype) -> Outcome:
    errors = []
    for shape, centered in zip(_SHAPES, (False, True), strict=True):
        tensors = [torch.randn(size).to(dtype) for size in (shape, shape, shape[1], shape)]
        results = []
        for precision in (dtype, torch.float64):
            grad, input, gain, skip = (tensor.to(precision) for tensor in tensors)
            stats = ops.norm_stats(input, centered, 1e-5)
            results.append(ops.norm_backward(grad, input, stats, gain, centered, False, skip)[0])
        errors.append(relative(*results))
    return worst(errors), torch.finfo(dtype).eps + 1e-6


def _rotation(dtype: torch.dtype) -> Outcome:
    errors = []
    for width, turned in ((64, 64), (70, 38)):
        heads, angles = torch.randn(9, 5, 3, width).to(dtype), torch.randn(9, 1, turned)
        for interleaved in (False, True):
            expected = ops.rotary(heads.double(), angles, interleaved)
            errors.append(relative(ops.rotary(heads, angles, interleaved), expected))
    return worst(errors), torch.finfo(dtype).eps + 1e-6


def _residual(dtype: torch.dtype) -> Outcome:
    errors = []
    for shape in _SHAPES:
        tensors = [torch.randn(size).to(dtype) for size in (shape, shape, shape[1])]
        dropped = (torch.rand(shape) < 0.8, 1.25, torch.rand(shape[0]).round())
        expected = ops.add_residual(*(t.double() for t in tensors), *dropped, torch.float64)
        errors.append(relative(ops.add_residual(*tensors, *dropped, dtype), expected))
    return worst(errors), torch.finfo(dtype).eps + 1e-6


def _operand(
    rows: int, depth: int, format: Fp8Format, grain: int
) -> tuple[tuple[Any, ...], Tensor]:
    if grain != Grain.TENSOR:
        data, _, scales, *_ = ops.cast_blocks([_uneven(rows, depth)], format, grain)
        return (data, scales, format), ops.dequantize(
            data, scales, format, grain, rows, depth
        ).double()
    data, _, record, _ = ops.cast([torch.randn(rows, depth)], codec.rule(CastSpec(format)))
    values = data[:rows].view(_FP8_DTYPES[format]).float().double() * record[specs.SCALE_INV]
    return (data, record, format), values


def _product(formats: tuple[str, str], scales: tuple[str, str], dtype_name: str) -> Outcome:
    """With and without bias, fast accumulation and an accumulating output."""
    dtype, depth = _DTYPES[dtype_name], 272
    grains = [_GRAINS.get(name, Grain.TENSOR) for name in scales]
    products = declines.Products(torch.get_default_device())
    errors, labels = [], []
    for rows, cols in ((96, 128), (1, 64), (37, 45)):
        left, a = _operand(rows, depth, _FORMATS[formats[0]], grains[0])
        right, b = _operand(cols, depth, _FORMATS[formats[1]], grains[1])
        exact, shape = a @ b.t(), f"{rows}x{depth}x{cols}"
        bias, total = (16 * torch.randn(size).to(dtype) for size in (cols, (rows, cols)))
        for fast in (False,) if "block" in scales else (False, True):
            mode = "fast" if fast else "split"
            with products:
                plain = ops.product(*left, *right, rows, cols, None, dtype, fast, *grains)
                biased = ops.product(*left, *right, rows, cols, bias, dtype, fast, *grains)
            errors += [relative(plain, exact), relative(biased, exact + bias)]
            labels += [f"{shape} ({mode})", f"{shape} ({mode}, bias)"]
        expected = exact + total
        with products:
            ops.product_into(total, *left, *right, True, False, *grains)
        errors.append(relative(total, expected))
        labels.append(f"{shape} (split, into its output)")

    what = f"{' x '.join(formats)} -> {dtype_name} with {' x '.join(scales)} scales"
    products.require_native(what, scales[0], labels)
    return worst(errors), torch.finfo(dtype).eps + 2 * depth**0.5 * specs.TENSOR_CORE_EPSILON


def _update() -> Outcome:
    amaxes = torch.randn(50, 30).relu()

    def steps() -> tuple[Tensor]:
        state = blank_rows(30, 40, amaxes.device)
        for amax in amaxes:
            state[:, specs.AMAX] = amax
            ops.update_scales(state, 40, E4M3, E5M2, 1, False)
        return (state,)

    return differences(steps), 0


def _linear(recipe: Recipe, scales: str) -> Outcome:
    """How far the errors are from what FP8 should cost: 3.75%, or 5.9% with an E5M2 operand."""
    layer = Linear(
        256, 256, False, dtype=torch.bfloat16, recipe=recipe, init_method=torch.nn.init.normal_
    )
    input, grad = torch.randn(2, 256, 256).bfloat16()
    with declines.Products(input.device) as products:
        output = layer(input.requires_grad_())
        ours = (output, *torch.autograd.grad(output, (input, layer.weight), grad))
    labels = [f"256x256x256 ({name})" for name in ("forward", "input gradient", "weight gradient")]
    products.require_native(f"a BF16 layer's products with {scales} scales", scales, labels)
    x, w, g = input.double(), layer.weight.double(), grad.double()
    errors = torch.stack(list(map(relative, ours, (x @ w.t(), g @ w, g.t() @ x))))
    backward = 0.059 if recipe.fp8_format is Format.HYBRID else 0.0375
    return worst([(errors - torch.tensor([0.0375, backward, backward])).abs()]), 0.003


def reduction() -> Outcome:
    layer = Linear(16, 16, recipe=DelayedScaling())
    layer(torch.full((1, 16), dist.get_rank() + 1.0))
    update_scales()
    return abs(float(layer.fp8_meta["scaling_fwd"].amax_history[-1, 0]) - dist.get_world_size()), 0
