"""The backfill of `backfills.increment`, with a polars frame."""

import polars as pl

from carpool.migrations import Migrations


def migrate_with_polars(url):
    migrations = Migrations(url)

    @migrations.define_bulk("m", "items", frame="polars")
    def increment(ctx, items):
        return items.with_columns(pl.col("n") + 1)

    migrations.run_sync("m", reset=True)
