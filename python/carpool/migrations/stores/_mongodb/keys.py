"""Listing the keys of a range in order.

A MongoDB index does not order equal keys by anything that a query can seek to, or that replicas
agree on. So each run of equal keys is sorted by `_id`: a short one whenever it is read, and a long
one only once, into a cursor that outlives the transactions.
"""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from bson import MaxKey
from pymongo.asynchronous.command_cursor import AsyncCommandCursor
from pymongo.asynchronous.database import AsyncDatabase

from carpool.migrations._model.errors import shown
from carpool.migrations._model.values import Row
from carpool.migrations.stores._mongodb.collection import Collection
from carpool.migrations.stores._mongodb.connection import Pipeline
from carpool.migrations.stores._mongodb.index import (
    Walk,
    all_of,
    compared,
    indexed_value,
    unwalkable,
)

PAGE = 4096
# A run is short if it has no more than this many documents beyond those that are wanted.
_SHORT_RUN = 256
# How far back a batch that failed can go in a long run, without having it sorted again.
_REMEMBERED = 50_000


class Entry(NamedTuple):
    id: Any
    place: list[Any]  # a value for each field of the walk's order
    watched: list[Any]
    size: int
    is_past: bool


class _LongRun:
    """The `_id`s of a run, each as an encoded document, following the one given as `first`."""

    def __init__(
        self, database: AsyncDatabase[Any], cursor: AsyncCommandCursor[Any], run: str, first: bytes
    ) -> None:
        self.database, self.cursor, self.run = database, cursor, run
        self._ids, self.places = [first], {first: 0}

    async def following(self, last: bytes, count: int) -> list[bytes]:
        if self.places[last] > 2 * _REMEMBERED:
            del self._ids[: self.places[last] - _REMEMBERED]
            self.places = dict(zip(self._ids, itertools.count()))
        start = self.places[last] + 1
        if (lacking := start + count - len(self._ids)) > 0:
            more = [bytes(each.raw) for each in await self.cursor.to_list(lacking)]
            self.places.update(zip(more, itertools.count(len(self._ids))))
            self._ids += more
        return self._ids[start : start + count]


class Keys:
    def __init__(self, collection: Collection, walk: Walk, watched: Sequence[str]) -> None:
        self._collection, self._connection, self._walk = collection, collection.connection, walk
        self._watched = watched
        self._order_at = [watched.index(field) for field in walk.order]
        self._long_run: _LongRun | None = None

    async def _read(self, pipeline: Pipeline, **options: Any) -> list[Row]:
        options = self._walk.options | options
        return self._collection.codec.decode_all(await self._collection.read(pipeline, **options))

    def _describe(self, upto: Sequence[Any] | None) -> Row:
        """The stage that makes a document into what `_entry` takes."""
        walk = self._walk
        types = [{"$type": f"${field}"} for field in walk.free]
        fields = {
            "watched": [f"${field}" for field in self._watched],
            "size": {"$bsonSize": "$$ROOT"},
            "is_past": {"$literal": False} if upto is None else walk.is_past(upto),
            "types": {"$setIntersection": [types, ["array", "undefined"]]},
        }
        return {"$project": fields}

    def _entry(self, described: Row) -> Entry:
        key, watched = described["_id"], described["watched"]
        if described["types"]:
            why = f"_id {shown(key)} has a value of type {described['types'][0]} in it"
            raise unwalkable(self._collection, self._walk.name, why)
        place = [watched[at] for at in self._order_at]
        return Entry(key, place, watched, described["size"], described["is_past"])

    async def last(self) -> list[Any] | None:
        """A place at or after the range's last document, and before any with later keys."""
        walk = self._walk
        backwards = {field: -way for field, way in walk.sort.items()}
        first: Pipeline = [{"$match": walk.filter}, {"$sort": backwards}, {"$limit": 1}]
        if not (found := await self._read([*first, self._describe(None)])):
            return None
        place = self._entry(found[0]).place
        if walk.has_ties:
            # The run's own greatest `_id` would take reading all of it.
            pipeline = [{"$sort": {"_id": -1}}, {"$limit": 1}, {"$project": {"_id": 1}}]
            for raw in await self._collection.read(pipeline):
                place[-1] = self._collection.codec.decode(raw)["_id"]
        return place

    async def holds(self, key: Any, upto: Sequence[Any]) -> bool:
        match = all_of({"_id": {"$eq": key}}, self._walk.filter)
        pipeline = [{"$match": match}, {"$project": {"is_past": self._walk.is_past(upto)}}]
        return any(not each["is_past"] for each in await self._read(pipeline, hint={"_id": 1}))

    async def of(self, ids: list[Any]) -> list[Entry]:
        """The entries of these documents, in the range or not, in any order."""
        pipeline = [{"$match": {"_id": {"$in": ids}}}, self._describe(None)]
        return list(map(self._entry, await self._read(pipeline, hint={"_id": 1})))

    async def take(self, after: list[Any] | None, upto: list[Any], limit: int) -> list[Entry]:
        """The next `limit` entries. There are fewer only at `upto`."""
        entries: list[Entry] = []
        describe = self._describe(upto)
        while (left := limit - len(entries)) and (
            page := await self._page(after, describe, min(left, PAGE))
        ):
            entries += itertools.takewhile(lambda entry: not entry.is_past, page)
            if page[-1].is_past:
                break
            after = page[-1].place
        return entries

    async def _page(self, after: list[Any] | None, describe: Row, limit: int) -> list[Entry]:
        """Some of the next entries: at most `limit`, and none only at the end of the range."""
        walk = self._walk
        if walk.has_ties and (after is not None or not walk.free):
            run, last = ([], []) if after is None else (after[:-1], after[-1:])
            if (page := await self._in_run(run, last, describe, limit)) or not walk.free:
                return page
        for match in walk.beyond(after):
            first: Pipeline = [{"$match": match}, {"$sort": walk.sort}]
            if walk.has_ties:
                page = await self._whole_runs(first, describe, limit)
            else:
                page = list(
                    map(self._entry, await self._read([*first, {"$limit": limit}, describe]))
                )
            if page:
                return page
        return []

    async def _whole_runs(self, first: Pipeline, describe: Row, limit: int) -> list[Entry]:
        walk = self._walk
        run = {f"f{at}": indexed_value(field) for at, field in enumerate(walk.free)}
        described = await self._read(
            [
                *first,
                {"$limit": limit + 1},
                {"$project": describe["$project"] | {"run": run}},
                {"$sort": {"_id": 1}},
                {"$group": {"_id": "$run", "each": {"$push": "$$ROOT"}}},
                {"$sort": {f"_id.f{at}": walk.sort[field] for at, field in enumerate(walk.free)}},
            ]
        )
        runs = [list(map(self._entry, group["each"])) for group in described]
        if sum(map(len, runs)) > limit:
            # The last run may go on.
            values = runs.pop()[0].place[:-1]
            if not runs:
                page = await self._in_run(values, [], describe, limit)
                return page or await self._page([*values, MaxKey()], describe, limit)
        return list(itertools.chain.from_iterable(runs))

    async def _in_run(
        self, values: list[Any], last: list[Any], describe: Row, limit: int
    ) -> list[Entry]:
        """The entries with these free values, after the `_id` in `last` if it has one."""
        codec, among = self._collection.codec, self._walk.among(values)
        rest = all_of(among, *(compared("_id", "$gt", key) for key in last))
        run, start = codec.position(values), b"".join(map(codec.id_of, last))
        in_order: Pipeline = [describe, {"$sort": {"_id": 1}}, {"$limit": limit}]
        known = self._long_run
        if not (
            known
            and known.run == run
            and start in known.places
            and known.database is await self._connection.database()
        ):
            counting = [{"$match": among}, {"$skip": limit + _SHORT_RUN}, {"$limit": 1}]
            if not await self._read([*counting, {"$count": "more"}]):
                return list(map(self._entry, await self._read([{"$match": rest}, *in_order])))
            await self._connection.sort_outside(self._sort(rest, run, start))
        while ids := await self._following(start, limit):
            # The list is older than this transaction, so the documents are looked at again.
            listed = {"_id": {"$in": [each["_id"] for each in codec.decode_all(ids)]}}
            found = await self._read(
                [{"$match": all_of(listed, among)}, *in_order], hint={"_id": 1}
            )
            if found:
                # Equal values may be spelled differently, as 1 and 1.0 are. A run keeps to one.
                return [self._entry(each)._replace(place=[*values, each["_id"]]) for each in found]
            start = ids[-1]
        return []

    async def _sort(self, match: Row, run: str, first: bytes) -> None:
        database, old, self._long_run = await self._connection.database(), self._long_run, None
        if old and old.database is database:
            await old.cursor.close()
        pipeline = [{"$match": match}, {"$project": {"_id": 1}}, {"$sort": {"_id": 1}}]
        options: Row = {"allowDiskUse": True, "batchSize": PAGE, **self._walk.options}
        cursor = await database[self._collection.name].aggregate(pipeline, **options)
        self._long_run = _LongRun(database, cursor, run, first)

    async def _following(self, last: bytes, count: int) -> list[bytes]:
        # A cursor that has failed looks like one that has ended, so it must not be kept.
        run, self._long_run = self._long_run, None
        assert run is not None
        ids = await run.following(last, count)
        self._long_run = run
        return ids
