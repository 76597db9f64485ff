"""Runs one test body against async and blocking executions alike, on a fake clock."""

import asyncio
from dataclasses import dataclass

from carpool import current_context
from carpool.resilience import Pipeline
from carpool.testing import FakeClock


class Escape(BaseException):
    """Not an Exception, so no strategy may act on it."""


@dataclass
class Slow:
    """A step of a script that takes time before it goes on to `then`."""

    seconds: float
    then: object = "ok"


class Script:
    """A service that goes through `steps`, repeating the last.

    An exception is raised, a function is called, and anything else is returned.
    """

    def __init__(self, clock, *steps):
        self.clock = clock
        self.steps = steps
        self.times = []
        self.contexts = []
        self.cancelled = 0

    def _next(self):
        self.times.append(round(self.clock.now(), 6))
        self.contexts.append(current_context())
        return self.steps[min(len(self.times), len(self.steps)) - 1]

    @staticmethod
    def _perform(step):
        step = step() if callable(step) else step
        if isinstance(step, BaseException):
            raise step
        return step

    def blocking(self, *_):
        step = self._next()
        if isinstance(step, Slow):
            self.clock.advance_sync(step.seconds)
            current_context().signal.raise_if_aborted()
            step = step.then
        return self._perform(step)

    async def awaiting(self, *_):
        step = self._next()
        if isinstance(step, Slow):
            try:
                await pause(self.clock, step.seconds)
            except asyncio.CancelledError:
                self.cancelled += 1
                raise
            step = step.then
        return self._perform(step)


async def pause(clock, seconds):
    """`asyncio.sleep` on a fake clock."""
    woken = asyncio.Event()
    timers = clock.timers(asyncio.get_running_loop())
    timer = timers.start(seconds, asyncio.Event.set, woken)
    try:
        await woken.wait()
    finally:
        timers.stop(timer)


async def finish(clock, awaitable):
    """Await it, moving the clock from one timer to the next."""
    task = asyncio.ensure_future(awaitable)
    await clock.advance(0)
    while not task.done():
        due = clock.timers(asyncio.get_running_loop()).next_ns()
        assert due is not None, "the call waits for something other than time"
        await clock.advance(max(due / 1e9 - clock.now(), 0))
    return task.result()


class Rig:
    def __init__(self, blocking=False):
        self.blocking = blocking
        self.clock = FakeClock()
        self.events = []

    def pipeline(self, *strategies):
        return Pipeline(*strategies, clock=self.clock, on_event=self.events.append)

    def script(self, *steps):
        return Script(self.clock, *steps)

    def execute(self, pipeline, script, *args):
        if self.blocking:
            return pipeline.execute_sync(script.blocking, *args)
        return asyncio.run(finish(self.clock, pipeline.execute(script.awaiting, *args)))

    def settle(self, pipeline, script, *args):
        if self.blocking:
            return pipeline.settle_sync(script.blocking, *args)
        return asyncio.run(finish(self.clock, pipeline.settle(script.awaiting, *args)))

    async def start(self, pipeline, script, *args):
        """A task for the execution, run up to its first wait."""
        task = asyncio.create_task(pipeline.execute(script.awaiting, *args))
        await self.clock.advance(0)
        return task

    def kinds(self):
        return [event.state or event.kind for event in self.events]
