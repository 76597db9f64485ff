"""python -m tests.migrations.format_1.killed URL

For each number that it reads, it starts a run that is killed after that many writes to the state,
and prints the run's exit status.
"""

import os
import signal
import sys
from types import SimpleNamespace

from carpool.migrations import Timings
from tests.migrations.backends.base import SqlBackend
from tests.migrations.format_1 import scenarios


def die_after(store, writes):
    def fatal(method):
        async def call(*args, **kwargs):
            nonlocal writes
            result = await method(*args, **kwargs)
            if not (writes := writes - 1):
                os.kill(os.getpid(), signal.SIGKILL)
            return result

        return call

    for name in "create_state", "add", "change", "remove", "commit":
        setattr(store, name, fatal(getattr(store, name)))


def main(url):
    db = SimpleNamespace(url=url, key=SqlBackend.key)
    db.where_at_least = lambda column, value: f"{column} >= {value}"
    db.set_increment = lambda column: f"{column} = {column} + 1"
    migrations = scenarios.define(db, mended=True)
    migrations.timings = Timings(lease=0.3)
    store = type(migrations._address(None).store())
    for line in sys.stdin:
        if not os.fork():
            die_after(store, int(line))
            migrations.run_sync("ranged")
            os._exit(0)
        print(os.waitstatus_to_exitcode(os.wait()[1]), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
