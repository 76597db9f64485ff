"""Pipelines of retry, timeout, circuit breaker and the like, around any call."""

from carpool._errors import (
    CircuitOpenError,
    ConcurrencyRejectedError,
    RateLimitRejectedError,
    RejectedError,
    TimeoutRejectedError,
)
from carpool.resilience._builder import PipelineBuilder
from carpool.resilience._circuit_breaker import CircuitBreaker
from carpool.resilience._concurrency_limit import ConcurrencyLimit
from carpool.resilience._events import Event
from carpool.resilience._fallback import Fallback
from carpool.resilience._hedging import Hedging
from carpool.resilience._outcome import Failure, Outcome, Success
from carpool.resilience._pipeline import Pipeline
from carpool.resilience._rate_limit import RateLimit
from carpool.resilience._retry import Retry
from carpool.resilience._strategy import Call, Strategy, StrategyContext
from carpool.resilience._timeout import Timeout

__all__ = [
    "Call",
    "CircuitBreaker",
    "CircuitOpenError",
    "ConcurrencyLimit",
    "ConcurrencyRejectedError",
    "Event",
    "Failure",
    "Fallback",
    "Hedging",
    "Outcome",
    "Pipeline",
    "PipelineBuilder",
    "RateLimit",
    "RateLimitRejectedError",
    "RejectedError",
    "Retry",
    "Strategy",
    "StrategyContext",
    "Success",
    "Timeout",
    "TimeoutRejectedError",
]
