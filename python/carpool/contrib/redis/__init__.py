"""A rate limit and a circuit breaker that many processes share through Redis."""

try:
    import redis as _redis  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "carpool.contrib.redis needs redis, from carpool's `redis` extra", name=error.name
    ) from error

from carpool.contrib.redis._circuit_breaker import CircuitBreaker
from carpool.contrib.redis._rate_limit import RateLimit

__all__ = ["CircuitBreaker", "RateLimit"]
