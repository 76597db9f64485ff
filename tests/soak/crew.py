"""The runner processes of one round, and what they report."""

import collections
import contextlib
import multiprocessing
import multiprocessing.connection
import os
import re
import signal
import time

from tests.soak import runner

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["tests.soak.runner", "tests.soak.stores"])

_STALLED_AFTER = 120
# A run may fail when a frozen rival holds its one row, or it is itself frozen past its time limit.
_FAIR_FAILURE = re.compile("kept conflicting|time limit")


class Stalled(AssertionError):
    pass


class Crew:
    def __init__(self, define, url, sabotage):
        self._define, self._url, self._sabotage = define, url, sabotage
        self.at_work = _CONTEXT.RawValue("l")
        self._runners = {}  # by the pipe that each reports on, oldest first
        self._idle = {}  # those whose run has ended. To use one again is cheaper than a fork
        self.active = None  # the one that last committed a batch
        self.last_batch_at = time.monotonic()
        self.ending = None  # "done" or "partial", once a runner has said so
        self.endings = collections.Counter()
        self.complaints = []

    def start(self):
        pipe, process = self._idle.popitem() if self._idle else self._fork()
        self._runners[pipe] = process
        with contextlib.suppress(ConnectionError):  # a signal for its last run came late
            pipe.send(self._define)

    def _fork(self):
        ours, theirs = _CONTEXT.Pipe()
        arguments = self._define.scenario, self._url, theirs, self.at_work, self._sabotage
        process = _CONTEXT.Process(target=runner.main, args=arguments)
        with theirs:
            process.start()
        return ours, process

    def target(self):
        """The runner at work, or else the oldest. None if there is none, or nothing left to do."""
        self._listen(0)
        living = [process for process in self._runners.values() if process.is_alive()]
        if self.ending or not living:
            return None
        return self.active if self.active in living else living[0]

    def send(self, process, number):
        with contextlib.suppress(ProcessLookupError):
            os.kill(process.pid, number)
        if number == signal.SIGKILL:
            process.join()

    def keep_one_running(self):
        if self.target() is None and not self.ending:
            self.start()

    def wait_for_batch(self, seconds):
        """Whether a batch was committed, or the migration ended, within that time."""
        self._listen(0)
        since = time.monotonic()
        while self.last_batch_at < since and not (self.ending or self.complaints):
            self.keep_one_running()
            if (left := since + seconds - time.monotonic()) <= 0:
                return False
            self._listen(left)
        return True

    def expect_batch(self):
        if not self.wait_for_batch(_STALLED_AFTER):
            raise Stalled(f"no batch in {_STALLED_AFTER} s with no new fault: {self.endings}")

    def wait_until_gone(self):
        while self._runners:
            if not self._listen(_STALLED_AFTER):
                raise Stalled("a runner did not end with its migration")

    def close(self):
        for pipe, process in (self._runners | self._idle).items():
            process.kill()
            process.join()
            pipe.close()

    def _listen(self, seconds):
        """Take in what has been reported, waiting this long for anything. Whether any came."""
        sentinels = [process.sentinel for process in self._runners.values()]
        ready = multiprocessing.connection.wait([*self._runners, *sentinels], seconds)
        if not ready:
            return False
        for pipe, process in list(self._runners.items()):
            # Not told by the end of its pipe, which its shard processes keep open.
            gone = not process.is_alive()
            event = "batch"
            with contextlib.suppress(EOFError, ConnectionError):
                while event == "batch" and pipe.poll():
                    event, error = pipe.recv()
                    self._note(process, event, error)
            if gone:
                del self._runners[pipe]
                pipe.close()
                if process.exitcode not in (-signal.SIGKILL, -signal.SIGTERM):
                    self.complaints.append(f"a runner ended with status {process.exitcode}")
            elif event != "batch":
                self._idle[pipe] = self._runners.pop(pipe)
        return True

    def _note(self, process, event, error):
        if event == "batch":
            self.active, self.last_batch_at = process, time.monotonic()
            return
        self.endings[event] += 1
        # After the mend, a runner that is stopped early still finds the state to be partial.
        if event == "done" or (event == "partial" and not self._define.mended):
            self.ending = event
        elif event == "crashed" or (event == "failed" and not _FAIR_FAILURE.search(error or "")):
            self.complaints.append(error)
