"""Walking one range of a MongoDB index."""

import bisect
import itertools
import math
from collections.abc import Sequence
from typing import Any, Self

from carpool.migrations._model.plan import Sorting
from carpool.migrations._model.values import Row
from carpool.migrations.stores._mongodb.index import Walk, all_of
from carpool.migrations.stores._mongodb.keys import PAGE, Entry, Keys
from carpool.migrations.stores._mongodb.scan import MongoScan
from carpool.migrations.stores._mongodb.table import MongoTable
from carpool.migrations.stores._protocol import Key, Page, Position, Ref, Selection, Window

# A range of more documents than this is estimated from a sample of the collection.
_MOST_COUNTED = 50_000
_SAMPLE = 2000


class RangeScan(MongoScan):
    """By a named index, which gives the keys. The documents are then found by `_id`."""

    def __init__(
        self, table: MongoTable, selection: Selection, walks: Sequence[Walk], index: int
    ) -> None:
        super().__init__(table, selection)
        self._walks, self._index = walks, index
        self._walk, self._earlier = walks[index], walks[:index]
        self.ordered_by, self.bounded_by = self._walk.ordered_by, self._walk.bounded_by
        descending = [field for field, way in self._walk.sort.items() if way < 0]
        collation = [f"{k} {v}" for k, v in sorted(self._walk.collation.items()) if k != "version"]
        # A position holds an `_id` only if the index has ties.
        ties = "tied" if self._walk.has_ties else "unique"
        self.sortings = *(Sorting(field, descending=True) for field in descending), *collation, ties
        self._watched = list(dict.fromkeys(field for walk in walks for field in walk.ordered_by))
        self._keys = Keys(table.collection, self._walk, self._watched)
        # Keys that are listed beyond what a chunk holds are wasted.
        self._worth_listing = math.inf
        # The `_id`s of the last window, in pages, without those that an earlier range holds.
        self._windowed: list[list[Any]] = []

    def _selecting(self, selection: Selection) -> Self:
        return type(self)(self.table, selection, self._walks, self._index)

    async def _refs(self, ids: list[Any], raws: list[bytes]) -> list[Ref]:
        entries = {self._codec.id_of(entry.id): entry for entry in await self._keys.of(ids)}
        return [
            (key, raw, entries.get(self._codec.id_of(key)))
            for key, raw in zip(ids, raws, strict=True)
        ]

    async def _take(self, after: Position | None, upto: Position, limit: int) -> list[Entry]:
        values = self._codec.values
        return await self._keys.take(None if after is None else values(after), values(upto), limit)

    async def _are_new(self, entries: Sequence[Entry]) -> list[bool]:
        """For each, whether no earlier range holds it."""
        found = await self._held_by(self._earlier, [entry.id for entry in entries])
        held = set(map(self._codec.id_of, found))
        return [not held or self._codec.id_of(entry.id) not in held for entry in entries]

    async def _within_ranges(self, ids: list[Any]) -> list[Any]:
        return await self._held_by(self._walks, ids)

    async def _held_by(self, walks: Sequence[Walk], ids: list[Any]) -> list[Any]:
        held = []
        for collation, alike in itertools.groupby(walks, lambda walk: walk.collation):
            match = all_of({"_id": {"$in": ids}}, {"$or": [walk.filter for walk in alike]})
            held += await self._ids(match, collation=collation)
        return held

    async def last(self) -> Position | None:
        place = await self._keys.last()
        return None if place is None else self._codec.position(place)

    async def estimate(self) -> int:
        walk, earlier = self._walk, [walk.filter for walk in self._earlier]
        query = all_of(walk.filter, earlier and {"$nor": earlier})
        found = await self._count(query=walk.filter, limit=_MOST_COUNTED, **walk.options)
        if found < _MOST_COUNTED:
            return await self._count(query=query, **walk.options) if earlier else found
        pipeline = [{"$sample": {"size": _SAMPLE}}, {"$match": query}, {"$project": {"_id": 1}}]
        hits = len(await self._collection.read(pipeline, collation=walk.collation))
        total = await self._count()
        return max(total * hits // min(total or 1, _SAMPLE), 0 if earlier else found)

    async def window(self, after: Position | None, upto: Position, limit: int) -> Window:
        scanned = repeats = 0
        self._windowed, self._only = [], ()
        while scanned < limit:
            entries = await self._take(after, upto, wanted := min(limit - scanned, PAGE))
            scanned += len(entries)
            are_new = await self._are_new(entries)
            repeats += are_new.count(False)
            self._windowed.append([each.id for each in itertools.compress(entries, are_new)])
            self._only = self._windowed[0] if scanned - repeats == 1 else ()
            if len(entries) < wanted:
                return Window(scanned, upto, repeats)
            after = self._codec.position(entries[-1].place)
        return Window(scanned, after, repeats)

    async def key_after(self, after: Position | None, upto: Position) -> Key | None:
        return tuple(entry.id for entry in await self._take(after, upto, 1)) or None

    async def read(
        self, after: Position | None, upto: Position, limit: int, max_bytes: float
    ) -> Page:
        codec, limit = self._codec, int(min(limit, self._worth_listing))
        if not (listed := await self._take(after, upto, limit)):
            return Page([], (), (), (), 0, upto, True, 0)
        totals = list(itertools.accumulate(entry.size for entry in listed))
        entries = listed[: max(bisect.bisect_right(totals, max_bytes), 1)]
        cut = len(entries) < len(listed)
        self._worth_listing = 2.0 * (len(entries) if cut else self._worth_listing)
        are_new = await self._are_new(entries)
        match = all_of(_listed(list(itertools.compress(entries, are_new))), self._where)
        raws = await self._collection.read([{"$match": match}, *self._narrowed], hint={"_id": 1})
        rows = self._rows(raws)
        offset_of = {codec.id_of(entry.id): offset for offset, entry in enumerate(entries, 1)}
        found = sorted((offset_of[codec.id_of(row["_id"])], at) for at, row in enumerate(rows))
        return Page(
            [rows[at] for _, at in found],
            [(entries[offset - 1].id, raws[at], entries[offset - 1]) for offset, at in found],
            [offset for offset, _ in found],
            [offset for offset, is_new in enumerate(are_new, 1) if not is_new],
            len(entries),
            codec.position(entries[-1].place),
            len(listed) < limit and not cut,
            sum(map(len, raws)),
        )

    def _in_window(self, after: Position | None, upto: Position) -> list[Row]:
        return [{"_id": {"$in": ids}} for ids in self._windowed if ids]

    async def holds(self, key: Key, upto: Position) -> bool:
        return await self._keys.holds(key[0], self._codec.values(upto))

    def position(self, ref: Ref) -> Position:
        return self._codec.position(ref[2].place)

    def original(self, ref: Ref) -> Row:
        return dict(zip(self._watched, ref[2].watched, strict=True))


def _listed(entries: Sequence[Entry]) -> Row:
    return {"_id": {"$in": [entry.id for entry in entries]}}
