"""A scenario as a user would write it. No kind but the step can be repeated without a trace."""

import asyncio
import functools
import secrets
import time

from carpool.migrations import Limits, Migrations, Progress, Range
from carpool.resilience import Retry
from tests.soak import aim
from tests.soak.model import Item

NAME = "soak"
# Small batches and slow rows: many commits, and most faults find a transaction open.
_LIMITS = Limits(rows_read=24, rows_written=24, time="1s")
_ROW_SECONDS = 0.003


async def _change(ctx, item, *, key, writes, flaw):
    aim.row.value = number = item[key]
    album = await ctx.get("albums", item["album"])
    if writes:
        twin = await ctx.get("twins", number)
        await ctx.patch("twins", number, {"n": twin["n"] + 1})
        await ctx.insert("audit", {key: secrets.token_hex(8), "item": number})
    await asyncio.sleep(_ROW_SECONDS)
    return _patch(item, album["year"], flaw)


def _change_plainly(ctx, item, *, key, writes, flaw):
    aim.row.value = item[key]
    time.sleep(_ROW_SECONDS)
    return _patch(item, 1950 + item["album"], flaw)


def _change_instance(ctx, item, **options):
    for name, value in _change_plainly(ctx, vars(item), **options).items():
        setattr(item, name, value)
    return item


def _patch(item, year, flaw):
    if item["bad"] and flaw == "raises":
        raise ValueError("a bad row")
    mark = int(not (item["bad"] and flaw == "misses"))
    return {"n": item["n"] + 1, "year": year, "mark": mark}


async def _change_all(ctx, items, **options):
    return await asyncio.gather(
        *(_change(ctx, i, **options) for i in items), return_exceptions=True
    )


async def _step(cursor, size, *, rows, log):
    start = cursor or 0
    end = min(start + size, rows)
    with open(log, "a", encoding="utf-8") as file:
        file.write(f"{start} {end}\n")
    await asyncio.sleep(_ROW_SECONDS * (end - start))
    return Progress(end, end - start, done=end == rows, usage={"items": end - start})


class Definer:
    """Builds the migration in any process, from the backend's own way to say each thing."""

    def __init__(self, scenario, db, step_log):
        self.scenario, self.step_log, self.mended = scenario, step_log, False
        self.undoing = False
        self._key, self._increment = db.key, db.set_increment("n")
        self._picked, self._marked = db.where_at_least("picked", 1), db.where_at_least("mark", 1)

    def __call__(self, url):
        scenario = self.scenario
        reconnect = Retry(max_retries=10_000, delay="10ms", max_delay="200ms", max_elapsed="5m")
        migrations = Migrations(url, initial_batch_size=4, limits=_LIMITS, reconnect=reconnect)
        selection = {"where": self._picked if scenario.where else None}
        selection["reversible"] = scenario.reversible
        if scenario.ranges:
            # They overlap, and leave a group out.
            selection["ranges"] = [Range("by_grp", eq={"grp": 2}), Range("by_grp", gte=1)]
        if scenario.kind == "step":
            step = functools.partial(_step, rows=scenario.rows, log=self.step_log)
            migrations.step(NAME, limits={"items": 12})(step)
        elif scenario.kind == "update":
            # Ranges want `idempotent`. The rows stay in place, so each is still met only once.
            migrations.update(
                NAME, "items", set=self._increment, idempotent=scenario.ranges, **selection
            )
        elif scenario.kind == "delete":
            migrations.delete(NAME, "items", recurring=scenario.recurring, **selection)
        else:
            self._define_rows(migrations, selection)
        return migrations

    def _define_rows(self, migrations, options):
        scenario = self.scenario
        if scenario.kind == "external":
            options["external"] = True
        if scenario.flaw == "raises":
            options |= {"skip_on": ValueError, "max_skipped": scenario.rows}
        elif scenario.flaw == "misses":
            options |= {"verify": self._marked, "max_skipped": scenario.rows}
        change = {"bulk": _change_all, "plain": _change_plainly}.get(scenario.kind, _change)
        table = "items"
        if scenario.instances:
            change, table, options["instances"] = _change_instance, Item, True
        function = functools.partial(
            change,
            key=self._key,
            writes=scenario.kind == "rows",
            flaw=None if self.mended else scenario.flaw,
        )
        define = migrations.define_bulk if scenario.kind == "bulk" else migrations.define
        define(NAME, table, parallelize=scenario.parallelize, **options)(function)
