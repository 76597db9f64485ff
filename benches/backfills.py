"""The migrations that are measured. Importing this loads no driver and no test tool."""

import re
import time
from pathlib import Path

from carpool.migrations import Migrations


def increment(ctx, row):
    return {"n": row["n"] + 1}


async def name_after_owner(ctx, row):
    owner = await ctx.get("owners", row["owner_id"])
    return {"name": owner["name"]}


def increment_slowly(ctx, row):
    """About 0.1 ms of Python for each row."""
    sum(number * number for number in range(2_000))
    return {"n": row["n"] + 1}


def migrate(url, fn=increment, table="items", *, target=0.5, define=None, **options):
    """Run from the start."""
    migrations = Migrations(url, target=target)
    migrations.define("m", table, **define or {})(fn)
    (status,) = migrations.run_sync("m", reset=True, **options)
    return migrations, status


def update(url):
    migrations = Migrations(url)
    migrations.update("m", "items", set="n = n + 1")
    migrations.run_sync("m", reset=True)


def seconds_and_peak_megabytes(url, table, define=None, fn=increment):
    """For a process of its own, on Linux."""
    started = time.perf_counter()
    migrate(url, fn, table, define=define)
    seconds = time.perf_counter() - started
    kibibytes = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]
    return seconds, int(kibibytes) * 1024 / 1e6
