"""A database's clock, counted on from its last reading, so that most batches need not ask."""

import math
import time
from collections.abc import Awaitable, Callable

_TRUSTED_SECONDS = 1


class Clock:
    """In milliseconds since 1970. It is off by at most half a round trip."""

    def __init__(self) -> None:
        self._offset, self._expires = 0.0, -math.inf

    async def now(self, read: Callable[[], Awaitable[int]], *, fresh: bool) -> int:
        if (asked_at := time.monotonic()) < self._expires and not fresh:
            return round(self._offset + asked_at * 1000)
        reading = await read()
        self._offset = reading - (asked_at + time.monotonic()) / 2 * 1000
        self._expires = asked_at + _TRUSTED_SECONDS
        return reading
