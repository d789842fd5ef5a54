import sys

import pytest

from seqpar_kernels import contract, optional


@pytest.fixture
def hopper(monkeypatch):
    """Selection takes CPU tensors for an H100's. Returns a function that installs modules."""
    monkeypatch.setattr(contract, "device_and_arch", lambda device: ("cuda", 90))
    monkeypatch.setattr(optional, "_failures", {})
    monkeypatch.setitem(sys.modules, "flash_attn.cute.interface", None)  # the real one would ask for a GPU

    def install(modules):
        for name, module in modules.items():
            monkeypatch.setitem(sys.modules, name, module)

    return install
