"""One runner process. The fork server imports this first, so that a runner starts quickly."""

import asyncio
import concurrent.futures
import faulthandler
import gc
import importlib
import logging
import math
import multiprocessing
import os
import pkgutil
import signal
import threading
import time
import traceback

import carpool.contrib.sqlalchemy
import carpool.migrations
from carpool import Signal
from carpool.migrations import (
    MigrationFailedError,
    MigrationIncompleteError,
    Migrations,
    Timings,
    UnreachableError,
)
from carpool.migrations._kinds.rows import prefetch
from carpool.migrations._kinds.scan import recheck
from tests.soak import aim
from tests.soak.migration import NAME

LEASE_SECONDS = 0.3
_SHARDS = 3
# So that some faults land between batches, where a frozen runner holds no lock against a rival.
_PAUSE = "10ms"

for _module in pkgutil.walk_packages(carpool.migrations.__path__, "carpool.migrations."):
    importlib.import_module(_module.name)


def _outlive_the_runner():
    """A shard process of a killed runner has time to do harm, and then goes."""

    def leave():
        multiprocessing.parent_process().join()
        time.sleep(5 * LEASE_SECONDS)
        os._exit(0)

    threading.Thread(target=leave, daemon=True).start()


def _shard_options(shards):
    if shards is None:
        return {}
    if shards == "threads":
        return {"shards": _SHARDS, "executor": concurrent.futures.ThreadPoolExecutor(_SHARDS)}
    context = multiprocessing.get_context("fork")
    pool = concurrent.futures.ProcessPoolExecutor(_SHARDS, context, _outlive_the_runner)
    pool.submit(int).result()  # forks them all now, before any connection is open
    return {"shards": _SHARDS, "executor": pool}


async def _run(define, url, pipe, options):
    stop = Signal()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stop.abort)
    set_based = define.scenario.kind in ("update", "delete")

    def on_batch(status):
        if define.undoing:
            aim.row.value = define.scenario.rows * status.undoable // max(status.total, 1)
        elif set_based:
            aim.row.value = status.processed
        pipe.send(("batch", None))

    pause = _PAUSE if define.scenario.pauses else 0
    common = {"signal": stop, "on_batch": on_batch, "pause": pause}
    if define.undoing:
        return await _undo(define(url), max_rows=define.scenario.max_rows, **common)
    (status,) = await define(url).run(check=False, **common, **options)
    return status.state, status.error


async def _undo(migrations, **options):
    """It is "done" once it has tried every change."""
    try:
        await migrations.undo(NAME, **options)
    except MigrationFailedError as error:
        return "failed", str(error)
    except MigrationIncompleteError as error:
        return "done" if "could not restore" in str(error) else "cancelled", None
    return "done", None


def main(scenario, url, pipe, aimed_at, sabotage):
    """Runs each definition that it is sent. Reports each commit, and each run's state and error."""
    gc.freeze()
    faulthandler.enable()
    logging.disable()
    Migrations.timings, aim.row = Timings(lease=LEASE_SECONDS, renewals_per_lease=4), aimed_at
    # Otherwise batches this small and slow are never prepared ahead, or checked by version.
    prefetch._FEWEST_ROWS, prefetch._SLOWEST_FUNCTION = 1, math.inf
    recheck._FEWEST_BY_VERSION = 1
    if sabotage:
        sabotage()
    options = _shard_options(scenario.shards) or {"max_rows": scenario.max_rows}
    while True:
        define = pipe.recv()
        try:
            pipe.send(asyncio.run(_run(define, url, pipe, options)))
        except UnreachableError:  # the first connection is not tried again
            pipe.send(("unreachable", None))
        except Exception:
            pipe.send(("crashed", traceback.format_exc(-3)))
