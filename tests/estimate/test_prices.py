"""The price of single operators, against bytes and FLOPs counted here from their shapes."""

import math

import host_efficient
import pytest
import torch

import transformer_fp8 as te
from transformer_fp8._attention import choice
from transformer_fp8._core.specs import ACTIVATIONS, Producer, ScaleSource
from transformer_fp8._estimate import block_prices, our_prices
from transformer_fp8._estimate.cards import CARDS, card_called
from transformer_fp8._estimate.costs import CannotEstimate, total
from transformer_fp8._estimate.trace import trace

ops = torch.ops.transformer_fp8
ROWS, COLS = 4096, 2048
VALUES = ROWS * COLS
# The H100's rates, as docs/estimate.md gives them.
FP8, BF16, COPY, LAUNCH = 1300e12, 680e12, 3e12, 2e-6


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def priced(work, card="H100"):
    return {label.name: cost for label, cost in trace(work, CARDS[card]).costs.items()}


def whole(work):
    return total(priced(work).values())


def about(count):
    """Scales, statistics and gains are left out of the counts here."""
    return pytest.approx(count, rel=2e-3)


def rule(source):
    return [0, source, 0, 0]


def test_every_primitive_of_a_training_step_has_a_price_of_its_own():
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    primitives = {
        name.removeprefix("transformer_fp8::")
        for name in torch._C._dispatch_get_all_op_names()
        if name.startswith("transformer_fp8::") and has_kernel(name, "CompositeExplicitAutograd")
    }
    diagnostics = {"dequantize", "tally", "scale_grid", "emulate"}
    # The optimizer is priced apart from the trace, and only a compiler sees the chunks as one.
    untraced = {"adam_step", "encode_moment", "decode_moment", "cross_entropy_by_chunks"}
    assert primitives - diagnostics - untraced - {"reduce_amax"} == {
        *our_prices.PRICES,
        *block_prices.OPERATORS,
    }


def test_a_stock_product_takes_its_flops_and_an_addition_its_bytes():
    left, right = meta(ROWS, COLS), meta(COLS, 1024)
    assert whole(lambda: left @ right).seconds == pytest.approx(2 * VALUES * 1024 / BF16 + LAUNCH)
    assert whole(lambda: left + left).seconds == pytest.approx(6 * VALUES / (0.93 * COPY) + LAUNCH)
    assert priced(lambda: left.t()[1:].unsqueeze(0)) == {}


@pytest.mark.parametrize(
    "view", [lambda x: x.unsafe_split(2), lambda x: x.unsafe_split_with_sizes([1, 3])]
)
def test_a_view_that_hides_from_autograd_is_free_too(view):
    values = torch.empty(4, 8)
    assert view(values)[0].data_ptr() == values.data_ptr()
    assert priced(lambda: view(meta(4, 8))) == {}


def test_attention_is_one_fused_kernel_and_a_causal_one_does_half():
    query = meta(2, 8, 1024, 64)
    attend = torch.nn.functional.scaled_dot_product_attention
    for causal, share in ((False, 1), (True, 0.5)):
        cost = whole(lambda causal=causal: attend(query, query, query, is_causal=causal))
        assert (cost.launches, cost.flops) == (1, share * 4 * 2 * 8 * 1024**2 * 64)


@pytest.mark.parametrize(("before", "after"), [(-1, -1), (-1, 0), (5, 0), (3, 7), (0, -1)])
def test_flash_attention_does_only_the_pairs_that_its_lengths_and_window_leave(before, after):
    lengths = [(40, 40), (0, 3), (9, 30), (25, 4), (2, 0)]
    pairs = sum(
        (before < 0 or key - keys >= query - queries - before)
        and (after < 0 or key - keys <= query - queries + after)
        for queries, keys in lengths
        for query in range(queries)
        for key in range(keys)
    )

    def work():
        query, key = meta(76, 4, 16).requires_grad_(), meta(77, 2, 16)
        offsets = torch.tensor([(0, 0), *lengths]).cumsum(0).int().to("meta").unbind(1)
        output, *_ = torch.ops.aten._flash_attention_forward(
            *(query, key, key, *offsets, 40, 40, 0.0, False, False),
            window_size_left=before,
            window_size_right=after,
        )
        output.backward(torch.empty_like(output))

    costs = priced(work)
    # Two products forward and five backward, of 2 FLOPs for each head and channel.
    assert costs["flash attention"].flops == 2 * 2 * 4 * 16 * pairs
    assert costs["flash attention backward"].flops == 5 * 2 * 4 * 16 * pairs


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize(("window", "bias"), [(-1, "alibi"), (50, "no_bias"), (-1, "no_bias")])
def test_attention_by_blocks_does_the_flops_of_the_kernels_that_it_really_calls(
    monkeypatch, packed, window, bias
):
    def work(device):
        heads = torch.zeros(*((300,) if packed else (300, 2)), 2, 8, device=device)
        offsets = {"cu_seqlens_q": torch.tensor([0, 20, 20, 300]).to(device)} if packed else {}
        layer = te.DotProductAttention(2, 8, window_size=(window, 0), softmax_type="off-by-one")
        format = "thd" if packed else "sbhd"
        layer(heads, heads, heads, None, format, core_attention_bias_type=bias, **offsets)

    # A card's route, with the shorter blocks that it takes for CPU tensors.
    monkeypatch.setattr(choice, "_is_card", lambda _: True)
    monkeypatch.setattr(block_prices, "_BLOCK_QUERIES", 128)
    with host_efficient.active(), torch.profiler.profile(record_shapes=True) as profile:
        work("cpu")
    flops = 0
    for event in profile.events():
        if event.name == "aten::_scaled_dot_product_efficient_attention":
            query, key, _, mask, *_ = event.input_shapes
            # Those with no mask are causal.
            flops += 4 * math.prod(query) * key[2] // (1 if mask else 2)
    assert priced(lambda: work("meta"))["attention by blocks"].flops == flops > 0


@pytest.mark.parametrize(
    ("source", "reads"),
    [(ScaleSource.MEASURED, 2), (ScaleSource.GUARDED, 1), (ScaleSource.HINTED, 1)],
)
def test_only_a_measured_scale_takes_a_second_read(source, reads):
    input = meta(ROWS, COLS)
    stored = None if source == ScaleSource.MEASURED else meta(4, dtype=torch.float32)
    cost = whole(lambda: ops.cast([input], rule(source), stored, transposed=True))
    assert (cost.launches, cost.bytes) == (2, about((2 * reads + 2) * VALUES))


@pytest.mark.parametrize(
    ("widths", "joined"), [((512, 256, 256), False), ((512, 250, 262), True), ((256,) * 4, True)]
)
def test_parts_cost_a_copy_only_if_a_cast_cannot_read_them_in_place(widths, joined):
    parts, side_by_side = [meta(ROWS, width) for width in widths], [0, 0, 0, 0, 1]
    cost = whole(lambda: ops.cast(parts, rule(ScaleSource.MEASURED), producer=side_by_side))
    assert cost.bytes == about((5 + 4 * joined) * ROWS * 1024)


@pytest.mark.parametrize(("activation", "launches", "read"), [("silu", 2, 6), ("relu", 4, 6 + 4)])
def test_the_halves_of_a_common_gated_gradient_share_one_read(activation, launches, read):
    input, grad, stored = meta(ROWS, 2 * COLS), meta(ROWS, COLS), meta(4, dtype=torch.float32)
    producer = [Producer.ACTIVATION_GRAD, ACTIVATIONS.index(activation), 1, 0, 0, 1]
    options = stored, stored, True, True, None, producer, grad
    cost = whole(lambda: ops.cast_halves([input], rule(ScaleSource.GUARDED), *options))
    assert (cost.launches, cost.bytes) == (launches, about((read + 4) * VALUES))


@pytest.mark.parametrize(("cols", "seconds"), [(COLS, 4 / (0.88 * COPY)), (COLS - 1, 35 / 20e12)])
def test_a_gelu_cast_is_bound_by_memory_in_whole_packets_and_else_by_instructions(cols, seconds):
    input, stored = meta(ROWS, cols), meta(4, dtype=torch.float32)
    options = {"transposed": True, "producer": [Producer.ACTIVATION]}
    cost = whole(lambda: ops.cast([input], rule(ScaleSource.GUARDED), stored, **options))
    assert cost.busy_seconds == about(seconds * VALUES)


def test_the_small_kernels_read_and_write_each_tensor_once():
    input, bytes = meta(ROWS, COLS), meta(ROWS, COLS, dtype=torch.uint8)
    # A query inside a joint QKV tensor, and tables that all heads share.
    query, table = meta(1, ROWS, 48, 128)[:, :, :16], meta(1, ROWS, 128)
    for work, moved in [
        (lambda: ops.transpose_bytes(bytes), 2 * VALUES),
        (lambda: ops.norm_stats(input, True, 1e-5), 2 * VALUES + 8 * ROWS),
        (lambda: ops.add_residual(input, input, None, None, 1, None, input.dtype), 6 * VALUES),
        (lambda: ops.rotate(query, table, table, False, True), 4 * VALUES + 2 * table.nbytes),
    ]:
        cost = whole(work)
        assert (cost.launches, cost.bytes) == (1, moved)


@pytest.mark.parametrize(
    ("cols", "reads", "strips"), [(4096, 1, 132), (128, 1, 16), (4100, 2, 128), (16384, 2, 128)]
)
def test_the_norms_backward_reads_twice_only_a_row_too_wide_or_ragged(cols, reads, strips):
    input, stats, gain = meta(ROWS, cols), meta(ROWS, 2, dtype=torch.float32), meta(cols)
    cost = whole(lambda: ops.norm_backward(input, input, stats, gain, False, False, input))
    small = stats.nbytes + gain.nbytes + 8 * cols
    assert cost.bytes == (4 * reads + 4) * ROWS * cols + 16 * strips * cols + small


def forward(recipe, card, inputs=COLS, outputs=COLS, bias=False):
    with torch.device("meta"):
        layer = te.Linear(inputs, outputs, bias=bias, params_dtype=torch.bfloat16, recipe=recipe)
    input = meta(ROWS, inputs)
    return priced(lambda: layer(input), card)


ROW, BLOCK, MX = te.Float8RowwiseScaling(), te.Float8BlockScaling(), te.MXFP8BlockScaling()
AFTER, AS_MX, WIDENED = "row scaling", "restating scales as MX", "widening to BF16"


@pytest.mark.parametrize(
    ("card", "extras"),
    [
        ("L40S", [AFTER, WIDENED, WIDENED]),
        ("H100", [None, None, WIDENED]),
        ("B200", [AS_MX, AS_MX, None]),
        ("RTX-PRO-6000", [AS_MX, AS_MX, None]),
    ],
)
def test_fine_scales_take_the_routes_of_the_table_in_the_docs(card, extras):
    for recipe, extra in zip((ROW, BLOCK, MX), extras, strict=True):
        costs = forward(recipe, card)
        assert costs.keys() & {AFTER, AS_MX, WIDENED} == {extra} - {None}
        assert total(costs.values()).fp8_flops == (0 if extra == WIDENED else 2 * VALUES * COLS)


@pytest.mark.parametrize(("bias", "more"), [(False, 4), (True, 8)])
def test_scaling_afterwards_moves_4_or_8_more_bytes_for_each_output(bias, more):
    ada, hopper = (total(forward(ROW, card, bias=bias).values()) for card in ("L40S", "H100"))
    assert (ada.launches - hopper.launches, ada.bytes - hopper.bytes) == (1, more * VALUES)


def test_restating_as_mx_writes_a_byte_for_32_and_copies_a_half_block():
    operands = (ROWS + COLS) * COLS
    even, odd = (forward(ROW, "B200", inputs)[AS_MX] for inputs in (COLS, COLS - 16))
    assert (even.launches, even.bytes) == (1, operands // 32 + 4 * (ROWS + COLS))
    assert (odd.launches, odd.bytes - even.bytes) == (2, 2 * (ROWS + COLS) * (COLS - 16))


def test_a_product_runs_at_the_fp8_rate_and_a_ragged_one_is_copied_out():
    costs = forward(te.Float8CurrentScaling(), "H100")
    assert costs["product, FP8"].seconds == pytest.approx(2 * VALUES * COLS / FP8 + LAUNCH)
    assert "unpadding" not in costs
    ragged = forward(te.Float8CurrentScaling(), "H100", outputs=1001)
    assert ragged["unpadding"].bytes == 4 * ROWS * 1001


def test_delayed_state_costs_no_kernel_of_its_own():
    costs = forward(te.DelayedScaling(), "H100")
    assert costs.keys() == {"cast, plain", "product, FP8"}


def test_the_peak_counts_what_is_live_together():
    def work():
        first = meta(1000)
        del first
        return meta(300), meta(800)

    assert trace(work, CARDS["H100"]).peak_bytes == 2200


def test_a_branch_is_followed_on_positions_and_refused_on_weights():
    seen = []
    whole(lambda: seen.append((torch.arange(5, device="meta") + 1).sum().item()))
    assert set(seen) == {15}
    with pytest.raises(CannotEstimate, match="does not run without values"):
        whole(lambda: meta(5).sum().item())


def test_tracing_leaves_pytorch_as_it_was():
    state = torch.get_rng_state()
    whole(lambda: torch.rand(3))
    assert torch.equal(torch.get_rng_state(), state)
    query = meta(1, 2, 8, 64).requires_grad_()
    output = torch.nn.functional.scaled_dot_product_attention(query, query, query)
    assert "Cudnn" not in output.grad_fn.name()


def test_a_slower_version_of_a_card_is_not_taken_for_it():
    assert card_called("NVIDIA H100 80GB HBM3").name == "H100"
    assert card_called("NVIDIA H100 PCIe") is None
