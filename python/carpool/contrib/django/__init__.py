"""Backfills for Django: defined beside the models, and run by `migrate` or `manage.py carpool`.

Add `"carpool.contrib.django"` to `INSTALLED_APPS` for the command and the admin page.
"""

from carpool.contrib.django._batcher import ThreadBatcher
from carpool.contrib.django._migrations import Migrations
from carpool.contrib.django._operations import RequireBackfill, RunBackfill

__all__ = ["Migrations", "RequireBackfill", "RunBackfill", "ThreadBatcher"]

# `squashmigrations` writes these names into the user's files.
RequireBackfill.__module__ = RunBackfill.__module__ = __name__
