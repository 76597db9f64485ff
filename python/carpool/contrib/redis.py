"""A rate limit that many processes share through Redis."""

from __future__ import annotations

import asyncio
import logging
import math
from collections.abc import Callable
from typing import Any

from carpool import Duration, RateLimitRejectedError, resilience, to_seconds
from carpool.resilience import Call, Event, Failure, StrategyContext

try:
    import redis
    import redis.asyncio
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "carpool.contrib.redis needs redis, from carpool's `redis` extra", name=error.name
    ) from error

__all__ = ["RateLimit"]

_log = logging.getLogger("carpool.resilience")

# A bucket whose permits go below zero as calls reserve their turns. It returns the wait in
# microseconds, and takes nothing if that is over the most allowed. The key lasts until the bucket
# would be full again, which is what a missing key means.
_TAKE = """
local rate, burst = tonumber(ARGV[1]), tonumber(ARGV[2])
local cost, most = tonumber(ARGV[3]), tonumber(ARGV[4])
local time = redis.call('TIME')
local now = time[1] * 1000000 + time[2]
local stored = redis.call('HMGET', KEYS[1], 'permits', 'at')
local permits = burst
if stored[1] then
  permits = math.min(burst, stored[1] + math.max(now - stored[2], 0) * rate / 1000000)
end
permits = permits - cost
local wait = math.ceil(math.max(-permits, 0) / rate * 1000000)
if wait <= most then
  redis.call('HSET', KEYS[1], 'permits', permits, 'at', string.format('%.0f', now))
  redis.call('PEXPIRE', KEYS[1], string.format('%.0f', math.ceil((burst - permits) / rate * 1000)))
end
return wait
"""
_FOR_EVER = 2**53  # microseconds; the largest whole number that Lua holds
_HUNG = 0.25  # seconds without an answer, by a caller's deadline

_ASYNC_CLIENTS = (redis.asyncio.Redis, redis.asyncio.RedisCluster)
_CLIENTS = (redis.Redis, redis.RedisCluster, *_ASYNC_CLIENTS)
_OUT_OF_REACH = (
    OSError,
    redis.ConnectionError,
    redis.TimeoutError,
    redis.ReadOnlyError,
    redis.exceptions.ClusterError,
    redis.exceptions.OutOfMemoryError,
)


class RateLimit:
    """A `carpool.resilience.RateLimit` whose permits are shared by all who use the same `name`.

    Each call runs one script, on Redis's clock. A call that is cancelled while it waits does not
    give its turn back. While Redis is out of reach, each process keeps a local limit instead. It
    emits `"rejection"`, and `"quota_local"` and `"quota_shared"` as it changes over.

    Args:
        client: A `redis.Redis`, or for async calls only, a `redis.asyncio.Redis`. Give it short
            socket timeouts and no retries, as a call waits for it to fail before going on.
        name: Names the quota. Its key is `carpool:rate:` and the name, and expires when idle.
        permits: How many permits all workers together gain in each `per`.
        per: The period of that rate.
        burst: The most permits that can be saved up. By default, `permits`.
        max_wait: A call whose turn is further off than this, or than its deadline, is rejected.
        cost: Gets the call's arguments, and returns how many permits it takes. By default, one.
        fallback: The local limit. By default it allows the whole quota in each process, so give
            each its share if the quota must hold through an outage.
        recheck_after: How long to use the local limit before one call tries Redis again.
    """

    def __init__(
        self,
        client: redis.Redis | redis.RedisCluster | redis.asyncio.Redis | redis.asyncio.RedisCluster,
        name: str,
        permits: float,
        *,
        per: Duration = "1s",
        burst: float | None = None,
        max_wait: Duration = 0,
        cost: Callable[..., float] | None = None,
        fallback: resilience.RateLimit | None = None,
        recheck_after: Duration = "1s",
    ) -> None:
        if not isinstance(client, _CLIENTS):
            raise TypeError(
                f"client must be a Redis client, not {type(client).__name__}: "
                "make one with redis.Redis.from_url(...)"
            )
        if not isinstance(name, str) or not name:
            raise TypeError(f"name must be text that names the quota, not {name!r}")
        if fallback is not None and not isinstance(fallback, resilience.RateLimit):
            raise TypeError(f"fallback must be a carpool.resilience.RateLimit, not {fallback!r}")
        options: dict[str, Any] = {"per": per, "burst": burst, "cost": cost}
        # Calls whose turns passed while this process was stalled must not start in a heap.
        self._pace = resilience.RateLimit(permits, max_wait=math.inf, **options)
        self._fallback = fallback or resilience.RateLimit(permits, max_wait=max_wait, **options)
        self._max_wait = to_seconds(max_wait, "max_wait")
        self._recheck_after = to_seconds(recheck_after, "recheck_after")
        self._key = f"carpool:rate:{name}"
        self._is_async = isinstance(client, _ASYNC_CLIENTS)
        self._script: Any = client.register_script(_TAKE)
        self._local_until: float | None = None

    async def run(self, call: Call, context: StrategyContext, /) -> Any:
        if self._is_async and context.blocking:
            raise resilience.NeedsLoopError(
                "a blocking call cannot use a redis.asyncio client: give RateLimit a redis.Redis"
            )
        cost = self._pace.cost_of(context)
        if not cost:
            return await call(context)
        remaining = context.remaining
        most = self._max_wait if remaining is None else min(self._max_wait, remaining)
        most = math.floor(min(most * 1e6, _FOR_EVER))
        wait = await self._reserve(cost, most, context)
        if wait is None:
            return await self._fallback.run(call, context)
        if wait > most:
            message = f"the shared rate limit is spent; this call would fit in {wait / 1e6:.3g} s"
            raise context.reject(self, RateLimitRejectedError(message, wait / 1e6))
        if wait:
            await context.sleep(wait / 1e6)
        context.raise_if_aborted()
        return await self._pace.run(call, context)

    async def _reserve(self, cost: float, most: int, context: StrategyContext) -> int | None:
        """The microseconds until the call's turn, or None if Redis is out of reach."""
        if (local_until := self._local_until) is not None:
            if context.now() < local_until:
                return None
            self._local_until = context.now() + self._recheck_after  # the others stay local
        arguments = [self._key], [self._pace.rate, self._pace.burst, cost, most]
        asked_at = context.now()
        try:
            if self._is_async:
                wait = await self._script(*arguments)
            elif context.blocking:
                wait = self._script(*arguments)
            else:
                wait = await asyncio.to_thread(self._script, *arguments)
        except redis.AuthenticationError:
            raise  # a mistake, which no waiting will mend
        except _OUT_OF_REACH as error:
            self._go_local(error, context)
            return None
        except asyncio.CancelledError:
            # A Redis that hangs for longer than callers wait would otherwise never be given up.
            if context.remaining == 0 and context.now() - asked_at >= _HUNG:
                self._go_local(TimeoutError("Redis did not answer before the deadline"), context)
            raise
        if local_until is not None and self._local_until is not None:
            self._local_until = None
            context.emit(Event("quota_shared", self))
        return int(wait)

    def _go_local(self, error: Exception, context: StrategyContext) -> None:
        was_shared = self._local_until is None
        self._local_until = context.now() + self._recheck_after
        if was_shared:
            _log.warning("Redis is out of reach, so %s is limited locally: %s", self._key, error)
            context.emit(Event("quota_local", self, outcome=Failure(error)))
