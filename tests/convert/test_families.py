"""Every family of the table, against Hugging Face's own code."""

import copy
import pickle
from collections import Counter

import families
import pytest
import torch

import transformer_fp8 as te
from transformer_fp8._integrations.fusion.families import FAMILIES

pytestmark = pytest.mark.usefixtures("each_device")
WITHOUT_ROTARY = {"gpt2", "bert", "vit", "siglip", "clip"}


def test_each_model_that_the_table_names_is_tested():
    named = {model for family in FAMILIES for model in family.models.split()}
    assert named == set(families.ALL) - {"qwen3_5_vl"}


@pytest.mark.parametrize("name", families.ALL)
def test_the_fused_path_computes_what_the_model_does(name):
    stock = families.build(name)
    model = te.convert(copy.deepcopy(stock), families.EXACT)
    families.assert_same(model, stock)

    # Each attention and each MLP is one call.
    calls = families.operators(lambda: model(**families.batch(model)))
    blocks = {"gemma4": 3}.get(name, 4 if name in families.VISION_LANGUAGE else 2)
    linear_attentions = 1 if name.startswith("qwen3_5") else 0
    assert calls["layer"] == 2 * blocks - linear_attentions
    assert bool(calls["rotary_by_tables"]) == (name not in WITHOUT_ROTARY)
    assert "Not fused" not in te.summary(model)


@pytest.mark.parametrize("name", families.CAUSAL | families.VISION_LANGUAGE)
def test_cached_generation_gives_the_models_own_tokens(name):
    stock = families.build(name)
    model = te.convert(copy.deepcopy(stock), families.EXACT)
    inputs = families.batch(stock, sequences=2)
    options = {"max_new_tokens": 4, "do_sample": False, "use_cache": True}
    assert torch.equal(model.generate(**inputs, **options), stock.generate(**inputs, **options))


@pytest.mark.parametrize("name", families.ALL)
def test_with_fp8_off_it_gives_stock_bits_and_revert_gives_stock_classes(name):
    stock = families.build(name).bfloat16()
    model = pickle.loads(pickle.dumps(te.convert(copy.deepcopy(stock))))
    assert list(model.state_dict()) == list(stock.state_dict())
    assert families.operators(lambda: model(**families.batch(model)))["layer"] >= 3
    with te.fp8_autocast(enabled=False):
        found = families.results(model)
    for key, expected in families.results(stock).items():
        assert torch.equal(found[key], expected), key
    assert [type(m) for m in te.revert(model).modules()] == [type(m) for m in stock.modules()]


@pytest.mark.parametrize("name", ["llama", "gemma3", "phi3", "olmo2", "gpt2", "bert", "qwen3_vl"])
def test_in_fp8_it_errs_no_more_than_the_unfused_conversion(name):
    exact = families.build(name).bfloat16().float()
    fused, plain = (te.convert(copy.deepcopy(exact).bfloat16(), fuse=x) for x in (True, False))
    squares = {fused: Counter(), plain: Counter()}
    # On one batch, two errors differ by up to 15% by chance alone.
    for seed in range(16):
        expected = families.results(exact, families.batch(exact, 16, seed=seed))
        for model, totals in squares.items():
            found = families.results(model, families.batch(model, 16, seed=seed))
            for key in families.significant(expected):
                totals[key] += float((found[key] - expected[key]).square().sum())
    for key, total in squares[fused].items():
        assert 0 < total < 1.1**2 * squares[plain][key], key
