"""Runs the fault campaign on each store, and prints what struck and what the checker found."""

import argparse
import concurrent.futures
import multiprocessing
import sys
import time

from carpool._core.durations import to_seconds
from tests.soak.campaign import Tally, job
from tests.soak.stores import STORES

_SECONDS_BETWEEN_LINES = 10


def main():
    parser = argparse.ArgumentParser(prog="make soak ARGS=", description=__doc__)
    parser.add_argument("--store", action="append", choices=STORES, help="by default, each")
    parser.add_argument("--faults", type=int, default=10_000, help="how many on each store")
    parser.add_argument("--time", help="stop each store after this long at most, such as 10m")
    parser.add_argument("--seed", default="1")
    parser.add_argument("--jobs", type=int, default=4, help="each has a server of its own")
    parser.add_argument("--rows", type=int, default=150, help="in each round's table")
    options = parser.parse_args()
    seconds = float("inf") if options.time is None else to_seconds(options.time, "--time")
    share = -(-options.faults // options.jobs)
    failed = False
    for name in options.store or STORES:
        started = time.monotonic()
        context = multiprocessing.get_context("spawn")
        with (
            context.Manager() as manager,
            concurrent.futures.ProcessPoolExecutor(options.jobs, context) as pool,
        ):
            progress = manager.dict()
            jobs = [
                pool.submit(
                    job, name, f"{options.seed}/{n}", options.rows, share, seconds, progress
                )
                for n in range(options.jobs)
            ]
            while concurrent.futures.wait(jobs, _SECONDS_BETWEEN_LINES).not_done:
                so_far = sum(progress.values(), Tally())
                print(
                    f"{name}: {so_far.faults.total():,} of {options.faults:,} faults after "
                    f"{time.monotonic() - started:,.0f} s, {len(so_far.findings)} findings",
                    file=sys.stderr,
                    flush=True,
                )
            tally = sum((each.result() for each in jobs), Tally())
        print(
            f"{name}: {tally.faults.total():,} faults in {tally.rounds:,} rounds "
            f"({tally.undos:,} undone) and "
            f"{time.monotonic() - started:,.0f} s, {tally.live_writes:,} live writes, "
            f"{len(tally.findings)} findings\n"
            f"  faults: {dict(tally.faults.most_common())}\n"
            f"  runs that ended by themselves: {dict(tally.endings.most_common())}",
            flush=True,
        )
        failed |= bool(tally.findings)
    sys.exit(failed)


if __name__ == "__main__":
    main()
