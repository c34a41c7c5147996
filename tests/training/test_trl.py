"""SFT, DPO and GRPO through TRL's own trainers."""

import copy
import importlib.util
import re
from pathlib import Path

import backends
import models
import peft
import pytest
import torch
import transformers
from ranks import run_ranks
from trainers import trainer_fsdp

import transformer_fp8 as te
from transformer_fp8._core import codec
from transformer_fp8.hf import prepare_trl

ROW = te.Float8RowwiseScaling()
WORDS = ["ABCDEFG", "HIJK", "LMNOPQRST", "UVW", "XYZabc", "defgh", "ijklmnop", "qrs"]
NEW_TOKENS = 5


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    if importlib.util.find_spec("trl") is None:
        backends.missing("trl")
    model = models.tiny(initializer_range=0.1, eos_token_id=2, pad_token_id=0)
    return str(models.save_with_tokenizer(tmp_path_factory.mktemp("policy"), model))


def load(folder, dtype=torch.float32):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)


def reward(completion_ids, **_):
    return [sum(ids) / 100 for ids in completion_ids]


def trainer(kind, model, folder, lora=False, reference=None, **options):
    import datasets
    import trl

    rows = {
        "SFT": [{"text": word * 2} for word in WORDS],
        "DPO": [{"prompt": word, "chosen": word[::-1], "rejected": word[1:] * 2} for word in WORDS],
        "GRPO": [{"prompt": word} for word in WORDS],
    }[kind]
    settings = {"max_steps": 2, "learning_rate": 1e-2, "optim": "sgd", "logging_steps": 1}
    settings |= {"use_cpu": True, "bf16": False, "report_to": [], "disable_tqdm": True}
    settings |= {"per_device_train_batch_size": 4, "save_strategy": "no"}
    extras = {} if reference is None else {"ref_model": reference}
    if kind == "GRPO":
        # Two microbatches, which are shuffled after the reference has scored them.
        settings |= {"beta": 0.04, "num_generations": 2, "gradient_accumulation_steps": 2}
        settings |= {"max_completion_length": NEW_TOKENS}
        extras["reward_funcs"] = reward
    if lora:
        settings["learning_rate"] = 0.1  # or the first matrices would move by an ulp or two
        extras["peft_config"] = peft.LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM")
    torch.manual_seed(0)
    return getattr(trl, f"{kind}Trainer")(
        model=model,
        args=getattr(trl, f"{kind}Config")(f"{folder}/out", **settings | options),
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=transformers.AutoTokenizer.from_pretrained(
            folder, pad_token="@", eos_token="B", padding_side="left"
        ),
        **extras,
    )


def first_gap(run):
    """Between the policy and the reference, before any update."""
    run.train()
    first = run.state.log_history[0]
    return first["kl"] if "kl" in first else abs(first["rewards/margins"])


def moves(run):
    trained = {name: p for name, p in run.model.named_parameters() if p.requires_grad}
    before = {name: p.detach().clone() for name, p in trained.items()}
    run.train()
    return {name: (p.detach() - before[name]).flatten() for name, p in trained.items()}


@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
@pytest.mark.parametrize("kind", ["SFT", "DPO", "GRPO"])
def test_every_weight_moves_as_in_the_stock_run(kind, lora, folder):
    ours = trainer(kind, (te.freeze if lora else te.convert)(load(folder), ROW), folder, lora)
    prepare_trl(ours)
    stock = trainer(kind, load(folder), folder, lora)
    if kind == "GRPO":  # both must learn from the same rollouts
        tokens = models.tokens(0, (8, NEW_TOKENS))
        for run in (ours, stock):
            run.model.generate = lambda input_ids, **_: torch.cat([input_ids, tokens], 1)
    with models.profile() as profile:
        found = moves(ours)
    assert any(event.name == "transformer_fp8::product" for event in profile.events())
    for name, expected in moves(stock).items():
        assert torch.cosine_similarity(found[name], expected, dim=0, eps=1e-30) > 0.8, name
        assert 0.7 < found[name].norm() / expected.norm() < 1.4, name
    first = ours.state.log_history[0]
    assert kind == "SFT" or first["kl" if kind == "GRPO" else "rewards/margins"] == 0


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"skip": "layers.0.mlp"}),
        ("llama", {"recipe": {"mlp": models.FINE[2], "*": ROW}, "fp8_eval": False}),
        ("gpt2", {"recipe": models.FINE[1], "fuse": False}),
        ("mixtral", {}),
    ],
)
def test_a_reference_converted_alike_gives_the_policys_bits(family, options):
    policy = te.convert(models.tiny(family).bfloat16(), **options)
    adapted = peft.LoraConfig(target_modules=["c_attn"], fan_in_fan_out=True)
    policy = peft.get_peft_model(policy, adapted) if family == "gpt2" else policy
    reference, batch = models.tiny(family).bfloat16().eval(), models.tokens()
    expected = policy.train()(batch).logits
    with torch.no_grad():
        assert not torch.equal(reference(batch).logits, expected)
        assert torch.equal(te.convert_like(reference, policy)(batch).logits, expected)


def test_dpo_starts_at_zero_only_with_the_reference_converted(folder):
    unprepared, prepared = (
        trainer("DPO", te.convert(load(folder)), folder, max_steps=1) for _ in range(2)
    )
    prepare_trl(prepared)
    assert first_gap(unprepared) > 1e-4
    assert first_gap(prepared) == 0


def test_the_first_update_of_a_bf16_checkpoint_is_not_magnified(folder, tmp_path):
    load(folder).bfloat16().save_pretrained(tmp_path)
    runs = [
        trainer(
            "DPO", te.convert(load(tmp_path), ROW), folder, learning_rate=1e-5, optim="adamw_torch"
        )
        for _ in range(2)
    ]
    te.convert_like(runs[0].ref_model, runs[0].model)
    prepare_trl(runs[1])
    changed = []
    for run in runs:
        assert first_gap(run) == 0
        new, old = (m.model.layers[0].mlp.up_proj.weight for m in (run.model, run.ref_model))
        rounded = (te.quantize(weight, ROW).dequantize() for weight in (new, old))
        changed.append(float(torch.ne(*rounded).float().mean()))
    # Half of the ties, against the update's share of a step of FP8.
    assert changed[0] == pytest.approx(1 / 32, rel=0.4)
    assert changed[1] < changed[0] / 2


def test_precomputed_results_must_be_the_fp8_references(folder):
    options = {"precompute_ref_log_probs": True, "precompute_ref_batch_size": 3, "max_steps": 1}
    policy = te.convert(load(folder), ROW)

    def build(reference):
        return trainer("DPO", copy.deepcopy(policy), folder, False, reference, **options)

    # The second time, TRL takes the stock reference's results from its cache.
    for reference in (load(folder), te.convert_like(load(folder), policy)):
        with pytest.raises(ValueError, match="the FP8 reference does not give") as refusal:
            prepare_trl(build(reference))
    Path(re.search(r"delete (\S+), which", str(refusal.value))[1]).unlink()
    for reference in (None, te.freeze(te.convert_like(load(folder), policy))):
        prepare_trl(run := build(reference))
        assert first_gap(run) < 1e-6  # sums in FP32, in another order


@pytest.mark.parametrize(
    "config",
    [
        peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["down_proj"]),
        peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2),
    ],
    ids=["saved modules", "prompt"],
)
def test_a_reference_finds_its_layers_under_any_adapter(config):
    policy = peft.get_peft_model(te.convert(models.tiny(), ROW, skip="o_proj"), config)
    expected = te.summary(te.convert(models.tiny(), ROW, skip="o_proj")).layers
    assert te.summary(te.convert_like(models.tiny(), policy)).layers[:-1] == expected[:-1]


@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
def test_a_rollout_casts_each_weight_once_and_keeps_nothing(lora, folder, monkeypatch):
    made, cast_weight = [], codec.cast_weight
    monkeypatch.setattr(
        codec, "cast_weight", lambda *a, **k: made.append(0) or cast_weight(*a, **k)
    )
    model = te.convert(load(folder), ROW)
    layer = model.model.layers[1].mlp.down_proj
    held_in_training = []

    def note(*_):
        if torch.is_grad_enabled():
            held_in_training.append(bool(layer._store.cache._casts))

    model.model.embed_tokens.register_forward_pre_hook(note)
    run = trainer("GRPO", model, folder, lora)
    for _ in range(2):
        prepare_trl(run)
    assert first_gap(run) == 0
    assert len(made) == 2 * 14  # two rollouts, of two blocks with seven weights
    assert held_in_training == [False] * 4
    assert not model.model._forward_pre_hooks


def test_bad_pairs_and_recipes_are_named(folder):
    with pytest.warns(RuntimeWarning, match=r"Float8CurrentScaling\(\).* depends on its batch"):
        prepare_trl(trainer("GRPO", te.convert(load(folder)), folder))
    for options, message in (
        ({"recipe": models.DELAYED}, "first step"),
        ({"fp8_eval": False}, "only one"),
    ):
        with pytest.warns(RuntimeWarning, match=message):
            prepare_trl(trainer("DPO", te.convert(load(folder), **options), folder))
    with pytest.raises(ValueError, match="convert it before"):
        prepare_trl(trainer("SFT", load(folder), folder))
    with pytest.raises(TypeError, match="not 'trainer'"):
        prepare_trl("trainer")
    shallow = models.tiny(num_hidden_layers=1)
    with pytest.raises(ValueError, match=r"model\.layers\.1\.self_attn\.q_proj .*no such layer"):
        te.convert_like(shallow, te.convert(models.tiny()))
    assert te.summary(shallow).fp8_share == 0
    with pytest.raises(ValueError, match="convert it first"):
        te.convert_like(shallow, models.tiny())


def sharded_gaps(rank, folder):
    gaps = []
    for kind, settings in (("DPO", {"fp8_all_gather": True}), ("GRPO", {"recipe": ROW})):
        with trainer_fsdp(rank) as options:
            run = trainer(
                kind, te.convert(load(folder), **settings), folder, max_steps=1, **options
            )
            prepare_trl(run)
            gaps.append(first_gap(run))
        for model in (run.model, run.ref_model):
            assert isinstance(model, torch.distributed.fsdp.FSDPModule)
    return gaps


def test_under_fsdp_the_sharded_reference_is_converted(folder):
    assert run_ranks(2, sharded_gaps, folder) == [[0, 0], [0, 0]]
