import asyncio
import subprocess
import sys
import textwrap

from carpool import Batcher


class Backend:
    """A bulk function that multiplies by ten, keeps its batches, and can be held up."""

    def __init__(self, *, held=False):
        self.batches = []
        self.running = self.most_running = 0
        self.gate = asyncio.Event()
        if not held:
            self.gate.set()

    async def __call__(self, items):
        self.batches.append(items)
        self.running += 1
        self.most_running = max(self.most_running, self.running)
        try:
            await self.gate.wait()
            return [item * 10 for item in items]
        finally:
            self.running -= 1


def make(run, **options):
    return Batcher(run, **{"max_size": 100, "max_wait": 0} | options)


async def turns(count=20):
    for _ in range(count):
        await asyncio.sleep(0)


def outcomes(*loads):
    return asyncio.gather(*loads, return_exceptions=True)


def script(source):
    """The lines that a new process prints. It must succeed, with nothing on its stderr."""
    command = [sys.executable, "-W", "ignore", "-c", textwrap.dedent(source)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.splitlines()
