import gc
import os

import backends
import hypothesis
import pytest
import seeds
import torch

from transformer_fp8._core import warnings as _warnings

pytest_plugins = ["failures"]

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")

# A test that takes one of these fixtures also runs on the card, in tools/gpu_checks.py.
BACKENDS_OF = {
    "backend": backends.DISTINCT,
    "every_backend": backends.NAMES,
    "each_device": ["cpu", "cuda"],
}


def pytest_addoption(parser):
    names = ["cpu", *backends.NAMES]
    parser.addoption("--backend", choices=names, help="run only this backend's tests")
    parser.addoption("--seed", type=int, help="draw other random numbers than the usual ones")


def pytest_configure(config):
    if (seed := config.getoption("seed")) is not None:
        os.environ[seeds.VARIABLE] = str(seed)


def pytest_generate_tests(metafunc):
    chosen = metafunc.config.getoption("backend")
    for fixture, names in BACKENDS_OF.items():
        usable = [name for name in names if name != "cuda" or torch.cuda.is_available()]
        # With the CPU alone there is nothing to tell apart in a test's name.
        if fixture in metafunc.fixturenames and (chosen or usable != ["cpu"]):
            metafunc.parametrize(fixture, [chosen] if chosen else usable, indirect=True)


def pytest_collection_modifyitems(config, items):
    if config.getoption("backend"):
        items[:] = [item for item in items if BACKENDS_OF.keys() & item.fixturenames]


def pytest_collection_finish():
    # Otherwise each full garbage collection takes a second to visit the modules and the tests.
    gc.collect()
    gc.freeze()


def pytest_unconfigure():
    gc.unfreeze()  # or extension modules report leaks at exit


@pytest.fixture
def backend(request):
    with backends.use(request.param):
        yield request.param


@pytest.fixture
def every_backend(request):
    """Also each instruction set and thread order: for tests of the kernels themselves."""
    with backends.use(request.param):
        yield request.param


@pytest.fixture
def each_device(request):
    """For what differs between devices and not between our kernels, such as PyTorch's own part."""
    with backends.use(name := getattr(request, "param", "cpu")):
        yield name


@pytest.fixture
def gpu(each_device):
    if each_device != "cuda":
        pytest.skip("needs a GPU")


@pytest.fixture(autouse=True)
def _fresh_start():
    seeds.restart()
    _warnings._given.clear()
