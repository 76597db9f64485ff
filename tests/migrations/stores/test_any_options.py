"""Any combination of options, beside a live writer, leaves the tables as a plain model says."""

import asyncio
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import pytest

from carpool import Signal
from carpool.migrations import DELETE, Limits, Migrations, Range
from tests.migrations.helpers import AMPLE

SEEDS = 20
LIVE = 1000  # what the application adds to n. The migration adds 1.
NO_SHELF = 99  # which is in no range
RANGES = [
    ([], range(NO_SHELF + 1)),
    ([Range("by_shelf", eq={"shelf": 1})], [1]),
    ([Range("by_shelf", gte=2, lt=9), Range("by_shelf", lte=2)], range(9)),
    ([Range("by_shelf", eq={"shelf": 3}), Range("by_shelf", lt=2)], [0, 1, 3]),
]


@dataclass
class Row:
    """The model. `n` counts only the application's writes."""

    does: str
    shelf: int
    wanted: int
    n: int = 0


class Job:
    def __init__(self, seed):
        self.random = random.Random(seed)
        pick, flip = self.random.choice, lambda: self.random.random() < 0.5
        self.kind = pick(["define", "define", "define_bulk", "define_bulk", "update", "delete"])
        ranges, self.shelves = pick(RANGES)
        self.options = options = {"ranges": ranges or None, "idempotent": flip()}
        options["where"] = "wanted = 1" if flip() or self.kind == "delete" else None
        options["limits"] = Limits(rows_written=pick([None, 4, 50]))
        actions = ["delete" if self.kind == "delete" else "patch"]
        if self.kind != "delete" and flip():
            options["verify"] = f"n % {LIVE} = 1"
        if self.kind == "update":
            options["idempotent"] |= bool(ranges)
        if self.kind.startswith("define"):
            options |= {"columns": pick([None, ["n"]]), "external": flip()}
            options |= {"parallelize": pick([False, 3, True]), "skip_on": pick([None, KeyError])}
            actions += ["echo", "delete", "look up"] + ["raise"] * bool(options["skip_on"])
            actions += ["copy"] * (not options["external"])
            actions = self.random.sample(actions, pick([2, len(actions)]))
        if self.kind == "define_bulk":
            options["max_size"] = pick([None, 1, 4])
        self.rows = {
            key: Row(pick(actions), pick(range(4)), pick([0, 1, 1]))
            # From 256 rows on, PostgreSQL's write makes the check for changes by itself.
            for key in self.random.sample(range(1, 900), pick([1, 12, 30, 30, 600]))
        }
        self.is_large = len(self.rows) > 100
        if self.is_large:
            options["limits"] = None
            for row in list(self.rows.values())[20:]:
                row.does = "patch" if row.does in ("raise", "copy") else row.does
        self.turns = threading.Semaphore(0)

    def selects(self, row):
        return row.shelf in self.shelves and (row.wanted or not self.options["where"])

    def answer(self, row, step=1):
        self.turns.release()
        does, patch = self.rows[row["id"]].does, {"n": row["n"] + step}
        if does == "raise":
            raise KeyError(row["id"])
        return {"delete": DELETE, "echo": row | patch}.get(does, patch)

    async def act(self, ctx, row):
        does = self.rows[row["id"]].does
        await asyncio.sleep(0)
        if does == "copy":
            await ctx.upsert("copies", {"id": row["id"], "n": row["n"]})
        return self.answer(row, (await ctx.get("steps", 1))["id"] if does == "look up" else 1)

    async def act_on_all(self, ctx, rows):
        return [await self.act(ctx, row) for row in rows]

    def define(self, migrations):
        is_plain = all(row.does not in ("copy", "look up") for row in self.rows.values())
        if self.kind == "update":
            migrations.update("m", "items", set="n = n + 1", **self.options)
        elif self.kind == "delete":
            migrations.delete("m", "items", **self.options)
        elif self.kind == "define":
            function = (lambda ctx, row: self.answer(row)) if is_plain else self.act
            migrations.define("m", "items", **self.options)(function)
        else:
            function = (
                (lambda ctx, rows: [*map(self.answer, rows)]) if is_plain else self.act_on_all
            )
            migrations.define_bulk("m", "items", **self.options)(function)

    def live(self, connection, writes):
        """The database says which of these came before the migration's write."""
        for key, change in writes:
            self.turns.acquire()
            row = self.rows[key]
            if change == "add":
                connection.execute("BEGIN")
                for table in "items", "copies":
                    connection.execute(f"UPDATE {table} SET n = n + {LIVE} WHERE id = {key}")
                connection.execute("COMMIT")
                row.n += LIVE
            elif row.does != "raise":
                value = {"wanted": 0, "shelf": NO_SHELF}[change]
                sql = f"UPDATE items SET {change} = {value} WHERE id = {key} AND n % {LIVE} = 0"
                if connection.execute(sql).rowcount:
                    setattr(row, change, value)

    def run(self, migrations):
        pick, scale = self.random.choice, 60 if self.is_large else 1
        for _ in range(3):
            signal, last = Signal(), pick([1, 3, None])

            def on_batch(status, signal=signal, last=last):
                self.turns.release()
                if last and status.batches % last == 0:
                    signal.abort()

            (status,) = migrations.run_sync(
                fixed_batch_size=pick([None, 2 * scale, 7 * scale]),
                max_rows=pick([None, 5 * scale]),
                signal=signal,
                on_batch=on_batch,
                check=False,
            )
            assert status.state != "failed", status.error
        return migrations.run_sync(check=False)[0]

    def expected(self):
        """The items, the copies and the skipped keys."""
        does = {key: row.does if self.selects(row) else "" for key, row in self.rows.items()}
        return (
            {
                key: (row.n + (does[key] not in ("", "raise")), row.shelf, row.wanted)
                for key, row in self.rows.items()
                if does[key] != "delete"
            },
            {key: row.n for key, row in self.rows.items() if does[key] == "copy"},
            {key for key in does if does[key] == "raise"},
        )


@pytest.mark.parametrize("store", ["sqlite", "postgres"])
def test_any_options_beside_a_live_writer(request, store):
    db = request.getfixturevalue(store)
    db.sql("CREATE TABLE items (id integer PRIMARY KEY, n int, shelf int, wanted int)")
    db.sql("CREATE TABLE copies (id integer PRIMARY KEY, n int)")
    db.index("items", "by_shelf", "shelf")
    db.items(1, "steps")
    for seed in range(SEEDS):
        job, migrations = Job(seed), Migrations(db.url, limits=Limits(time=AMPLE))
        job.define(migrations)
        rows = [
            {"id": k, "n": 0, "shelf": r.shelf, "wanted": r.wanted} for k, r in job.rows.items()
        ]
        db.insert("items", rows)
        pick = job.random.choice
        writes = [(pick([*job.rows]), pick(["add", "add", "wanted", "shelf"])) for _ in range(12)]
        with db.connect() as connection, ThreadPoolExecutor(1) as pool:
            application = pool.submit(job.live, connection, writes)
            try:
                status = job.run(migrations)
            finally:
                job.turns.release(len(writes))
            application.result()
        items, copies, skipped = job.expected()
        case = f"seed {seed}: {job.kind} with {job.options}"
        assert {key: tuple(rest) for key, *rest in db.sql("SELECT * FROM items")} == items, case
        assert dict(db.sql("SELECT * FROM copies")) == copies, case
        assert {row.key for row in migrations.skipped_sync("m")} == skipped, case
        assert status.state == ("partial" if skipped else "done"), case
        migrations.forget_sync("m")
        for table in "items", "copies":
            db.sql(f"DELETE FROM {table}")
