import host_flash
import pytest
import torch

import transformer_fp8 as te
from transformer_fp8._core.extension import ops

RULE = [0, 0, 0, 0]
GUARDED = [0, 2, 0, 0]
HINTED = [0, 3, 0, 0]
SIDE_BY_SIDE = [0, 0, 0, 0, 1]
SILU = 3
SWIGLU_GATE_GRAD = [3, SILU, 1, 0, 1, 1]
NORM_STEP, PROJECTIONS_STEP, ACTIVATION_STEP = range(3)
GATHER_STEP, COMBINE_STEP, GATHER, ROW = 3, 4, 4, 1


def record():
    return torch.tensor([1.0, 1, 0, 0])


def fp8(rows, cols):
    data, _, scale, _ = ops.cast([torch.randn(rows, cols)], RULE)
    return data, scale, 0


def parameter(*shape):
    return torch.randn(*shape, requires_grad=True)


def product(rows, cols, recipe=te.Float8CurrentScaling()):  # noqa: B008
    state = [record() for _ in range(3)] if recipe.delayed() else []
    plan = (*recipe._plan.encoded, int(recipe.delayed()), 0)
    return plan, [parameter(rows, cols)], [parameter(rows)], state, [], None


def norm():
    return parameter(3, 5, 20), parameter(20), parameter(20), True, False, 1e-5


def heads(dtype=torch.float32):
    shapes = [(2, 5, 4, 8), (2, 6, 2, 8), (2, 6, 2, 8)]
    return [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes]


def blocks():
    spans, slopes = torch.tensor([[0, 1, 4], [1, 0, 2]]), torch.rand(1, 4, 1, 1)
    tensors = [*(t.detach() for t in heads()), spans, spans, None, None, slopes, None, None]
    return *tensors, [3, 0, 1, 0, 1, 0, 0], 0.3, 0.0


def stats():
    return torch.rand(5, 2)


def gated_block(recipe, rank=0):
    """The steps of a norm, gate and up projections, SwiGLU and a down projection."""
    fields, numbers = [NORM_STEP, 0, 0, 0, 1], [1e-5]  # RMSNorm, which also returns its input
    tensors, state = [parameter(32)], []

    def projections(count, rows, cols):
        fields.extend([PROJECTIONS_STEP, count])
        for _ in range(count):
            plan, weight, bias, records, *_ = product(rows, cols, recipe)
            fields.extend([*plan, 1, 1, len(records), 0, int(rank > 0)])
            tensors.extend(weight + bias)
            state.extend(records)
            if rank:
                tensors.extend([parameter(rank, cols), parameter(rows, rank)])
                numbers.extend([2.0, 0.0])  # the adapter's scale and dropout

    projections(2, 16, 32)
    fields.extend([ACTIVATION_STEP, SILU, 1])
    projections(1, 32, 16)
    return parameter(3, 5, 32), fields, numbers, tensors, state


def ids():
    return torch.tensor([[0, 2], [2, 3], [2, 0]])


def positions():
    return torch.tensor([[0, 2], [3, -1], [4, 1]], dtype=torch.int32)


def grouped(*operands):
    *_, ends, table = ops.route(ids(), 3, False)
    return *operands, ends, table


def grouped_product():
    left, _, left_scales, *_ = ops.cast_blocks([torch.randn(64, 20)], 0, ROW)
    right, _, scales, *_ = ops.cast_blocks([torch.randn(48, 20)], 0, ROW)
    operands = grouped(left, left_scales, right.view(3, 16, 32), scales.view(3, 16))
    return *operands, 64, 7, 20, torch.randn(3, 7), torch.float32


def experts():
    """The steps of a gather, a projection with an adapter, SwiGLU, a projection and a combine."""
    plan = (*te.Float8CurrentScaling()._row_experts_plan.encoded, 0, 0)
    fields = [GATHER_STEP, 0, PROJECTIONS_STEP, 1, *plan, 1, 1, 0, 0, 1, ACTIVATION_STEP, SILU, 1]
    fields += [PROJECTIONS_STEP, 1, *plan, 1, 0, 0, 0, 0, COMBINE_STEP, 1]
    shapes = [(3, 14, 20), (3, 14), (3, 2, 20), (3, 14, 2), (3, 20, 7), (3, 2)]
    tensors = [parameter(*shape) for shape in shapes]
    return parameter(3, 20), ops.route(ids(), 3, False), fields, [2.0, 0.0], tensors, []


def adam():
    (first, first_scales), (second, second_scales) = (
        ops.encode_moment(torch.rand(3, 40), second) for second in (False, True)
    )
    tensors = (*torch.randn(2, 3, 40), first, second, first_scales, second_scales)
    lists = [[tensor.clone()] for tensor in tensors]
    return *lists, [], [0], [0], [40], 1, 0, 0.1, 0.9, 0.99, 1e-8, 0.01


SAMPLES = {
    "cast": lambda: ([torch.randn(5, 20)], RULE, None, True, True, True, torch.float32),
    "cast_recording": lambda: ([torch.randn(5, 20)], GUARDED, record()),
    "cast hinted": lambda: ([torch.randn(5, 20)], HINTED, record()),
    "cast side by side": lambda: (
        *([torch.randn(5, 16), torch.randn(5, 32)], RULE, None),
        *(True, True, True, torch.float32, SIDE_BY_SIDE),
    ),
    "cast_halves": lambda: (
        *([torch.randn(5, 16), torch.randn(5, 16)], GUARDED, record(), record()),
        *(True, True, torch.float32, SWIGLU_GATE_GRAD, torch.randn(5, 16)),
    ),
    "raise_amax": lambda: (record(), torch.rand(4)),
    "transpose_bytes": lambda: (torch.randint(256, (5, 20), dtype=torch.uint8),),
    "cast_blocks": lambda: ([torch.randn(5, 20)], 0, 4, True, True, torch.float32),
    "dequantize": lambda: (*fp8(5, 20), 0, 5, 20),
    "dequantize_stored": lambda: fp8(16, 32)[:2],
    "scale_grid": lambda: (*ops.cast_blocks([torch.randn(5, 20)], 0, 4)[:3:2], 4, 5, 20),
    "tally": lambda: (torch.zeros(8).double(), torch.randn(5, 20), 0, 0, record()),
    "produce": lambda: ([torch.randn(5, 20)], [1, 0, 0, 0], stats(), torch.randn(20)),
    "product": lambda: (*fp8(5, 20), *fp8(7, 20), 5, 7, torch.randn(7), torch.float32),
    "product_into": lambda: (torch.randn(5, 7), *fp8(5, 20), *fp8(7, 20), True),
    "update_scales": lambda: (torch.rand(3, 8), 4, 0, 1, 0, False),
    "norm_stats": lambda: (torch.randn(5, 20), True, 1e-5),
    "norm_backward": lambda: (
        torch.randn(5, 20),
        torch.randn(5, 20),
        stats(),
        torch.randn(20),
        True,
        False,
    ),
    "norm_backward skip": lambda: (*SAMPLES["norm_backward"](), torch.randn(5, 20)),
    "linear": lambda: (parameter(3, 5, 20), *product(7, 20)),
    "linear delayed": lambda: (parameter(3, 5, 20), *product(7, 20, te.DelayedScaling())),
    "linear rows": lambda: (parameter(3, 5, 20), *product(7, 20, te.Float8RowwiseScaling())),
    "linear blocks": lambda: (parameter(3, 5, 20), *product(7, 20, te.Float8BlockScaling())),
    "linear mx": lambda: (parameter(3, 5, 20), *product(7, 20, te.MXFP8BlockScaling())),
    "norm": norm,
    "rotate": lambda: (torch.randn(2, 5, 3, 8), torch.rand(1, 5, 3), torch.rand(1, 5, 3), False),
    "rotary_by_tables": lambda: (parameter(2, 5, 3, 8), *torch.rand(2, 1, 5, 6).half(), False),
    "rotary": lambda: (parameter(2, 5, 3, 8), torch.rand(1, 5, 6), True),
    "add_residual": lambda: (
        *torch.randn(2, 5, 8),
        torch.randn(8),
        None,
        2.0,
        torch.rand(5),
        torch.float32,
    ),
    "residual": lambda: (
        parameter(2, 5, 8),
        parameter(2, 5, 8),
        parameter(8),
        0.0,
        0.0,
        None,
        0,
        torch.rand(2, 5) > 0.3,
    ),
    "attention": lambda: (
        *(
            parameter(2, 5, 4, 8),
            parameter(2, 6, 2, 8),
            parameter(2, 6, 2, 8),
            None,
            torch.rand(2, 6) > 0.3,
        ),
        *(False, None, 3, 0, True, parameter(5, 6), False, 0.3, 0.0),
    ),
    "blockwise_attention": lambda: (
        *heads(),
        *(None, torch.rand(2, 6) > 0.3, None, None, False, True, False),
        *(None, 3, 0, True, parameter(1, 6), False, torch.rand(4), parameter(4), 0.3, 0.0, 0),
    ),
    "attend_blocks": blocks,
    "attend_blocks_backward": lambda: (
        *(*torch.randn(2, 2, 5, 4, 8), torch.rand(2, 4, 5), True),
        *blocks(),
    ),
    "flash_attention": lambda: (
        *heads(torch.float16),
        *(None, torch.rand(2, 6) > 0.3, None, None, 0, 0, False, None, False),
        *(3, 0, parameter(4), 0.3, 0.0),
    ),
    "norm_linear": lambda: (*norm(), True, *product(7, 20)),
    "mlp": lambda: (*norm(), False, 3, True, *product(14, 20), *product(20, 7)),
    "layer": lambda: gated_block(te.Float8CurrentScaling()),
    "layer delayed": lambda: gated_block(te.DelayedScaling()),
    "layer blocks": lambda: gated_block(te.Float8BlockScaling()),
    "layer adapters": lambda: gated_block(te.Float8CurrentScaling(), rank=4),
    "route": lambda: (ids(), 3, True),
    "sort_tokens": lambda: (ids(), 5),
    "combine": lambda: (torch.randn(5, 20), positions(), torch.rand(3, 2)),
    "dot_rows": lambda: (torch.randn(5, 20), positions(), torch.randn(3, 20)),
    "gather_rows": lambda: (parameter(3, 20), positions(), 5),
    "combine_rows": lambda: (parameter(5, 20), positions(), parameter(3, 2)),
    "produce gathered": lambda: ([torch.randn(5, 20)], [GATHER], positions()[1], torch.rand(2)),
    "grouped_product": grouped_product,
    "grouped_matmul": lambda: grouped(torch.randn(64, 20), torch.randn(3, 7, 20)),
    "expert_layer": experts,
    "adam_step": adam,
    "encode_moment": lambda: (torch.randn(3, 40), False),
    "decode_moment": lambda: (*ops.encode_moment(torch.rand(3, 40), True), True),
    "cross_entropy_rows": lambda: (torch.randn(5, 20), torch.arange(5), None, torch.rand(5)),
    "cross_entropy_by_chunks": lambda: (
        *(torch.randn(5, 8), torch.randn(20, 8), torch.randn(20), torch.arange(5), None),
        *(torch.rand(5), -100, 1.0, 0.0, 0.1, [], 2, [True] * 3),
    ),
    "linear_cross_entropy": lambda: (
        *(parameter(5, 8), parameter(20, 8), parameter(20), torch.arange(5), torch.rand(20)),
        *(1, -100, 1.0, 3.0, 0.1, [], 2, True),
    ),
}


def test_every_operator_has_a_sample():
    names = torch._C._dispatch_get_all_op_names()
    ours = {name.split("::")[1] for name in names if name.startswith("transformer_fp8::")}
    # One is stock calls on float8, which opcheck cannot compare. The others need a process group.
    grouped = {"reduce_amax", "sum_gradient", "swap_split"}
    assert ours - {name.split()[0] for name in SAMPLES} == {"emulate", *grouped}


@pytest.mark.parametrize("name", SAMPLES)
def test_opcheck(name):
    with host_flash.active():
        results = torch.library.opcheck(getattr(ops, name.split()[0]).default, SAMPLES[name]())
    assert set(results.values()) == {"SUCCESS"}


def replaced(name, argument, value):
    operator, arguments = getattr(ops, name.split()[0]), list(SAMPLES[name]())
    names = [each.name for each in operator.default._schema.arguments]
    arguments[names.index(argument)] = value
    return operator, arguments


@pytest.mark.parametrize(
    ("name", "argument", "value", "message"),
    [
        ("cast", "input", [], "at least one"),
        ("cast", "input", [torch.zeros(2, 3, 4)], r"\[2, 3, 4\]"),
        ("cast", "input", [torch.zeros(2, 3), torch.zeros(2, 4)], r"\[2, 4\]"),
        ("cast", "input", [torch.zeros(2, 3).long()], "int64"),
        ("cast", "input", [torch.zeros(2, 3).double()], "float64"),
        ("cast", "rule", [0, 0], r"\[0, 0\]"),
        ("cast", "rule", [7, 0, 0, 0], "format 7"),
        ("cast", "rule", [0, 0, -3, 0], "-3"),
        ("cast", "rule", GUARDED, "needs a stored scale"),
        ("cast", "sums", torch.int8, "int8"),
        ("cast hinted", "stored", None, "needs a stored scale"),
        ("cast side by side", "input", [torch.zeros(2, 16), torch.zeros(3, 16)], r"\[3, 16\]"),
        ("cast side by side", "producer", [0, 0, 0, 0, 1, 1], "has no halves"),
        ("cast side by side", "producer", [0] * 7, "6 entries"),
        ("cast_halves", "value_stored", None, "needs a stored scale"),
        ("cast_halves", "producer", [3, 3, 1, 0, 1, 0], "names no half"),
        ("cast_halves", "producer", [3, 3, 1, 0, 1, 3], "half 3"),
        ("cast_halves", "aux", torch.zeros(5, 32), r"\[5, 32\]"),
        ("raise_amax", "state", torch.zeros(2), r"\[2\]"),
        ("raise_amax", "record", torch.zeros(3), r"\[3\]"),
        ("transpose_bytes", "bytes", torch.zeros(5, 20), "float32"),
        ("cast_recording", "state", torch.zeros(2), r"\[2\]"),
        ("cast_recording", "state", torch.zeros(4, device="meta"), "meta"),
        ("cast_blocks", "grain", 0, "not 0"),
        ("cast_blocks", "grain", 5, "grain 5"),
        ("dequantize", "grain", 2, r"\[1, 16\]"),
        ("dequantize", "cols", 40, r"\[16, 48\]"),
        ("tally", "totals", torch.zeros(3), r"\[3\]"),
        ("produce", "aux", torch.zeros(4, 2), r"\[4, 2\]"),
        ("produce", "gain", torch.zeros(19), r"\[19\]"),
        ("produce", "producer", [9, 0, 0, 0], "producer 9"),
        ("product", "left", torch.zeros(16, 20, dtype=torch.uint8), "not 20"),
        ("product", "right", torch.zeros(16, 48, dtype=torch.uint8), r"\[16, 48\]"),
        ("product", "left", torch.zeros(16, 32), "float32"),
        ("product", "left_record", torch.zeros(0), r"\[0\]"),
        ("product", "rows", 500, r"\[512, 32\]"),
        ("product", "cols", -2, "-2"),
        ("product", "bias", torch.zeros(8), r"\[8\]"),
        ("product", "dtype", torch.int32, "int32"),
        ("product_into", "out", torch.zeros(50, 7), r"\[64, 32\]"),
        ("update_scales", "history_length", 900, "900"),
        ("update_scales", "history_length", 0, "length 0"),
        ("norm_backward", "grad", torch.zeros(6, 20), r"\[6, 20\]"),
        ("norm_backward skip", "skip", torch.zeros(6, 20), r"skip.*\[6, 20\]"),
        ("linear", "plan", [1, 2], r"\[1, 2\]"),
        ("linear", "weight", [torch.zeros(7, 21)], r"\[7, 21\]"),
        ("linear", "bias", [torch.zeros(8)], r"\[8\]"),
        ("linear", "state", [torch.zeros(4)], "not 1"),
        (
            "linear",
            "weight_cast",
            [torch.zeros(48, 48, dtype=torch.uint8), torch.ones(4)],
            r"\[48, 48\]",
        ),
        ("linear", "main_grad", torch.zeros(3, 3), r"\[3, 3\]"),
        ("norm", "gain", torch.zeros(21), r"\[21\]"),
        ("rotate", "input", torch.zeros(2, 5, 3, 4), r"\[2, 5, 3, 4\]"),
        ("rotate", "sin", torch.zeros(1, 4, 3), r"\[1, 4, 3\]"),
        ("rotate", "sin", torch.zeros(1, 5, 3).long(), "int64"),
        ("add_residual", "mask", torch.zeros(5, 7).bool(), r"\[5, 7\]"),
        ("residual", "dropout", 1.5, "1.5"),
        ("attention", "key", torch.zeros(2, 6, 3, 8), r"\[2, 6, 3, 8\]"),
        ("blockwise_attention", "alibi_slopes", torch.zeros(3), r"\[3, 1, 1\]"),
        ("blockwise_attention", "sinks", torch.zeros(3), r"softmax_offset.*\[3\]"),
        (
            "attend_blocks",
            "query_spans",
            torch.tensor([[0, 1, 5], [1, 0, 2]]),
            "5 tokens from token 1",
        ),
        ("attend_blocks", "plan", [0] * 6, "not a plan"),
        ("attend_blocks", "dropout", 0.5, "needs seeds"),
        ("attend_blocks_backward", "lse", torch.zeros(2, 5, 4), r"\[2, 5, 4\]"),
        ("flash_attention", "keys_used", torch.zeros(2), "for inference"),
        ("mlp", "activation", 99, "activation 99"),
        ("layer", "input", torch.zeros(5, 31), "31 features"),
        ("layer", "fields", [7], "step 7"),
        ("layer", "fields", [NORM_STEP, 0], "1 more fields, but 0 are left"),
        ("layer", "fields", [NORM_STEP, 0, 0, 0, 0], "unread"),
        ("layer", "numbers", [], "1 more numbers, but 0 are left"),
        ("layer", "tensors", [torch.zeros(32)], "1 more tensors, but 0 are left"),
        ("layer delayed", "state", [], "3 more state tensors"),
        ("layer adapters", "numbers", [1e-5, *[2.0, 1.5] * 3], "1.5"),
        ("route", "ids", torch.zeros(3, 2), "integers"),
        ("route", "experts", 0, "not 0"),
        ("combine", "positions", positions().long(), "int64"),
        ("combine", "weights", torch.zeros(3, 3), r"\[3, 3\]"),
        ("dot_rows", "tokens", torch.zeros(4, 20), r"\[4, 20\]"),
        ("produce gathered", "gain", torch.zeros(3), r"\[3\]"),
        ("grouped_product", "right_scales", torch.zeros(2, 16), r"\[2, 16\]"),
        ("grouped_product", "table", torch.full((2, 3), 80, dtype=torch.int32), "80 rows"),
        ("grouped_product", "bias", torch.zeros(3, 8), r"\[3, 8\]"),
        ("grouped_matmul", "right", torch.zeros(4, 7, 20), r"3 groups.*\[4, 7, 20\]"),
        ("expert_layer", "input", torch.zeros(4, 20), "4 tokens, but 3"),
        ("expert_layer", "routing", [], "not 0"),
    ],
)
def test_a_bad_argument_is_named(name, argument, value, message):
    operator, arguments = replaced(name, argument, value)
    with pytest.raises((RuntimeError, TypeError, ValueError), match=message):
        operator(*arguments)


def test_e5m2_cannot_multiply_e5m2():
    data, scale, _ = fp8(16, 16)
    with pytest.raises(ValueError, match="E5M2"):
        ops.product(data, scale, 1, data, scale, 1, 16, 16, None, torch.float32)
