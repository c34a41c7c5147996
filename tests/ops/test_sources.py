"""What fused blocks ask of a cast: parts side by side, halves of a gated gradient, and hints."""

import numpy as np
import oracle
import pytest
import reference
import torch
from backends import host_card
from oracle import E4M3, E5M2

from transformer_fp8._core.extension import ops
from transformer_fp8._core.specs import ACTIVATIONS, AMAX, MARK, SCALE, Grain, Producer, ScaleSource

BOTH, GATE, VALUE = range(3)
MEASURED, STORED, GUARDED, HINTED = ScaleSource
EVERYTHING = {"data": True, "transposed": True, "sums": torch.float32}
# On CUDA, BF16 in widths of 16 has kernels of its own for these.
COMMON = ["gelu", "gelu_exact", "swiglu", "geglu"]


def producer(kind=Producer.IDENTITY, name="gelu", beside=False, half=BOTH):
    activation = ACTIVATIONS.index(reference.GATED.get(name, name))
    return [kind, activation, int(name in reference.GATED), 0, int(beside), half]


def state(scale, has_history=True):
    return torch.tensor([1 / scale, scale, 0, float(has_history)])


def apart(matrix, sizes, dim=1):
    """Each part in memory of its own, so that reading past its end finds no neighbour."""
    return [part.clone(memory_format=torch.contiguous_format) for part in matrix.split(sizes, dim)]


def activated(name, input, grad):
    """The activation and its input's gradient, in float64."""
    wide = input.double().requires_grad_()
    output = reference.activate(wide, name)
    return output.detach(), torch.autograd.grad(output, wide, grad.double())[0]


def assert_exact(result, values, format, scale):
    data, transposed, record, sums = result
    expected = oracle.padded(oracle.fp8_bytes(values, format, scale))
    np.testing.assert_array_equal(data.cpu().numpy(), expected)
    np.testing.assert_array_equal(transposed.cpu().numpy(), expected.T)
    assert record[:MARK].tolist() == [np.float32(1) / scale, scale, oracle.amax(values)]
    # Each addition rounds to FP32.
    allowed = len(values) * 2**-24 * values.double().abs().sum(0)
    assert ((sums - values.double().sum(0)).abs() <= allowed).all()


def assert_encodes(result, expected, scale=None):
    """Each E4M3 byte is that of `expected`, give or take FP32 arithmetic on terms of about 10."""
    data, transposed, record, sums = result
    slack = expected.abs() * 2**-20 + 10 * 2**-19
    assert abs(record[AMAX] - expected.abs().max()) <= slack.max()
    assert record[SCALE] == (scale or oracle.scale_for(record[AMAX].item(), E4M3).item())
    low, high = (
        oracle.padded(oracle.decode(oracle.fp8_bytes(bound, E4M3, record[SCALE].item()), E4M3))
        for bound in (expected - slack, expected + slack)
    )
    decoded = oracle.decode(data.cpu().numpy(), E4M3)
    assert ((low <= decoded) & (decoded <= high)).all()
    assert torch.equal(transposed, data.t())
    if sums.numel():
        assert ((sums - expected.sum(0)).abs() <= slack.sum(0)).all()


@pytest.mark.parametrize("dtype", oracle.DTYPES)
@pytest.mark.parametrize(
    "widths", [(144, 32, 112), (16, 272), (32, 0, 16), (20, 7), (16,) * 4, (33,)], ids=str
)
def test_parts_side_by_side_cast_as_one_matrix(every_backend, dtype, widths):
    whole = torch.randn(131, sum(widths)).to(dtype)
    parts, beside = apart(whole, widths), producer(beside=True)
    result = ops.cast(parts, [E5M2, MEASURED, 0, 0], producer=beside, **EVERYTHING)
    assert_exact(result, whole, E5M2, oracle.scale_for(oracle.amax(whole), E5M2))
    assert torch.equal(ops.produce(parts, beside), whole)


@pytest.mark.parametrize("layout", oracle.LAYOUTS)
def test_a_part_may_have_any_strides(every_backend, layout):
    parts = [torch.randn(9, 32).bfloat16(), oracle.laid_out(torch.randn(9, 16).bfloat16(), layout)]
    result = ops.cast(
        parts, [E4M3, STORED, 0, 0], state(8), producer=producer(beside=True), **EVERYTHING
    )
    assert_exact(result, torch.cat(parts, 1), E4M3, 8)


@pytest.mark.parametrize("heights", [(132, 8, 21), (4, 0, 4), (130, 7, 3)], ids=str)
def test_stacked_parts_may_end_on_any_row(every_backend, heights):
    whole = torch.randn(sum(heights), 48).bfloat16()
    result = ops.cast(apart(whole, heights, 0), [E4M3, STORED, 0, 0], state(8), **EVERYTHING)
    assert_exact(result, whole, E4M3, 8)


@pytest.mark.parametrize("grain", [Grain.ROW, Grain.BLOCK, Grain.TILE, Grain.MICRO])
def test_blocks_reach_across_parts(every_backend, grain):
    whole = (torch.randn(37, 208) * 2 ** torch.randn(208)).bfloat16()
    parts = apart(whole, (48, 144, 16))
    data, _, scales, *_ = ops.cast_blocks(parts, E4M3, grain, producer=producer(beside=True))
    actual = ops.dequantize(data, scales, E4M3, grain, *whole.shape)
    assert torch.equal(actual.double(), oracle.through_blocks(whole, E4M3, grain))


# The last three put the ends of parts, or of the gate, in the middle of sixteen output columns.
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("name", [*COMMON, "reglu"])
@pytest.mark.parametrize("widths", [(144, 144), (16, 64, 16), (16, 32), (48, 16, 16), (9, 9)])
def test_an_activation_reads_parts_side_by_side(every_backend, dtype, name, widths):
    input = (2 * torch.randn(21, sum(widths))).to(dtype)
    grad = torch.randn_like(reference.activate(input, name))
    output, grad_input = activated(name, input, grad)
    parts, rule = apart(input, widths), [E4M3, MEASURED, 0, 0]
    forward = producer(Producer.ACTIVATION, name, beside=True)
    assert_encodes(ops.cast(parts, rule, transposed=True, producer=forward), output)
    backward = producer(Producer.ACTIVATION_GRAD, name, beside=True)
    assert_encodes(ops.cast(parts, rule, producer=backward, aux=grad, **EVERYTHING), grad_input)


@pytest.mark.parametrize("name", COMMON)
@pytest.mark.parametrize("format", [E4M3, E5M2])
@pytest.mark.parametrize("kind", [Producer.ACTIVATION, Producer.ACTIVATION_GRAD])
def test_alignment_changes_no_byte_of_an_activation(every_backend, name, format, kind):
    """Every BF16 value is a gate once, and dropped rows hold anything."""
    gates = torch.arange(-(2**15), 2**15).short().view(torch.bfloat16).view(256, 256)
    gates = torch.cat([gates, torch.full_like(gates[:3], torch.nan)])
    input = torch.cat([gates, torch.randn_like(gates)], 1) if name in reference.GATED else gates
    more = {"aux": torch.randn_like(gates)} if kind == Producer.ACTIVATION_GRAD else {}
    more |= {"producer": producer(kind, name), "keep": torch.arange(259) < 256}
    aligned, misaligned = (
        ops.cast([x], [format, STORED, 0, 0], state(37), transposed=True, **more)
        for x in (input, oracle.laid_out(input, "misaligned"))
    )
    assert all(map(torch.equal, aligned, misaligned))
    assert not aligned[0][256:].any()
    assert aligned[2].isfinite().all()


@pytest.mark.parametrize("gain_dtype", oracle.DTYPES)
@pytest.mark.parametrize("shifted", [False, True])
def test_a_norm_of_whole_packets_leaves_the_padding_zero(every_backend, gain_dtype, shifted):
    input = torch.randn(133, 144).bfloat16()
    gain, shift = torch.randn(2, 144).to(gain_dtype)
    keep = torch.arange(133) != 6
    expected = reference.norm(input.double(), gain.double(), shift.double() * shifted, "", True)
    more = {"aux": ops.norm_stats(input, True, 1e-5), "gain": gain, "keep": keep}
    more |= {"producer": [Producer.NORM, 0, 0, 1], "shift": shift if shifted else None}
    result = ops.cast([input], [E4M3, MEASURED, 0, 0], transposed=True, **more)
    assert_encodes(result, expected * keep[:, None])


def gated_case(name, dtype, widths, rows=131):
    """Parts, the gradient of their activation, and what each half of their own gradient is."""
    input = (2 * torch.randn(rows, sum(widths))).to(dtype)
    grad = torch.randn(rows, sum(widths) // 2).to(dtype)
    return apart(input, widths), grad, activated(name, input, grad)[1].chunk(2, 1)


gated_cases = pytest.mark.parametrize(
    ("name", "dtype", "widths"),
    [
        ("swiglu", torch.bfloat16, (144, 144)),
        ("swiglu", torch.bfloat16, (288,)),
        ("geglu", torch.bfloat16, (32, 32)),
        ("swiglu", torch.bfloat16, (13, 13)),
        ("swiglu", torch.float16, (16, 32)),
        ("glu", torch.float32, (48, 48)),
    ],
    ids=str,
)


@gated_cases
def test_a_cast_can_produce_one_half_of_a_gated_gradient(every_backend, name, dtype, widths):
    parts, grad, halves = gated_case(name, dtype, widths)
    for half, expected in zip((GATE, VALUE), halves, strict=True):
        source = producer(Producer.ACTIVATION_GRAD, name, True, half)
        result = ops.cast(parts, [E4M3, MEASURED, 0, 0], producer=source, aux=grad, **EVERYTHING)
        assert_encodes(result, expected)


@gated_cases
@pytest.mark.parametrize("sums", [None, torch.float32])
def test_each_half_gets_its_own_scale(every_backend, name, dtype, widths, sums):
    parts, grad, halves = gated_case(name, dtype, widths)
    keep = torch.arange(len(grad)) % 50 != 2
    grad[~keep] = torch.nan
    source = producer(Producer.ACTIVATION_GRAD, name, True, GATE)
    rule = [E4M3, MEASURED, 0, 0]
    results = ops.cast_halves(parts, rule, None, None, True, True, sums, source, grad, keep)
    assert_encodes(results[:4], halves[0] * keep[:, None])
    assert_encodes(results[4:], halves[1] * keep[:, None])


# Where a stored scale puts each half's amax. E4M3 ends at 448. None has no history.
@gated_cases
@pytest.mark.parametrize(
    "landings", [(100, 300), (9000, 100), (100, 9000), (None, 100), (100, None)], ids=str
)
def test_the_guard_judges_each_half_alone(every_backend, name, dtype, widths, landings):
    parts, grad, halves = gated_case(name, dtype, widths, rows=19)
    scales = [at and int(at / half.abs().max()) for at, half in zip(landings, halves, strict=True)]
    stored = [state(scale or 1, scale is not None) for scale in scales]
    source = producer(Producer.ACTIVATION_GRAD, name, True, GATE)
    rule = [E4M3, GUARDED, 0, 0]
    results = ops.cast_halves(parts, rule, *stored, True, True, torch.float32, source, grad)
    for half, result in enumerate((results[:4], results[4:])):
        holds = landings[half] in (100, 300)
        assert_encodes(result, halves[half], scales[half] if holds else None)
        assert result[2][MARK] == (not holds)
    assert [record[AMAX] for record in stored] == [0, 0]


@pytest.mark.parametrize("layouts", [(True, False), (False, True), (False, False)], ids=str)
def test_halves_write_only_the_layouts_asked_for(every_backend, layouts):
    parts, grad, _ = gated_case("swiglu", torch.bfloat16, (32, 32), rows=19)
    source = producer(Producer.ACTIVATION_GRAD, "swiglu", True, GATE)
    some, both = (
        ops.cast_halves(parts, [E5M2, MEASURED, 0, 0], None, None, *asked, None, source, grad)
        for asked in (layouts, (True, True))
    )
    for actual, expected, asked in zip(some, both, (*layouts, True, False) * 2, strict=True):
        assert torch.equal(actual, expected) if asked else actual.numel() == 0


def test_halves_of_no_tokens_have_zero_sums_and_unit_scales(every_backend):
    parts, grad, _ = gated_case("swiglu", torch.bfloat16, (32, 32), rows=0)
    source = producer(Producer.ACTIVATION_GRAD, "swiglu", True, GATE)
    rule = [E5M2, MEASURED, 0, 0]
    results = ops.cast_halves(parts, rule, None, None, True, True, torch.float32, source, grad)
    for data, transposed, record, sums in (results[:4], results[4:]):
        assert (data.shape, transposed.shape) == ((0, 32), (32, 0))
        assert (record.tolist(), sums.tolist()) == ([1, 1, 0, 0], [0] * 32)


@pytest.mark.parametrize(("before", "after"), [(0, 3), (2, 3), (5, 5)])
def test_raise_amax_keeps_the_larger_and_touches_nothing_else(backend, before, after):
    delayed, record = torch.tensor([0.25, 4, before, 7]), torch.tensor([0.5, 2, 3, 1])
    ops.raise_amax(delayed, record)
    assert (delayed.tolist(), record.tolist()) == ([0.25, 4, after, 7], [0.5, 2, 3, 1])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("power_of_two", [False, True])
@pytest.mark.parametrize("error", [1, 1 + 2**-20, 0.5, 2, 2**-60, 2**60, 0, np.inf, np.nan])
def test_a_hint_changes_no_byte(every_backend, dtype, power_of_two, error):
    values = torch.randn(131, 144).to(dtype)
    scale = oracle.scale_for(oracle.amax(values), E4M3)
    if power_of_two:
        scale = 2 ** np.floor(np.log2(scale))
    hint = torch.tensor([1, float(scale) * error, 0, 0])
    result = ops.cast([values], [E4M3, HINTED, 0, power_of_two], hint, **EVERYTHING)
    assert_exact(result, values, E4M3, scale)
    assert result[2][MARK] == (error != 1)


def reads(tensor, call):
    """How many times the CUDA kernels load `tensor`."""
    begin = tensor.data_ptr()
    with host_card(watch_begin=begin, watch_end=begin + tensor.nbytes) as (_, counts):
        call()
        return counts.watched_bytes / tensor.nbytes


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize(
    ("source", "scale", "has_history", "expected"),
    [
        (MEASURED, None, False, 2),
        (GUARDED, 1, False, 2),
        (GUARDED, 32, True, 1),
        (HINTED, 64, False, 1),
        (HINTED, 32, False, 2),
    ],
)
def test_no_scale_source_reads_more_than_measuring(dtype, source, scale, has_history, expected):
    values = torch.randn(131, 144).clamp(-7, 7).to(dtype)
    values[0, 0] = 7  # 448 / 64
    stored = state(scale, has_history) if scale else None
    assert reads(values, lambda: ops.cast([values], [E4M3, source, 0, 0], stored)) == expected


@pytest.mark.parametrize("name", ["swiglu", "geglu"])
def test_both_halves_come_from_one_read(name):
    parts, grad, _ = gated_case(name, torch.bfloat16, (144, 144))
    rule, stored = [E5M2, STORED, 0, 0], state(4)
    both, gate = (producer(Producer.ACTIVATION_GRAD, name, True, half) for half in (BOTH, GATE))
    for call in (
        lambda: ops.cast(parts, rule, stored, producer=both, aux=grad, **EVERYTHING),
        lambda: ops.cast_halves(parts, rule, stored, stored, True, True, None, gate, grad),
    ):
        assert [reads(tensor, call) for tensor in (*parts, grad)] == [1, 1, 1]
