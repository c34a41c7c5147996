"""Which compiler a build takes or asks for. tools/install_checks.py runs the real installs."""

import pytest
import toolkit
from toolchain import Torch

PINNED = "cuda-toolkit[nvcc,nvvm,crt,cudart,cccl]==13.2.2"
PARTS = [
    "nvidia_cuda_nvcc",
    "nvidia_nvvm",
    "nvidia_cuda_crt",
    "nvidia_cuda_runtime",
    "nvidia_cuda_cccl",
]


def write(file, text=""):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(text)
    return file


def install(site, name, version, more=""):
    metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{more}"
    write(site / f"{name}-{version}.dist-info/METADATA", metadata)


def install_compiler(site, **versions):
    for part in PARTS:
        install(site, part, versions.get(part, "13.2.86"))
    for file in ("bin/nvcc", "include/crt/host_config.h", "lib/libcudart.so.13"):
        write(site / "nvidia/cu13" / file)


def give_machine_nvcc(folder, release):
    write(folder / "home/bin/nvcc", f"#!/bin/sh\necho 'release {release}, V1'").chmod(0o755)


@pytest.fixture
def torch(tmp_path, monkeypatch):
    """As pip installs it, on a machine with no toolkit."""
    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "home"))
    monkeypatch.delenv("TRANSFORMER_FP8_CUDA", raising=False)
    monkeypatch.setattr(toolkit, "_BUILD", tmp_path / "build")
    monkeypatch.setattr(toolkit.sys, "path", [str(tmp_path / "isolated")])
    site = tmp_path / "site"
    install(site, "torch", "2.16.0", "Requires-Dist: cuda-toolkit[cudart,cufft]==13.2.2; os_name")
    write(site / "nvidia/cu13/include/cublasLt.h")
    write(site / "nvidia/cu13/lib/libcublasLt.so.13")
    return Torch(str(site / "torch"), "2.16.0+cu132", "13.2")


def test_every_part_is_pinned_to_the_toolkit_that_torch_requires(torch):
    assert toolkit.missing_packages(torch) == [PINNED]
    with pytest.raises(toolkit.NoToolkit, match="pip install 'cuda-toolkit"):
        toolkit.find(torch)


def test_a_looser_pin_of_torchs_is_taken_as_it_is(torch, tmp_path):
    install(tmp_path / "site", "torch", "2.16.0", "Requires-Dist: cuda-toolkit[cudart]==13.2.*")
    assert toolkit.missing_packages(torch) == [PINNED.replace("13.2.2", "13.2.*")]


def test_a_torch_from_elsewhere_gets_its_minor_version_and_cublas(torch, tmp_path):
    other = Torch(str(tmp_path / "conda/torch"), "2.16.0", "13.1")
    wanted = "cuda-toolkit[nvcc,nvvm,crt,cudart,cccl,cublas]==13.1.*"
    assert toolkit.missing_packages(other) == [wanted]


@pytest.mark.parametrize("cuda", [None, "12.8"])
def test_no_compiler_is_fetched_for_a_torch_that_it_would_not_fit(torch, cuda):
    assert toolkit.missing_packages(Torch(torch.folder, "2.16.0", cuda)) == []


def test_none_is_fetched_if_the_backend_is_declined(torch, monkeypatch):
    monkeypatch.setenv("TRANSFORMER_FP8_CUDA", "0")
    assert toolkit.missing_packages(torch) == []


@pytest.mark.parametrize(("release", "missing"), [("13.0", []), ("12.9", [PINNED])])
def test_the_machines_own_comes_first_if_it_fits(torch, tmp_path, release, missing):
    give_machine_nvcc(tmp_path, release)
    assert toolkit.missing_packages(torch) == missing


def test_installed_parts_of_mixed_versions_do_not_count(torch, tmp_path):
    install_compiler(tmp_path / "site", nvidia_nvvm="13.5.76")
    assert toolkit.missing_packages(torch) == [PINNED]


@pytest.mark.parametrize("place", ["site", "isolated"])
def test_the_packages_become_one_toolkit(torch, tmp_path, place):
    install_compiler(tmp_path / place)
    assert toolkit.missing_packages(torch) == []
    home = toolkit.find(torch).nvcc.parent.parent
    assert (home / "bin/nvcc").resolve() == tmp_path / place / "nvidia/cu13/bin/nvcc"
    wanted = ["include/crt/host_config.h", "include/cublasLt.h", "lib64/libcudart.so"]
    assert [file for file in (*wanted, "lib/libcublasLt.so") if not (home / file).exists()] == []


def test_a_new_build_environment_takes_over_the_same_folder(torch, tmp_path, monkeypatch):
    install_compiler(tmp_path / "isolated")
    first = toolkit.find(torch)
    (tmp_path / "isolated").rename(tmp_path / "next")
    monkeypatch.setattr(toolkit.sys, "path", [str(tmp_path / "next")])
    assert toolkit.find(torch) == first
    assert first.nvcc.exists()


@pytest.mark.parametrize(
    ("driver", "cards", "fetches"), [(False, "", False), (True, "", True), (False, "9.0", True)]
)
def test_pip_fetches_it_only_for_a_card(torch, monkeypatch, driver, cards, fetches):
    def load(name):
        if not (driver and name == "libcuda.so.1"):
            raise OSError(name)

    monkeypatch.setattr(toolkit.ctypes, "CDLL", load)
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", cards)
    assert toolkit.is_wanted() is fetches
