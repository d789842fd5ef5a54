"""What holds for every test in this folder."""

import os

import pytest


def pytest_configure(config):
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        config.option.maxfail = 1  # after a failure the ranks are out of step


@pytest.fixture(autouse=True)
def _no_kernel_falls_back(caplog):
    """seqpar replaces a kernel that fails its check at first use, so the values alone would not show a broken one."""
    yield
    assert not [record.message for record in caplog.get_records("call") if "failed its check" in record.message]
