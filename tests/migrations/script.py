"""A migration in a process of its own: python -m tests.migrations.script URL BATCH_SIZE [SHARDS]

It prints how many rows are done after each batch. SCHEDULER names a Dask cluster to use.
"""

import os
import sys

from carpool.migrations import Migrations, Timings

migrations = Migrations()
migrations.timings = Timings(lease=float(os.environ["LEASE_SECONDS"]))


@migrations.define("m", "items")
def increment(ctx, row):
    return {"n": row["n"] + 1}


def main(url, size, shards=1):
    executor = None
    if address := os.environ.get("SCHEDULER"):
        from distributed import Client

        executor = Client(address).get_executor()
    migrations.run_sync(
        url=url,
        fixed_batch_size=int(size),
        shards=int(shards),
        executor=executor,
        on_batch=lambda status: print(status.processed, flush=True),
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
