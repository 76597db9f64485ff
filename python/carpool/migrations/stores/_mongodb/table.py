"""A MongoDB collection, as `ctx` reads and writes it."""

import math
from collections.abc import Collection as Names
from collections.abc import Iterable, Sequence
from typing import Any

from bson import ObjectId

from carpool.migrations._model.errors import RefusedError, shown
from carpool.migrations._model.values import DELETE, UNSET, Row, own_copy
from carpool.migrations.stores._mongodb import partial, writes
from carpool.migrations.stores._mongodb.collection import SIMPLE_COLLATION, Collection
from carpool.migrations.stores._mongodb.lookup import Lookup, equal
from carpool.migrations.stores._mongodb.values import at_path, is_plain, is_within
from carpool.migrations.stores._protocol import Found, Got, Key, ReadBudget, Table, Write


class MongoTable:
    key: tuple[str, ...] = ("_id",)
    computed: Names[str] = ()
    has_triggers = False

    def __init__(self, collection: Collection) -> None:
        self.collection, self.name, self._codec = collection, collection.name, collection.codec
        self.has_side_effects = collection.kind == "view"
        self._unique = {frozenset(self.key)}
        self.partly_read: Names[str] = ()  # by its scan

    def _refuse_parts(self, rows: Sequence[Row]) -> None:
        """Such a value may have come from the scan's row, and nothing tells."""
        for row in rows if self.partly_read else ():
            for name, value in row.items():
                if value is not UNSET and partial.is_partial(name, self.partly_read):
                    raise partial.refusal(name)

    def shares_rows(self, other: Table) -> bool:
        return other is self

    def touched(self, names: Iterable[str], columns: Names[str]) -> set[str]:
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
                if not self._codec.same(was, new) or (column == "_id" and value is UNSET):
                    return True
        return False

    async def value_types(self) -> None:
        return None

    async def is_empty(self) -> bool:
        return not await self.collection.read([{"$limit": 1}, {"$project": {"_id": 1}}])

    async def find(
        self, columns: Sequence[str], wanted: Sequence[Key], budget: ReadBudget
    ) -> Found:
        groups, nbytes = await Lookup(self.collection, columns, whole=True).find(wanted, budget)
        return Found([[each.row for each in group] for group in groups], nbytes)

    async def get_many(self, keys: Sequence[Any], budget: ReadBudget) -> Got:
        found = await self.find(self.key, list(zip(keys)), budget)
        return Got([rows[0] if rows else None for rows in found.groups], own_copy, found.nbytes)

    async def insert_many(self, rows: Sequence[Row]) -> list[Key]:
        documents = [{k: v for k, v in row.items() if v is not UNSET} for row in rows]
        keys = [(document.setdefault("_id", ObjectId()),) for document in documents]
        for some in writes.packed(self._codec, documents):
            await self.collection.write({"insert": self.name, "documents": some})
        return keys

    async def upsert_many(self, rows: Sequence[Row], on: Sequence[str]) -> list[Key]:
        await self._require_unique(on)
        self._refuse_parts(rows)
        wanted = [tuple(row[name] for name in on) for row in rows]
        statements = (
            {"q": equal(on, values), "u": writes.upsert_of(row, on), "upsert": True}
            for row, values in zip(rows, wanted, strict=True)
        )
        for some in writes.packed(self._codec, statements):
            await self.collection.write({"update": self.name, "updates": some})
        if tuple(on) == self.key:
            return wanted
        groups, _ = await Lookup(self.collection, on, whole=False).find(wanted)
        return [(group[0].row["_id"],) for group in groups]

    async def _require_unique(self, on: Sequence[str]) -> None:
        if frozenset(on) not in self._unique:
            self._unique |= {
                frozenset(index["key"])
                for index in (await self.collection.indexes()).values()
                if index.get("unique")
                and not ("partialFilterExpression" in index or index.get("sparse"))
                and index.get("collation", SIMPLE_COLLATION) == self.collection.collation
            }
        if frozenset(on) not in self._unique:
            raise RefusedError(
                f"upsert needs a unique index on {shown(list(on))} in {self.name!r}, "
                "which is not sparse or partial and has the collection's collation"
            )

    async def patch_many(self, keys: Sequence[Key], patches: Sequence[Row]) -> list[bool]:
        self._refuse_parts(patches)
        # With its `_id`, a patch is likely to be the whole document as it was read.
        may_echo = any("_id" in patch or not all(map(is_plain, patch)) for patch in patches)
        if len(keys) == 1 and not may_echo and (update := writes.update_of(patches[0])):
            command = {"update": self.name, "updates": [{"q": equal(self.key, *keys), "u": update}]}
            return [await self.collection.write(command, keys[0]) > 0]
        groups, _ = await Lookup(self.collection, self.key, whole=may_echo).find(keys)
        ids, kept = [], []
        written: dict[bytes, set[str]] = {}
        for group, patch in zip(groups, patches, strict=True):
            for row, raw in group:
                # What an earlier patch has written is no longer as it was read.
                earlier = written.setdefault(self._codec.id_of(row["_id"]), set())
                changes = writes.without_echoes(self._codec, raw, patch) if may_echo else patch
                ids.append(row["_id"])
                kept.append(changes | {name: patch[name] for name in self.touched(earlier, patch)})
                earlier.update(changes)
        await self.apply(ids, [math.inf] * len(ids), kept)
        return list(map(bool, groups))

    async def delete_many(self, keys: Sequence[Key]) -> list[bool]:
        if len(keys) == 1:
            command = {"delete": self.name, "deletes": [{"q": equal(self.key, *keys), "limit": 1}]}
            return [await self.collection.write(command, keys[0]) > 0]
        groups, _ = await Lookup(self.collection, self.key, whole=False).find(keys)
        found = [(at, each.row["_id"]) for at, group in enumerate(groups) for each in group]
        # Of a key that repeats, only the first finds its document.
        firsts = dict({self._codec.id_of(key): (at, key) for at, key in reversed(found)}.values())
        await self.apply([*firsts.values()], [0] * len(firsts), [DELETE] * len(firsts))
        return [at in firsts for at in range(len(keys))]

    async def apply(self, ids: list[Any], sizes: Sequence[float], changes: Sequence[Write]) -> None:
        """Write to the documents with these `_id`s and sizes. Those of unknown size go in order."""
        for command in writes.commands(self._codec, self.name, ids, sizes, changes):
            await self.collection.write(command, ids if len(ids) == 1 else ())
