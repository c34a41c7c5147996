"""A release's pickles keep working, and today's name only paths that we can keep.

tools/pin_release.py wrote the files, so they are safe to unpickle.
"""

import copy
import functools
import importlib.util
import io
import json
import pickle
import pickletools
import re
import types
import zipfile
from pathlib import Path

import pinned_objects
import pytest
import safetensors.torch
import torch
from oracle import relative_error
from pinned_objects import MODULES, OBSERVATIONS, OTHERS
from ranks import python, run_ranks
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

DATA = Path(__file__).resolve().parents[1] / "data"
FILES = sorted(DATA.glob("release-*/*.pt"))
# The order of a sum may cost an FP32 rounding for each term, and no sum here has more than 130.
# One FP8 value that rounds differently errs by 2**-4 of itself, some thousand times as much.
TOLERANCE = 130 * 2.0**-24
E4M3_ROUNDING = 2.0**-4
SHARING_SCALES = {"release-0.1.0/fused-llama", "release-0.1.0/fused-llama-delayed"}


def label(file):
    return f"{file.parent.name}/{file.stem}"


class UnusedHelper:
    """For an object of the `kernels` package, which transformers 5.27 leaves on attention. Older
    releases, such as 5.17, neither install that package nor look at the object."""

    def __init__(self, *_):
        pass

    def __setstate__(self, _):
        pass


class Unpickler(pickle.Unpickler):
    def find_class(self, module, name):
        if module.startswith("kernels.") and importlib.util.find_spec("kernels") is None:
            return UnusedHelper
        return super().find_class(module, name)


def load(file):
    reader = types.SimpleNamespace(__name__="pickle", Unpickler=Unpickler)
    return torch.load(file, weights_only=False, pickle_module=reader)


@functools.cache
def expected(folder):
    exact = json.loads((folder / "expected.json").read_text())
    return exact, safetensors.torch.load_file(folder / "expected.safetensors")


def test_every_pinned_object_has_a_file_and_every_file_a_test():
    assert {file.stem for file in FILES} == {*MODULES, *OTHERS}


@pytest.mark.parametrize("observation", OBSERVATIONS)
@pytest.mark.parametrize("file", [file for file in FILES if file.stem in MODULES], ids=label)
def test_a_released_module_behaves_as_it_did(file, observation):
    if label(file) in SHARING_SCALES:
        return check_block_that_shared_scales(file, observation)
    return check_module(file, observation)


def check_block_that_shared_scales(file, observation):
    """Its projections now have a scale each, starting from the one that they shared."""
    name, (all_exact, tensors) = file.stem, expected(file.parent)
    exact, rounded = pinned_objects.observe(observation, name, load(file), tensors[f"{name}/input"])
    released = copy.deepcopy(all_exact[f"{name}/{observation}"])
    for entries in (released.get("metadata", {}), released.get("scaling", {})):
        for key in entries:
            entries[key] = entries[
                re.sub("up_proj", "gate_proj", re.sub("[kv]_proj", "q_proj", key))
            ]
    assert exact == released

    # Until the scales move, or without FP8, nothing is rounded differently.
    same = observation == "reverted" or (observation == "loaded" and name.endswith("delayed"))
    for key in rounded.keys() & {"eval", "train", "input_grad"}:
        error = relative_error(rounded[key], tensors[f"{name}/{observation}/{key}"])
        assert error <= (TOLERANCE if same else E4M3_ROUNDING), key


def check_module(file, observation):
    name, (all_exact, tensors) = file.stem, expected(file.parent)
    exact, rounded = pinned_objects.observe(observation, name, load(file), tensors[f"{name}/input"])
    assert exact == all_exact[f"{name}/{observation}"]

    prefix = f"{name}/{observation}/"
    released = {k.removeprefix(prefix): v for k, v in tensors.items() if k.startswith(prefix)}
    assert rounded.keys() == released.keys()
    for key, value in released.items():
        if key.endswith("fp8_scaling"):  # a row's scales and amaxes differ greatly in size
            allowed = {"rtol": TOLERANCE, "atol": 0}
        else:
            allowed = {"rtol": 0, "atol": TOLERANCE * value.abs().max().item()}
        torch.testing.assert_close({key: rounded[key]}, {key: value}, **allowed)


@pytest.mark.parametrize("observation", OBSERVATIONS)
@pytest.mark.parametrize("file", sorted(DATA.glob("pickles-v2/*.pt")), ids=label)
def test_a_module_of_version_2_behaves_as_the_released_one_that_it_was_saved_from(
    file, observation
):
    released = DATA / "release-0.1.0" / file.name
    input = expected(released.parent)[1][f"{file.stem}/input"]
    ours, theirs = (
        pinned_objects.observe(observation, file.stem, load(path), input)
        for path in (file, released)
    )
    assert ours[0] == theirs[0]
    torch.testing.assert_close(ours[1], theirs[1], rtol=0, atol=0)


@pytest.mark.parametrize("name", ["linear-delayed", "scaling-state"])
def test_a_released_pickle_imports_the_package_by_itself(name):
    script = "import sys, torch; print(type(torch.load(sys.argv[1], weights_only=False)))"
    result = python("-c", script, DATA / f"release-0.1.0/{name}.pt")
    assert result.stdout.startswith("<class 'transformer_fp8."), result.stderr


def test_a_newer_version_is_refused():
    layer = load(DATA / "pickles-v2/linear-delayed.pt")
    state = layer.__getstate__()
    state["_fp8"]["version"] = 3
    with pytest.raises(ValueError, match=r"version 3.*Upgrade"):
        layer.__setstate__(state)


def shard_and_train(rank, file, input):
    # The released recipe has one scale for a whole weight, so sharding changes no output.
    model = fully_shard(load(file), mesh=init_device_mesh("cpu", (2,)))
    before = [parameter.full_tensor().tolist() for parameter in model.parameters()]
    output = model(input)
    output.sum().backward()
    torch.optim.SGD(model.parameters(), lr=0.125).step()
    after = [parameter.full_tensor().tolist() for parameter in model.parameters()]
    return output.detach(), [old != new for old, new in zip(before, after, strict=True)]


@pytest.mark.parametrize("file", [file for file in FILES if file.stem == "all-gather"], ids=label)
def test_a_module_released_before_sharding_shards_and_trains(file):
    _, tensors = expected(file.parent)
    released = tensors["all-gather/loaded/train"]
    for output, moved in run_ranks(2, shard_and_train, file, tensors["all-gather/input"].clone()):
        allowed = TOLERANCE * released.abs().max().item()
        torch.testing.assert_close(output, released, rtol=0, atol=allowed)
        assert moved == [True] * 4


@pytest.mark.parametrize("file", [file for file in FILES if file.stem in OTHERS], ids=label)
def test_any_other_released_object_reads_as_it_did(file):
    exact, _ = expected(file.parent)
    assert pinned_objects.read_other(file.stem, load(file)) == exact[file.stem]


def saved(value):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return file


def build(name):
    if name in MODULES:
        return pinned_objects.build_module(name)[0]
    return pinned_objects.build_other(name)


def private_paths(file):
    with zipfile.ZipFile(file) as archive:
        (data,) = (archive.read(name) for name in archive.namelist() if name.endswith("data.pkl"))
    # torch.save uses protocol 2, which spells out each class and function as "module name".
    named = {path for opcode, path, _ in pickletools.genops(data) if opcode.name == "GLOBAL"}
    return sorted(
        f"{module}.{name}"
        for module, name in map(str.split, named)
        if module.partition(".")[0] == "transformer_fp8"
        and module != "transformer_fp8._stored"
        and "._" in f"{module}.{name}"
    )


def test_private_paths_are_found_where_there_are_some():
    found = private_paths(DATA / "release-0.1.0/linear-delayed.pt")
    assert "transformer_fp8._layers.linear.Linear" in found


@pytest.mark.parametrize("name", [*MODULES, *OTHERS])
def test_a_new_pickle_names_no_private_path(name):
    assert private_paths(saved(build(name))) == []


@pytest.mark.parametrize("file", FILES, ids=label)
def test_a_released_pickle_that_is_saved_again_names_no_private_path(file):
    assert private_paths(saved(load(file))) == []


@pytest.mark.parametrize("observation", OBSERVATIONS)
@pytest.mark.parametrize("name", MODULES)
def test_a_module_survives_a_round_trip_bit_for_bit(name, observation):
    module, input = pinned_objects.build_module(name)
    file = saved(module)
    exact, rounded = pinned_objects.observe(observation, name, module, input)
    exact_again, rounded_again = pinned_objects.observe(observation, name, load(file), input)
    assert exact_again == exact
    torch.testing.assert_close(rounded_again, rounded, rtol=0, atol=0)


@pytest.mark.parametrize("name", OTHERS)
def test_any_other_object_survives_a_round_trip(name):
    value = pinned_objects.build_other(name)
    loaded = load(saved(value))
    assert pinned_objects.read_other(name, loaded) == pinned_objects.read_other(name, value)
