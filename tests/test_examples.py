import re
import runpy
import shutil
import sys
import time

import backends
import models
import pytest
import torch
import transformers
from ranks import run_script, started_script, torchrun

SMALL = ["examples/train_fsdp.py", "--batch-size=2", "--sequence-length=32"]


def run_here(monkeypatch, name, *arguments):
    monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
    runpy.run_path(str(backends.ROOT / "examples" / name), run_name="__main__")


def validation_losses(result):
    assert result.returncode == 0, result.stderr
    return [
        float(loss) for loss in re.search(r"FP8 ([\d.]+), \w+ ([\d.]+)", result.stdout).groups()
    ]


def test_quickstart(monkeypatch, capsys):
    run_here(monkeypatch, "quickstart.py")
    assert "100.0% of the weights run in FP8" in capsys.readouterr().out


def test_the_transformer_engine_script_learns(monkeypatch, capsys):
    run_here(monkeypatch, "train_te_style.py", "--steps=15")
    first, last = map(float, re.findall(r"loss ([\d.]+)", capsys.readouterr().out))
    assert last < 0.6 * first


def test_the_packed_classifier_agrees_with_the_stock_one(monkeypatch, tmp_path, capsys):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "a", "and", "."]
    tokenizer = transformers.BertTokenizer(vocab={word: id for id, word in enumerate(words)})
    config = transformers.DistilBertConfig(
        vocab_size=len(words), dim=32, hidden_dim=64, n_heads=4, n_layers=2, initializer_range=0.2
    )
    model = transformers.DistilBertForSequenceClassification(config).eval()
    sentences = ["the the the", "a and a and a and a ."]
    batch = tokenizer(sentences, padding=True, return_tensors="pt")
    # The boundary lies halfway between the sentences, whose logit gaps are then -1 and 1. Both
    # start with the same token, so only layers that attend correctly can tell them apart.
    with torch.no_grad():
        hidden = model.distilbert(batch.input_ids, batch.attention_mask).last_hidden_state
        first, second = model.pre_classifier(hidden[:, 0]).relu()
        direction = 2 * (second - first) / (second - first).square().sum()
        model.classifier.weight.zero_()[1] = direction
        model.classifier.bias.zero_()[1] = -direction @ (first + second) / 2
    tokenizer.save_pretrained(tmp_path)
    model.save_pretrained(tmp_path)

    with pytest.raises(SystemExit, match="0"):
        run_here(monkeypatch, "packed_bert.py", "--model", tmp_path, *sentences)
    rows = re.findall(r"(\S+) +(\S+) (LABEL_\d)", capsys.readouterr().out)
    packed, fp8, labels = zip(*rows, strict=True)
    assert labels == ("LABEL_0", "LABEL_1")
    assert list(map(float, packed)) == pytest.approx([-1, 1], abs=2e-4)
    assert fp8 != packed


def test_fsdp1_trains_on_a_users_text_and_plots(tmp_path):
    (tmp_path / "text").write_text("The quick brown fox jumps.\r\n" * 50, encoding="utf-16")
    options = "--fsdp=1", "--steps=30", "--text", tmp_path / "text", "--output", tmp_path
    result = run_script(*SMALL, *options, ranks=2)
    fp8, baseline = validation_losses(result)
    assert fp8 == pytest.approx(baseline, rel=0.03)
    assert fp8 < 3
    assert "Fused: attention in 3 of 3 blocks.\nFused: MLP in 3 of 3 blocks." in result.stdout
    assert "FP8: 30 of 30 trainable weights moved" in result.stdout
    assert (tmp_path / "loss.png").read_bytes().startswith(b"\x89PNG")


def test_a_pretrained_model_trains_every_weight_with_fp8_all_gather(tmp_path):
    folder = models.save_with_tokenizer(tmp_path / "model", models.tiny(tie_word_embeddings=True))
    (tmp_path / "text").write_text("THE QUICK BROWN FOX JUMPS. " * 50)
    options = f"--model={folder}", f"--text={tmp_path / 'text'}", f"--output={tmp_path}"
    result = torchrun(*SMALL, *options, "--steps=2", "--fp8-all-gather")
    assert result.returncode == 0, result.stderr
    assert "FSDP2 with FP8 all-gather" in result.stdout
    assert "FP8: 20 of 20 trainable weights moved" in result.stdout


def test_it_trains_a_mixture_of_experts_in_the_least_memory(tmp_path):
    least = "--six-bytes", "--fused-loss", "--step-in-backward"
    result = run_script(*SMALL, *least, "--experts=4", "--steps=3", f"--output={tmp_path}", ranks=2)
    fp8, baseline = validation_losses(result)
    assert fp8 == pytest.approx(baseline, rel=0.03)
    assert "experts with row scales" in result.stdout
    assert "Fused: the loss." in result.stdout
    assert "FP8: 30 of 30 trainable weights moved" in result.stdout


WITH_AN_UNTRAINED_NORM = """
import runpy, sys, transformer_fp8 as te

def convert(model, *args, original=te.convert, **kwargs):
    model.model.norm.forward = lambda hidden: hidden + 0 * model.model.norm.weight
    return original(model, *args, **kwargs)

te.convert = convert
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def test_a_weight_that_trains_only_in_the_baseline_fails_the_run(tmp_path):
    (tmp_path / "faulty.py").write_text(WITH_AN_UNTRAINED_NORM)
    result = run_script(tmp_path / "faulty.py", *SMALL, "--steps=1", f"--output={tmp_path}")
    assert result.returncode == 1
    assert "FP8: 29 of 30 trainable weights moved\nbaseline: 30 of 30" in result.stdout
    assert "error: FP8 left 1 of the weights untrained, starting with model.norm." in result.stderr


def test_a_text_that_is_too_short_gets_one_line(tmp_path):
    (tmp_path / "text").write_text("Too little.")
    result = run_script(*SMALL, "--text", tmp_path / "text", "--output", tmp_path)
    assert result.returncode == 1
    assert re.fullmatch(r"error: .* is too short: 11 tokens, and 320 are needed\n", result.stderr)


def test_a_killed_rank_stops_the_other_and_the_last_checkpoint_resumes(tmp_path):
    arguments = [*SMALL, "--steps=9", "--timeout=60"]
    saving = [*arguments, "--save-every=3", f"--output={tmp_path}"]
    # Without torchrun, which would end the survivor itself.
    with started_script(*saving, ranks=2) as (ranks, _):
        # In the middle of the second save.
        folder, deadline = tmp_path / "checkpoints-fp8", time.monotonic() + 200
        while not (any(folder.glob("step-*")) and (folder / "partial").exists()):
            assert time.monotonic() < deadline
            assert ranks[0].is_alive()
            time.sleep(0.002)
        ranks[1].kill()
        ranks[0].join(90)
        assert ranks[0].exitcode not in (0, None)

    # A user's copies, even one named like ours, are not deleted.
    copies = ["step-000000000", "step-best"]
    first = min(folder.glob("step-*"))
    for name in copies:
        shutil.copytree(first, folder / name)
    resumed = run_script(*saving, "--resume", ranks=2)
    assert "FP8: resumed after step" in resumed.stdout
    assert validation_losses(resumed) == validation_losses(
        run_script(*arguments, f"--output={tmp_path}", ranks=2)
    )
    assert {path.name for path in folder.iterdir()} == {"step-000000009", *copies}


def test_all_kinds_of_parallelism_together_train_as_one_rank_does():
    script = "examples/train_parallel.py", "--steps=4"
    runs = []
    for result in (run_script(*script), run_script(*script, "--tensor=2", "--context=2", ranks=4)):
        assert result.returncode == 0, result.stderr
        runs.append(list(map(float, re.findall(r"(?:loss|norm) ([\d.]+)", result.stdout))))
    first_loss, _, last_loss, _ = runs[0]
    assert last_loss < 0.9 * first_loss
    assert runs[1] == pytest.approx(runs[0], rel=0.01)


def test_compare_tells_rounding_from_an_uncopied_bias():
    result = run_script("examples/rounding_or_bug.py")
    _, right, wrong = result.stdout.split("\n== ")
    assert result.stdout.count("allclose(atol=5e-2): False") == 2
    assert "assert_close: passes" in right
    assert "FP8 rounding, not a bug" in right
    assert "assert_close: the relative error" in wrong
    assert "its bias differs" in " ".join(wrong.split())


def test_lora_on_an_fp8_checkpoint_survives_merging_and_export(tmp_path):
    folder, output = models.save_with_tokenizer(tmp_path / "model"), tmp_path / "out"
    result = run_script("examples/finetune_lora.py", f"--model={folder}", f"--output={output}")
    assert result.returncode == 0, result.stderr
    assert "Wrote 14 weights in FP8" in result.stdout
    assert (output / "tokenizer.json").exists()
    assert int(re.search(r"keeps (\d+)% of the gain", result.stdout)[1]) >= 90


def test_the_convergence_study_runs_and_pairs_its_seeds(tmp_path):
    folder = models.save_with_tokenizer(tmp_path / "model")
    options = f"--model={folder}", "--seeds=1", "--steps=2", f"--output={tmp_path}"
    parts = "scratch", "stress", "experts", "fine-tuning", "optimizer-tuning-0.999"
    result = run_script("benchmarks/convergence.py", *options, "--parts", *parts, ranks=2)
    assert result.returncode == 0, result.stderr
    gaps = re.findall(r"^\| [^|]+ \| [\d.]+ \| ([-+][\d.]+)%", result.stdout, re.MULTILINE)
    # Every run is kept as a file, and all but each part's baseline have a gap.
    assert len(gaps) == len(list(tmp_path.glob("*/*seed 0.json"))) - len(parts) > len(parts)
    assert "| current, 10% skipped |" in result.stdout
    assert max(abs(float(gap)) for gap in gaps) < 0.2
    assert (tmp_path / "convergence.png").exists()

    again = run_script(
        "benchmarks/convergence.py", *options, "--parts=stress", "--recipes=row", ranks=2
    )
    rows = re.findall(r"^\| (\w+) \| \d.*", again.stdout, re.MULTILINE)
    assert rows == ["baseline", "row"]
