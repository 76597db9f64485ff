import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from carpool import BatchSizeExhaustedError, BatchSizer, simulate


def test_it_reports_every_attempt():
    sizer = BatchSizer({"bytes": 100}, initial=40)
    attempts, failures, sizes = simulate(sizer, {"bytes": np.full(45, 5)})
    assert (attempts, failures, sizes.tolist()) == (5, 1, [40, 20, 10, 10, 5])
    assert sizer.size == 10


def test_overhead_counts_once_a_batch_even_with_no_costs_of_its_own():
    sizer = BatchSizer({"rows": 1000, "time": 1}, initial=10)
    run = simulate(sizer, {"rows": [1] * 70}, overhead={"time": "250ms"})
    assert run.sizes.tolist() == [10, 20, 40]


def test_no_items_take_no_attempts():
    assert simulate(BatchSizer({"rows": 1}), {"rows": []}).attempts == 0


def test_narrow_integers_do_not_wrap():
    run = simulate(BatchSizer({"rows": 1000}, initial=8), {"rows": np.full(8, 200, np.uint8)})
    assert run.failures == 1


def test_an_item_that_cannot_fit_is_named():
    with pytest.raises(BatchSizeExhaustedError, match=r"(?s)'bytes'.*index 2"):
        simulate(BatchSizer({"bytes": 10}), {"bytes": [1, 1, 11, 1]})


@given(
    st.lists(st.integers(0, 90), max_size=200), st.integers(0, 10), st.sampled_from([0.5, "auto"])
)
def test_each_item_passes_once_and_only_batches_over_the_limit_fail(costs, overhead, target):
    run = simulate(BatchSizer({"a": 100}, target=target), {"a": costs}, overhead={"a": overhead})
    done = failures = 0
    for size in run.sizes:
        if sum(costs[done : done + size]) + overhead > 100:
            failures += 1
        else:
            done += size
    assert (done, failures, len(run.sizes)) == (len(costs), run.failures, run.attempts)


@pytest.mark.parametrize(
    ("costs", "overhead", "error", "message"),
    [
        ([1], None, TypeError, "costs"),
        ({}, None, ValueError, "costs"),
        ({"c": [1]}, None, ValueError, "unknown metric 'c'"),
        ({"a": ["x"]}, None, TypeError, r"costs\['a'\]"),
        ({"a": [[1]]}, None, ValueError, "one dimension"),
        ({"a": [math.nan]}, None, ValueError, "finite"),
        ({"a": [-1]}, None, ValueError, "negative"),
        ({"a": [1], "b": [1, 2]}, None, ValueError, "same length"),
        ({"a": [1]}, 0.5, TypeError, "overhead"),
        ({"a": [1]}, {"c": 1}, ValueError, "unknown metric 'c'"),
        ({"a": [1]}, {"a": -1}, ValueError, r"overhead\['a'\]"),
    ],
)
def test_bad_input_is_named(costs, overhead, error, message):
    with pytest.raises(error, match=message):
        simulate(BatchSizer({"a": 10, "b": 10}), costs, overhead=overhead)
