"""What a reversible batch keeps: the exact values of its rows, before and after each write."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from carpool.migrations._kinds.meter import Meter
from carpool.migrations._kinds.protocol import Conflict
from carpool.migrations._kinds.scan.job import Job
from carpool.migrations._model.deltas import Action, Columns, Delta, picked
from carpool.migrations._model.errors import RefusedError
from carpool.migrations._model.values import DELETE, Row, same
from carpool.migrations.stores._exact import ExactTable, Images
from carpool.migrations.stores._protocol import Key, Ref, Table, Write, Written

_ADVICE = "or do without reversible=True."
OWN_STATEMENT = (
    "an undo could not tell what a statement of your own has written. "
    f"Use ctx.insert(), upsert(), patch() or delete(), {_ADVICE}"
)


class Journal:
    """It stands in for the scan and for each table, and passes their writes on."""

    def __init__(self, job: Job, meter: Meter) -> None:
        self._job, self._scan, self._meter = job, job.scan, meter
        self._tables: dict[Table, JournaledTable] = {}
        self._deltas: list[Delta] = []
        # Until `ctx` writes to the scanned table, or to one that may, rows are as they were read.
        self._refs_hold = not job.scan.table.has_triggers

    async def deltas(self) -> list[Delta]:
        numberings = {
            table.name: await own.exact.numbering() for table, own in self._tables.items()
        }
        return [replace(each, numbering=numberings[each.table]) for each in self._deltas]

    def of(self, table: Table) -> "JournaledTable":
        """For the writes of `ctx`."""
        self._refs_hold &= not (table is self._scan.table or table.has_side_effects)
        return self._journaled(table)

    def _journaled(self, table: Table) -> "JournaledTable":
        if not table.key:
            raise RefusedError(
                f"table {table.name!r} has no primary key, so an undo could not find its rows "
                f"again. Add one, {_ADVICE}"
            )
        if table not in self._tables:
            exact = self._job.store.exact(table)
            self._tables[table] = JournaledTable(table, exact, self._meter, self._deltas)
        return self._tables[table]

    async def write(
        self, refs: Sequence[Ref], writes: Sequence[Write], *, if_unchanged: bool = False
    ) -> Written:
        table = self._journaled(self._scan.table)
        patched, deleted = refs, []
        patches: list[Any] = [write for write in writes if write is not DELETE]
        if len(patches) < len(refs):
            pairs = list(zip(refs, writes, strict=True))
            patched = [ref for ref, write in pairs if write is not DELETE]
            deleted = [ref for ref, write in pairs if write is DELETE]
        whole, columns = table.exact.columns(None), table.exact.columns(set().union(*patches))
        gone = await self._before(table, deleted, whole)
        before = await self._before(table, patched if columns else (), columns)
        columns, before = await table.without_echoes(columns, before, patches)
        await table.refuse_cascade(gone, None)
        await table.refuse_cascade(before, columns)
        written = await self._scan.write(refs, writes, if_unchanged=if_unchanged)
        table.note("delete", whole, gone)
        is_whole = len(before.places) == len(patches) > 0
        after = table.exact.as_stored(columns, patches) if is_whole else None
        await table.note_patched(columns, before, after)
        return written

    async def update_rows(self, refs: Sequence[Ref]) -> int:
        table = self._journaled(self._scan.table)
        columns = table.exact.assigned(self._job.assignments)
        before = await self._before(table, refs, columns)
        await table.refuse_cascade(before, columns)
        count = await self._scan.update_rows(refs)
        await table.note_patched(columns, before)
        return count

    async def _before(
        self, table: "JournaledTable", refs: Sequence[Ref], columns: Sequence[str]
    ) -> Images:
        if not refs:
            return Images((), (), ())
        ids = table.exact.ids(self._scan, refs)
        if self._refs_hold and (values := table.exact.as_read(self._scan, refs, columns)):
            return Images(range(len(refs)), ids, values)
        return await table.read(ids, columns)


class JournaledTable:
    """The writes of a `Table`, each of which adds to `deltas`."""

    def __init__(self, table: Table, exact: ExactTable, meter: Meter, deltas: list[Delta]) -> None:
        self._table, self.exact, self._meter, self._deltas = table, exact, meter, deltas

    async def insert_many(self, rows: Sequence[Row]) -> list[Key]:
        keys = await self._table.insert_many(rows)
        whole = self.exact.columns(None)
        self.note("insert", whole, await self._find_written(keys, whole))
        return keys

    async def upsert_many(self, rows: Sequence[Row], on: Sequence[str]) -> list[Key]:
        exact, inserted = self.exact, self.exact.inserted
        columns, whole = exact.columns(set().union(*rows)), exact.columns(None)
        before = await self._find(on, [tuple(row[name] for name in on) for row in rows], columns)
        await self.refuse_cascade(before, [name for name in columns if name not in on])
        keys = await self._table.upsert_many(rows, on)
        await self.note_patched(columns, _distinct(before))
        if absent := sorted(set(range(len(rows))).difference(before.places)):
            known = set(zip(*before.ids, strict=True))
            after = await self._find_written([keys[at] for at in absent], whole)
            ids = zip(*after.ids, strict=True)
            new = after.only([at for at, each in enumerate(ids) if each not in known])
            if inserted is not None and exact.inserted != inserted + len(new.places):
                raise _appeared()
            self.note("insert", whole, new)
        return keys

    async def patch_many(self, keys: Sequence[Key], patches: Sequence[Row]) -> list[bool]:
        columns = self.exact.columns(set().union(*patches))
        before = await self._find(self._table.key, keys, columns)
        columns, before = await self.without_echoes(columns, before, patches)
        await self.refuse_cascade(before, columns)
        found = await self._table.patch_many(keys, patches)
        _require_seen(found, before)
        await self.note_patched(columns, _distinct(before))
        return found

    async def delete_many(self, keys: Sequence[Key]) -> list[bool]:
        whole = self.exact.columns(None)
        before = await self._find(self._table.key, keys, whole)
        await self.refuse_cascade(before, None)
        found = await self._table.delete_many(keys)
        _require_seen(found, before)
        self.note("delete", whole, _distinct(before))
        return found

    async def read(self, ids: Columns, columns: Sequence[str]) -> Images:
        return self._counted(await self.exact.read(ids, columns, self._meter.budget().nbytes))

    async def _find(self, by: Sequence[str], keys: Sequence[Key], columns: Sequence[str]) -> Images:
        return self._counted(await self.exact.find(by, keys, columns, self._meter.budget().nbytes))

    def _counted(self, images: Images) -> Images:
        """Raises if reading has stopped short."""
        self._meter.add(queries=1, bytes_read=images.nbytes)
        return images

    async def _find_written(self, keys: Sequence[Key], columns: Sequence[str]) -> Images:
        table = self._table
        if all(key and None not in key for key in keys):
            found = await self._find(table.key, keys, columns)
            if len(found.places) == len(keys):
                return _distinct(found)
        raise RefusedError(
            f"the row that was inserted into {table.name!r} cannot be found by its key, so an undo "
            f"could not remove it. Give it a value for each column of the key, {_ADVICE}"
        )

    async def without_echoes(
        self, columns: list[str], before: Images, patches: Sequence[Row]
    ) -> tuple[list[str], Images]:
        """Leave out the columns that patches only repeat. If one changes, a trigger set it."""
        table = self._table
        if not (table.has_triggers and before.places and len(columns) > 1):
            return columns, before
        delta = Delta("delete", table.name, table.key, before.ids, columns, before.values, ())
        _, rows, _ = await self.exact.shown(delta)
        pairs = [(row, patches[at]) for row, at in zip(rows, before.places, strict=True)]
        kept = [
            at
            for at, name in enumerate(columns)
            if any(name in patch and not same(row[name], patch[name]) for row, patch in pairs)
        ]
        names, values = picked([columns, before.values], kept)
        return list(names), before._replace(values=values)

    async def refuse_cascade(self, rows: Images, columns: Sequence[str] | None) -> None:
        if rows.places:
            await self.exact.refuse_cascade(rows.ids, columns)

    def note(self, action: Action, columns: Sequence[str], rows: Images) -> None:
        """Whole rows that were inserted or deleted."""
        if rows.places:
            old, new = (rows.values, ()) if action == "delete" else ((), rows.values)
            table = self._table
            self._keep(Delta(action, table.name, table.key, rows.ids, columns, old, new))

    async def note_patched(
        self, columns: Sequence[str], before: Images, after: Columns | None = None
    ) -> None:
        if not (before.places and columns):
            return
        if after is None:
            now = await self.read(before.ids, columns)
            before, after = before.only(now.places), now.values
        for delta in self.exact.patches(before.ids, columns, before.values, after):
            self._keep(delta)

    def _keep(self, delta: Delta) -> None:
        self.exact.refuse_inexact(delta)
        self._deltas.append(delta)


def _distinct(images: Images) -> Images:
    places = {each: at for at, each in enumerate(zip(*images.ids, strict=True))}
    return images.only(sorted(places.values()))


def _require_seen(found: Sequence[bool], before: Images) -> None:
    if not {at for at, there in enumerate(found) if there} <= set(before.places):
        raise _appeared()


def _appeared() -> Conflict:
    return Conflict("a row was inserted between the reading of its old values and its write")
