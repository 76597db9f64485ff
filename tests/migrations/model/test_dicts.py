"""Rows that are made when they are asked for behave as a list of dicts does."""

from hypothesis import given
from hypothesis import strategies as st

from carpool.migrations._model.dicts import Dicts, values_in

VALUES = st.none() | st.integers()


@given(
    names=st.lists(st.text(), unique=True, max_size=3),
    rows=st.lists(st.tuples(VALUES, VALUES, VALUES)),
    part=st.slices(5),
)
def test_they_equal_the_list(names, rows, part):
    lazy, plain = Dicts(names, rows), [dict(zip(names, row, strict=False)) for row in rows]
    assert list(lazy) == [lazy[at] for at in range(len(lazy))] == plain
    assert list(lazy[part]) == plain[part]
    for name in [*names, "no such column"]:
        assert list(values_in(lazy, name)) == [row.get(name) for row in plain]


def test_an_edit_of_a_row_is_not_kept():
    lazy = Dicts(["n"], [(1,)])
    next(iter(lazy))["n"] = 2
    assert lazy[0] == {"n": 1}
