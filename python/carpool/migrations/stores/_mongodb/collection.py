"""A MongoDB collection, as `ctx` reads and writes it."""

import itertools
import math
from collections.abc import Collection, Hashable, Iterable, Sequence
from datetime import datetime
from typing import Any
from uuid import UUID

from bson import Binary, Int64, ObjectId

from carpool.migrations._model.errors import RefusedError, shown
from carpool.migrations._model.values import UNSET, Row
from carpool.migrations.stores._mongodb.link import Link, Pipeline
from carpool.migrations.stores._mongodb.values import at_path, is_within
from carpool.migrations.stores._mongodb.writes import update_of, without_echoes
from carpool.migrations.stores._protocol import Found, Key, Room

SIMPLE_COLLATION = {"locale": "simple"}

# Without a collation, the server finds two of these equal just when Python does,
_EQUAL_AS_IN_PYTHON = frozenset({int, Int64, float, str, ObjectId, type(None)})
# and two of these just when their encodings are.
_EQUAL_AS_ENCODED = frozenset({bool, bytes, Binary, UUID, datetime})


class MongoCollection:
    key: tuple[str, ...] = ("_id",)
    computed: Collection[str] = ()

    def __init__(self, link: Link, listed: Row) -> None:
        self.link, self.name = link, listed["name"]
        options = listed["options"]
        self.kind = "capped collection" if options.get("capped") else listed["type"]
        self.collation: Row = options.get("collation", SIMPLE_COLLATION)
        self.entangled = self.kind == "view"

    def touched(self, names: Iterable[str], columns: Collection[str]) -> set[str]:
        return {
            column
            for name in names
            if isinstance(name, str)
            for column in columns
            if is_within(name, column) or is_within(column, name)
        }

    def alters(self, before: Row, patch: Row, column: str) -> bool:
        old = before[column] if column in before else at_path(before, column)
        for name, value in patch.items():
            if self.touched([name], [column]):
                # One of the two paths leads into the other's value.
                was = at_path(old, name[len(column) + 1 :])
                new = at_path(None if value is UNSET else value, column[len(name) + 1 :])
                if not self.link.codec.same(was, new) or (column == "_id" and value is UNSET):
                    return True
        return False

    async def aggregate(self, pipeline: Pipeline, room: Room) -> tuple[list[Row], int]:
        """The documents and their size. Reading stops once they exceed `room`."""
        if room.rows < math.inf:
            pipeline = [*pipeline, {"$limit": max(int(room.rows), 0) + 1}]
        raws = await self.link.read(self.name, pipeline, room.nbytes)
        return self.link.codec.decode_all(raws), sum(map(len, raws))

    async def matching(self, match: Any, room: Room) -> tuple[list[Row], int]:
        return await self.aggregate([{"$match": match}, {"$sort": {"_id": 1}}], room)

    async def find(self, columns: Sequence[str], wanted: Sequence[Key], room: Room) -> Found:
        for name in columns:
            if name.startswith("$"):
                raise RefusedError(f"{shown(name)} is not a field. For a filter, use ctx.query.")
        if len(wanted) > 1 and (found := await self._find_together(columns, wanted, room)):
            return found
        groups: list[list[Row]] = [[] for _ in wanted]
        total = 0
        for group, values in zip(groups, wanted, strict=True):
            rows, nbytes = await self.matching(_equal(columns, values), room)
            group += rows
            total += nbytes
            if min(room := Room(room.rows - len(rows), room.nbytes - nbytes)) < 0:
                break
        return Found(groups, total)

    async def _find_together(
        self, columns: Sequence[str], wanted: Sequence[Key], room: Room
    ) -> Found | None:
        """One query for all. None if only the server can tell which document matched what."""
        if self.collation != SIMPLE_COLLATION:
            return None
        try:
            tokens = [tuple(map(self._token, values)) for values in wanted]
            match: Row = {columns[0]: {"$in": [values[0] for values in wanted]}} if columns else {}
            if len(columns) > 1:
                match = {"$or": [_equal(columns, values) for values in wanted]}
            rows, nbytes = await self.matching(match, room)
            groups: dict[Hashable, list[Row]] = {token: [] for token in tokens}
            for row in rows:
                for token in itertools.product(*(self._tokens(row, name) for name in columns)):
                    if token in groups:
                        groups[token].append(row)
        except _Incomparable:
            return None
        return Found([groups[token] for token in tokens], nbytes)

    def _token(self, value: Any) -> Hashable:
        """Equal for two values just when the server finds them equal."""
        if type(value) in _EQUAL_AS_IN_PYTHON and value == value:
            return value  # type: ignore[no-any-return]
        if type(value) in _EQUAL_AS_ENCODED:
            return self.link.codec.id_of(value)
        raise _Incomparable

    def _tokens(self, row: Row, path: str) -> Iterable[Hashable]:
        """The values by which a document is found. An array is found by any of its items."""
        value = at_path(row, path) if "." in path else row.get(path)
        if type(value) is not list:
            return (self._token(value),)
        if "." in path:
            raise _Incomparable
        return set(map(self._token, value))

    async def insert(self, row: Row) -> Key:
        document = {name: value for name, value in row.items() if value is not UNSET}
        key = document.setdefault("_id", ObjectId())
        await self.link.write({"insert": self.name, "documents": [document]})
        return (key,)

    async def patch(self, key: Key, patch: Row) -> int:
        match = _equal(self.key, key)
        # With its `_id`, a patch is likely to be the whole document as it was read.
        if "_id" in patch or not update_of(patch):
            found = await self.link.read(self.name, [{"$match": match}])
            if not found or not update_of(
                patch := without_echoes(self.link.codec, found[0], patch)
            ):
                return len(found)
        command = {"update": self.name, "updates": [{"q": match, "u": update_of(patch)}]}
        return await self.link.write(command, only=key)

    async def delete(self, key: Key) -> int:
        command = {"delete": self.name, "deletes": [{"q": _equal(self.key, key), "limit": 1}]}
        return await self.link.write(command, only=key)


class _Incomparable(Exception):
    pass


def _equal(columns: Sequence[str], values: Key) -> Row:
    """With `$eq`, a value is never taken for an operator or a pattern."""
    return {name: {"$eq": value} for name, value in zip(columns, values, strict=True)}
