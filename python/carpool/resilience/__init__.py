"""Pipelines of retry, timeout, circuit breaker and the like, around any call."""

from carpool._core.exports import publish as _publish
from carpool.resilience._builder import PipelineBuilder
from carpool.resilience._errors import (
    CircuitOpenError,
    ConcurrencyRejectedError,
    NeedsLoopError,
    NotRepeatableError,
    RateLimitRejectedError,
    RejectedError,
    TimeoutRejectedError,
)
from carpool.resilience._events import observe_events
from carpool.resilience._outcome import Failure, Outcome, Success
from carpool.resilience._pipeline import Pipeline
from carpool.resilience._strategies.adaptive_concurrency import AdaptiveConcurrency
from carpool.resilience._strategies.cache import Cache
from carpool.resilience._strategies.circuit_breaker import CircuitBreaker
from carpool.resilience._strategies.concurrency_limit import ConcurrencyLimit
from carpool.resilience._strategies.fallback import Fallback
from carpool.resilience._strategies.hedging import Hedging
from carpool.resilience._strategies.per_key import PerKey
from carpool.resilience._strategies.rate_limit import RateLimit
from carpool.resilience._strategies.retry import Retry
from carpool.resilience._strategies.retry_budget import RetryBudget
from carpool.resilience._strategies.timeout import Timeout
from carpool.resilience._strategy import (
    Call,
    Event,
    FastPath,
    Gate,
    Strategy,
    StrategyContext,
    Tracker,
)

__all__ = [
    "AdaptiveConcurrency",
    "Cache",
    "Call",
    "CircuitBreaker",
    "CircuitOpenError",
    "ConcurrencyLimit",
    "ConcurrencyRejectedError",
    "Event",
    "Failure",
    "Fallback",
    "FastPath",
    "Gate",
    "Hedging",
    "NeedsLoopError",
    "NotRepeatableError",
    "Outcome",
    "PerKey",
    "Pipeline",
    "PipelineBuilder",
    "RateLimit",
    "RateLimitRejectedError",
    "RejectedError",
    "Retry",
    "RetryBudget",
    "Strategy",
    "StrategyContext",
    "Success",
    "Timeout",
    "TimeoutRejectedError",
    "Tracker",
    "observe_events",
]

_publish(globals())
