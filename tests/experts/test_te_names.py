"""`GroupedLinear`, and Transformer Engine's permutations and padding."""

import copy

import pytest
import torch
import torch.nn.functional as F
from oracle import relative_error

import transformer_fp8 as te

SPLITS = [5, 0, 20, 9]
# Two E4M3 operands, each with an error of 2.7%.
FP8_ERROR = 0.06


def layer_and_rows(outputs=32, **options):
    layer = te.GroupedLinear(4, 24, outputs, **options)
    for parameter in layer.parameters():
        torch.nn.init.normal_(parameter) if parameter.requires_grad else None
    return layer, torch.randn(sum(SPLITS), 24, requires_grad=True)


def by_loop(layer, rows):
    parts = enumerate(rows.split(SPLITS))
    return torch.cat(
        [F.linear(x, getattr(layer, f"weight{i}"), getattr(layer, f"bias{i}")) for i, x in parts]
    )


def results(output, leaves):
    grad = torch.arange(output.shape[1]).sin().bfloat16().to(output).expand_as(output)
    return [output, *torch.autograd.grad(output, leaves, grad)]


@pytest.mark.filterwarnings("ignore:transformer_fp8. an expert gets fewer")
@pytest.mark.parametrize(("outputs", "splits"), [(32, list), (21, torch.tensor)])
def test_grouped_linear_is_a_linear_layer_for_each_expert(backend, outputs, splits):
    layer, rows = layer_and_rows(outputs)
    assert list(layer.state_dict())[:3] == ["weight0", "bias0", "weight1"]
    leaves = [rows, *layer.parameters()]
    expected = results(by_loop(layer, rows), leaves)
    assert all(map(torch.equal, results(layer(rows, splits(SPLITS)), leaves), expected))

    with te.fp8_autocast():
        found = results(layer(rows, splits(SPLITS)), leaves)
        cached = [results(layer(rows, SPLITS, first), leaves) for first in (True, False)]
    assert all(all(map(torch.equal, each, found)) for each in cached)
    assert relative_error(found[0], expected[0]) > 0.01
    for ours, theirs in zip(found, expected, strict=True):
        assert relative_error(ours, theirs) < FP8_ERROR if theirs.any() else not ours.any()


def test_grouped_linear_returns_its_biases_freezes_and_compares():
    layer, rows = layer_and_rows(return_bias=True, recipe=te.DelayedScaling())
    output, biases = layer(rows, SPLITS)
    assert biases == [getattr(layer, f"bias{i}") for i in range(4)]
    assert te.compare(layer, layer, rows, SPLITS).ok

    frozen = te.freeze(copy.deepcopy(layer), te.Float8BlockScaling())
    assert frozen.state_dict()["weight2"].dtype == torch.int8
    assert torch.equal(frozen(rows, SPLITS)[0], output)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda layer, rows: layer(rows, [5, 0, 20]), "4 counts, not 3"),
        (lambda layer, rows: layer(rows, [5, 0, 20, 8]), r"\[5, 0, 20, 8\] does not divide 34"),
        (lambda layer, rows: layer(rows, torch.tensor([6, -1, 20, 9])), "-1"),
        (lambda layer, rows: layer(rows, [5.5, 0, 19.5, 9]), r"integers, not \[5.5"),
        (lambda _, rows: te.moe_unpermute(rows, torch.tensor([[34]]).int()), "more rows.*34"),
        (
            lambda _, rows: te.moe_sort_chunks_by_index(rows, *torch.tensor([[4, 30], [1, 1]])),
            r"each chunk once.*\[1, 1\]",
        ),
        (
            lambda _, rows: te.moe_permute_and_pad_with_probs(
                rows, rows, torch.ones(34, 1), torch.tensor([33]), 4
            ),
            r"\[33\], but routing_map has \[34\]",
        ),
        (lambda layer, rows: layer(rows[:, :23], SPLITS), "23 features"),
        (lambda layer, rows: layer(rows, SPLITS, out=rows), "out="),
        (lambda *_: te.GroupedLinear(2, 4, 4, tp_size=2), "tp_size=2"),
        (lambda *_: te.GroupedLinear(2, 4, 4, fuse_wgrad_accumulation=True), "fuse_wgrad"),
        (lambda _, rows: te.moe_permute(rows, torch.ones(34, 2).int()), "num_out_tokens"),
        (lambda _, rows: te.moe_permute(rows, torch.ones(3, 2).int(), 6), "34 tokens, but 3"),
        (lambda _, rows: te.moe_permute(rows, torch.ones(34, 2), map_type="index"), "integers"),
        (lambda _, rows: te.moe_unpermute(rows, torch.ones(3, 2).int(), None, (4, 24)), "4, 24"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises((ValueError, TypeError, RuntimeError), match=message):
        call(*layer_and_rows(recipe=te.Float8CurrentScaling()))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_mask_sorts_by_expert_and_merges_with_probabilities(every_backend, dtype):
    input = torch.randn(11, 530, dtype=dtype, requires_grad=True)
    probs, mask = torch.rand(11, 5, requires_grad=True), torch.rand(11, 5) < 0.4
    experts, tokens = mask.t().nonzero().unbind(1)
    rows, row_probs, places = te.moe_permute_with_probs(input, probs, mask.int(), len(tokens))
    assert torch.equal(rows, input[tokens])
    assert torch.equal(row_probs, probs[tokens, experts])

    output = te.moe_unpermute(rows, places, probs, input.shape)
    expected = input.double() * (probs * mask).sum(1, keepdim=True)
    pairs = zip(results(output, [input, probs]), results(expected, [input, probs]), strict=True)
    assert max(relative_error(*pair) for pair in pairs) < 2 * torch.finfo(dtype).eps + 1e-6


def test_ids_sort_stably_and_drop_what_does_not_fit():
    input, ids = torch.randn(3, 4), torch.tensor([[2, 0], [0, 1], [2, 1]], dtype=torch.int32)
    rows, _ = te.moe_permute(input, ids, map_type="index")
    assert torch.equal(rows, input[[0, 1, 1, 2, 0, 2]])
    rows, places = te.moe_permute(input, ids, 4, map_type="index")
    merged = te.moe_unpermute(rows, places, probs=torch.ones(3, 2), map_type="index")
    assert torch.equal(merged, input * torch.tensor([[1], [2], [1]]))


def test_padded_rows_are_zero_and_merge_as_the_others():
    input, probs = torch.randn(4, 3), torch.rand(4, 2)
    mask = torch.tensor([[1, 0], [1, 1], [1, 0], [0, 1]])
    rows, row_probs, places, offsets, counts = te.moe_permute_and_pad_with_probs(
        input, probs, mask, mask.sum(0), 4
    )
    assert torch.equal(rows, F.pad(input, (0, 0, 0, 1))[[0, 1, 2, 4, 1, 3, 4, 4]])
    assert (row_probs.nonzero().flatten().tolist(), counts.tolist()) == ([0, 1, 2, 4, 5], [4, 4])
    merged = te.moe_unpermute(rows, places, restore_shape=(4, 3), pad_offsets=offsets)
    assert torch.equal(merged, input * mask.sum(1, keepdim=True))
    assert te.moe_permute_and_pad_with_probs(input, probs, mask, mask.sum(0), 1)[3] is None


def test_chunks_change_places():
    rows, probs = torch.randn(34, 3, requires_grad=True), torch.rand(34)
    sizes, order = torch.tensor(SPLITS), torch.tensor([2, 0, 3, 1])
    expected = [torch.cat([x.split(SPLITS)[i] for i in order]) for x in (rows, probs)]
    found = te.moe_sort_chunks_by_index_with_probs(rows, probs, sizes, order)
    assert all(map(torch.equal, found, expected))
    alone = results(te.moe_sort_chunks_by_index(rows, sizes, order), [rows])
    assert all(map(torch.equal, alone, results(expected[0], [rows])))


@pytest.mark.parametrize(
    ("recipe", "counts"), [(None, [16, 0, 32, 16]), (te.MXFP8BlockScaling(), [32, 0, 32, 32])]
)
def test_padding_follows_the_recipe_and_is_undone(recipe, counts):
    layer, rows = layer_and_rows()
    with te.fp8_autocast(fp8_recipe=recipe):
        padded, found = te.Fp8Padding(4)(rows, SPLITS)
        assert (found, int(padded.any(1).sum())) == (counts, len(rows))
        assert torch.equal(te.Fp8Unpadding(4)(layer(padded, found), SPLITS), layer(rows, SPLITS))
