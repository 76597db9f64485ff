"""Exact images of documents, and putting them back. See `ExactTable`.

A whole document is the one column `_WHOLE`. The columns of a patch are the paths that it changed.
"""

import math
import re
from collections.abc import Iterable, Sequence
from typing import Any

from bson.raw_bson import RawBSONDocument

from carpool.migrations._model.deltas import Columns, Delta
from carpool.migrations._model.values import UNSET, Row
from carpool.migrations.stores._exact import CHANGED, GONE, TAKEN, Images
from carpool.migrations.stores._mongodb import fields
from carpool.migrations.stores._mongodb.lookup import Lookup
from carpool.migrations.stores._mongodb.table import MongoTable
from carpool.migrations.stores._mongodb.writes import packed
from carpool.migrations.stores._protocol import Key, ReadBudget, Ref

_WHOLE = "\\*"
_IDS_AT_ONCE = 4096
_NAME = re.compile(r"((?:[^.\\]|\\.)*)\.", re.DOTALL)


def _column(path: fields.Path) -> str:
    """A dotted path, with a backslash before each dot or backslash in a name."""
    names = (name.decode(errors="surrogateescape") for name in path)
    return ".".join(re.sub(r"[.\\]", r"\\\g<0>", name) for name in names) if path else _WHOLE


def _path(column: str) -> fields.Path:
    names = [] if column == _WHOLE else _NAME.findall(column + ".")
    return tuple(re.sub(r"\\(.)", r"\1", name).encode(errors="surrogateescape") for name in names)


class MongoExactTable:
    """A transaction reads from one snapshot, and fails if it writes what has changed since."""

    inserted = None

    def __init__(self, table: MongoTable) -> None:
        self._name, self._collection = table.name, table.collection
        self._codec = table.collection.codec

    async def numbering(self) -> int:
        return 0

    def columns(self, names: Iterable[str] | None) -> list[str]:
        return [_WHOLE]

    def assigned(self, assignments: Any) -> list[str]:
        return [_WHOLE]

    def ids(self, scan: Any, refs: Sequence[Ref]) -> Columns:
        return [[fields.id_of(ref[1]) for ref in refs]]

    def as_read(self, scan: Any, refs: Sequence[Ref], columns: Sequence[str]) -> None:
        """A ref may lack fields, or be out of date in those that its function is not shown."""

    def as_stored(self, columns: Sequence[str], patches: list[Row]) -> None:
        pass

    def _decoded(self, value: bytes | None) -> Any:
        return UNSET if value is None else self._codec.decode(fields.document([(b"", value)]))[""]

    async def read(self, ids: Columns, columns: Sequence[str], max_bytes: float) -> Images:
        found: dict[bytes, bytes] = {}
        nbytes = 0
        for start in range(0, len(ids[0]), _IDS_AT_ONCE):
            wanted = list(map(self._decoded, ids[0][start : start + _IDS_AT_ONCE]))
            match = {"$match": {"_id": {"$in": wanted}}}
            raws = await self._collection.read([match], max_bytes - nbytes)
            found |= {fields.id_of(raw): raw for raw in raws}
            if (nbytes := nbytes + sum(map(len, raws))) > max_bytes:
                break
        places = [at for at, each in enumerate(ids[0]) if each in found]
        present = [ids[0][at] for at in places]
        return Images(places, [present], [[found[each] for each in present]], nbytes)

    async def find(
        self, by: Sequence[str], wanted: Sequence[Key], columns: Sequence[str], max_bytes: float
    ) -> Images:
        lookup = Lookup(self._collection, by, whole=True)
        groups, nbytes = await lookup.find(wanted, ReadBudget(math.inf, max_bytes))
        raws = {at: group[0].raw for at, group in enumerate(groups) if group}
        return Images([*raws], [[*map(fields.id_of, raws.values())]], [[*raws.values()]], nbytes)

    def patches(
        self, ids: Columns, columns: Sequence[str], old: Columns, new: Columns
    ) -> list[Delta]:
        alike: dict[tuple[fields.Path, ...], list[Any]] = {}
        for key, before, after in zip(ids[0], old[0], new[0], strict=True):
            if changes := fields.differences(before, after):
                alike.setdefault(tuple(changes), []).append((key, list(changes.values())))
        return [
            Delta(
                "patch",
                self._name,
                ["_id"],
                [[key for key, _ in rows]],
                list(map(_column, paths)),
                [[pairs[at][0] for _, pairs in rows] for at in range(len(paths))],
                [[pairs[at][1] for _, pairs in rows] for at in range(len(paths))],
            )
            for paths, rows in alike.items()
        ]

    async def referrers(self) -> set[str]:
        return set()

    async def refuse_cascade(self, ids: Columns, columns: Sequence[str] | None) -> None:
        """MongoDB has no foreign keys."""

    def refuse_inexact(self, delta: Delta) -> None:
        """BSON holds every value."""

    async def undo(self, delta: Delta, volatile: set[str]) -> dict[int, str]:
        found = await self.read(delta.ids, [_WHOLE], math.inf)
        now = dict(zip(found.places, found.values[0], strict=True))
        absent = [at for at in range(len(delta)) if at not in now]
        if delta.action == "delete":
            await self._write("insert", "documents", {at: delta.old[0][at] for at in absent}, delta)
            return dict.fromkeys(now, TAKEN)
        paths, statements = list(map(_path, delta.columns)), dict[int, Any]()
        for at, raw in now.items():
            query = {"_id": {"$eq": self._decoded(delta.ids[0][at])}}
            if delta.action == "insert":
                statements |= {at: {"q": query, "limit": 1}} if raw == delta.new[0][at] else {}
                continue
            pairs = ((old[at], new[at]) for old, new in zip(delta.old, delta.new, strict=True))
            if before := fields.reverted(raw, dict(zip(paths, pairs, strict=True))):
                statements[at] = {"q": query, "u": RawBSONDocument(before)}
        verb = "delete" if delta.action == "insert" else "update"
        await self._write(verb, f"{verb}s", statements, delta)
        return dict.fromkeys(absent, GONE) | dict.fromkeys(now.keys() - statements.keys(), CHANGED)

    async def _write(self, verb: str, field: str, statements: dict[int, Any], delta: Delta) -> None:
        """Newest first, so that values which were shifted along a unique index can go back."""
        only = [self._decoded(delta.ids[0][at]) for at in statements if len(statements) == 1]
        for some in packed(self._codec, reversed(statements.values())):
            await self._collection.write({verb: self._name, field: some}, only)

    async def shown(self, delta: Delta) -> tuple[list[Any], list[Row], list[Row]]:
        def rows(lists: Columns) -> list[Row]:
            if delta.action != "patch":
                return self._codec.decode_all(lists[0]) if lists else []
            values = [[self._decoded(fields.bare(each)) for each in some] for some in lists]
            if delta.columns == [_WHOLE]:
                return values[0]
            return [dict(zip(delta.columns, row, strict=True)) for row in zip(*values, strict=True)]

        return [(self._decoded(each),) for each in delta.ids[0]], rows(delta.old), rows(delta.new)
