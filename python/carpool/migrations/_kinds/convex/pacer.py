"""Leaves the application its share of the bytes that a deployment may write in a second."""

import asyncio
import math
from time import monotonic

# What this process has written to each deployment: until when it counts, and how many bytes. The
# rate is the deployment's, so one migration's writes also count against the next one's.
_recent: dict[str, list[tuple[float, float]]] = {}


class Pacer:
    """Keeps what is written in any one second within `rate` bytes. carpool.ts has its twin."""

    def __init__(self, url: str, rate: float) -> None:
        self._url, self._rate = url, rate
        self._per_document = math.inf

    async def room(self, size: int) -> float:
        """Wait until twice what `size` documents should write would fit, and return what would."""
        # Never less than half, which is room for one document of the largest size.
        wanted = min(max(2 * size * self._per_document, self._rate / 2), self._rate)
        while True:
            counting = self._counting()
            room = self._rate - sum(written for _, written in counting)
            if room >= wanted:
                return room
            await asyncio.sleep(min(counting)[0] - monotonic())

    def wrote(self, written: float, documents: int) -> None:
        self._per_document = written / documents
        until = monotonic() + max(1, written / self._rate)
        _recent[self._url] = [*self._counting(), (until, written)]

    def _counting(self) -> list[tuple[float, float]]:
        now = monotonic()
        return [each for each in _recent.get(self._url, ()) if each[0] > now]
