import gc
import logging
import os
from pathlib import Path

import pytest
import torch

from tests.support.ranks import Pools
from tests.support.startup import sitecustomize

# The tests are small, and run beside many other processes.
os.environ.setdefault("OMP_NUM_THREADS", "1")
torch.set_num_threads(1)
_ROOT = Path(__file__).parents[1]
_PATHS = [_ROOT, _ROOT / "kernels", Path(sitecustomize.__file__).parent, os.environ.get("PYTHONPATH")]
os.environ["PYTHONPATH"] = os.pathsep.join(str(path) for path in _PATHS if path)  # for every process the tests start
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")  # read when triton is imported


def pytest_addoption(parser):
    parser.addoption("--backend", help="run the contract suite on this backend alone")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A test that starts ranks, a GPU process or a server is slow, and one that simulates a GPU is also exhaustive.

    Other such tests carry the marks themselves.
    """
    for item in items:
        fixtures = set(getattr(item, "fixturenames", ()))
        if "on_gpus" in fixtures and not torch.cuda.is_available():
            item.add_marker(pytest.mark.exhaustive)
        if {"on_ranks", "on_own_ranks", "on_gpus", "started"} & fixtures or item.get_closest_marker("exhaustive"):
            item.add_marker(pytest.mark.slow)


def pytest_collection_finish():
    gc.freeze()  # a generate collects garbage twice, which would otherwise walk all that has been imported


def pytest_sessionfinish():
    gc.unfreeze()  # or Triton reports its objects as leaks


@pytest.fixture(scope="session")
def on_ranks():
    """`on_ranks(n, function, *args)`: the results from n real processes, which tests of one world size share."""
    pools = Pools()
    yield pools.run
    pools.close()


@pytest.fixture(scope="module")
def on_own_ranks():
    """Like `on_ranks`, for a library that changes its process for good. Only the tests of one module share these."""
    pools = Pools()
    yield pools.run
    pools.close()


@pytest.fixture(autouse=True)
def _no_backend_from_the_shell(monkeypatch):
    monkeypatch.delenv("SEQPAR_BACKEND", raising=False)


@pytest.fixture(autouse=True)
def _logger_as_new():
    """The command line and `Generator` put the log on the console, which must not outlast the test."""
    log = logging.getLogger("seqpar")
    yield
    log.handlers.clear()
    log.setLevel(logging.NOTSET)
