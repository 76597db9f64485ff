"""Exchanges with Redis in the background: on one thread, or in one task, for each client."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import os
import threading
import time
import weakref
from typing import Protocol

from carpool.contrib.redis._script import finish

_LAST_WORDS = 1.0  # the most seconds for which news that is not yet sent delays an exit


class Party(Protocol):
    def due_in(self) -> float:
        """The seconds until its next exchange."""

    def has_news(self) -> bool: ...

    async def exchange(self) -> None: ...


class Courier:
    """It holds its parties weakly, and ends with the last of them."""

    def __init__(self, is_async: bool) -> None:
        self._is_async = is_async
        self._parties: weakref.WeakValueDictionary[int, Party] = weakref.WeakValueDictionary()
        self._kept: dict[int, Party] = {}
        self._task: asyncio.Task[None] | None = None
        self._keeper: threading.Thread | None = None
        self._woken = threading.Event()
        self._woken_on_loop = asyncio.Event()
        if not is_async:
            thread = threading.Thread(
                target=_serve,
                args=[weakref.ref(self), self._woken],
                name="carpool-redis",
                daemon=True,
            )
            contextvars.Context().run(thread.start)

    def add(self, party: Party) -> None:
        self._parties[id(party)] = party
        self.wake()

    def is_running(self) -> bool:
        """Start the task, if that is needed and there is a loop for it."""
        if not self._is_async:
            return True
        if self._task is None or self._task.done() or self._task.get_loop().is_closed():
            try:
                loop = asyncio.get_running_loop()
            except RuntimeError:
                return False
            self._woken_on_loop = asyncio.Event()
            steps = self._serve_on_loop()
            steps.send(None)  # into its `try`, as the loop may end before the task's first step
            self._task = loop.create_task(steps, context=contextvars.Context())
        return True

    def wake(self, party: Party | None = None) -> None:
        """`party` has news, so it is kept until that is sent."""
        if party is not None:
            self._kept[id(party)] = party
        # A RuntimeError is a loop that has closed, or an interpreter that starts no more threads.
        with contextlib.suppress(RuntimeError):
            if self._is_async:
                if self.is_running() and self._task is not None:
                    self._task.get_loop().call_soon_threadsafe(self._woken_on_loop.set)
                return
            self._woken.set()
            if not (self._keeper and self._keeper.is_alive()) and self._has_news():
                self._keeper = threading.Thread(target=self._keep_alive, daemon=False)
                self._keeper.start()

    def _keep_alive(self) -> None:
        """Unlike `atexit`, a thread is waited for in a `multiprocessing` worker too."""
        end = time.monotonic() + _LAST_WORDS
        while self._has_news() and time.monotonic() < end:
            time.sleep(0.02)

    def _alive(self) -> list[Party]:
        return [party for each in self._parties.valuerefs() if (party := each()) is not None]

    def _has_news(self) -> bool:
        return any(party.has_news() for party in self._alive())

    async def round(self) -> float:
        """Make the exchanges that are due. Returns the seconds until the next."""
        for party in self._alive():
            if party.due_in() <= 0:
                await party.exchange()
            if self._kept.pop(id(party), None) is not None and party.has_news():
                self._kept[id(party)] = party
        return max(min([1.0, *(party.due_in() for party in self._alive())]), 0)

    async def _serve_on_loop(self) -> None:
        try:
            await asyncio.sleep(0)
            while self._parties:
                self._woken_on_loop.clear()
                seconds = await self.round()
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(seconds):
                        await self._woken_on_loop.wait()
        except asyncio.CancelledError:  # the loop is about to close
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_LAST_WORDS):
                    for party in self._alive():
                        while party.has_news():
                            await party.exchange()
            raise


def _serve(reference: weakref.ref[Courier], woken: threading.Event) -> None:
    while (courier := reference()) is not None:
        woken.clear()
        seconds = finish(courier.round())
        del courier
        woken.wait(seconds)


_COURIERS: weakref.WeakValueDictionary[tuple[int, int], Courier] = weakref.WeakValueDictionary()


def courier_for(client: object, is_async: bool) -> Courier:
    key = os.getpid(), id(client)
    return _COURIERS.get(key) or _COURIERS.setdefault(key, Courier(is_async))
