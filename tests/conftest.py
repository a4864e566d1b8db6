import itertools
import os

import pytest
import torch
from hypothesis import HealthCheck, settings
from support.fake_driver import H100, FakeDriver, OnTheCpu

import dg_aot
from dg_aot import activity
from dg_aot.compiler.own_source import IN_CHECKOUT

settings.register_profile(
    "quick",
    max_examples=30,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="run the GPU tests, on an installed wheel")


def pytest_configure(config):
    if config.getoption("--gpu"):
        if not torch.cuda.is_available():
            raise pytest.UsageError("--gpu needs a GPU, and torch finds none")
        if IN_CHECKOUT:
            raise pytest.UsageError("--gpu tests an installed wheel, but dg_aot is the checkout")
        config.option.markexpr = f"gpu and ({config.option.markexpr or 'gpu'})"
        config.option.maxschedchunk = 1  # or xdist hands one worker a long run of neighbours
    if workers := os.environ.get("PYTEST_XDIST_WORKER_COUNT"):
        threads = max(1, len(os.sched_getaffinity(0)) // int(workers))
        os.environ["OMP_NUM_THREADS"] = str(threads)
        torch.set_num_threads(threads)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    """Slow GPU tests start first, in turn with quick ones, since a worker takes two at once."""
    if config.getoption("--gpu"):
        slow = [item for item in items if item.get_closest_marker("slow")]
        quick = [item for item in items if not item.get_closest_marker("slow")]
        items[:] = filter(None, itertools.chain(*itertools.zip_longest(slow, quick)))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """Tensors are made on this device by default."""
    with torch.device(request.param):
        yield request.param


@pytest.fixture
def on_the_gpu():
    with torch.device("cuda"):
        yield
    torch.cuda.empty_cache()


@pytest.fixture
def fake(monkeypatch):
    """Calls on CPU tensors take the CUDA path, down to a stand-in for the driver."""
    fake, reference = FakeDriver(monkeypatch.setattr, [H100]), dg_aot.get_backend("cpu")
    fake.contexts.append(1)
    dg_aot.register_backend("cpu", OnTheCpu())
    yield fake
    dg_aot.register_backend("cpu", reference)
    fake.forget()


@pytest.fixture(autouse=True)
def cache_dir(monkeypatch, tmp_path):
    """Each test has its own cache and seed. Only those that ask for it tune."""
    for name in [name for name in os.environ if name.startswith("DG_AOT_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("DG_AOT_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("DG_AOT_ON_MISS", "generic")
    # The command sets this for its process, which may be the tests'.
    monkeypatch.setenv("HF_HUB_OFFLINE", os.environ.get("HF_HUB_OFFLINE", "0"))
    monkeypatch.setattr(activity, "_warned", {"bundle"})
    torch.manual_seed(0)
    return tmp_path / "cache"
