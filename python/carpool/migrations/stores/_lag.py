"""How far a database's replicas are behind.

A replica's own figure counts only what it has received, so one that receives nothing calls itself
current. Each is therefore also held against where the primary's log stood at earlier looks.
"""

import asyncio
import bisect
import logging
import math
import time
from collections.abc import Sequence
from typing import NamedTuple, Protocol

from carpool.migrations.stores._protocol import Connection, ErrorClass

_MOST_MARKS = 100_000
_ANSWER_SECONDS = 10

_log = logging.getLogger("carpool")


class Replica(NamedTuple):
    """Where one stands. Places are in the primary's log, and None if they are not known."""

    name: str
    reported: float  # the server's own figure, in seconds
    received: int | None = None
    applied: int | None = None


class Primary(NamedTuple):
    replicas: Sequence[Replica] = ()  # those that it knows of
    log: str = ""  # names the log that places are in
    written: int = 0


class Replicated(Connection, Protocol):
    """Both are called outside a transaction. A `SetupError` says what it takes to know."""

    async def as_primary(self, *, has_named_replicas: bool) -> Primary: ...

    async def as_replica(self, log: str) -> Replica:
        """It reports an infinite lag if its replication has stopped."""


class LagWatch:
    def __init__(self, primary: Replicated, replicas: Sequence[Replicated]) -> None:
        self._primary, self._replicas = primary, replicas
        self._log: str | None = None
        self._first = 0  # how far the log was written at the first look
        self._marks: list[tuple[int, float]] = []  # places, and when each was first seen written
        self._stalled: set[str] = set()

    async def lag(self) -> float:
        """The slowest replica's, in seconds. Only the primary's errors are worth a retry."""
        primary = await self._primary.as_primary(has_named_replicas=bool(self._replicas))
        if primary.log != self._log:
            self._log, self._first, self._marks = primary.log, primary.written, []
        marks = self._marks
        if not marks or (marks[-1][0] < primary.written and len(marks) < _MOST_MARKS):
            marks.append((primary.written, time.monotonic()))
        named = [await self._ask(*each) for each in enumerate(self._replicas, 1)]
        replicas = [*primary.replicas, *named]
        lags = list(map(self._behind, replicas))
        if all(each.reported < math.inf for each in replicas):
            places = (each.applied for each in replicas if each.applied is not None)
            del marks[: self._after(min(places, default=primary.written))]
        stalled = {each.name for each in replicas if each.reported == math.inf}
        for name in stalled - self._stalled:
            _log.warning("max_lag waits for %s, which is not replicating", name)
        self._stalled = stalled
        return max(lags, default=0.0)

    async def _ask(self, number: int, store: Replicated) -> Replica:
        try:
            async with asyncio.timeout(_ANSWER_SECONDS):
                return await store.as_replica(self._log or "")
        except Exception as error:
            if not isinstance(error, TimeoutError) and store.classify(error) is ErrorClass.FATAL:
                raise
            await store.close()
            return Replica(f"replica number {number}", math.inf)

    def _after(self, place: int) -> int:
        return bisect.bisect(self._marks, (place, math.inf))

    def _behind(self, replica: Replica) -> float:
        if replica.received is not None and replica.received < self._first:
            return math.inf  # There is no telling how long that has been waiting.
        if replica.applied is None or (oldest := self._after(replica.applied)) == len(self._marks):
            return replica.reported
        return max(replica.reported, time.monotonic() - self._marks[oldest][1])
