"""The page of backfills in the admin."""
