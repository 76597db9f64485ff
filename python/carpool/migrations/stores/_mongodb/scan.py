"""What every walk of a MongoDB collection does, and the walk of a whole one."""

import dataclasses
import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from typing import Any, Self

from bson import Int64, ObjectId

from carpool.migrations._model.plan import Sorting
from carpool.migrations._model.values import Row
from carpool.migrations.stores._mongodb import commands, partial
from carpool.migrations.stores._mongodb.connection import Pipeline, locking
from carpool.migrations.stores._mongodb.index import all_of, compared
from carpool.migrations.stores._mongodb.table import MongoTable
from carpool.migrations.stores._mongodb.values import projection
from carpool.migrations.stores._mongodb.writes import may_echo, without_echoes
from carpool.migrations.stores._protocol import (
    Fetched,
    IndirectWrite,
    Key,
    Page,
    Position,
    Ref,
    Selection,
    Table,
    Verb,
    Window,
    Write,
    Written,
)

_BY_ID = {"_id": 1}
# Types that a plain comparison can bound, keyed to the kind within which it then stays.
_KINDS = {int: int, Int64: int, str: str, ObjectId: ObjectId}


class MongoScan(ABC):
    """A `Ref` here is a document's `_id`, its bytes as read, and in a range its `Entry`."""

    ordered_by: tuple[str, ...] = ("_id",)
    bounded_by: tuple[str, ...] = ()
    assigned: Collection[str] = ()
    sortings: tuple[Sorting | str, ...] = ()
    selects_by_row, has_versions = True, False
    _in_ranges = True

    def __init__(self, table: MongoTable, selection: Selection) -> None:
        self.table, self._collection, self._codec = table, table.collection, table.collection.codec
        self._selection, self._where = selection, selection.where
        self._shown = None if selection.columns is None else projection(selection.columns)
        rest = {partial.REST: partial.FINGERPRINTS} if selection.watches_hidden else {}
        self._narrowed: Pipeline = [{"$project": {**self._shown, **rest}}] if self._shown else []
        table.partly_read = self._partly_read = partial.partly_read(self._shown or ())
        self._only: Sequence[Any] = ()  # the `_id` in the last window, if it had just one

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
    ) -> Page: ...

    @abstractmethod
    def _in_window(self, after: Position | None, upto: Position) -> list[Row]:
        """Filters that together cover the last window, without what an earlier range holds."""

    @abstractmethod
    def _selecting(self, selection: Selection) -> Self: ...

    @abstractmethod
    async def _refs(self, ids: list[Any], raws: list[bytes]) -> list[Ref]: ...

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

    def row_id(self, ref: Ref) -> str:
        return str(self._codec.position(ref[:1]))

    def subqueries_read(self, table: Table) -> None:
        return None

    async def statement_writes(self, statement: Row) -> list[IndirectWrite]:
        return list(commands.writes_to(self.table.name, statement))

    async def set_off_by(
        self, table: Table, verb: Verb, columns: frozenset[str]
    ) -> list[IndirectWrite]:
        return []

    def misses(self) -> Self:
        return self._with(all_of(self._where, {"$nor": [self._selection.verify]}), self._in_ranges)

    def anywhere(self) -> Self:
        return self._with(None, False)

    def _with(self, where: Row | None, in_ranges: bool) -> Self:
        scan = self._selecting(dataclasses.replace(self._selection, where=where))
        scan._in_ranges = in_ranges  # noqa: SLF001
        return scan

    def differs(self, old: Ref, new: Ref, patched: Collection[str]) -> bool:
        if old[1] == new[1] or self._shown is None:
            return bool(old[1] != new[1])
        before, after = (
            each | {partial.REST: partial.watched(each, patched)}
            for each in self._codec.decode_all([old[1], new[1]])
        )
        return not self._codec.same(before, after)

    async def check(self) -> None:
        """Have the server read the user's filter, columns and update, and run none of them."""
        narrowed = [{"$project": self._shown}] if self._shown else []
        pipeline = [{"$match": all_of(self._where)}, *narrowed]
        explained = [{"aggregate": self.table.name, "pipeline": pipeline, "cursor": {}}]
        explained[0]["hint"] = _BY_ID
        if self._selection.set is not None:
            explained.append(self._updating({}))
        for command in explained:
            await self._collection.connection.ask({"explain": command, "verbosity": "queryPlanner"})

    async def _count(self, **options: Any) -> int:
        command = {"count": self.table.name, **options}
        return int((await self._collection.connection.ask(command))["n"])

    async def _ids(self, match: Row, *stages: Row, **options: Any) -> list[Any]:
        pipeline = [{"$match": match}, *stages, {"$project": _BY_ID}]
        raws = await self._collection.read(pipeline, hint=_BY_ID, **options)
        return [each["_id"] for each in self._codec.decode_all(raws)]

    def _rows(self, raws: Sequence[bytes]) -> list[Row]:
        rows = self._codec.decode_all(raws)
        for row in rows if self._narrowed else ():
            row.pop(partial.REST, None)
        return rows

    async def _within_ranges(self, ids: list[Any]) -> list[Any]:
        return ids

    async def stamp(self) -> None:
        return None

    async def lock(self, refs: Sequence[Ref]) -> None:
        ids = [ref[0] for ref in refs]
        command = locking(self.table.name, {"_id": {"$in": ids}})
        if self._collection.has_validator:
            command["bypassDocumentValidation"] = True
        await self._collection.write(command, ids if len(ids) == 1 else ())

    async def fetch(self, row_ids: Sequence[str]) -> Fetched:
        codec = self._codec
        ids = [codec.values(row_id)[0] for row_id in row_ids]
        wanted = await self._within_ranges(ids) if self._in_ranges else ids
        pipeline = [{"$match": all_of({"_id": {"$in": wanted}}, self._where)}, *self._narrowed]
        raws = await self._collection.read(pipeline, hint=_BY_ID)
        rows = self._rows(raws)
        index = {codec.id_of(row["_id"]): at for at, row in enumerate(rows)}
        found = {at: index[key] for at, key in enumerate(map(codec.id_of, ids)) if key in index}
        refs = await self._refs([ids[at] for at in found], [raws[at] for at in found.values()])
        return Fetched([*found], [rows[at] for at in found.values()], refs, self.nbytes(refs))

    async def write(
        self, refs: Sequence[Ref], writes: Sequence[Write], *, if_unchanged: bool = False
    ) -> Written:
        if self._partly_read:
            writes = [
                partial.by_paths(self._codec, self._codec.decode(ref[1]), write, self._partly_read)
                if type(write) is dict
                else write
                for ref, write in zip(refs, writes, strict=True)
            ]
        writes = [
            without_echoes(self._codec, ref[1], write)
            if type(write) is dict and may_echo(ref[1], write)
            else write
            for ref, write in zip(refs, writes, strict=True)
        ]
        # Of a document that `columns` narrowed, there is no telling how large the rest is.
        sizes = [math.inf if self._narrowed else len(ref[1]) for ref in refs]
        await self.table.apply([ref[0] for ref in refs], sizes, writes)
        return Written(len(refs), False)

    def _updating(self, match: Row) -> Row:
        update = {"q": all_of(match, self._where), "u": self._selection.set, "multi": True}
        return {"update": self.table.name, "updates": [update | {"hint": _BY_ID}]}

    def _deleting(self, match: Row) -> Row:
        delete = {"q": all_of(match, self._where), "limit": 0, "hint": _BY_ID}
        return {"delete": self.table.name, "deletes": [delete]}

    async def update(self, after: Position | None, upto: Position) -> int:
        commands = map(self._updating, self._in_window(after, upto))
        return sum([await self._collection.write(command, self._only) for command in commands])

    async def delete(self, after: Position | None, upto: Position) -> int:
        commands = map(self._deleting, self._in_window(after, upto))
        return sum([await self._collection.write(command, self._only) for command in commands])

    async def update_rows(self, refs: Sequence[Ref]) -> int:
        ids = [ref[0] for ref in refs]
        command = self._updating({"_id": {"$in": ids}})
        return await self._collection.write(command, ids if len(ids) == 1 else ())


class WholeScan(MongoScan):
    """By `_id`, whose index can seek to any position."""

    def _selecting(self, selection: Selection) -> Self:
        return type(self)(self.table, selection)

    async def _refs(self, ids: list[Any], raws: list[bytes]) -> list[Ref]:
        return list(zip(ids, raws, strict=True))

    def _in_window(self, after: Position | None, upto: Position) -> list[Row]:
        return [self._between(after, upto)]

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
        return await self._count()

    async def window(self, after: Position | None, upto: Position, limit: int) -> Window:
        pipeline = [
            {"$match": self._between(after, upto)},
            {"$sort": _BY_ID},
            {"$limit": limit},
            {"$group": {"_id": None, "count": {"$sum": 1}, "end": {"$last": "$_id"}}},
        ]
        raws = await self._collection.read(pipeline, hint=_BY_ID)
        found = self._codec.decode(raws[0]) if raws else {"count": 0}
        self._only = [found["end"]] if found["count"] == 1 else ()
        end = self._codec.position([found["end"]]) if found["count"] == limit else upto
        return Window(found["count"], end, 0)

    async def key_after(self, after: Position | None, upto: Position) -> Key | None:
        return tuple(await self._first(after, upto, 1)) or None

    async def read(
        self, after: Position | None, upto: Position, limit: int, max_bytes: float
    ) -> Page:
        codec, end = self._codec, upto
        if self._where:
            if not (window := await self._first(after, upto, limit)):
                return Page([], (), (), (), 0, upto, True, 0)
            end = codec.position(window[-1:])
        match = all_of(self._between(after, end), self._where)
        pipeline = [{"$match": match}, {"$sort": _BY_ID}, {"$limit": limit}, *self._narrowed]
        raws = await self._collection.read(pipeline, max_bytes, hint=_BY_ID)
        cut = sum(map(len, raws)) > max_bytes
        if cut and len(raws) > 1:
            raws.pop()
        rows = self._rows(raws)
        ids = [row["_id"] for row in rows]
        if not _KINDS.keys() >= set(map(type, ids)):
            ids = [row["_id"] for row in codec.decode_all(raws)]  # which `fn` cannot edit
        offsets: Sequence[int] = range(1, len(ids) + 1)
        scanned = len(ids)
        if self._where:
            offset_of = dict(zip(map(codec.id_of, window), itertools.count(1)))
            try:
                offsets = [offset_of[codec.id_of(key)] for key in ids]
            except KeyError:
                # Outside a transaction, a document can arrive between the two queries.
                return await self.read(after, upto, limit, max_bytes)
            scanned = offsets[-1] if cut else len(window)
        if ids and (cut or not self._where):
            end = codec.position(ids[-1:])
        exhausted = end == upto or (scanned < limit and not cut)
        refs = list(zip(ids, raws, strict=True))
        return Page(rows, refs, offsets, (), scanned, end, exhausted, sum(map(len, raws)))

    async def holds(self, key: Key, upto: Position) -> bool:
        return bool(await self._ids(all_of({"_id": {"$eq": key[0]}}, self._between(None, upto))))

    def position(self, ref: Ref) -> Position:
        return self._codec.position(ref[:1])

    def original(self, ref: Ref) -> Row:
        return {"_id": ref[0]}
