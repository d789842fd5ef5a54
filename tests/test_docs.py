"""The manual's Python blocks run, on two ranks; its commands parse; its links lead somewhere."""

import functools
import inspect
import os
import re
import shlex

import pytest

import seqpar
import seqpar_kernels
from seqpar.cli.main import main, parse
from seqpar.models.api import Handle
from tests.support import wan

PAGES = {path.name: path for path in (*sorted(wan.ROOT.glob("[A-Z]*.md")), *sorted((wan.ROOT / "docs").glob("*.md")))}


def blocks(language):
    for name, path in PAGES.items():
        for index, code in enumerate(re.findall(rf"^```{language}\n(.*?)^```", path.read_text(), re.DOTALL | re.M)):
            yield pytest.param(code, id=f"{name}-{index}")


def _run(code):
    os.chdir(wan.ROOT)
    exec(code, {})


@pytest.mark.parametrize("code", list(blocks("python")))
def test_python_blocks(on_ranks, code):
    on_ranks(2, _run, code)


@pytest.mark.parametrize("code", list(blocks("sh")))
def test_commands(code):
    """Those that need GPUs, real weights or minutes are only parsed. CI runs the README's."""
    for line in code.replace("\\\n", " ").splitlines():
        words = shlex.split(line, comments=True)
        if "seqpar" in words:
            arguments = words[words.index("seqpar") + 1 :]
            assert parse(arguments).command
            assert arguments[0] != "plan" or main(arguments) == 0
        for word in words:
            assert not word.endswith(".py") or (wan.ROOT / word).exists()


@pytest.mark.parametrize("page", PAGES)
def test_links(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", PAGES[page].read_text()):
        path = PAGES[page].parent / (target or page)
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings], anchor


def _as_documented(function):
    """Its signature without `self`, annotations, or the keywords that it takes only to refuse them by name."""
    parameters = inspect.signature(function).parameters.values()
    shown = [x.replace(annotation=x.empty) for x in parameters if x.name not in ("self", "not_offered")]
    return str(inspect.Signature(shown))


def test_the_api_reference_has_every_public_name_with_its_signature():
    first_cells = " ".join(re.findall(r"^\| (`.*?) \|", PAGES["api.md"].read_text(), re.M))
    documented = dict(re.findall(r"`([\w.]+)(\(.*?\))?`", first_cells))
    roots = {"seqpar": seqpar, "seqpar_kernels": seqpar_kernels, "handle": Handle}
    for name, signature in documented.items():
        root, *path = name.split(".")
        found = functools.reduce(getattr, path, roots[root])
        assert signature == _as_documented(found) if signature else not inspect.isfunction(found), name
    modules = {"seqpar": seqpar, "seqpar_kernels": seqpar_kernels, "seqpar.patterns": seqpar.patterns}
    public = {f"{prefix}.{name}" for prefix, module in modules.items() for name in module.__all__}
    for prefix, cls in {"handle": Handle, "seqpar.Generator": seqpar.Generator}.items():
        public |= {f"{prefix}.{name}" for name in vars(cls) if not name.startswith("_")}
    assert public - documented.keys() == set()
