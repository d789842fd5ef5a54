"""Imports point one way."""

import ast
import importlib.util

from tests.support import wan

# Each may import only from its own layer and those before it.
LAYERS = [
    "seqpar_kernels",
    "seqpar.torch_private",
    "seqpar.topology",
    "seqpar.comm",
    "seqpar.launch",
    "seqpar.shards",
    "seqpar.mesh",
    "seqpar.schedulers",
    "seqpar.models",
    "seqpar.planning",
    "seqpar.bench",
    "seqpar.generate",
    "seqpar.serve",
    "seqpar.cli",
]


def imports():
    for base, package in ((wan.ROOT / "kernels", "seqpar_kernels"), (wan.ROOT, "seqpar")):
        for path in (base / package).rglob("*.py"):
            parts = path.relative_to(base).with_suffix("").parts
            for node in ast.walk(ast.parse(path.read_text())):
                if isinstance(node, ast.Import | ast.ImportFrom):
                    source = "." * node.level + (node.module or "") if isinstance(node, ast.ImportFrom) else ""
                    prefix = source and importlib.util.resolve_name(source, ".".join(parts[:-1])) + "."
                    yield from ((".".join(parts), prefix + alias.name) for alias in node.names)


def layer(name):
    return next((index for index, prefix in enumerate(LAYERS) if f"{name}.".startswith(f"{prefix}.")), None)


def test_imports_point_downward():
    for module, imported in imports():
        if module not in ("seqpar.__init__", "seqpar.__main__"):
            assert layer(module) is not None, f"{module} is in no layer"
            assert (layer(imported) or 0) <= layer(module), f"{module} imports {imported}"
        if layer(module) == 0:
            assert not imported.startswith(("torch.distributed", "diffusers")), f"{module} imports {imported}"


def test_importing_is_light_and_leaves_the_name_kernels_to_hugging_face():
    check = """
import sys
sys.modules["numpy"] = None  # the kernels need torch alone
import torch, seqpar, seqpar_kernels
assert not {"diffusers", "triton", "transformers"} & set(sys.modules) and not torch.cuda.is_initialized()
import importlib.util
found = importlib.util.find_spec("kernels")
print(found and found.origin)
"""
    assert str(wan.ROOT / "kernels") not in wan.run("-c", check, cwd=wan.ROOT)
