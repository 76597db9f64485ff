"""The faults. Each takes the round and a living runner, and says whether it really struck."""

import contextlib
import functools
import signal
import time

from carpool.migrations import SetupError
from tests.servers import wait_until
from tests.soak.migration import NAME
from tests.soak.runner import LEASE_SECONDS
from tests.soak.writer import DRIVER_ERRORS


def kill(round_, runner):
    round_.crew.send(runner, signal.SIGKILL)
    return True


def terminate(round_, runner):
    round_.crew.send(runner, signal.SIGTERM)
    return True


def rival(round_, runner):
    round_.crew.start()
    return True


def freeze(round_, runner):
    """Past its lease, and until a rival has moved on, unless the frozen one's locks hold it up."""
    crew = round_.crew
    crew.send(runner, signal.SIGSTOP)
    try:
        time.sleep(1.1 * LEASE_SECONDS)
        crew.start()
        crew.wait_for_batch(2 * LEASE_SECONDS)
    finally:
        crew.send(runner, signal.SIGCONT)
    return True


def cancel(round_, runner):
    return round_.operator.cancel_sync(NAME).runner is not None


def pause(round_, runner):
    """Long enough, at times, for a runner to die and the next to find it paused."""
    try:
        status = round_.operator.pause_sync(NAME)
        if round_.random.random() < 0.3:
            round_.crew.send(runner, signal.SIGKILL)
            round_.crew.start()
        time.sleep(round_.random.uniform(0, 0.05))
    except SetupError:  # a frozen or killed runner's locks are in the way
        return False
    finally:
        wait_until(lambda: _resumed(round_), "the resume")
    return status.state in ("paused", "undoing")


def _resumed(round_):
    with contextlib.suppress(SetupError):
        return round_.operator.resume_sync(NAME)


def ddl(round_, runner):
    try:
        round_.ddl[0]()
    except DRIVER_ERRORS:  # it gave up waiting for a lock
        return False
    round_.ddl.rotate(-1)
    return True


def restart(round_, runner):
    round_.store.server.stop()
    round_.store.server.start()
    return True


def cut(round_, runner):
    return round_.store.proxy.cut()


def _cut_at_commit(how, round_, runner):
    return round_.store.proxy.cut_at_commit(how, LEASE_SECONDS)


# By name: the fault, and how often it is picked.
ON_EVERY_STORE = {
    "kill -9": (kill, 15),
    "freeze": (freeze, 10),
    "rival": (rival, 8),
    "cancel": (cancel, 6),
    "pause": (pause, 3),
    "SIGTERM": (terminate, 6),
    "DDL": (ddl, 8),
}
ON_SERVERS = {
    "restart": (restart, 0.25),
    "cut": (cut, 14),
    "commit lost": (functools.partial(_cut_at_commit, "lost"), 7),
    "commit unanswered": (functools.partial(_cut_at_commit, "unanswered"), 14),
    "commit late": (functools.partial(_cut_at_commit, "late"), 9),
}
