"""The Rust that makes, compares and encodes a page, against plain Python."""

import copy
import datetime
import json
from decimal import Decimal
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given
from hypothesis import strategies as st

from carpool._native import as_dict, json_array, keep_patch, patch_columns, postgres_array
from carpool.migrations._model.values import own_copy, same, size_of_all

TEXT = st.text(st.sampled_from('ab"\\,{} é\N{GRINNING FACE}'), max_size=4)
SCALARS = (
    st.none() | st.booleans() | st.integers(-2, 2) | st.floats() | TEXT | st.binary(max_size=2)
)
VALUES = st.recursive(
    SCALARS | st.decimals(places=1, min_value=0, max_value=1),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(TEXT, inner, max_size=2),
    max_leaves=4,
)
PATCHES = st.dictionaries(st.sampled_from("abc"), SCALARS, max_size=2)


@given(VALUES, VALUES)
def test_values_are_the_same_just_when_they_are_spelled_the_same(one, other):
    assert same(one, other) == (repr(one) == repr(other))
    assert same(one, copy.deepcopy(one))


@pytest.mark.parametrize("pair", [(1, 1.0), (1, True), (0.0, -0.0), (Decimal("1.0"), Decimal(1))])
def test_equal_is_not_the_same(pair):
    assert not same(*pair)


def test_the_hour_that_comes_twice():
    first = datetime.datetime(2025, 10, 26, 2, tzinfo=ZoneInfo("Europe/Berlin"))
    assert not same([first], [first.replace(fold=1)])


def test_a_deep_value():
    one, other = (json.loads("[" * 200 + leaf + "]" * 200) for leaf in "12")
    assert (same(one, copy.deepcopy(one)), same(one, other)) == (True, False)


@given(st.lists(st.tuples(VALUES, VALUES, VALUES), max_size=3))
def test_editing_a_row_leaves_what_was_read(rows):
    before = repr(rows)
    dicts = [as_dict({"a": 0, "b": 1}, own_copy, row) for row in rows]
    assert repr(dicts) == repr([{"a": a, "b": b} for a, b, _ in rows])
    for value in (value for row in dicts for value in row.values()):
        if isinstance(value, list | dict):
            value.clear()
    assert repr(rows) == before


@given(PATCHES)
def test_a_patch_is_kept_as_a_copy(patch):
    writes = {}
    if (size := keep_patch(writes, 7, patch)) is None:
        assert not writes and bytes in map(type, patch.values())
    else:
        assert (size, repr(writes)) == (
            size_of_all(patch.values()),
            repr({7: patch} if patch else {}),
        )
        assert writes.get(7) is not patch


@given(st.lists(PATCHES, min_size=1, max_size=3))
def test_patches_by_column(patches):
    alike = all(patch.keys() == patches[0].keys() for patch in patches)
    wanted = {name: [patch[name] for patch in patches] for name in patches[0]} if alike else None
    assert repr(patch_columns(patches)) == repr(wanted)


ITEMS = st.none() | st.integers(-(2**63), 2**63 - 1) | st.text(max_size=6) | TEXT


@given(st.lists(st.tuples(ITEMS, ITEMS), min_size=1, max_size=3))
def test_lists_as_json(rows):
    ones, others = zip(*rows, strict=True)
    assert json.loads(json_array([ones, others])) == list(map(list, rows))
    assert json.loads(json_array([ones])) == list(ones)


def test_the_server_reads_an_array_as_it_was_given(postgres):
    with postgres.connect() as connection:

        @given(st.lists(st.none() | TEXT | st.just("NULL")), st.lists(st.none() | st.integers()))
        def check(texts, numbers):
            read = connection.execute("SELECT %s::text[]", [postgres_array(texts, False)])
            assert read.fetchone() == (texts,)
            if all(-(2**63) <= (number or 0) < 2**63 for number in numbers):
                read = connection.execute("SELECT %s::bigint[]", [postgres_array(numbers, True)])
                assert read.fetchone() == (numbers,)
            else:
                assert postgres_array(numbers, True) is None

        check()
