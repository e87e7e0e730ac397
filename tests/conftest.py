"""Fixtures for the whole suite.

A test that takes `backend` runs on each back end of this machine, or on those in its module's
`BACKENDS`, or on those given with `--backend`. If it takes `dtype` as well, it runs in each dtype
that the back end serves; `half` is the back end's usual 16-bit dtype. A test's own `parametrize`
overrides these.
"""

import os

import pytest
import torch
from hypothesis import HealthCheck, Phase, settings

from tests.support import machine
from tests.support.memory import dirty_memory

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)

settings.register_profile(
    "quick",
    max_examples=machine.sized(5, 25),
    derandomize=True,
    database=None,
    deadline=None,
    phases=[Phase.explicit, Phase.generate],  # shrinking can take minutes of kernel builds
    suppress_health_check=list(HealthCheck),
)
settings.register_profile(
    "thorough", settings.get_profile("quick"), max_examples=500, phases=list(Phase)
)
settings.load_profile("quick")  # --hypothesis-profile=thorough overrides this


def pytest_addoption(parser):
    parser.addoption("--backend", action="append", help="test this back end only; may be repeated")


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a GPU, and is skipped without one")
    # The interpreter computes in NumPy, which warns of every NaN that a test puts in on purpose.
    for category in ("DeprecationWarning", "RuntimeWarning"):
        config.addinivalue_line("filterwarnings", f"ignore::{category}:triton.runtime.interpreter")


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not machine.ON_GPU:
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))
        on_ck = hasattr(item, "callspec") and item.callspec.params.get("backend") == "ck"
        if on_ck and "int4" in item.nodeid:
            item.add_marker(pytest.mark.skip(reason="CK leaves INT4 to Triton"))


def pytest_generate_tests(metafunc):
    wanted = set(metafunc.fixturenames)
    for mark in metafunc.definition.iter_markers("parametrize"):
        names = mark.args[0]
        wanted -= set(names.replace(" ", "").split(",") if isinstance(names, str) else names)
    if "backend" not in wanted:
        return
    backends = (
        getattr(metafunc.module, "BACKENDS", None)
        or metafunc.config.getoption("backend")
        or machine.backends()
    )
    if "dtype" in wanted:
        pairs = [(backend, dtype) for backend in backends for dtype in machine.dtypes(backend)]
        metafunc.parametrize(("backend", "dtype"), pairs)
    else:
        metafunc.parametrize("backend", backends)


def pytest_make_parametrize_id(val):
    return str(val).removeprefix("torch.") if isinstance(val, torch.dtype) else None


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _share_the_gpu():
    yield
    if torch.cuda.is_initialized() and torch.cuda.memory_reserved() > 2**30:
        torch.cuda.empty_cache()


@pytest.fixture
def device():
    return machine.DEVICE


@pytest.fixture
def half(backend):
    return machine.dtypes(backend)[0]


@pytest.fixture
def dirty():
    """Runs the test on dirty memory."""
    with dirty_memory():
        yield
