"""One face for `Batcher` and `ThreadBatcher`, so that a test runs on both."""

import asyncio
import contextvars
import functools
import threading

import pytest

from carpool import Batcher, ThreadBatcher


def in_thread(fn, *arguments, **options):
    """Unlike `to_thread`, it never waits for a worker."""
    loop, context = asyncio.get_running_loop(), contextvars.copy_context()
    future = loop.create_future()

    def work():
        try:
            settle = functools.partial(future.set_result, context.run(fn, *arguments, **options))
        except Exception as error:
            settle = functools.partial(future.set_exception, error)
        loop.call_soon_threadsafe(settle)

    threading.Thread(target=work, daemon=True).start()
    return future


class Threaded:
    def __init__(self, run, **options):
        self.batcher = ThreadBatcher(run, **options)
        self.stats, self.flush = self.batcher.stats, self.batcher.flush

    def load(self, item):
        return asyncio.wrap_future(self.batcher.submit(item))

    def load_many(self, items, **options):
        return in_thread(self.batcher.load_many, items, **options)

    def put(self, item):
        return in_thread(self.batcher.put, item)

    def aclose(self, **options):
        return in_thread(self.batcher.close, **options)

    async def map(self, items, **options):
        results, end = self.batcher.map(items, **options), object()
        try:
            while (result := await in_thread(next, results, end)) is not end:
                yield result
        finally:
            results.close()

    async def __aenter__(self):
        self.batcher.__enter__()
        return self

    async def __aexit__(self, *error):
        await self.aclose()


either = pytest.mark.parametrize("kind", [Batcher, Threaded])


class Held:
    """A bulk function for either batcher, which waits until it is let go."""

    def __init__(self, kind, answer=list):
        self.batches, self.gate, self.answer = [], threading.Event(), answer
        self.run = self._awaiting if kind is Batcher else self._blocking

    def _blocking(self, items):
        self.batches.append(items)
        self.gate.wait()
        return self.answer(items)

    async def _awaiting(self, items):
        self.batches.append(items)
        await until(self.gate.is_set)
        return self.answer(items)


async def until(condition):
    while not condition():
        await asyncio.sleep(0.001)
