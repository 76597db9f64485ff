"""The rules of `BatchSizer`, one at a time."""

import math
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from decimal import Decimal
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from carpool import BatchSizeExhaustedError, BatchSizer

MIB = 2**20
LIMITS = {"bytes": 16 * MIB, "rows": 32_000, "time": 1}
LIGHT = {"time": 0.001}


def test_the_tightest_metric_lands_on_the_target():
    sizer = BatchSizer(LIMITS)
    assert (sizer.size, sizer.limiting) == (100, None)
    assert sizer.record(100, {"bytes": MIB, "rows": 500, "time": 0.1}) == 500
    assert sizer.limiting == "time"
    assert sizer.record(500, {"bytes": 5 * MIB, "rows": 2500, "time": 0.6}) == 416
    assert sizer.record(416, {"bytes": 16 * MIB, "rows": 2000, "time": 0.5}) == 208
    assert (sizer.size, sizer.limiting) == (208, "bytes")


@given(
    count=st.integers(1, 10**5),
    used=st.tuples(st.integers(1, 10**5), st.integers(1, 10**5)),
    percent=st.integers(1, 100),
)
def test_scaling_agrees_with_exact_fractions(count, used, percent):
    sizer = BatchSizer({"a": 3000, "b": 70_000}, initial=count, target=percent / 100)
    share = max(Fraction(used[0], 3000), Fraction(used[1], 70_000))
    expected = max(1, math.floor(count * Fraction(percent, 100) / share))
    assert sizer.record(count, {"a": used[0], "b": used[1]}) == expected


def test_the_size_stays_between_one_and_max_size():
    sizer = BatchSizer(LIMITS, max_size=30)
    assert sizer.size == sizer.record(30, LIGHT) == sizer.record(30, {}) == 30
    assert sizer.record_failure(1000) == 30
    assert sizer.record(30, {"time": 1e300}) == 1


@pytest.mark.parametrize(
    ("count", "usage", "size"),
    [(99, LIGHT, 100), (5, {}, 100), (5, {"time": 0.5}, 100), (40, {"time": 0.8}, 25)],
)
def test_a_short_batch_only_shrinks_and_only_over_target(count, usage, size):
    assert BatchSizer(LIMITS).record(count, usage) == size


def test_an_empty_batch_changes_nothing():
    sizer = BatchSizer(LIMITS)
    assert sizer.record(0, {"time": 0.9}) == 100
    assert sizer.snapshot() == BatchSizer(LIMITS).snapshot()


def test_a_batch_that_left_before_the_size_shrank_is_scaled_from_its_own_count():
    sizer = BatchSizer(LIMITS)
    assert sizer.record(100, {"time": 1.0}) == 50
    assert sizer.record(100, {"time": 0.25}) == 200


@pytest.mark.parametrize("usage", [{}, {"bytes": 0, "time": 0.0}])
def test_no_usage_doubles(usage):
    assert BatchSizer(LIMITS).record(100, usage) == 200


def test_doubling_ends():
    sizer = BatchSizer({})
    for _ in range(100):
        sizer.record(sizer.size, {})
    assert sizer.size == 2**53


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_a_usage_that_is_not_finite_is_ignored(value):
    sizer = BatchSizer(LIMITS)
    assert sizer.record(100, {"time": value}) == 100
    assert sizer.record(100, {"time": value, "rows": 4000}) == 400
    assert sizer.limiting == "rows"


@pytest.mark.parametrize("kind", [np.int64, np.float32, Fraction, Decimal])
def test_any_kind_of_number_is_a_usage(kind):
    assert BatchSizer(LIMITS).record(np.int32(100), {"rows": kind(4000)}) == 400


def test_a_failure_halves():
    sizer = BatchSizer(LIMITS)
    assert sizer.record_failure(75, "rows") == sizer.size == 37
    assert sizer.limiting == "rows"
    assert sizer.record_failure(3) == 1
    assert sizer.limiting is None


def test_one_item_cannot_be_halved():
    sizer = BatchSizer(LIMITS)
    with pytest.raises(BatchSizeExhaustedError, match="bytes"):
        sizer.record_failure(1, "bytes")
    assert (sizer.size, sizer.limiting) == (100, "bytes")


def test_the_size_recovers_in_full_once_past_a_failed_batch():
    sizer = BatchSizer(LIMITS)
    sizer.record_failure(1000, "time")
    assert sizer.record(500, LIGHT) == 500
    assert sizer.record(500, LIGHT) == 250_000


def test_a_failure_within_a_failure_is_passed_first():
    sizer = BatchSizer(LIMITS)
    for count in 1000, 500, 250:
        sizer.record_failure(count)
    assert [sizer.record(sizer.size, LIGHT) for _ in range(4)] == [125, 500, 500, 250_000]


def test_the_size_still_shrinks_among_failed_items():
    sizer = BatchSizer(LIMITS)
    sizer.record_failure(100, "time")
    assert sizer.record(50, {"time": 0.99}) == 25


def test_limits_are_a_read_only_copy():
    limits = {"rows": 10}
    sizer = BatchSizer(limits)
    limits["rows"] = 20
    assert sizer.limits == {"rows": 10}
    with pytest.raises(TypeError):
        sizer.limits["rows"] = 5


@pytest.mark.parametrize("limit", [0.25, "250ms", timedelta(milliseconds=250)])
def test_the_time_limit_is_any_duration(limit):
    assert BatchSizer({"time": limit}).limits == {"time": 0.25}


@pytest.mark.parametrize(
    ("argument", "error", "values"),
    [
        ("limits", TypeError, [None, [("a", 1)], {1: 1}, {"a": "1"}, {"a": None}, {"a": True}]),
        ("limits", ValueError, [{"a": v} for v in (0, -1, math.nan, math.inf, 10**400)]),
        ("limits", ValueError, [{"time": "5"}, {str(n): 1 for n in range(1001)}]),
        ("initial", TypeError, [1.5, "1", None, True]),
        ("initial", ValueError, [0, -1]),
        ("target", TypeError, [None, True]),
        ("target", ValueError, [0, 1.01, -0.5, math.nan, "fast"]),
        ("max_size", TypeError, [2.0]),
        ("max_size", ValueError, [0]),
    ],
)
def test_a_bad_option_is_named(argument, error, values):
    for value in values:
        with pytest.raises(error, match=argument):
            BatchSizer(**{"limits": LIMITS, argument: value})


@pytest.mark.parametrize(
    ("method", "arguments", "error", "message"),
    [
        ("record", (100, {"time": 0.1, "byte": 1}), ValueError, "'byte'.*'bytes'"),
        ("record", (100, {"byte": math.nan}), ValueError, "'byte'"),
        ("record", (100, {"time": -1}), ValueError, "'time'.*negative"),
        ("record", (100, {"time": -(10**400)}), ValueError, "'time'.*negative"),
        ("record", (100, {"time": "1"}), TypeError, "'time'"),
        ("record", (100, None), TypeError, "usage"),
        ("record", (-1, {}), ValueError, "count"),
        ("record", (1.0, {}), TypeError, "count"),
        ("record_failure", (0,), ValueError, "count"),
        ("record_failure", (100, "byte"), ValueError, "'byte'"),
    ],
)
def test_a_bad_record_is_named_and_changes_nothing(method, arguments, error, message):
    sizer = BatchSizer(LIMITS)
    with pytest.raises(error, match=message):
        getattr(sizer, method)(*arguments)
    assert sizer.snapshot() == BatchSizer(LIMITS).snapshot()


def test_huge_integers_saturate():
    sizer = BatchSizer(LIMITS, initial=10**400, max_size=10**400)
    assert sizer.record_failure(10**400) == 2**52
    assert sizer.record(10**400, {"bytes": 10**400}) == 1


def test_threads_lose_no_record():
    sizer = BatchSizer(LIMITS)
    sizer.record_failure(20_000)

    def work(_):
        for _ in range(1000):
            sizer.record(1, LIGHT)
        BatchSizer.restore(sizer.snapshot())

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))
    assert sizer.snapshot()["suspects"] == [[12_000, 10_000]]


def test_a_sizer_needs_no_numpy():
    code = "import sys, carpool; carpool.BatchSizer({}); assert 'numpy' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
