"""Every read and write of one batch: metered, in order, and kept from outrunning the scan."""

import asyncio
import contextlib
import functools
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

from carpool._core.options import wrong_type
from carpool.batching import Batcher, identity
from carpool.migrations._kinds.protocol import Attempt, blame, public_key
from carpool.migrations._kinds.rows.context import MigrationContext
from carpool.migrations._kinds.rows.guard import Guard
from carpool.migrations._model.errors import (
    Failure,
    LimitExceededError,
    RefusedError,
    Replay,
    Unreadable,
    shown,
)
from carpool.migrations._model.status import Change
from carpool.migrations._model.values import DELETE, Row, own_copy, size_of
from carpool.migrations.stores._protocol import (
    Chunk,
    Found,
    Key,
    Ref,
    Scan,
    Store,
    Table,
    Verdict,
    Write,
)

_T = TypeVar("_T")
_Loader: TypeAlias = Batcher[Key, list[Row]]

# Keys that need none of the checks which others get.
_PLAIN_KEYS = int, str
WAVE_ROWS = 500


class Access:
    def __init__(
        self, store: Store, scan: Scan, guard: Guard, attempt: Attempt, *, batched: bool
    ) -> None:
        self._store, self._scan, self._guard, self._attempt = store, scan, guard, attempt
        self._meter, self._preview = attempt.meter, attempt.preview
        self._batched = batched
        self._loaders: dict[tuple[object, ...], _Loader] = {}
        self._by_plain_key: dict[str, _Loader] = {}
        self._tables: dict[str, Table] = {}
        self._describing: dict[str, asyncio.Event] = {}
        self._turn = asyncio.Lock()
        self._closed = False
        # Side by side: a pair for each row would keep the garbage collector busy.
        self.pending: list[Write] = []
        self.pending_refs: list[Ref] = []
        self.error: BaseException | None = None
        # Set by any write that rows which were read ahead would not show.
        self.stale = False

    def doom(self, error: BaseException, ref: Ref) -> None:
        """Have the batch end with `error`, blaming `ref`'s row if it is one to stop for."""
        if self.error is None:
            retried = isinstance(error, LimitExceededError | Replay)
            if retried or self._store.verdict(error) is not Verdict.FATAL:
                self.error = error
            else:
                self.error = self.blame(error, ref)

    def blame(self, error: BaseException, ref: Ref) -> Failure:
        return blame(error, self._scan.table, self._scan.key(ref))

    async def close(self) -> None:
        """Wait for the call in flight. No later one reaches the store, whose transaction ends."""
        self._closed = True
        for loader in self._loaders.values():
            await loader.aclose()
        async with self._turn:
            pass

    async def guarded(
        self, ctx: MigrationContext, method: Callable[..., Awaitable[_T]], args: tuple[object, ...]
    ) -> _T:
        try:
            return await method(*args)
        except Exception as error:
            self.doom(error, ctx._ref)
            raise

    async def _in_turn(self, call: Callable[[], Awaitable[_T]], *, flush: bool = True) -> _T:
        async with self._turn:
            if self._closed or self.error is not None:
                raise RefusedError("this batch has failed or ended, so it takes no more calls")
            try:
                self._meter.add()
                if flush:
                    await self.flush()
                return await call()
            except asyncio.CancelledError:
                self.error = self.error or Failure(
                    "a ctx call was cancelled, so what it did is unknown"
                )
                raise

    async def read(self, limit: int, max_bytes: float) -> Chunk:
        """The next rows of the scan."""
        attempt = self._attempt
        try:
            return await self._scan.read(attempt.position, attempt.part.upper, limit, max_bytes)
        except Exception as error:
            if self._store.verdict(error) is not Verdict.FATAL:
                raise
            raise Unreadable from error

    async def flush(self) -> None:
        """Send the patches that are waiting."""
        if not self.pending:
            return
        refs, writes = self.pending_refs.copy(), self.pending.copy()
        del self.pending_refs[:], self.pending[:]
        scan, guard = self._scan, self._guard
        moved = self._moved(guard.suspects(refs, writes))
        self._meter.add(queries=1)
        with self._blaming(refs):
            if await scan.write(refs, writes):
                # Rows that were read with these, and handled since, did not show that.
                if not self._attempt.one_by_one:
                    raise Replay
                self.stale = True
        if derived := guard.derived():
            patched = [ref for ref, write in zip(refs, writes, strict=True) if write is not DELETE]
            now = await self._read_back(scan.table, list(map(scan.key, patched)), derived)
            moved += self._moved(zip(patched, now, strict=True))
        for ref in moved:
            try:
                await guard.check_moved(scan.key(ref))
            except RefusedError as error:
                raise self.blame(error, ref) from error
        if self._preview is not None:
            for ref, write in zip(refs, writes, strict=True):
                values = write if isinstance(write, dict) else None
                self._wrote(
                    "delete" if write is DELETE else "patch", scan.table, scan.key(ref), values
                )

    async def check_deferred(self, row: Sequence[Ref] = ()) -> None:
        """Fail now, when the one `row` that has just ended can be named, and not at the commit."""
        if self._meter.used["rows_written"]:
            with self._blaming(row):
                await self._store.check_deferred()

    @contextlib.contextmanager
    def _blaming(self, refs: Sequence[Ref]) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if isinstance(error, Replay) or self._store.verdict(error) is not Verdict.FATAL:
                raise
            raise self.blame(error, refs[0]) if len(refs) == 1 else Replay from error

    def _moved(self, patches: Iterable[tuple[Ref, Row]]) -> list[Ref]:
        """The rows that these patches may move into a later range. Raises if one is refused."""
        moved = []
        for ref, patch in patches:
            try:
                if self._guard.check(self._scan.original(ref), patch):
                    moved.append(ref)
            except Exception as error:
                raise self.blame(error, ref) from error
        return moved

    async def _read_back(self, table: Table, keys: Sequence[Key], names: set[str]) -> list[Row]:
        """These columns of rows that were just patched. One that is gone has a new key."""
        gone = dict.fromkeys(names.intersection(table.key))
        groups = await self._find_now(table, table.key, keys)
        return [{name: rows[0][name] for name in names} if rows else gone for rows in groups]

    def _wrote(self, action: Any, table: Table, key: Key, values: Row | None) -> None:
        if self._preview is not None:
            self._preview.append(Change(action, table.name, public_key(key), values))

    def _reaches_scan(self, table: Table) -> bool:
        return table is self._scan.table or table.entangled or self._scan.table.entangled

    async def _table(self, name: str) -> Table:
        if not isinstance(name, str):
            raise wrong_type("table", "a table's name", name)
        # A wave's rows wait together. Queueing for their turns would string their lookups out.
        while name not in self._tables:
            if name in self._describing:
                await self._describing[name].wait()
                continue
            self._describing[name] = asyncio.Event()
            try:
                describe = functools.partial(self._store.table, name)
                self._tables[name] = await self._in_turn(describe, flush=False)
            finally:
                self._describing.pop(name).set()
        return self._tables[name]

    def _count(self, found: Found) -> list[list[Row]]:
        rows = sum(map(len, found.groups))
        self._meter.add(queries=1, rows_read=rows, bytes_read=found.nbytes)
        return found.groups

    async def _find_now(
        self, table: Table, columns: tuple[str, ...], wanted: Sequence[Key]
    ) -> list[list[Row]]:
        return self._count(await table.find(columns, wanted, self._meter.room()))

    async def _find_many(
        self, table: Table, columns: tuple[str, ...], wanted: Sequence[Key]
    ) -> list[list[Row]]:
        find = functools.partial(self._find_now, table, columns, wanted)
        try:
            return await self._in_turn(find, flush=self._reaches_scan(table))
        except Exception as error:
            sorted_out = isinstance(error, LimitExceededError | Failure)
            if len(wanted) == 1 or sorted_out or self._store.verdict(error) is not Verdict.FATAL:
                raise
            raise Replay from error

    def _look_up(self, table: Table, columns: tuple[str, ...], values: Key) -> Awaitable[list[Row]]:
        """Callers with equal values may be given the same rows, so each must copy them."""
        if not self._batched or not _hashable(values):
            return self._find_one(table, columns, values)
        # True equals 1 in Python, but not in every database, so they never share a batch.
        types = tuple(map(type, values)) if bool in map(type, values) else ()
        return self._loader(table, columns, types).load(values)

    def _loader(self, table: Table, columns: tuple[str, ...], types: object = ()) -> _Loader:
        if (loader := self._loaders.get(kind := (table, columns, types))) is None:
            find = functools.partial(self._find_many, table, columns)
            loader = Batcher(find, max_size=64 * WAVE_ROWS, max_wait=0, key=identity)
            self._loaders[kind] = loader
        return loader

    async def _find_one(self, table: Table, columns: tuple[str, ...], values: Key) -> list[Row]:
        return (await self._find_many(table, columns, [values]))[0]

    async def get(self, ctx: MigrationContext, name: str, key: Any) -> Row | None:
        """Guards itself: a second coroutine would be a tenth of what a row with a lookup costs."""
        try:
            if type(key) in _PLAIN_KEYS and (loader := self._by_plain_key.get(name)) is not None:
                rows = await loader.load((key,))
            else:
                table = self._tables.get(name) or await self._table(name)
                values = _key_of(table, key)
                if self._batched and len(values) == 1:
                    self._by_plain_key[name] = self._loader(table, table.key)
                rows = await self._look_up(table, table.key, values) if None not in values else []
        except Exception as error:
            self.doom(error, ctx._ref)
            raise
        return own_copy(rows[0]) if rows else None

    async def find(self, name: str, equal: Row) -> list[Row]:
        table = self._tables.get(name) or await self._table(name)
        return list(map(own_copy, await self._look_up(table, tuple(equal), tuple(equal.values()))))

    async def query(self, sql: Any, params: Any) -> list[Row]:
        found = await self._in_turn(lambda: self._store.raw(sql, params, self._meter.room()))
        self._count_raw(found, sql, params)
        return self._count(found)[0]

    async def execute(self, sql: Any, params: Any) -> int:
        found = await self._in_turn(lambda: self._store.raw(sql, params, None))
        self._count_raw(found._replace(written=found.written or 0), sql, params)
        self._meter.add(queries=1, bytes_written=found.nbytes)
        return found.written or 0

    def _count_raw(self, found: Found, sql: Any, params: Any) -> None:
        if found.written is not None:
            self.stale = True
            self._meter.add(rows_written=found.written, bytes_written=size_of(params or ()))
            if self._preview is not None:
                self._preview.append(Change("execute", None, None, {"sql": sql, "params": params}))

    def _count_write(self, table: Table, values: Row) -> None:
        self.stale = self.stale or table is self._scan.table or table.entangled
        self._meter.add(queries=1, rows_written=1, bytes_written=size_of(list(values.values())))

    async def insert(self, name: str, row: Mapping[str, Any]) -> Any:
        table, values = await self._table(name), _as_row(row, "row")

        async def insert() -> Key:
            self._count_write(table, values)
            key = await table.insert(values)
            if table is self._scan.table:
                await self._guard.check_inserted(key)
            return key

        key = await self._in_turn(insert)
        self._wrote("insert", table, key, values)
        return public_key(key)

    async def patch(self, name: str, key: Any, patch: Mapping[str, Any]) -> bool:
        table, values = await self._table(name), _as_row(patch, "patch")
        full_key = _key_of(table, key)
        guard = self._guard.for_other_row(table)

        async def write() -> bool:
            moved, derived = False, guard.derived()
            if derived or guard.watches(values) or not values:
                (rows,) = await self._find_now(table, table.key, [full_key])
                moved = bool(rows) and guard.check(rows[0], values)
                if not rows or values.keys() <= set(table.key):
                    return bool(rows)
            self._count_write(table, values)
            found = await table.patch(full_key, values)
            if derived:
                (now,) = await self._read_back(table, [full_key], derived)
                moved |= guard.check(rows[0], now)
            if moved:
                await guard.check_moved(full_key)
            return found > 0

        if found := await self._in_turn(write):
            self._wrote("patch", table, full_key, values)
        return found

    async def delete(self, name: str, key: Any) -> bool:
        table = await self._table(name)
        full_key = _key_of(table, key)
        self._count_write(table, {})
        if found := await self._in_turn(lambda: table.delete(full_key)):
            self._wrote("delete", table, full_key, None)
        return found > 0


def _as_row(values: object, argument: str) -> Row:
    if not isinstance(values, Mapping):
        raise wrong_type(argument, "a dict", values)
    return dict(values)


def _key_of(table: Table, key: Any) -> Key:
    values = key if isinstance(key, tuple) else (key,)
    if not table.key:
        raise RefusedError(f"table {table.name!r} has no primary key to find a row by")
    if len(values) != len(table.key):
        raise RefusedError(
            f"the key of table {table.name!r} is ({', '.join(table.key)}), which {shown(key)} "
            "does not fit. A composite key is a tuple."
        )
    return values


def _hashable(values: Key) -> bool:
    try:
        hash(values)
    except TypeError:
        return False
    return True
