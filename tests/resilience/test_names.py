"""An operator can tell pipelines and strategies apart."""

import functools
import pickle

import pytest

from carpool.resilience import (
    AdaptiveConcurrency,
    Cache,
    CircuitBreaker,
    ConcurrencyLimit,
    Fallback,
    Hedging,
    PerKey,
    Pipeline,
    PipelineBuilder,
    RateLimit,
    Retry,
    RetryBudget,
    Timeout,
)
from carpool.testing import Chaos
from tests.resilience.helpers import Slow

MAKERS = [
    *(Pipeline, Retry, CircuitBreaker, Hedging, AdaptiveConcurrency),
    *(functools.partial(kind, 1) for kind in (Timeout, RateLimit, ConcurrencyLimit, Cache, Chaos)),
    functools.partial(Fallback, value=0),
    functools.partial(PerKey, Retry, key=str),
    lambda name: PipelineBuilder(name=name).build(),
]


@pytest.mark.parametrize("make", MAKERS)
def test_everything_takes_a_name(make):
    assert (make(name="café").name, make(name=None).name) == ("café", None)
    for bad in 7, "", " ", "two\nlines":
        with pytest.raises((TypeError, ValueError), match="name"):
            make(name=bad)


def test_events_and_errors_carry_the_names(rig):
    strategies = CircuitBreaker(min_calls=1, name="cards"), Timeout(1, name="attempt")
    pipeline = Pipeline(*strategies, name="pay", clock=rig.clock, on_event=rig.events.append)
    errors = [rig.settle(pipeline, rig.script(Slow(9))).error for _ in range(2)]
    errors = pickle.loads(pickle.dumps(errors))
    assert [(error.pipeline, error.name) for error in errors] == [
        ("pay", "attempt"),
        ("pay", "cards"),
    ]
    assert [str(error).split(":")[0] for error in errors] == ["pay/attempt", "pay/cards"]
    strategies[0].reset()
    function = "Script.blocking" if rig.blocking else "Script.awaiting"
    assert [(event.pipeline, event.name, event.function) for event in rig.events] == [
        *(("pay", "attempt", function), *[("pay", "cards", function)] * 2, ("pay", "cards", None))
    ]


def test_logs_carry_them(caplog):
    retry = Retry(max_retries=1, delay=0, on_result=bool, on_discard=len, name="again")
    Pipeline(retry, name="pay", on_event=len).execute_sync(int, "1")
    assert [message.split()[-1] for message in caplog.messages] == ["pay/again", "pay", "pay/again"]


@pytest.mark.parametrize(
    ("options", "reason", "attempts"),
    [
        ({}, "max_retries", 4),
        ({"max_elapsed": 0.15}, "max_elapsed", 2),
        ({"delay_for": lambda _: "1h"}, "max_retry_after", 1),
        ({"budget": RetryBudget(0, 0)}, "budget", 1),
    ],
)
@pytest.mark.parametrize("step", [OSError, 503])
def test_a_retry_that_gives_up_says_why(rig, options, reason, attempts, step):
    pipeline = rig.pipeline(Retry(jitter=False, on_result=bool, **options))
    outcome, last = rig.settle(pipeline, rig.script(step)), rig.events[-1]
    assert (last.kind, last.reason, last.attempt, last.outcome) == (
        "gave_up",
        reason,
        attempts,
        outcome,
    )
    assert rig.kinds().count("gave_up") == 1
