"""Imports point one way, between packages and inside each, and no folder is a heap."""

import ast
import collections
import graphlib
import importlib.util

import pytest

from tests.support import wan

# A module may import only from its own layer and from those before it. The longest prefix decides a module's layer.
LIBRARY = [
    "seqpar_kernels",
    *("seqpar.torch_private", "seqpar.diffusers_private", "seqpar.topology", "seqpar.comm", "seqpar.shards"),
    *("seqpar.mesh", "seqpar.schedulers", "seqpar.models", "seqpar.wan", "seqpar.comfyui"),
]
APPLICATION = [
    *("seqpar.extras", "seqpar.options", "seqpar.logs", "seqpar.supervisor", "seqpar.launch", "seqpar.bench"),
    *("seqpar.media", "seqpar.weights", "seqpar.planning"),
    *("seqpar.families", "seqpar.families.generic", "seqpar.families.wan", "seqpar.families.registry"),
    *(
        "seqpar.generate",
        "seqpar.generate.workers",
        "seqpar.generate.batches",
        "seqpar.generate.generator",
        "seqpar.serve",
        "seqpar.cli",
    ),
]
LAYERS = LIBRARY + APPLICATION
# These only gather names from elsewhere, and nothing in the package imports them.
ENTRY_POINTS = {"seqpar", "seqpar.__main__"}


def source_files():
    for base, package in ((wan.ROOT / "kernels", "seqpar_kernels"), (wan.ROOT, "seqpar")):
        for path in (base / package).rglob("*.py"):
            yield ".".join(path.relative_to(base).with_suffix("").parts).removesuffix(".__init__"), path


def imports():
    """(importer, imported), including imports inside functions and under TYPE_CHECKING."""
    modules = dict(source_files())
    for module, path in modules.items():
        package = module if path.stem == "__init__" else module.rpartition(".")[0]
        for node in ast.walk(ast.parse(path.read_text())) if module not in ENTRY_POINTS else ():
            if isinstance(node, ast.Import):
                yield from ((module, alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                source = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                names = (f"{source}.{alias.name}" for alias in node.names)
                yield from ((module, name if name in modules else source) for name in names)


def layer(name):
    prefixes = [prefix for prefix in LAYERS if f"{name}.".startswith(f"{prefix}.")]
    return LAYERS.index(max(prefixes, key=len)) if prefixes else None


def test_imports_point_downward():
    for module, imported in imports():
        assert layer(module) is not None, f"{module} is in no layer"
        assert (layer(imported) or 0) <= layer(module) and imported not in ENTRY_POINTS, f"{module} imports {imported}"
        if layer(module) == 0:
            assert not imported.startswith(("torch.distributed", "diffusers")), f"{module} imports {imported}"


def test_the_modules_and_folders_of_each_package_import_each_other_in_one_direction():
    graphs = collections.defaultdict(lambda: collections.defaultdict(set))
    for module, imported in imports():
        ours, theirs = [*module.split("."), "__init__"], [*imported.split("."), "__init__"]
        depth = next((index for index, (a, b) in enumerate(zip(ours, theirs)) if a != b), None)
        if depth:
            graphs[".".join(ours[:depth])][ours[depth]].add(theirs[depth])
    assert len(graphs) > 15
    for package, graph in graphs.items():
        try:
            graphlib.TopologicalSorter(graph).prepare()
        except graphlib.CycleError as error:
            pytest.fail(f"a cycle of imports in {package}: {' <- '.join(error.args[1])}")


def test_no_folder_holds_more_than_fifteen_modules():
    counts = collections.Counter(path.parent for _, path in source_files() if not path.stem.startswith("__"))
    assert {folder: count for folder, count in counts.items() if count > 15} == {}


@pytest.mark.slow
def test_importing_is_light_and_leaves_the_name_kernels_to_hugging_face():
    check = f"""
import sys
sys.modules["numpy"] = None  # the kernels need torch alone
import torch, seqpar, seqpar_kernels
assert not {{"diffusers", "triton", "transformers", *{APPLICATION}}} & set(sys.modules)
assert seqpar.Generator.__name__ == "Generator" and not torch.cuda.is_initialized()
import importlib.util
found = importlib.util.find_spec("kernels")
print(found and found.origin)
"""
    assert str(wan.ROOT / "kernels") not in wan.run("-c", check, cwd=wan.ROOT)


@pytest.mark.slow
def test_plan_bench_and_doctor_need_only_the_library():
    check = """
import sys
sys.modules.update(dict.fromkeys("pydantic diffusers transformers PIL av psutil safetensors fastapi".split()))
from seqpar.cli.main import main
assert main(["plan"]) == main(["doctor"]) == 0
assert main("bench --device cpu --num-gpus 1 --tokens 16 --heads 1 --runs 1".split()) == 0
"""
    assert "best: --num-gpus 4" in wan.run("-c", check)


@pytest.mark.slow
def test_on_windows_the_library_imports_and_the_command_line_says_what_it_needs():
    check = """
import ctypes, sys, torch
sys.modules.update(dict.fromkeys(["resource", "fcntl"]))
ctypes.CDLL = type("CDLL", (), {})  # which cannot load libc
import seqpar
from seqpar.cli.main import main
sys.platform = "win32"
assert main(["plan"]) == 0 and main(["generate"]) == main(["serve"]) == main(["bench"]) == 2
seqpar.Generator()
"""
    assert wan.start("-c", check).communicate()[0].count("needs Linux or WSL2") >= 4
