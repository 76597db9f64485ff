"""Runs every example, and follows every page, as a user would: in an empty folder.

A page's blocks are taken in order. One with a `title` is saved as that file, `python` is run, and
in `console` each line after a `$ ` goes to the shell. `<!-- needs: postgres -->` gives it a server.
A tutorial's Python is pasted into one file, and run last.
"""

import ast
import inspect
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.migrations.conftest import *  # noqa: F403 - the fixtures of the servers

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
BLOCK = re.compile(r'^```(\w+)(?: title="([^"]+)")?\n(.*?)^```', re.MULTILINE | re.DOTALL)

# The Python of a page shares one namespace, and that which awaits shares one loop.
FOLLOW = """
import ast as _ast, asyncio as _asyncio, json as _json, pathlib as _pathlib
import subprocess as _subprocess, sys as _sys
with _asyncio.Runner() as _runner:
    for _kind, _where, _text in _json.loads(_sys.stdin.read()):
        if _kind == "file":
            _pathlib.Path(_where).parent.mkdir(parents=True, exist_ok=True)
            _pathlib.Path(_where).write_text(_text, encoding="utf-8")
        elif _kind == "shell":
            _subprocess.run(_text, shell=True, check=True)
        else:
            _code = compile(_text, _where, "exec", _ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
            if (_coroutine := eval(_code)) is not None:
                _runner.run(_coroutine)
"""


def steps(page):
    text = page.read_text(encoding="utf-8")
    for block in BLOCK.finditer(text):
        language, title, body = block.groups()
        if title:
            yield "file", title, body
        elif language == "python":
            # Padded, so that a traceback gives its line in the page.
            yield "python", str(page), "\n" * text.count("\n", 0, block.start(3)) + body
        elif language == "console":
            for command in re.findall(r"^\$ ((?:.*\\\n)*.*)", body, re.MULTILINE):
                yield "shell", None, command


def runnable(page):
    kinds = {kind for kind, _, _ in steps(page)}
    needs = re.search(r"<!-- needs: (\w+) -->", page.read_text(encoding="utf-8"))
    marks = [pytest.mark.posix] if "shell" in kinds else []
    return kinds and pytest.param(page, needs and needs[1], id=label(page), marks=marks)


def label(page):
    return page.relative_to(ROOT).as_posix()


def python(*arguments, cwd, stdin="", **variables):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    ours = ("CARPOOL_", "CONVEX_", "DJANGO_")
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(ours)}
    done = subprocess.run(
        [sys.executable, *arguments],
        cwd=cwd,
        env=inherited | variables | {"PATH": path},
        input=stdin,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.fixture
def redis():
    from tests.servers.redis import redis

    with redis() as server:
        yield server


@pytest.mark.parametrize(("page", "needs"), list(filter(None, map(runnable, PAGES))))
def test_page(page, needs, tmp_path, request):
    variables = {}
    if needs:
        url = request.getfixturevalue(needs).url
        variables["REDIS_URL" if needs == "redis" else "CARPOOL_DATABASE_URL"] = url
    followed = list(steps(page))
    if page.parent.name == "tutorials":
        program = "".join(text.lstrip("\n") for kind, _, text in followed if kind == "python")
        followed = [step for step in followed if step[0] != "python"]
        followed += [("file", "pasted.py", program), ("shell", None, "python pasted.py")]
    python("-c", FOLLOW, cwd=tmp_path, stdin=json.dumps(followed), **variables)


@pytest.mark.parametrize("page", PAGES, ids=label)
def test_a_page_that_awaits_at_the_top_level_says_how_to_run_it(page):
    flags = [
        compile(text, where, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT).co_flags
        for kind, where, text in steps(page)
        if kind == "python"
    ]
    if any(each & inspect.CO_COROUTINE for each in flags):
        assert "python -m asyncio" in page.read_text(encoding="utf-8")


def test_nothing_says_to_install_carpool_by_name():
    files = [*PAGES, *ROOT.glob("python/**/*.py"), *ROOT.glob("examples/**/*.py")]
    by_name = re.compile(r"pip install ['\"]?carpool")
    assert [label(file) for file in files if by_name.search(file.read_text(encoding="utf-8"))] == []


@pytest.mark.parametrize("page", PAGES, ids=label)
def test_links_lead_somewhere(page):
    prose = BLOCK.sub("", page.read_text(encoding="utf-8"))
    links = re.findall(r"\]\((?!https?:|#)([^)#]+)", prose)
    assert [link for link in links if not (page.parent / link).exists()] == []


@pytest.mark.parametrize("example", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.name)
def test_example(example, tmp_path):
    python(example, cwd=tmp_path)
