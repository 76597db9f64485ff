"""A program written against the last release still finds each name, argument and flag."""

import json
from pathlib import Path

import pytest

from tests.released.surface import facts_of

RELEASED = json.loads(Path(__file__).with_name("surface.json").read_text(encoding="utf-8"))


@pytest.mark.parametrize("path", RELEASED)
def test_nothing_released_is_gone(path):
    assert set(RELEASED[path]) - facts_of(path) == set()
