"""Walking a MongoDB collection, whole or by one range of an index."""

import bisect
import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from bson import Int64, ObjectId

from carpool.migrations._model.values import Row
from carpool.migrations.stores._mongodb.collection import MongoCollection
from carpool.migrations.stores._mongodb.index import Walk, all_of, compared
from carpool.migrations.stores._mongodb.keys import PAGE, Entry, Keys
from carpool.migrations.stores._mongodb.link import Pipeline
from carpool.migrations.stores._mongodb.values import projection
from carpool.migrations.stores._mongodb.writes import commands, may_echo, without_echoes
from carpool.migrations.stores._protocol import Chunk, Key, Position, Ref, Selection, Window, Write

_BY_ID = {"_id": 1}
# Types that a plain comparison can bound, keyed to the kind within which it then stays.
_KINDS = {int: int, Int64: int, str: str, ObjectId: ObjectId}


class MongoScan(ABC):
    """A `Ref` here is a document's `_id`, its bytes as read, and in a range its `Entry`."""

    ordered_by: tuple[str, ...] = ("_id",)
    bounded_by: tuple[str, ...] = ()
    sorting: tuple[str, ...] = ()

    def __init__(self, collection: MongoCollection, selection: Selection) -> None:
        self.table, self._link, self._codec = collection, collection.link, collection.link.codec
        self._where, self._set = selection.where, selection.set
        columns = selection.columns
        self._narrowed: Pipeline = [] if columns is None else [{"$project": projection(columns)}]

    @abstractmethod
    async def last(self) -> Position | None: ...

    @abstractmethod
    async def estimate(self) -> int: ...

    @abstractmethod
    async def window(self, after: Position | None, upto: Position, limit: int) -> Window: ...

    @abstractmethod
    async def key_after(self, after: Position | None, upto: Position) -> Key | None: ...

    @abstractmethod
    async def read(
        self, after: Position | None, upto: Position, limit: int, max_bytes: float
    ) -> Chunk: ...

    @abstractmethod
    async def update(self, after: Position | None, upto: Position) -> int: ...

    @abstractmethod
    async def holds(self, key: Key, upto: Position) -> bool: ...

    @abstractmethod
    def position(self, ref: Ref) -> Position: ...

    @abstractmethod
    def original(self, ref: Ref) -> Row: ...

    def key(self, ref: Ref) -> Key:
        return (ref[0],)

    def nbytes(self, refs: Sequence[Ref]) -> int:
        return sum(len(ref[1]) for ref in refs)

    async def check(self) -> None:
        """Have the server read the user's filter, columns and update, and run none of them."""
        pipeline = [{"$match": all_of(self._where)}, *self._narrowed]
        explained = [{"aggregate": self.table.name, "pipeline": pipeline, "cursor": {}}]
        explained[0]["hint"] = _BY_ID
        if self._set is not None:
            explained.append(self._updating({}))
        for command in explained:
            await self._link.ask({"explain": command, "verbosity": "queryPlanner"})

    def _updating(self, match: Row) -> Row:
        statement = {"q": all_of(match, self._where), "u": self._set, "multi": True, "hint": _BY_ID}
        return {"update": self.table.name, "updates": [statement]}

    async def _ids(self, match: Row, *stages: Row, **options: Any) -> list[Any]:
        pipeline = [{"$match": match}, *stages, {"$project": _BY_ID}]
        raws = await self._link.read(self.table.name, pipeline, hint=_BY_ID, **options)
        return [each["_id"] for each in self._codec.decode_all(raws)]

    async def write(self, refs: Sequence[Ref], writes: Sequence[Write]) -> None:
        writes = [
            without_echoes(self._codec, ref[1], write)
            if type(write) is dict and may_echo(ref[1], write)
            else write
            for ref, write in zip(refs, writes, strict=True)
        ]
        ids = [ref[0] for ref in refs]
        # Of a document that `columns` narrowed, there is no telling how large the rest is.
        sizes = [math.inf if self._narrowed else len(ref[1]) for ref in refs]
        for command in commands(self._codec, self.table.name, ids, sizes, writes):
            await self._link.write(command, only=ids if len(ids) == 1 else ())


class WholeScan(MongoScan):
    """By `_id`, whose index can seek to any position."""

    _only: Sequence[Any] = ()  # the `_id` in the last window, if it had just one

    def _between(self, after: Position | None, upto: Position) -> Row:
        (high,) = self._codec.values(upto)
        if after is None:
            return compared("_id", "$lte", high)
        (low,) = self._codec.values(after)
        if _KINDS.get(type(low), False) is _KINDS.get(type(high)):
            # This the index answers alone, where an expression has each document fetched.
            return {"_id": {"$gt": low, "$lte": high}}
        return all_of(compared("_id", "$gt", low), compared("_id", "$lte", high))

    async def _first(self, after: Position | None, upto: Position, limit: int) -> list[Any]:
        return await self._ids(self._between(after, upto), {"$sort": _BY_ID}, {"$limit": limit})

    async def last(self) -> Position | None:
        found = await self._ids({}, {"$sort": {"_id": -1}}, {"$limit": 1})
        return self._codec.position(found) if found else None

    async def estimate(self) -> int:
        return int((await self._link.ask({"count": self.table.name}))["n"])

    async def window(self, after: Position | None, upto: Position, limit: int) -> Window:
        pipeline = [
            {"$match": self._between(after, upto)},
            {"$sort": _BY_ID},
            {"$limit": limit},
            {"$group": {"_id": None, "count": {"$sum": 1}, "end": {"$last": "$_id"}}},
        ]
        raws = await self._link.read(self.table.name, pipeline, hint=_BY_ID)
        found = self._codec.decode(raws[0]) if raws else {"count": 0}
        self._only = [found["end"]] if found["count"] == 1 else ()
        end = self._codec.position([found["end"]]) if found["count"] == limit else upto
        return Window(found["count"], end, 0)

    async def key_after(self, after: Position | None, upto: Position) -> Key | None:
        return tuple(await self._first(after, upto, 1)) or None

    async def read(
        self, after: Position | None, upto: Position, limit: int, max_bytes: float
    ) -> Chunk:
        codec, end = self._codec, upto
        if self._where:
            if not (window := await self._first(after, upto, limit)):
                return Chunk([], (), (), (), 0, upto, True, 0)
            end = codec.position(window[-1:])
        match = all_of(self._between(after, end), self._where)
        pipeline = [{"$match": match}, {"$sort": _BY_ID}, {"$limit": limit}, *self._narrowed]
        raws = await self._link.read(self.table.name, pipeline, max_bytes, hint=_BY_ID)
        cut = sum(map(len, raws)) > max_bytes
        if cut and len(raws) > 1:
            raws.pop()
        rows = codec.decode_all(raws)
        ids = [row["_id"] for row in rows]
        if not _KINDS.keys() >= set(map(type, ids)):
            ids = [row["_id"] for row in codec.decode_all(raws)]  # which `fn` cannot edit
        offsets: Sequence[int] = range(1, len(ids) + 1)
        scanned = len(ids)
        if self._where:
            offset_of = dict(zip(map(codec.id_of, window), itertools.count(1)))
            offsets = [offset_of[codec.id_of(key)] for key in ids]
            scanned = offsets[-1] if cut else len(window)
        if ids and (cut or not self._where):
            end = codec.position(ids[-1:])
        exhausted = end == upto or (scanned < limit and not cut)
        refs = list(zip(ids, raws, strict=True))
        return Chunk(rows, refs, offsets, (), scanned, end, exhausted, sum(map(len, raws)))

    async def update(self, after: Position | None, upto: Position) -> int:
        return await self._link.write(self._updating(self._between(after, upto)), only=self._only)

    async def holds(self, key: Key, upto: Position) -> bool:
        return bool(await self._ids(all_of({"_id": {"$eq": key[0]}}, self._between(None, upto))))

    def position(self, ref: Ref) -> Position:
        return self._codec.position(ref[:1])

    def original(self, ref: Ref) -> Row:
        return {"_id": ref[0]}


class RangeScan(MongoScan):
    """By a named index, which gives the keys. The documents are then found by `_id`."""

    def __init__(
        self, collection: MongoCollection, selection: Selection, walks: Sequence[Walk], index: int
    ) -> None:
        super().__init__(collection, selection)
        self._walk, self._earlier = walks[index], walks[:index]
        self.ordered_by, self.bounded_by = self._walk.ordered_by, self._walk.bounded_by
        descending = (f"{field} DESC" for field, way in self._walk.sort.items() if way < 0)
        collation = (f"{k} {v}" for k, v in sorted(self._walk.collation.items()) if k != "version")
        # A position holds an `_id` only if the index has ties.
        self.sorting = *descending, *collation, "tied" if self._walk.has_ties else "unique"
        self._watched = list(dict.fromkeys(field for walk in walks for field in walk.ordered_by))
        self._keys = Keys(collection, self._walk, self._watched)
        # Keys that are listed beyond what a chunk holds are wasted.
        self._worth_listing = math.inf
        # The `_id`s of the last window, in pages, without those that an earlier range holds.
        self._windowed: list[list[Any]] = []

    async def _take(self, after: Position | None, upto: Position, limit: int) -> list[Entry]:
        values = self._codec.values
        return await self._keys.take(None if after is None else values(after), values(upto), limit)

    async def _are_new(self, entries: Sequence[Entry]) -> list[bool]:
        """For each, whether no earlier range holds it."""
        held: set[bytes] = set()
        for collation, walks in itertools.groupby(self._earlier, lambda walk: walk.collation):
            match = all_of(_listed(entries), {"$or": [walk.filter for walk in walks]})
            held.update(map(self._codec.id_of, await self._ids(match, collation=collation)))
        return [not held or self._codec.id_of(entry.id) not in held for entry in entries]

    async def last(self) -> Position | None:
        place = await self._keys.last()
        return None if place is None else self._codec.position(place)

    async def estimate(self) -> int:
        earlier = [walk.filter for walk in self._earlier]
        query = all_of(self._walk.filter, earlier and {"$nor": earlier})
        command = {"count": self.table.name, "query": query, **self._walk.options}
        return int((await self._link.ask(command))["n"])

    async def window(self, after: Position | None, upto: Position, limit: int) -> Window:
        scanned = repeats = 0
        self._windowed = []
        while scanned < limit:
            entries = await self._take(after, upto, wanted := min(limit - scanned, PAGE))
            scanned += len(entries)
            are_new = await self._are_new(entries)
            repeats += are_new.count(False)
            self._windowed.append([each.id for each in itertools.compress(entries, are_new)])
            if len(entries) < wanted:
                return Window(scanned, upto, repeats)
            after = self._codec.position(entries[-1].place)
        return Window(scanned, after, repeats)

    async def key_after(self, after: Position | None, upto: Position) -> Key | None:
        return tuple(entry.id for entry in await self._take(after, upto, 1)) or None

    async def read(
        self, after: Position | None, upto: Position, limit: int, max_bytes: float
    ) -> Chunk:
        codec, limit = self._codec, int(min(limit, self._worth_listing))
        if not (listed := await self._take(after, upto, limit)):
            return Chunk([], (), (), (), 0, upto, True, 0)
        totals = list(itertools.accumulate(entry.size for entry in listed))
        entries = listed[: max(bisect.bisect_right(totals, max_bytes), 1)]
        cut = len(entries) < len(listed)
        self._worth_listing = 2.0 * (len(entries) if cut else self._worth_listing)
        are_new = await self._are_new(entries)
        match = all_of(_listed(list(itertools.compress(entries, are_new))), self._where)
        raws = await self._link.read(
            self.table.name, [{"$match": match}, *self._narrowed], hint=_BY_ID
        )
        rows = codec.decode_all(raws)
        offset_of = {codec.id_of(entry.id): offset for offset, entry in enumerate(entries, 1)}
        found = sorted((offset_of[codec.id_of(row["_id"])], at) for at, row in enumerate(rows))
        return Chunk(
            [rows[at] for _, at in found],
            [(entries[offset - 1].id, raws[at], entries[offset - 1]) for offset, at in found],
            [offset for offset, _ in found],
            [offset for offset, is_new in enumerate(are_new, 1) if not is_new],
            len(entries),
            codec.position(entries[-1].place),
            len(listed) < limit and not cut,
            sum(map(len, raws)),
        )

    async def update(self, after: Position | None, upto: Position) -> int:
        only = self._windowed[0] if sum(map(len, self._windowed)) == 1 else ()
        commands = (self._updating({"_id": {"$in": ids}}) for ids in self._windowed if ids)
        return sum([await self._link.write(command, only=only) for command in commands])

    async def holds(self, key: Key, upto: Position) -> bool:
        return await self._keys.holds(key[0], self._codec.values(upto))

    def position(self, ref: Ref) -> Position:
        return self._codec.position(ref[2].place)

    def original(self, ref: Ref) -> Row:
        return dict(zip(self._watched, ref[2].watched, strict=True))


def _listed(entries: Sequence[Entry]) -> Row:
    return {"_id": {"$in": [entry.id for entry in entries]}}
