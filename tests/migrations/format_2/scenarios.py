"""The migrations of format 1's fixtures, and those that only format 2 can hold."""

from tests.migrations.format_1 import scenarios
from tests.migrations.helpers import increment

ROWS = scenarios.ROWS
TABLES = ["partial", "accepted", "verifying", "purged", "paused"]
BAD = [7, 23]


def define(db, *, mended):
    def picky(ctx, row):
        if row[db.key] in BAD and not mended:
            raise ValueError("a bad row")
        return increment(ctx, row)

    migrations = scenarios.define(db, mended=mended)
    for name in "partial", "accepted":
        migrations.define(name, name, skip_on=ValueError)(picky)
    migrations.define("verifying", "verifying", verify=db.where_at_least("n", 1))(increment)
    migrations.delete("purged", "purged", where=db.where_at_least("n", 0))
    migrations.define("paused", "paused")(increment)
    return migrations
