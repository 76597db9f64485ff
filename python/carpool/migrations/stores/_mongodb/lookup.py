"""Finding the documents that have given values, for many values in one query."""

import itertools
import math
from collections.abc import Hashable, Iterable, Sequence
from datetime import datetime
from typing import Any, NamedTuple
from uuid import UUID

from bson import Binary, Int64, ObjectId

from carpool.migrations._model.errors import RefusedError, shown
from carpool.migrations._model.values import Row
from carpool.migrations.stores._mongodb.collection import SIMPLE_COLLATION, Collection
from carpool.migrations.stores._mongodb.values import Codec, at_path, projection
from carpool.migrations.stores._protocol import Key, ReadBudget

# Without a collation, the server finds two of these equal just when Python does,
_EQUAL_AS_IN_PYTHON = frozenset({int, Int64, float, str, ObjectId, type(None)})
# and two of these just when their encodings are.
_EQUAL_AS_ENCODED = frozenset({bool, bytes, Binary, UUID, datetime})
_UNLIMITED = ReadBudget(math.inf, math.inf)


class Document(NamedTuple):
    row: Row
    raw: bytes


class _Incomparable(Exception):
    """Only the server can tell which document matched which values."""


def equal(columns: Sequence[str], values: Key) -> Row:
    """With `$eq`, a value is never taken for an operator or a pattern."""
    return {name: {"$eq": value} for name, value in zip(columns, values, strict=True)}


class Lookup:
    """By `columns`. Unless `whole`, a document has only those and its `_id`."""

    def __init__(self, collection: Collection, columns: Sequence[str], *, whole: bool) -> None:
        for name in columns:
            if name.startswith("$"):
                raise RefusedError(f"{shown(name)} is not a field. For a filter, use ctx.query.")
        self._collection, self._columns = collection, columns
        self._stages = [] if whole else [{"$project": projection(columns)}]

    async def find(
        self, wanted: Sequence[Key], budget: ReadBudget = _UNLIMITED
    ) -> tuple[list[list[Document]], int]:
        """A group for each of `wanted`, and the bytes read. Reading stops once past `budget`."""
        if len(wanted) > 1 and self._collection.collation == SIMPLE_COLLATION:
            try:
                return await self._together(wanted, budget)
            except _Incomparable:
                pass
        groups: list[list[Document]] = [[] for _ in wanted]
        total = 0
        for group, values in zip(groups, wanted, strict=True):
            found, nbytes = await self._matching(equal(self._columns, values), budget)
            group += found
            total += nbytes
            if min(budget := ReadBudget(budget.rows - len(found), budget.nbytes - nbytes)) < 0:
                break
        return groups, total

    async def _matching(self, match: Row, budget: ReadBudget) -> tuple[list[Document], int]:
        pipeline = [{"$match": match}, {"$sort": {"_id": 1}}, *self._stages]
        raws = await self._collection.read_within(pipeline, budget)
        rows = self._collection.codec.decode_all(raws)
        return list(map(Document, rows, raws)), sum(map(len, raws))

    async def _together(
        self, wanted: Sequence[Key], budget: ReadBudget
    ) -> tuple[list[list[Document]], int]:
        codec, columns = self._collection.codec, self._columns
        tokens = [tuple(_token(codec, value) for value in values) for values in wanted]
        match: Row = {columns[0]: {"$in": [values[0] for values in wanted]}} if columns else {}
        if len(columns) > 1:
            match = {"$or": [equal(columns, values) for values in wanted]}
        found, nbytes = await self._matching(match, budget)
        groups: dict[Hashable, list[Document]] = {token: [] for token in tokens}
        for each in found:
            for token in itertools.product(*(_tokens(codec, each.row, name) for name in columns)):
                if token in groups:
                    groups[token].append(each)
        return [groups[token] for token in tokens], nbytes


def _token(codec: Codec, value: Any) -> Hashable:
    """Equal for two values just when the server finds them equal."""
    if type(value) in _EQUAL_AS_IN_PYTHON and value == value:
        return value  # type: ignore[no-any-return]
    if type(value) in _EQUAL_AS_ENCODED:
        return codec.id_of(value)
    raise _Incomparable


def _tokens(codec: Codec, row: Row, path: str) -> Iterable[Hashable]:
    """The values by which a document is found. An array is found by any of its items."""
    value = at_path(row, path) if "." in path else row.get(path)
    if type(value) is not list:
        return (_token(codec, value),)
    if "." in path:
        raise _Incomparable
    return {_token(codec, item) for item in value}
