import pytest

from carpool.resilience import (
    AdaptiveConcurrency,
    Cache,
    CircuitBreaker,
    CircuitOpenError,
    ConcurrencyLimit,
    ConcurrencyRejectedError,
    PerKey,
    RateLimit,
    Retry,
    RetryBudget,
    Success,
)
from tests.resilience.helpers import Slow


def test_each_key_has_its_own_strategy(rig):
    breakers = PerKey(lambda: CircuitBreaker(min_calls=1), key=str.lower)
    pipeline = rig.pipeline(breakers)
    rig.settle(pipeline, rig.script(OSError), "a")
    assert isinstance(rig.settle(pipeline, rig.script("ok"), "A").error, CircuitOpenError)
    assert rig.execute(pipeline, rig.script("ok"), "b") == "ok"
    assert [breakers.get(key).state for key in "ab"] == ["open", "closed"]


def test_a_factory_that_needs_the_key_gets_it(rig):
    pipeline = rig.pipeline(PerKey(RateLimit, key=int))
    outcomes = [rig.settle(pipeline, rig.script("ok"), n) for n in (1, 1, 2, 2, 2)]
    assert [each == Success("ok") for each in outcomes] == [True, False, True, True, False]


def test_the_key_idle_for_longest_makes_room(rig):
    per_key = PerKey(Retry, key=str, max_keys=2)
    for key in "abac":
        rig.execute(rig.pipeline(per_key), rig.script("ok"), key)
    assert ([key for key in "abc" if per_key.get(key)], rig.kinds()) == (["a", "c"], ["eviction"])


async def test_a_busy_key_is_never_evicted(arig):
    per_key = PerKey(lambda: ConcurrencyLimit(1), key=str, max_keys=2)
    pipeline = arig.pipeline(per_key)
    await arig.start(pipeline, arig.script(Slow(9)), "a")
    for key in range(20):
        await pipeline.execute(str, key)
    await arig.start(pipeline, arig.script(Slow(9)), "b")
    for key, why in ("a", "places"), ("c", "max_keys=2"):
        with pytest.raises(ConcurrencyRejectedError, match=why):
            await pipeline.execute(str, key)
    await arig.clock.advance(9)
    assert (await pipeline.execute(str, "c"), len(per_key._state.strategies)) == ("c", 2)


@pytest.mark.parametrize(
    ("factory", "key", "why"), [(Retry, list, "key must be hashable"), (lambda: 3, str, "factory")]
)
def test_a_bad_key_or_strategy_is_named_and_leaves_nothing(rig, factory, key, why):
    per_key = PerKey(factory, key=key)
    with pytest.raises(TypeError, match=why):
        rig.execute(rig.pipeline(per_key), rig.script("ok"), "a")
    assert (per_key._state.busy, per_key._state.idle) == ({}, {})


class Counts:
    def __init__(self):
        self.calls = 0

    async def run(self, call, context):
        self.calls += 1
        return await call(context)


@pytest.mark.parametrize(
    ("factory", "step", "seconds"),
    [
        (lambda: RateLimit(9, per=50), "ok", 50),
        (lambda: RateLimit(1, per=50, burst=1), "ok", 50),
        (lambda: PerKey(lambda: RateLimit(9, per=50), key=len), "ok", 50),
        (lambda: Cache(50), "ok", 50),
        (lambda: Retry(delay=0, budget=RetryBudget()), OSError, 10),
        (CircuitBreaker, OSError, 600),
        (lambda: CircuitBreaker(min_calls=1), OSError, 605),
        (AdaptiveConcurrency, TimeoutError, 600),
        (Counts, "ok", 600),
    ],
)
def test_only_what_is_as_good_as_new_makes_room(rig, factory, step, seconds):
    pipeline = rig.pipeline(PerKey(factory, key=str, max_keys=1))
    for _ in range(8):
        rig.settle(pipeline, rig.script(step), "old")
    rig.clock.advance_sync(seconds - 1)
    assert type(pipeline.settle_sync(len, "new").error) is ConcurrencyRejectedError
    rig.clock.advance_sync(1)
    assert pipeline.execute_sync(len, "new") == 3


def test_an_isolated_breaker_is_kept_until_it_is_reset(rig):
    per_key = PerKey(CircuitBreaker, key=str, max_keys=1)
    pipeline = rig.pipeline(per_key)
    pipeline.execute_sync(len, "old")
    per_key.get("old").isolate()
    rig.clock.advance_sync("30d")
    assert type(pipeline.settle_sync(len, "new").error) is ConcurrencyRejectedError
    per_key.get("old").reset()
    assert pipeline.execute_sync(len, "new") == 3


def test_a_full_registry_refuses_without_looking_at_every_key(rig):
    looks = []

    class Spent(Counts):
        def forgettable_at(self, last_call):
            looks.append(last_call)
            return 9

    pipeline = rig.pipeline(PerKey(Spent, key=str, max_keys=50))
    passed = [pipeline.settle_sync(int, key) == Success(key) for key in range(200)]
    assert (passed, len(looks)) == ([True] * 50 + [False] * 150, 50)
