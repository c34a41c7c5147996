import contextlib
import json
import re

import pytest
from backends import host_card
from host_flash import Fault
from ranks import run_script

from transformer_fp8._attention import choice
from transformer_fp8._cli import check as command
from transformer_fp8._cli import main
from transformer_fp8._core.extension import native


def keep_only_products(monkeypatch):
    """The other kernels are slow on the host, and a card changes only their number of blocks."""

    def checks(*arguments, every=command._checks):
        return [pair for pair in every(*arguments) if re.search("probe|product|Linear", pair[0])]

    monkeypatch.setattr(command, "_checks", checks)


def test_it_prints_the_build_and_a_table(capsys):
    assert main(["check", "--device", "cpu"]) == 0
    text = capsys.readouterr().out
    assert all(
        word in text
        for word in ("torch:", "cpu-", "product E5M2 x E4M3", "attention with a", "checks passed")
    )


@pytest.mark.parametrize(
    "card", [{"accumulator_bits": 14}, {"arch": 80}, {"arch": 89}, {"arch": 100}], ids=str
)
@pytest.mark.filterwarnings("ignore:transformer_fp8. this card")
def test_a_healthy_card_passes(capsys, monkeypatch, card):
    if "arch" in card:
        keep_only_products(monkeypatch)
    with host_card(probe=True, **card):
        status = main(["check", "kernels", "--device", "cpu", "--json"])
    report = json.loads(capsys.readouterr().out)
    assert [check for check in report["checks"] if not check["ok"]] == []
    assert (status, report["ok"], report["backend"][:9]) == (0, True, "host-cuda")


def test_a_broken_card_fails_and_the_table_says_where(capsys):
    with contextlib.ExitStack() as stack:
        with pytest.warns(RuntimeWarning, match="SELF-TEST"):
            stack.enter_context(host_card(probe=True, wrong_products=1))
        status = main(["check", "kernels", "--device", "cpu", "--json"])
    failed = {
        c["name"].split()[0] for c in json.loads(capsys.readouterr().out)["checks"] if not c["ok"]
    }
    assert (status, failed) == (1, {"first-use", "product", "grouped", "Linear"})


def test_it_runs_the_products_that_the_probe_barred(capsys):
    with host_card(probe=True, misread_mode=3):  # CUBLASLT_MATMUL_MATRIX_SCALE_OUTER_VEC_32F
        status = main(["check", "kernels", "--device", "cpu", "--json"])
    failed = [c["name"] for c in json.loads(capsys.readouterr().out)["checks"] if not c["ok"]]
    assert (status, len(failed)) == (1, 4)
    assert all("row" in name.lower() for name in failed)


@pytest.mark.parametrize(
    ("arch", "library", "scales"),
    [
        (90, 130100, {"tensor", "row", "block", "tile"}),
        (89, 130100, {"tensor", "row"}),
        (90, 120804, {"tensor", "row"}),
        (100, 130100, {"tensor", "row", "block", "tile", "MX"}),
        (120, 120803, {"tensor", "row"}),
    ],
)
def test_it_fails_on_each_declined_product_that_the_card_should_have(
    capsys, monkeypatch, arch, library, scales
):
    keep_only_products(monkeypatch)
    monkeypatch.setattr(native, "build_facts", lambda: {"cublaslt": library})
    with host_card(arch=arch, cublas_version=library, no_algorithm=1):
        status = main(["check", "kernels", "--device", "cpu", "--json"])
    notes = [c["note"] for c in json.loads(capsys.readouterr().out)["checks"] if not c["ok"]]
    assert status == 1
    assert {re.search(r"cuBLASLt declined .* with (\w+) ", note)[1] for note in notes} == scales
    # Every product is named, although the warning is said only once.
    assert sum("tensor x tensor" in note for note in notes) == 9
    assert "E4M3 x E4M3 -> FP32" in notes[0]
    assert "96x272x128 (split), " in notes[0]
    assert "1x272x64 (fast, bias)" in notes[0]
    assert "37x272x45 (split, into its output)" in notes[0]
    assert "256x256x256 (weight gradient)" in notes[-1]


def check_attention(capsys, **card):
    with host_card(probe=True, **card):
        status = main(["check", "attention", "--device", "cpu", "--json"])
    checks = json.loads(capsys.readouterr().out)["checks"]
    failed = {c["name"].removeprefix("attention with "): c["note"] for c in checks if not c["ok"]}
    assert status == bool(failed)
    return failed


def test_it_runs_the_flash_attention_that_the_probe_barred_and_says_where_it_fails(capsys):
    assert check_attention(capsys) == {}
    assert check_attention(capsys, flash_fault=Fault.BACKWARD_IGNORES_WINDOW) == {
        "flash attention's first-use probe": "with a causal window, its gradient was wrong",
        "a window": "",
        "left padding and a window": "",
    }


def test_it_fails_if_attention_takes_the_slower_route_on_a_sound_card(capsys, monkeypatch):
    monkeypatch.setattr(choice, "trusts_flash", lambda device: False)
    notes = list(check_attention(capsys).values())
    assert notes == ["it did not take flash attention, which this card should have"] * 6


def test_an_unusable_device_is_named(capsys):
    with pytest.raises(SystemExit):
        main(["check", "--device", "cuda:99"])
    assert "'cuda:99'" in capsys.readouterr().err


def test_under_torchrun_it_checks_the_reduction():
    result = run_script("transformer_fp8/__main__.py", "check", "attention", "--json", ranks=2)
    assert result.returncode == 0, result.stderr
    last = json.loads(result.stdout)["checks"][-1]
    assert (last["name"], last["ok"]) == ("amax reduction over 2 ranks", True)
