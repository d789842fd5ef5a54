"""The manual's Python blocks run, on two ranks; its commands parse; its links lead somewhere."""

import os
import re
import shlex

import pytest

from seqpar.cli.main import main, parse
from tests.support import wan

PAGES = {path.name: path for path in (wan.ROOT / "README.md", *sorted((wan.ROOT / "docs").glob("*.md")))}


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
