"""How many bytes a value counts for, against the rule written the slow way."""

import enum

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from carpool.migrations._model.values import size_of, size_of_all


class Colour(enum.StrEnum):
    RED = "rød"


TEXT = st.builds(lambda text, times: text * times, st.text(st.characters()), st.integers(1, 300))
SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.decimals() | st.datetimes()
VALUES = st.recursive(
    SCALARS | TEXT | st.binary(),
    lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(TEXT, inner),
    max_leaves=12,
)


def plainly(value):
    if isinstance(value, dict):
        return plainly(list(value.items()))
    if isinstance(value, list | tuple):
        return sum(map(plainly, value))
    if isinstance(value, str):
        value = value.encode(errors="replace")
    return len(value) if isinstance(value, bytes) else 8


@given(st.lists(VALUES, max_size=4))
@example([("\ud800", "é" * 255, "é" * 256, Colour.RED, 10**100), (), "\ud800"])
def test_sizes_follow_the_rule(values):
    assert size_of_all(values) == sum(map(size_of, values)) == plainly(values)


def test_a_value_that_holds_itself_is_an_error_and_not_a_crash():
    endless = []
    endless.append((endless,))
    with pytest.raises(RecursionError):
        size_of(endless)
