"""Every attention kernel against float64, and which one is chosen."""

import collections
import contextlib
import itertools
import random
import warnings
from types import SimpleNamespace

import backends
import host_efficient
import host_flash
import pytest
import reference
import seeds
import torch
from oracle import relative_error

import transformer_fp8 as te
from transformer_fp8._attention import choice

HEADS, BATCH, SCALE = 6, 3, 0.3
# The ALiBi paper's slopes for six heads.
SLOPES = [2.0**-n for n in (2, 4, 6, 8, 1, 3)]
# In FP16, at most four roundings by half a step: of the output, the weights, their gradient and
# the result.
LIMITS = {torch.float64: 1e-12, torch.float32: 1e-5, torch.float16: 2 * 2**-10}
ROUTES = {"own": torch.float64, "card": torch.float32, "flash": torch.float16}


@pytest.fixture(params=ROUTES)
def route(request, each_device, monkeypatch):
    """On a CPU, "card" and "flash" take a card's ways, over models of its operators."""
    with contextlib.ExitStack() as stack:
        if each_device == "cpu" and request.param != "own":
            monkeypatch.setattr(choice, "_is_card", lambda _: True)
            stack.enter_context(host_efficient.active())
        if each_device == "cpu" and request.param == "flash":
            stack.enter_context(backends.host_card())
        yield request.param


def new_random():
    return random.Random(int(torch.randint(2**31, ())))


def cumulative(lengths):
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32)


def assert_close(actual, expected, dtype, case):
    largest = max(tensor.norm() for tensor in expected)
    for index, (ours, truth) in enumerate(zip(actual, expected, strict=True)):
        # The gradient of a sink or a slope is a sum that may cancel, and a lone key's is zero.
        cancels = truth.numel() <= BATCH * HEADS or truth.norm() < 1e-9 * largest
        size = largest if cancels else truth.norm()
        assert (ours.double() - truth).norm() <= LIMITS[dtype] * size, (index, case)


def real_tokens(pick, padding, total):
    lengths = [pick([total, total - 1, total // 2]), pick([0, 1, total // 3]), pick([2, total])]
    places = torch.arange(total)
    return {
        None: torch.ones(BATCH, total, dtype=torch.bool),
        "left": places.flip(0) < torch.tensor(lengths)[:, None],
        "holes": torch.rand(BATCH, total) < 0.7,
    }.get(padding, places < torch.tensor(lengths)[:, None])


def draw_case(pick, route):
    case = SimpleNamespace(format=pick(["bshd", "sbhd", "thd"]), cross=pick([False, False, True]))
    packed = case.format == "thd"
    case.padding = pick(
        ["tight", "gaps", "spare"] if packed else [None, None, "left", "right", "holes", "lengths"]
    )
    # Past 192 queries a sequence takes several blocks.
    queries = pick([2, 7, 7, 20, 20, 230])
    case.totals = (queries, max(2, queries + pick([-5, 0, 9])) if case.cross else queries)
    case.causal, case.bottom_right = pick([False, True]), pick([False, True])
    ahead = 0 if case.causal else pick([-1, -1, 0, 2, 30])
    case.window = (pick([-1, -1, 0, 3, 40, 1000]), ahead)
    if case.window == (-1, 0) and not case.causal:  # which would mean no window
        case.window = (1000, 0)
    case.groups, case.widths = pick([1, 3, 6]), pick([(8, 8), (8, 8), (8, 8), (12, 12), (16, 8)])
    case.softmax = pick(["vanilla", "vanilla", "off-by-one", "learnable"])
    plain = [None] * (12 if route == "flash" else 3)
    case.bias = pick([*plain, "alibi", "slopes", "pre_scale_bias", "post_scale_bias"])
    case.bias_rows = pick([1, queries])
    case.arbitrary = case.padding is None and not case.causal and pick([False, False, True])
    case.recompute, case.twin = pick([False, False, True]), pick([False, True])
    return case


def run_packed(layer, case, keeps, operands, options):
    """Lays the real tokens end to end, with NaN wherever there is room to spare."""
    sides = []
    for side, keep in zip(("q", "kv"), keeps, strict=True):
        lengths = keep.sum(1).tolist()
        rooms = [length + 2 * (case.padding == "gaps") for length in lengths]
        starts = cumulative(rooms)
        places = (starts[:-1, None] + keep.cumsum(1) - 1)[keep]
        sides.append((keep, places, sum(rooms) + 5 * (case.padding == "spare")))
        if side == "q" or case.cross or case.twin:
            options[f"cu_seqlens_{side}"] = cumulative(lengths)
            options[f"cu_seqlens_{side}_padded"] = starts if case.padding == "gaps" else None
            given = case.twin or case.bias is not None
            options[f"max_seqlen_{side}"] = keep.shape[1] if given else None

    def packed(tensor, keep, places, total):
        return tensor.new_full((total, *tensor.shape[2:]), torch.nan).index_copy(
            0, places, tensor[keep]
        )

    output = layer(*(packed(t, *sides[i > 0]) for i, t in enumerate(operands)), **options)
    keep, places, _ = sides[0]
    assert not output.index_fill(0, places, 0).any()
    return output.new_zeros(*keep.shape, output.shape[1]).index_put((keep,), output[places])


def run_padded(layer, case, keeps, operands, options):
    masks = [~keep[:, None, None] for keep in keeps]
    apart = case.cross or case.twin
    if case.padding == "lengths":
        options["cu_seqlens_q"] = cumulative(keeps[0].sum(1).tolist())
        options["cu_seqlens_kv"] = cumulative(keeps[1].sum(1).tolist()) if apart else None
    elif case.padding:
        options["attention_mask"] = tuple(masks) if apart else masks[0]
    operands = [
        tensor.masked_fill(~keeps[i > 0][..., None, None], torch.nan)
        for i, tensor in enumerate(operands)
    ]
    if case.format == "bshd":
        return layer(*operands, **options)
    return layer(*(t.transpose(0, 1).contiguous() for t in operands), **options).transpose(0, 1)


def check_case(case, pick, dtype):
    keeps = [real_tokens(pick, case.padding, total) for total in case.totals]
    keeps[1] = keeps[1] if case.cross else keeps[0]
    mask_type = "causal" + "_bottom_right" * case.bottom_right if case.causal else "no_mask"
    excluded = torch.rand(BATCH, 1, *case.totals) < 0.4 if case.arbitrary else None
    layer = te.DotProductAttention(
        *(HEADS, case.widths, case.groups),
        qkv_format=case.format,
        attn_mask_type="arbitrary" if case.arbitrary else mask_type,
        window_size=case.window,
        bottom_right_diagonal=case.bottom_right,
        attention_type="cross" if case.cross else "self",
        softmax_scale=SCALE,
        softmax_type=case.softmax,
        params_dtype=dtype,
    )
    sinks = list(reference.randomise(layer).parameters())
    biased = case.bias in ("pre_scale_bias", "post_scale_bias")

    def ours(q, k, v, term=None):
        options = {
            "attention_mask": excluded,
            "core_attention_bias_type": {None: "no_bias", "slopes": "alibi"}.get(
                case.bias, case.bias
            ),
            "core_attention_bias" if biased else "alibi_slopes": term,
            "checkpoint_core_attention": case.recompute,
        }
        run = run_packed if case.format == "thd" else run_padded
        return run(layer, case, keeps, (q, k, v), options)

    def exact(q, k, v, *rest):
        options = {"scale": SCALE, "window": case.window, "bottom_right": case.bottom_right}
        if case.softmax != "vanilla":
            options["sinks"] = rest[-1] if sinks else q.new_zeros(HEADS)
        output = q.new_zeros(*q.shape[:2], HEADS * case.widths[1])
        for row, (queries, keys) in enumerate(zip(*keeps, strict=True)):
            if biased:
                bias = rest[0].expand(HEADS, *case.totals)[:, queries][:, :, keys]
                options["bias"] = bias * (SCALE if case.bias == "pre_scale_bias" else 1)
            elif case.bias:
                options["slopes"] = rest[0][row] if case.bias == "slopes" else torch.tensor(SLOPES)
            options["excluded"] = None if excluded is None else excluded[row]
            alone = (q[row, queries][None], k[row, keys][None], v[row, keys][None])
            output[row, queries] = reference.attend(*alone, **options)[0]
        return output

    inputs = [torch.randn(BATCH, case.totals[0], HEADS, case.widths[0])]
    inputs += [torch.randn(BATCH, case.totals[1], case.groups, width) for width in case.widths]
    inputs += [torch.randn(HEADS, case.bias_rows, case.totals[1])] * biased
    inputs += [torch.rand(BATCH, HEADS) / 8] * (case.bias == "slopes")
    inputs = [tensor.to(dtype) for tensor in inputs]
    expected = reference.results_of(exact, [t.double() for t in inputs + sinks], [])
    actual = reference.results_of(ours, inputs, sinks)
    assert_close(sum(actual, ()), sum(expected, ()), dtype, case)
    return layer.last_kernel.name


def test_each_sequence_attends_as_it_would_alone(route):
    pick = new_random().choice
    used = collections.Counter(
        check_case(draw_case(pick, route), pick, ROUTES[route]) for _ in range(150)
    )
    assert used["flash"] > 60 if route == "flash" else used.keys() == {"sdpa", "blocks"}


@pytest.mark.parametrize("dropout", [0, 1e-9])
@pytest.mark.parametrize("format", ["bshd", "thd"])
def test_short_sequences_share_calls_and_keep_to_themselves(route, format, dropout):
    case = SimpleNamespace(format=format, cross=True, twin=True, bias="slopes")
    case.padding = "gaps" if format == "thd" else "left"
    counts = torch.randint(9, (2, 60, 1))
    counts[:, 7] = 40
    keeps, dtype = list(torch.arange(40).flip(0) < counts), ROUTES[route]
    slopes, run = torch.rand(60, HEADS), run_packed if format == "thd" else run_padded
    layer = te.DotProductAttention(
        *(HEADS, 8, 3, dropout),
        qkv_format=format,
        attn_mask_type="causal_bottom_right",
        attention_type="cross",
        softmax_type="off-by-one",
    )

    def ours(*operands):
        alibi = {"core_attention_bias_type": "alibi", "alibi_slopes": slopes}
        return run(layer, case, keeps, operands, alibi)

    def exact(q, k, v):
        output = q.new_zeros(60, 40, HEADS * 8)
        for row, (queries, keys) in enumerate(zip(*keeps, strict=True)):
            alone = (q[row, queries][None], k[row, keys][None], v[row, keys][None])
            terms = {
                "slopes": slopes[row].double(),
                "sinks": q.new_zeros(HEADS),
                "bottom_right": True,
            }
            weights = {"dropout": torch.tensor(1 / (1 - dropout), dtype=torch.float64)}
            output[row, queries] = reference.attend(*alone, (-1, 0), **terms, **weights)[0]
        return output

    inputs = [torch.randn(60, 40, heads, 8).to(dtype) for heads in (HEADS, 3, 3)]
    expected = reference.results_of(exact, [t.double() for t in inputs], [])
    with torch.profiler.profile() as profile, warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*FP32 matrix products")
        actual = reference.results_of(ours, inputs, [])
    assert_close(sum(actual, ()), sum(expected, ()), dtype, format)
    calls = ("aten::amax", "aten::_scaled_dot_product_flash_attention_for_cpu")
    assert sum(event.name in calls for event in profile.events()) < 15


@pytest.mark.parametrize("format", ["bshd", "sbhd", "thd"])
def test_steps_over_a_cache_give_what_the_whole_sequence_would(route, format):
    pick, dtype = new_random().choice, ROUTES[route]
    for _ in range(8):
        window, softmax = (pick([-1, 2]), 0), pick(["vanilla", "off-by-one"])
        layer = te.DotProductAttention(
            HEADS, 8, 2, qkv_format=format, window_size=window, softmax_type=softmax
        )
        whole = [torch.randn(BATCH, 20, heads, 8).to(dtype) for heads in (HEADS, 2, 2)]
        sinks = None if softmax == "vanilla" else torch.zeros(HEADS)
        expected = reference.attend(*(t.double() for t in whole), window, sinks=sinks)
        cache, done = te.InferenceParams(BATCH + 1, 24), [0] * BATCH
        for _ in range(4):
            counts = pick([(1, 1, 1), (1, 1, 1), (4, 4, 4), (5, 0, 2), (1, 0, 1)])
            step = dict(zip(pick([(0, 1, 2), (0, 1, 2), (2, 0, 1)]), counts, strict=True))
            cache.pre_step(step)
            parts = [
                [tensor[row, done[row] : done[row] + count] for row, count in step.items()]
                for tensor in (*whole, expected)
            ]

            def joined(rows, fill):
                if format == "thd":
                    return torch.cat(rows)
                return torch.nn.utils.rnn.pad_sequence(rows, format == "bshd", fill)

            new = [
                joined(rows, torch.nan).requires_grad_(pick([False] * 8 + [True]))
                for rows in parts[:3]
            ]
            output = layer(*new, inference_params=cache)
            assert relative_error(output, joined(parts[3], 0)) < LIMITS[dtype], (step, done)
            assert (layer.last_kernel.name == "flash") == (route == "flash")
            done = [done[row] + step[row] for row in range(BATCH)]


@pytest.mark.parametrize("softmax", ["vanilla", "off-by-one"])
def test_backward_drops_the_weights_that_forward_dropped(route, softmax):
    tokens, dtype, window = 160, ROUTES[route], (90, 0)
    layer = te.DotProductAttention(
        2, (8, tokens), 1, 0.25, qkv_format="bshd", window_size=window, softmax_type=softmax
    )
    shapes = [(2, 8), (1, 8), (1, tokens)]
    query, key, value = (torch.randn(2, tokens, *shape).to(dtype) for shape in shapes)

    def ours(*operands):
        seeds.restart()
        return layer(*operands)

    # With unit vectors for values and equal scores, the output shows which weights survive.
    units = torch.eye(tokens, dtype=dtype)[None, :, None].expand_as(value)
    kept = (ours(0 * query, key, units).unflatten(2, (2, tokens)).transpose(1, 2) != 0).double()
    # A band of 100 x 60 pairs within the window. The limits are four standard deviations.
    draws = kept[..., 60:, :].flatten(2).unfold(2, 60, tokens + 1) - 0.75
    assert draws.mean().abs() < 4 * 0.433 / draws.numel() ** 0.5
    for axis in range(4):
        products = (draws * draws.roll(1, axis)).narrow(axis, 1, draws.shape[axis] - 1)
        assert products.mean().abs() < 4 * 0.1875 / products.numel() ** 0.5, axis

    def exact(*operands):
        sinks = None if softmax == "vanilla" else torch.zeros(2)
        return reference.attend(*operands, window, sinks=sinks, dropout=kept / 0.75)

    expected = reference.results_of(exact, [t.double() for t in (query, key, value)], [])
    actual = reference.results_of(ours, [query, key, value], [])
    assert_close(sum(actual, ()), sum(expected, ()), dtype, softmax)


PADDING = {"attention_mask": lambda: torch.zeros(2, 1, 1, 9, dtype=torch.bool)}
SQUARE = {"core_attention_bias": lambda: torch.zeros(9, 9)}
OF_KEYS = {
    "core_attention_bias": lambda: torch.zeros(2, 1, 1, 9),
    "core_attention_bias_type": lambda: "post_scale_bias",
}


@pytest.mark.parametrize(
    ("options", "call", "on_cpu", "on_card", "why"),
    [
        ({}, {}, "sdpa", "sdpa", "dense"),
        ({"window_size": (9, 0)}, {}, "sdpa", "sdpa", "dense"),
        ({"attention_dropout": 0.1}, {}, "blocks", "sdpa", "dense"),
        ({"window_size": (3, 0)}, {}, "blocks", "flash", "window"),
        ({"softmax_type": "learnable"}, {}, "blocks", "flash", "sinks"),
        ({}, PADDING, "blocks", "flash", "padding"),
        ({}, {"inference_params": lambda: te.InferenceParams(2, 9)}, "sdpa", "flash", "cache"),
        ({}, {"core_attention_bias_type": lambda: "alibi"}, "blocks", "blocks", "slopes"),
        (
            {},
            SQUARE | {"core_attention_bias_type": lambda: "post_scale_bias"},
            "sdpa",
            "sdpa",
            "bias",
        ),
        ({"attn_mask_type": "no_mask"}, OF_KEYS, "sdpa", "sdpa", "bias"),
        ({}, OF_KEYS, "blocks", "blocks", "bias"),
        ({"kv_channels": 264}, PADDING, "blocks", "blocks", "256"),
        ({"kv_channels": 200}, PADDING, "blocks", "blocks", "train this width"),
        ({"attention_dropout": 1}, PADDING, "blocks", "blocks", "dropout of 1"),
        ({"attention_type": "cross"}, PADDING, "blocks", "blocks", "bottom right"),
    ],
)
def test_the_layer_says_which_kernel_it_chose_and_why(options, call, on_cpu, on_card, why):
    """Meta tensors stand for a card's. They cannot be read, so nothing here waits for one."""
    options = {"kv_channels": 8, "qkv_format": "bshd", **options}
    for device, expected in (("cpu", on_cpu), ("meta", on_card)):
        with torch.device(device):
            layer = te.DotProductAttention(2, **options)
            qkv = torch.randn(2, 9, 3, 2, options["kv_channels"]).half().requires_grad_()
            assert layer.last_kernel is None
            output = layer(qkv_layer=qkv, **{name: make() for name, make in call.items()})
            output.sum().backward()
        assert layer.last_kernel.name == expected
    assert why in layer.last_kernel.reason


def test_autocast_reaches_flash_and_a_failed_probe_leaves_it():
    layer = te.DotProductAttention(2, 8, qkv_format="bshd", window_size=(3, 0))
    operands = torch.randn(3, 2, 9, 2, 8).half()
    expected = reference.attend(*operands.double(), (3, 0))
    with backends.host_card(), torch.autocast("cpu", torch.float16):
        output = layer(*operands.float())
    assert (layer.last_kernel.name, output.dtype) == ("flash", torch.float16)
    faulty = backends.host_card(probe=True, flash_fault=host_flash.Fault.WINDOW_OFF_BY_ONE)
    with faulty, pytest.warns(RuntimeWarning, match="SELF-TEST"):
        output = layer(*operands)
    assert layer.last_kernel.name == "blocks"
    assert relative_error(output, expected) < LIMITS[torch.float16]


def test_flash_refuses_self_attention_whose_sides_differ_in_length():
    layer, qkv = te.DotProductAttention(2, 8, qkv_format="thd"), torch.randn(5, 3, 2, 8).half()
    with backends.host_card(), pytest.raises(RuntimeError, match="attention_type='cross'"):
        layer(qkv_layer=qkv, cu_seqlens_q=cumulative([2, 3]), cu_seqlens_kv=cumulative([3, 2]))


@pytest.mark.parametrize(
    ("route", "format"), [("own", "thd"), ("flash", "thd"), ("flash", "sbhd")], indirect=["route"]
)
def test_one_compiled_graph_serves_new_lengths(each_device, route, format):
    layer = te.DotProductAttention(
        *(2, 8, 1), qkv_format=format, window_size=(3, 0), softmax_type="learnable"
    )
    torch.compiler.reset()
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True, dynamic=True)
    for lengths, stance in (([9, 4, 7], "default"), ([5, 11, 6], "fail_on_recompile")):
        options = {"cu_seqlens_q": cumulative(lengths), "checkpoint_core_attention": route == "own"}
        axes = (sum(lengths),) if format == "thd" else (max(lengths), 3)
        inputs = [torch.randn(*axes, heads, 8).to(ROUTES[route]) for heads in (2, 1, 1)]
        results = []
        for module in (compiled, layer):
            with torch.compiler.set_stance(stance):
                run = lambda *x: module(*x, **options)  # noqa: B023, E731
                results.append(reference.results_of(run, inputs, layer.parameters()))
        torch.testing.assert_close(*results)
    if route == "flash" and each_device == "cpu":
        assert len(host_flash.calls()) == 8  # forward and backward, in each of four runs
