"""The last part of a batch. Every write to a user's table is made here, whoever asked for it."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from carpool.migrations._kinds.meter import Meter
from carpool.migrations._kinds.protocol import Result, Skip
from carpool.migrations._kinds.scan.faults import OtherRowsChanged, blaming, skip_of
from carpool.migrations._kinds.scan.guard import Guard
from carpool.migrations._kinds.scan.job import APPLY_SET, Changes, Job, first_rows
from carpool.migrations._kinds.scan.journal import OWN_STATEMENT, Journal, JournaledTable
from carpool.migrations._kinds.scan.preview import Preview, difference
from carpool.migrations._kinds.scan.recheck import after_change, can_go_by_version, recheck
from carpool.migrations._model.errors import FatalError, RefusedError
from carpool.migrations._model.values import DELETE, Row, same, size_of, size_of_all
from carpool.migrations.stores._protocol import Key, Page, Ref, Table, Verb, Window, Write, Written


class Writer:
    """The writes of one attempt, in its transaction. It takes one call at a time."""

    def __init__(self, job: Job, meter: Meter) -> None:
        self._job, self._store, self._scan, self._guard = job, job.store, job.scan, job.guard
        self._meter = meter
        self._preview = Preview(wanted=job.request.preview)
        self._journal = Journal(job, meter) if job.request.reversible else None
        self._position, self._done = job.request.after, False
        self._scanned = self._repeats = self._selected = self._changed = 0
        self._skipped: list[Skip] = []
        self._has_written = False
        # What this batch may have done to the scanned table, besides the writes of its pages.
        self._may_have_deleted = self._may_have_moved = False
        # Rows that were read before the last write may not be as they were read.
        self.outdated_rows = False

    # The rows that are scanned.

    async def write(self, changes: Changes) -> Page:
        """Returns the part of the page that is dealt with: all of it, or its first rows."""
        job, refs, count = self._job, changes.page.refs, changes.count
        read_outside = changes.page.read_outside
        by_version = read_outside and can_go_by_version(job, changes)
        gone = await recheck(job, changes) if read_outside and not by_version else set()
        writes = changes.writes
        if gone or changes.unanswered:
            writes = {at: write for at, write in writes.items() if at < count and at not in gone}
        if job.findings.one_by_one:
            count = await self._write_one_by_one(refs, writes, count)
        else:
            await self.write_rows(refs, writes, by_version=by_version)
        await self._keep_sources(changes, count)
        page = first_rows(self._scan, changes.page, count)
        await self._note_skipped(page, changes.failures, gone)
        self._selected += count + (page.failing is not None)
        self._move_past(page.scanned, len(page.repeated), page.end, page.exhausted)
        return page

    async def _write_one_by_one(
        self, refs: Sequence[Ref], writes: Mapping[int, Write], count: int
    ) -> int:
        """So that an error names its row. Returns how many of the first rows are dealt with."""
        for place in range(count):
            if place in writes:
                await self.write_rows(refs, {place: writes[place]})
            await self._check_deferred([refs[place]])
            if self.outdated_rows or self._meter.seconds_left() < 0:
                return place + 1
        return count

    async def write_rows(
        self, page_refs: Sequence[Ref], by_place: Mapping[int, Write], *, by_version: bool = False
    ) -> None:
        """Write to some of a page's rows."""
        if not by_place:
            return
        job, places = self._job, sorted(by_place)
        refs = page_refs if len(places) == len(page_refs) else [page_refs[at] for at in places]
        writes = list(map(by_place.__getitem__, places))
        names = set[str]().union(*(write for write in writes if type(write) is dict))
        moved = self._check_patches(refs, writes, names)
        keys = list(map(self._scan.key, refs)) if self._preview.is_open else []
        before = await self._preview.rows(self._scan.table, keys)
        self._meter.add(queries=1)
        self._has_written = True
        scan = self._journal or self._scan
        with blaming(self._store, refs):
            if writes[0] is APPLY_SET:
                written = Written(await scan.update_rows(refs), False)
            else:
                written = await scan.write(refs, writes, if_unchanged=by_version)
        if by_version and written.rows < len(refs):
            raise after_change(job)
        self._changed += len(refs) if job.by_function else written.rows
        if written.others and job.by_function:
            if not job.findings.one_by_one:
                raise OtherRowsChanged
            with blaming(self._store, refs):
                self._guard.check_other_rows()
            self.outdated_rows = True
        await self._check_order(refs, writes, moved)
        with blaming(self._store, refs[:1]):
            await self._check_set_off(writes, names)
        await self._show(keys, writes, before)

    async def write_window(self, window: Window, write: Write) -> None:
        """Have the database write to the selected rows of the next window, none of them read."""
        statement = self._scan.update if write is APPLY_SET else self._scan.delete
        self._has_written = True
        with blaming(self._store, ()):
            count = await statement(self._position, window.end)
            if count:
                await self._check_set_off([write], set())
        self._meter.add(rows_written=count)
        self._changed, self._selected = self._changed + count, self._selected + count
        self._move_past(window.scanned, window.repeats, window.end, False)
        self._position = window.end
        self._done = window.end == self._job.request.upto

    async def finish(self) -> Result:
        await self._check_deferred(())
        self._meter.add()
        self._job.findings.scanned = self._scanned
        return Result(
            position=self._position,
            done=self._done,
            scanned=self._scanned,
            repeats=self._repeats,
            selected=self._selected,
            changed=self._changed,
            skipped=self._skipped,
            preview=self._preview.changes,
            deltas=await self._journal.deltas() if self._journal else (),
        )

    def _move_past(self, scanned: int, repeats: int, end: Any, exhausted: bool) -> None:
        self._scanned, self._repeats = self._scanned + scanned, self._repeats + repeats
        self._position = end if scanned else self._position
        self._done = exhausted or self._position == self._job.request.upto

    def _check_patches(
        self, refs: Sequence[Ref], writes: Sequence[Any], names: set[str]
    ) -> set[int]:
        """The patches that may move their rows into a later range. Raises if one is refused."""
        if self._guard.read is not None and DELETE in writes:
            with blaming(self._store, [refs[writes.index(DELETE)]]):
                self._guard.check_deleted()
        moved = set()
        if self._guard.watches(names):
            for at, (ref, patch) in enumerate(zip(refs, writes, strict=True)):
                with blaming(self._store, [ref]):
                    if type(patch) is dict and self._guard.check(self._scan.original(ref), patch):
                        moved.add(at)
        return moved

    async def _check_set_off(self, writes: Sequence[Any], names: set[str]) -> None:
        """`names` are those in the patches."""
        scan, guard = self._scan, self._guard
        if DELETE in writes:
            await guard.check_set_off(scan.table, "DELETE", ())
        if names or writes[0] is APPLY_SET:
            await guard.check_set_off(scan.table, "UPDATE", names or scan.assigned)

    async def _check_order(
        self, refs: Sequence[Ref], writes: Sequence[Any], moved: set[int]
    ) -> None:
        """Go by what the database did to the rows, where that can be more than was asked."""
        if self._guard.unnamed():
            patched = [at for at, write in enumerate(writes) if write is not DELETE]
            self._may_have_deleted |= len(patched) < len(refs)
            await self._read_back([refs[at] for at in patched], [at in moved for at in patched])
            return
        for at in sorted(moved):
            with blaming(self._store, [refs[at]]):
                await self._guard.check_moved(self._scan.key(refs[at]))

    async def _read_back(self, refs: Sequence[Ref], moved: Sequence[bool]) -> None:
        scan, guard = self._scan, self._guard
        if not refs:
            return
        found = await scan.anywhere().fetch(list(map(scan.row_id, refs)))
        if guard.watches_only_key and len(found.refs) == len(refs):
            return
        now = dict(zip(found.places, map(scan.original, found.refs), strict=True))
        for at, ref in enumerate(refs):
            before = scan.original(ref)
            # A row that is gone may have been deleted by this batch, or by what that cascaded to.
            if moved[at] or not (same(before, now[at]) if at in now else self._may_have_deleted):
                with blaming(self._store, [ref]):
                    await guard.check_written(scan.key(ref), before, now.get(at), moved[at])

    async def _keep_sources(self, changes: Changes, count: int) -> None:
        """A row that led to a write elsewhere is held to the same rules as one that is patched."""
        refs = changes.page.refs
        if sources := [refs[at] for at in sorted(changes.wrote_elsewhere)]:
            with blaming(self._store, sources):
                await self._scan.lock(sources)
        if self._may_have_moved and not self._guard.watches_only_key:
            await self._read_back(refs[:count], [False] * count)
        self._may_have_moved = False

    async def _note_skipped(
        self, page: Page, failures: Mapping[int, BaseException], gone: set[int]
    ) -> None:
        scan, request, verification = self._scan, self._job.request, self._job.verification
        skips = {
            at: skip_of(scan, request.range_index, page.refs[at], FatalError.of(error).reason)
            for at, error in failures.items()
            if at < len(page.refs) and at not in gone
        }
        if verification is not None:
            handled = (at for at in range(len(page.refs)) if at not in skips and at not in gone)
            if places := {scan.row_id(page.refs[at]): at for at in handled}:
                self._meter.add(queries=1)
                failing = await verification.failing(list(places), request)
                # A row whose key has been spelled anew has another id, and comes last.
                last = itertools.count(len(page.refs))
                skips |= {places.get(skip.row_id, next(last)): skip for skip in failing}
        self._skipped += [skips[at] for at in sorted(skips)]
        self._skipped += [] if page.failing is None else [page.failing]

    async def _check_deferred(self, refs: Sequence[Ref]) -> None:
        """Fail now, when a row can still be named, and not at the commit."""
        if self._has_written:
            with blaming(self._store, refs):
                await self._store.check_deferred()
            self._has_written = False

    async def _show(
        self, keys: Sequence[Key], writes: Sequence[Any], before: Sequence[Row | None]
    ) -> None:
        table, preview = self._scan.table, self._preview
        if writes[0] is APPLY_SET:
            after = await preview.rows(table, keys[: len(before)])
            writes = [difference(old or {}, new) for old, new in zip(before, after, strict=False)]
        for key, write, old in zip(keys, writes, before, strict=False):
            if write is DELETE:
                preview.add("delete", table, key, None, old)
            else:
                preview.add("patch", table, key, write, old)

    # Any rows of any table, for `ctx`. Each method answers for its items in order.

    async def insert(self, table: Table, rows: Sequence[Row]) -> list[Key]:
        await self._begin_write(table, rows, "INSERT")
        keys = await self._writing(table).insert_many(rows)
        for key, row in zip(keys, rows, strict=True):
            await self._guard.for_other_row(table).check_inserted(key)
            self._preview.add("insert", table, key, row)
        return keys

    async def upsert(self, table: Table, rows: Sequence[Row], on: Sequence[str]) -> list[Key]:
        guard = self._guard.for_other_row(table)
        wanted = [tuple(row[name] for name in on) for row in rows]
        before = await self._before(table, on, wanted, guarded=guard.checks_upserts)
        await self._begin_write(table, rows, "INSERT")
        await self._guard.check_set_off(table, "UPDATE", set().union(*rows).difference(on))
        keys = await self._writing(table).upsert_many(rows, on)
        patched = []
        for key, row, old in zip(keys, rows, before, strict=False):
            self._preview.add("insert" if old is None else "patch", table, key, row, old)
            if old is None:
                await guard.check_inserted(key)
            elif guard.checks_upserts:
                patch = {name: row[name] for name in row if name not in table.key}
                patched.append((key, old, guard.check(old, patch)))
        await self._check_patched(guard, patched)
        return keys

    async def patch(self, table: Table, items: Sequence[tuple[Key, Row]]) -> list[bool]:
        guard = self._guard.for_other_row(table)
        keys, patches = [key for key, _ in items], [patch for _, patch in items]
        guarded = bool(guard.unnamed() or guard.watches(set().union(*patches)))
        before = await self._before(table, table.key, keys, guarded=guarded)
        patched = [
            (key, old, guard.check(old, patch))
            for key, patch, old in zip(keys, patches, before, strict=False)
            if guarded and old is not None
        ]
        await self._begin_write(table, patches, "UPDATE")
        found = await self._writing(table).patch_many(keys, patches)
        await self._check_patched(guard, patched)
        for key, patch, old, there in zip(keys, patches, before, found, strict=False):
            if there:
                self._preview.add("patch", table, key, patch, old)
        return found

    async def delete(self, table: Table, keys: Sequence[Key]) -> list[bool]:
        self._guard.for_other_row(table).check_deleted()
        before = await self._before(table, table.key, keys, guarded=False)
        await self._begin_write(table, [{}] * len(keys), "DELETE")
        self._may_have_deleted = True
        found = await self._writing(table).delete_many(keys)
        for key, old, there in zip(keys, before, found, strict=False):
            if there:
                self._preview.add("delete", table, key, None, old)
        return found

    async def execute(self, sql: Any, params: Any) -> int:
        self._allow_statement()
        found = await self._store.raw(sql, params, None)
        self._meter.add(queries=1, bytes_written=found.nbytes)
        await self.count_statement(found.written or 0, sql, params)
        return found.written or 0

    async def count_statement(self, written: int, sql: Any, params: Any) -> None:
        """A statement of the user's own has written, to whichever tables."""
        self._allow_statement()
        await self._guard.check_own_statement(sql)
        self._has_written = self.outdated_rows = True
        self._may_have_deleted = self._may_have_moved = True
        self._meter.add(rows_written=written, bytes_written=size_of(params or ()))
        self._preview.add_statement(sql, params)

    def _allow_statement(self) -> None:
        if self._journal is not None:
            raise RefusedError(OWN_STATEMENT)

    def _writing(self, table: Table) -> Table | JournaledTable:
        return self._journal.of(table) if self._journal else table

    async def _begin_write(self, table: Table, rows: Sequence[Row], verb: Verb) -> None:
        await self._guard.check_set_off(table, verb, set().union(*rows))
        self._has_written = True
        self.outdated_rows |= table is self._scan.table or table.has_side_effects
        if table.has_triggers:
            self._may_have_deleted = self._may_have_moved = True
        nbytes = size_of_all([value for row in rows for value in row.values()])
        self._meter.add(queries=1, rows_written=len(rows), bytes_written=nbytes)

    async def _before(
        self, table: Table, columns: Sequence[str], keys: Sequence[Key], *, guarded: bool
    ) -> Sequence[Row | None]:
        """The rows that are about to be written, as far as the guard or the preview needs them."""
        if not guarded:
            return await self._preview.rows(table, keys, columns)
        found = await table.find(columns, keys, self._meter.budget())
        self._meter.add_found(found)
        return [rows[0] if rows else None for rows in found.groups]

    async def _check_patched(self, guard: Guard, patched: Sequence[tuple[Key, Row, bool]]) -> None:
        """Each is a row's key, what it held, and whether its patch may have moved it."""
        table, names, keys = guard.table, guard.unnamed(), [key for key, _, _ in patched]
        now: Sequence[Row | None] = [{}] * len(keys)
        if keys and names:
            now = await self._before(table, table.key, keys, guarded=True)
        for (key, old, moved), row in zip(patched, now, strict=True):
            watched = row and {name: row[name] for name in names if name in row}
            await guard.check_written(key, old, watched, moved)
