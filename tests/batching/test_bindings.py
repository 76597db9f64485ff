"""The shape of rust/bindings."""

import graphlib
import re
from pathlib import Path

import pytest

SOURCE = Path(__file__).parents[2] / "rust/bindings/src"


@pytest.fixture
def loop_factory():
    """No loop is needed, so each test runs once."""


def modules():
    files = (path for path in SOURCE.rglob("*.rs") if path.stem not in ("lib", "mod"))
    return {
        "::".join(path.relative_to(SOURCE).with_suffix("").parts): path.read_text(encoding="utf-8")
        for path in files
    }


def used_by(text, known):
    """The modules named by each `crate::a::b` or `crate::a::{b, c}`."""
    paths = [
        f"{stem}{name.strip()}::"
        for stem, names in re.findall(r"crate::([\w:]*)(?:\{([^}]*)\})?", text)
        for name in names.split(",")
    ]
    return {module for module in known for path in paths if path.startswith(f"{module}::")}


def test_no_module_or_folder_is_in_a_cycle():
    texts = modules()
    assert not [name for name, text in texts.items() if "super::" in text]
    uses = {name: used_by(text, texts) for name, text in texts.items()}
    assert {"batcher::admission", "load::state", "cpython::asyncio"} <= uses["batcher::methods"]
    graphlib.TopologicalSorter(uses).prepare()

    folders = graphlib.TopologicalSorter()
    for name, used in uses.items():
        own = name.split("::")[0]
        folders.add(own, *{each.split("::")[0] for each in used} - {own})
    folders.prepare()


def test_no_private_part_of_cpython_is_used():
    assert not [name for name, text in modules().items() if re.search(r"ffi::_|repr\(C\)", text)]
