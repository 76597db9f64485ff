"""The migrations whose state the fixtures hold. Each adds one to a table of its own name."""

from carpool.migrations import Migrations, Progress, Range

ROWS = 40
TABLES = ["finished", "failed", "ranged", "collated", "updated", "sharded"]


def define(db, *, mended):
    migrations = Migrations(db.url)

    def increment(ctx, row):
        return {"n": row["n"] + 1}

    def fail_at_17(ctx, row):
        if row[db.key] == 17 and not mended:
            raise ValueError("a bad row")
        return increment(ctx, row)

    def remote(cursor, size):
        start = cursor["next"] if cursor else 0
        end = min(start + size, ROWS)
        return Progress({"next": end}, end - start, done=end == ROWS, usage={"bytes": end - start})

    ranks = [Range("by_rank", eq={"rank": 0}), Range("by_rank", gte=1)]
    everything = db.where_at_least("rank", 0)
    migrations.define("finished", "finished")(increment)
    migrations.define("failed", "failed", where=everything)(fail_at_17)
    migrations.define("ranged", "ranged", ranges=ranks)(increment)
    migrations.define("collated", "collated", ranges=[Range("by_label")])(increment)
    migrations.update("updated", "updated", set=db.set_increment("n"), where=everything)
    migrations.define("sharded", "sharded")(increment)
    migrations.step("remote", limits={"bytes": 1000})(remote)
    return migrations
