"""Migrations and hooks that many tests share."""

import pytest

from carpool import Signal
from carpool.migrations import MigrationFailedError


def increment(ctx, row):
    """Not idempotent, so a row that is handled twice or never shows it."""
    return {"n": row["n"] + 1}


def stop_after(batches):
    """Arguments for `run` that cancel it after this many batches in all."""
    signal = Signal()

    def on_batch(status):
        if status.batches >= batches:
            signal.abort()

    return {"signal": signal, "on_batch": on_batch, "check": False}


def failure(migrations, *names, match=None, **options):
    with pytest.raises(MigrationFailedError, match=match) as caught:
        migrations.run_sync(*names, **options)
    return caught.value
