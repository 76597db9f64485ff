"""Runs every example, and the Python of every page, as a user would: in a process of its own."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]

# A page's blocks run in order in one namespace, and those that await share one loop.
RUN_BLOCKS = """
import ast as _ast, asyncio as _asyncio, sys as _sys
with _asyncio.Runner() as _runner:
    for _block in _sys.argv[2:]:
        _code = compile(_block, _sys.argv[1], "exec", _ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
        if (_coroutine := eval(_code)) is not None:
            _runner.run(_coroutine)
"""


def blocks(page):
    """Each is padded, so that a traceback gives its line in the page."""
    text = page.read_text(encoding="utf-8")
    found = re.finditer(r"^```python\n(.*?)^```", text, re.MULTILINE | re.DOTALL)
    return ["\n" * text.count("\n", 0, block.start(1)) + block[1] for block in found]


def python(*arguments, cwd):
    done = subprocess.run([sys.executable, *arguments], cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("page", list(filter(blocks, PAGES)), ids=lambda page: page.name)
def test_page(page, tmp_path):
    python("-c", RUN_BLOCKS, page, *blocks(page), cwd=tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [link for link in links if not (page.parent / link).exists()] == []


@pytest.mark.parametrize("example", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.name)
def test_example(example, tmp_path):
    python(example, cwd=tmp_path)
