import contextlib
import json

import pytest
from backends import host_card
from ranks import torchrun

from transformer_fp8._cli import main


def test_it_prints_the_build_and_a_table(capsys):
    assert main(["check", "--device", "cpu"]) == 0
    text = capsys.readouterr().out
    assert all(
        word in text
        for word in ("torch:", "backend:", "cpu-", "product E5M2 x E4M3", "checks passed")
    )


@pytest.mark.parametrize("card", [{"accumulator_bits": 14}, {"arch": 80}], ids=str)
@pytest.mark.filterwarnings("ignore:transformer_fp8. this card")
def test_a_healthy_card_passes(capsys, card):
    with host_card(probe=True, **card):
        status = main(["check", "--device", "cpu", "--json"])
    report = json.loads(capsys.readouterr().out)
    assert [check for check in report["checks"] if not check["ok"]] == []
    assert (status, report["ok"], report["backend"][:9]) == (0, True, "host-cuda")


def test_a_broken_card_fails_and_the_table_says_where(capsys):
    with contextlib.ExitStack() as stack:
        with pytest.warns(RuntimeWarning, match="SELF-TEST"):
            stack.enter_context(host_card(probe=True, wrong_products=1))
        status = main(["check", "--device", "cpu", "--json"])
    failed = {
        c["name"].split()[0] for c in json.loads(capsys.readouterr().out)["checks"] if not c["ok"]
    }
    assert (status, failed) == (1, {"first-use", "product", "Linear"})


def test_an_unusable_device_is_named(capsys):
    with pytest.raises(SystemExit):
        main(["check", "--device", "cuda:99"])
    assert "'cuda:99'" in capsys.readouterr().err


def test_under_torchrun_it_checks_the_reduction():
    result = torchrun("-m", "transformer_fp8", "check", "--json")
    assert result.returncode == 0, result.stderr
    last = json.loads(result.stdout)["checks"][-1]
    assert (last["name"], last["ok"]) == ("amax reduction over 2 ranks", True)
