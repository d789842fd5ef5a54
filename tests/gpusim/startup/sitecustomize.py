"""Python runs this at its start when `python -m tests.gpusim` has put this folder on its path.

It installs the simulator when torch, Triton and comfy-kitchen are imported, so a process that uses none pays nothing.
"""

import importlib
import importlib.machinery
import sys

import tests.support.startup.sitecustomize  # noqa: F401 (this file hides it)

_INSTALLERS = {
    "torch": "tests.gpusim.device",
    "triton": "tests.gpusim.triton_driver",
    "comfy_kitchen": "tests.gpusim.kitchen",
    "seqpar_kernels.triton_ops.conv_input": "tests.gpusim.kernels.conv_input",
}


class _InstallAfterImport:
    def find_spec(self, name, path, target=None):
        if name not in _INSTALLERS or not (spec := importlib.machinery.PathFinder.find_spec(name, path)):
            return None
        execute = spec.loader.exec_module

        def execute_and_install(module):
            importlib.import_module("tests.gpusim.native").load()
            execute(module)
            importlib.import_module(_INSTALLERS[name]).install()

        spec.loader.exec_module = execute_and_install
        return spec


sys.meta_path.insert(0, _InstallAfterImport())
