"""Plans and cursors survive being stored."""

import datetime

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from carpool.migrations import Range, SetupError
from carpool.migrations._model import format_1
from carpool.migrations._model.cursor import Cursor
from carpool.migrations._model.plan import Plan, Sorting

quick = settings(max_examples=50, deadline=None, derandomize=True)

names = st.text(min_size=1, max_size=5).map(lambda name: "c" + name.replace("\0", ""))
values = st.integers() | st.text() | st.binary() | st.decimals() | st.dates() | st.uuids()
clauses = st.none() | st.text() | st.dictionaries(names, values | st.tuples(values), max_size=3)
sortings = st.builds(Sorting, names, st.booleans(), st.booleans(), st.text(), st.text())
ranges = st.builds(Range, names, eq=st.dictionaries(names, values, max_size=2), gte=values)


def plan_of(walked=(), sorting=(), **clauses):
    count = max(len(walked), 1)
    order, sorting = [["id"]] * count, [sorting] * count
    return Plan.of_table("update", "t", ranges=walked, order=order, sorting=sorting, **clauses)


plans = st.builds(
    plan_of,
    st.lists(ranges, max_size=2),
    st.lists(sortings, max_size=2),
    where=clauses,
    set=clauses,
)


@quick
@given(plans)
def test_a_stored_plan_equals_its_original_in_either_format(plan):
    stored = Plan.loads(plan.dumps())
    assert (stored, stored.scan_digest) == (plan, plan.scan_digest)
    assert format_1.read_plan(format_1.plan_text(plan), stored) == plan


@quick
@given(plans, plans)
def test_a_plan_of_format_1_fits_only_the_same_scan(one, other):
    fits = format_1.read_plan(format_1.plan_text(one), other) == other
    assert fits == (format_1.plan_text(one) == format_1.plan_text(other))


def test_filters_that_differ_only_in_a_type_are_told_apart():
    day = datetime.date(2024, 2, 29)
    assert plan_of(where={"day": day}) != plan_of(where={"day": str(day)})
    assert plan_of(where=" n = 1\n") == plan_of(where="n = 1")


@quick
@given(st.lists(st.integers() | st.text() | st.none(), min_size=1), clauses, st.data())
def test_a_cursor_survives_an_edited_filter_and_not_being_cut_short(position, where, data):
    cursor = Cursor(2, plan_of().scan_digest, 0, [[position, None]])
    text = cursor.dumps()
    assert Cursor.loads(text, plan_of(where=where)) == cursor
    with pytest.raises(SetupError, match="not a cursor"):
        Cursor.loads(text[: data.draw(st.integers(0, len(text) - 1))], plan_of())
