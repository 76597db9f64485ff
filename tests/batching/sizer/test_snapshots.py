import copy
import json
import pickle
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from carpool import BatchSizer

# Written by the first release. Never regenerate it: users have such snapshots in their databases.
VERSION_1 = json.loads(Path(__file__).with_name("snapshot_v1.json").read_text())

amounts = st.floats(0, 1.2) | st.floats(0.55, 0.56) | st.floats(min_value=0)
usages = st.dictionaries(st.sampled_from(["time", "rows"]), amounts)
# A count of None is a full batch, and a usage of None a failure.
events = st.lists(st.tuples(st.none() | st.integers(1, 2**70), usages | st.none()), max_size=30)
json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner),
    max_leaves=5,
)


def play(sizer, events):
    seen = []
    for count, usage in events:
        if usage is None:
            sizer.record_failure(max(2, count or sizer.size), "rows")
        else:
            sizer.record(count or sizer.size, usage)
        seen.append((sizer.size, sizer.limiting))
    return seen


@given(events, events, st.sampled_from([0.3, "auto"]), st.none() | st.integers(1, 1000))
def test_a_restored_sizer_goes_on_exactly_as_the_original(before, after, target, max_size):
    sizer = BatchSizer({"time": 1, "rows": 0.5}, target=target, max_size=max_size)
    play(sizer, before)
    text = json.dumps(sizer.snapshot(), allow_nan=False, sort_keys=True)
    restored = BatchSizer.restore(json.loads(text))
    assert restored.snapshot() == sizer.snapshot() == json.loads(text)
    assert play(restored, after) == play(sizer, after)


def test_version_1_opens():
    sizer = BatchSizer.restore(VERSION_1)
    assert sizer.limits == {"time": 1, "rows": 32_000}
    assert (sizer.size, sizer.limiting) == (500, "rows")
    # It remembers the failed items, and the overhead: plain scaling would shrink here.
    assert sizer.record(500, {"time": 0.565}) == 500
    assert sizer.record(500, {"time": 0.565}) > 500


def test_a_newer_version_is_refused():
    with pytest.raises(ValueError, match=r"version 2.*Upgrade carpool"):
        BatchSizer.restore({"version": 2})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": "1"}, "version"),
        ({"size": 0}, "size"),
        ({"limiting": "bytes"}, "'bytes'"),
        ({"metrics": [{}]}, "'name' is missing"),
        ({"metrics": VERSION_1["metrics"] * 2}, "twice"),
    ],
)
def test_damage_is_named(change, message):
    with pytest.raises(ValueError, match=f"not a BatchSizer snapshot.*{message}"):
        BatchSizer.restore(VERSION_1 | change)


@given(st.data(), json_values, events)
def test_an_edited_snapshot_is_refused_or_works(data, value, events):
    state = parent = copy.deepcopy(VERSION_1)
    while True:
        keys = list(parent) if isinstance(parent, dict) else range(len(parent))
        key = data.draw(st.sampled_from([key for key in keys if key != "name"]))
        if not isinstance(parent[key], list | dict) or data.draw(st.integers(0, 3)) == 3:
            break
        parent = parent[key]
    parent[key] = value
    try:
        sizer = BatchSizer.restore(state)
    except ValueError as error:
        assert "snapshot" in str(error)
    else:
        assert all(size >= 1 for size, _ in play(sizer, events))


@pytest.mark.parametrize("clone", [copy.copy, lambda sizer: pickle.loads(pickle.dumps(sizer))])
def test_a_copy_is_equal_and_apart(clone):
    sizer = BatchSizer.restore(VERSION_1)
    twin = clone(sizer)
    assert twin.snapshot() == sizer.snapshot()
    twin.record_failure(10)
    assert (twin.size, sizer.size) == (5, 500)
