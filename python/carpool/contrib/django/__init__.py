"""Backfills for Django: defined beside the models, and run by `migrate` or `manage.py carpool`.

Add `"carpool.contrib.django"` to `INSTALLED_APPS` for the command.
"""

from carpool.contrib.django._batcher import ThreadBatcher
from carpool.contrib.django._migrations import Migrations
from carpool.contrib.django._operations import RequireBackfill, RunBackfill

__all__ = ["Migrations", "RequireBackfill", "RunBackfill", "ThreadBatcher"]

# `squashmigrations` writes this name into the user's files.
for _name in __all__:
    globals()[_name].__module__ = __name__
