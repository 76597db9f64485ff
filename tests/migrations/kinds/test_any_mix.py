"""Whatever rows do, and however they are run, the tables end as a plain loop would leave them."""

import asyncio
import sqlite3
import tempfile
from collections import Counter
from pathlib import Path

from hypothesis import given, settings
from hypothesis import strategies as st

from carpool.migrations import DELETE, Limits, Migrations
from tests.migrations import backends

GOOD = ["patch", "nothing", "delete", "unselected", "look up", "copy"]
BAD = ["raise", "copy and raise", "refused patch", "refused copy"]


def expected(plan, *, copies):
    """The items, the copies and the skipped keys."""
    patched = {"patch", "look up", "copy"}
    items = {key: int(does in patched) for key, does in plan.items() if does != "delete"}
    copied = {key: 0 for key, does in plan.items() if does == "copy" and copies}
    return items, copied, [key for key, does in plan.items() if does in BAD]


@settings(max_examples=40, derandomize=True, deadline=None)
@given(
    actions=st.lists(st.sampled_from(GOOD + BAD), min_size=1, max_size=25),
    parallelize=st.sampled_from([False, 2, 5, True]),
    external=st.booleans(),
    size=st.none() | st.integers(1, 12),
    rows_written=st.sampled_from([None, 3, 8]),
    rows_read=st.sampled_from([None, 6, 20]),
)
def test_any_mix_of_rows(actions, parallelize, external, size, rows_written, rows_read):
    plan, calls = dict(enumerate(actions, 1)), Counter()

    async def act(ctx, row):
        does = plan[key := row["id"]]
        calls[key] += 1
        for _ in range(key % 3):
            await asyncio.sleep(0)
        if "copy" in does and not external:
            await ctx.insert("copies", {"id": key, "n": -1 if "refused" in does else 0})
        if "raise" in does:
            raise ValueError
        step = (await ctx.get("steps", 1))["n"] if does == "look up" else 1
        patch = {"n": -1 if "refused" in does else row["n"] + step}
        return {"nothing": None, "delete": DELETE}.get(does, patch)

    with tempfile.TemporaryDirectory() as folder:
        db = backends.Sqlite(Path(folder, "app.db"))
        for table in "items", "copies", "steps":
            db.sql(f"CREATE TABLE {table} (id INTEGER PRIMARY KEY, n CHECK (n >= 0), wanted)")
        db.insert("steps", [{"id": 1, "n": 1}])
        db.insert("items", [{"id": k, "n": 0, "wanted": plan[k] != "unselected"} for k in plan])
        limits = Limits(time=None, rows_written=rows_written, rows_read=rows_read)
        migrations = Migrations(db.url, limits=limits)
        migrations.define(
            "m",
            "items",
            where="wanted",
            parallelize=parallelize,
            external=external,
            skip_on=(ValueError, sqlite3.IntegrityError),
        )(act)

        def outcome():
            (status,) = migrations.run_sync(fixed_batch_size=size, check=False)
            assert (status.error, status.processed) == (None, len(plan))
            tables = (dict(db.sql(f"SELECT id, n FROM {name}")) for name in ("items", "copies"))
            return *tables, sorted(row.key for row in migrations.skipped_sync("m"))

        assert outcome() == expected(plan, copies=not external)
        if external:
            assert calls == {key: 1 for key, does in plan.items() if does != "unselected"}
        plan |= {key: "copy" for key, does in plan.items() if does in BAD and key % 2}
        assert outcome() == expected(plan, copies=not external)
