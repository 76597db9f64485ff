"""The stored deltas of one migration, in the order that they were written.

A record's `sequence` is a tick and the part that wrote it. A batch takes the ticks after the last
one that it can see. It holds its rows' locks by then, so any earlier write to them has an earlier
tick, whichever shard made it.
"""

import json
from collections import Counter
from collections.abc import AsyncGenerator, Sequence
from dataclasses import dataclass

from carpool.migrations._model.deltas import Counts, Delta, counted, in_records, packed, unpacked
from carpool.migrations._model.state import Record
from carpool.migrations.stores._protocol import StateStore

TICK = 1 << 22
_RECORDS_AT_ONCE = 8
_DROPPED_AT_ONCE = 64


@dataclass(frozen=True)
class UndoLog:
    """Every method that writes is called in a transaction."""

    store: StateStore
    name: str

    async def totals(self) -> list[Record]:
        """One for each part, so that shards do not wait for each other."""
        return await self.store.load("undo_totals", name=self.name)

    async def counts(self) -> Counts:
        return sum(map(_counts, await self.totals()), Counter())

    async def end(self) -> int:
        """A sequence that is after every record's."""
        return _end(await self.totals())

    async def append(self, part: int, deltas: Sequence[Delta]) -> None:
        totals, owned = await self.totals(), {"name": self.name, "part": part}
        records = [
            owned
            | {"sequence": _end(totals) + at * TICK + part % TICK, "count": n, "changes": data}
            for at, (n, data) in enumerate(in_records(deltas))
        ]
        await self.store.add("undo", *records)
        own = [_counts(each) for each in totals if each["part"] == part]
        values = _fields(sum(own, counted(deltas))) | {"latest": records[-1]["sequence"]}
        if own:
            await self.store.change("undo_totals", values, **owned)
        else:
            await self.store.add("undo_totals", owned | values)

    async def replace(self, record: Record, deltas: Sequence[Delta]) -> None:
        """Keep only these of a record's changes. Follow it with `deduct`."""
        matching = {"name": self.name, "sequence": record["sequence"]}
        if not deltas:
            await self.store.remove("undo", **matching)
        elif (count := sum(map(len, deltas))) < record["count"]:
            await self.store.change("undo", {"count": count, "changes": packed(deltas)}, **matching)

    async def deduct(self, part: int, counts: Counts) -> None:
        (total,) = await self.store.load("undo_totals", name=self.name, part=part)
        values = _fields(_counts(total) - counts)
        await self.store.change("undo_totals", values, name=self.name, part=part)

    async def records(
        self, within: range, *, backwards: bool = False
    ) -> AsyncGenerator[Record, None]:
        """Few are in memory at once, and a gap takes few queries."""
        span = TICK
        while within:
            some = within[-span:] if backwards else within[:span]
            matching = {"name": self.name, "sequence": some}
            if span > TICK and await self.store.count("undo", **matching) > _RECORDS_AT_ONCE:
                span = max(span // 4, TICK)
                continue
            found = await self.store.load("undo", **matching)
            for record in sorted(found, key=lambda each: each["sequence"], reverse=backwards):
                yield record
            within = within[:-span] if backwards else within[span:]
            span = TICK if found else 2 * span

    async def drop_some(self) -> bool:
        """Delete the newest records, and at last the totals. False once nothing is left."""
        if not (totals := await self.totals()):
            return False
        start = max(_end(totals) - max(_DROPPED_AT_ONCE // len(totals), 1) * TICK, 0)
        await self.store.remove("undo", name=self.name, sequence=range(start, _end(totals)))
        if start == 0:
            await self.store.remove("undo_totals", name=self.name)
        else:
            await self.store.change("undo_totals", {"latest": start - 1}, name=self.name)
        return start > 0


def deltas_of(record: Record) -> list[Delta]:
    return unpacked(record["changes"])


def _end(totals: Sequence[Record]) -> int:
    return int(max((each["latest"] // TICK + 1 for each in totals), default=0) * TICK)


def _counts(total: Record) -> Counts:
    return Counter({(table, action, c): n for table, action, c, n in json.loads(total["counts"])})


def _fields(counts: Counts) -> Record:
    return {
        "count": sum(count for (_, _, column), count in counts.items() if column is None),
        "counts": json.dumps([[*label, count] for label, count in counts.items()]),
    }
