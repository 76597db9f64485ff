"""Running a script on any kind of Redis client, and what its errors mean."""

import asyncio
import json
import random
import time
from collections.abc import Coroutine
from typing import Any, TypeAlias, TypeVar

import redis
import redis.asyncio

_T = TypeVar("_T")

Client: TypeAlias = (
    redis.Redis | redis.RedisCluster | redis.asyncio.Redis | redis.asyncio.RedisCluster
)

# Scripts count in tenths of a millisecond, the finest that the 14 digits of Redis's JSON hold.
TICKS = 10_000

_PRELUDE = """
local request = cjson.decode(ARGV[1])
local time = redis.call('TIME')
local now = time[1] * 10000 + math.floor(time[2] / 100)
"""
_ERRORS = (OSError, redis.RedisError, redis.exceptions.RedisClusterException)
_MISTAKES = (
    redis.AuthenticationError,
    redis.exceptions.AuthorizationError,
    redis.exceptions.NoPermissionError,
    redis.DataError,
)
# Older clients have no class for a full pool.
_FULL_POOL = ("Too many connections", "No connection available")
_WAIT_FOR_POOL = 10.0


class Script:
    """Takes one JSON request, and gives one JSON reply."""

    def __init__(self, client: Client, kind: str, name: str, source: str) -> None:
        if not isinstance(client, Client):
            raise TypeError(
                f"client must be a Redis client, not {type(client).__name__}: "
                "make one with redis.Redis.from_url(...)"
            )
        if not isinstance(name, str) or not name:
            raise TypeError(f"name must be text that all the workers use, not {name!r}")
        self.key = f"carpool:{kind}:{name}"
        self.is_async = isinstance(client, redis.asyncio.Redis | redis.asyncio.RedisCluster)
        self._script: Any = client.register_script(_PRELUDE + source)

    async def run(self, request: dict[str, Any], blocking: bool) -> Any:
        """With `blocking`, it never suspends."""
        # To Lua a JSON null is true, so those are left out.
        text = json.dumps({name: value for name, value in request.items() if value is not None})
        give_up_at = time.monotonic() + _WAIT_FOR_POOL
        while True:
            try:
                if self.is_async:
                    return json.loads(await self._script([self.key], [text]))
                if blocking:
                    return json.loads(self._script([self.key], [text]))
                return json.loads(await asyncio.to_thread(self._script, [self.key], [text]))
            except redis.ConnectionError as error:
                is_full = type(error).__name__ == "MaxConnectionsError"
                if not (is_full or str(error).startswith(_FULL_POOL)):
                    raise
                if time.monotonic() > give_up_at:
                    raise
            if blocking:
                time.sleep(random.uniform(0, 0.01))
            else:
                await asyncio.sleep(random.uniform(0, 0.01))


def is_outage(error: BaseException) -> bool:
    """Redis has many ways to refuse for a while, and only a few that no waiting will mend."""
    if isinstance(error, _MISTAKES) or isinstance(error.__cause__, _MISTAKES):
        return False
    return isinstance(error, _ERRORS) and "WRONGTYPE" not in str(error)


def finish(steps: Coroutine[Any, Any, _T]) -> _T:
    """The result of a coroutine that never suspends."""
    try:
        steps.send(None)
    except StopIteration as done:
        return done.value  # type: ignore[no-any-return]
    raise AssertionError("a blocking exchange with Redis tried to wait for a loop")
