"""Refuses the writes that would change a key, or could change which rows the scan comes to."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Self

from carpool.migrations._model.errors import RefusedError, SetupError
from carpool.migrations._model.values import Row
from carpool.migrations.stores._protocol import IndirectWrite, Key, Position, Scan, Table, Verb

_ADVICE = "Pass idempotent=True if handling a row twice does no harm."
_SUBQUERY = (
    "a subquery in where or set reads, so the result would depend on where batches end. Work the "
    "subquery out beforehand, into a constant or a table of its own. Or pass idempotent=True if it "
    "may see the changes so far, as when duplicates are removed."
)


def check_statement(scan: Scan, *, deletes: bool) -> None:
    """Refuse, before it starts, a migration whose subqueries are sure to see its own changes."""
    name, read = scan.table.name, scan.subqueries_read(scan.table)
    if read is not None and deletes:
        raise SetupError(f"it deletes rows of {name!r}, which {_SUBQUERY}")
    if read and (changed := read.intersection(scan.assigned)):
        raise SetupError(f"set changes {min(changed)!r}, which {_SUBQUERY}")


@dataclass(frozen=True)
class Guard:
    table: Table
    is_scanned: bool = True
    # The current range and those after it, each with its upper end. None if it is idempotent.
    ahead: Sequence[tuple[Scan, Position | None]] = ()
    ordered_by: frozenset[str] = frozenset()
    later_bounds: frozenset[str] = frozenset()
    earlier_bounds: frozenset[str] = frozenset()
    read: frozenset[str] | None = None  # see `Scan.subqueries_read`

    @classmethod
    def of(cls, scans: Sequence[Scan], uppers: Sequence[Position | None], index: int) -> Self:
        return cls(
            scans[index].table,
            True,
            list(zip(scans, uppers, strict=True))[index:],
            frozenset(scans[index].ordered_by),
            frozenset(name for scan in scans[index + 1 :] for name in scan.bounded_by),
            frozenset(name for scan in scans[:index] for name in scan.bounded_by),
            scans[index].subqueries_read(scans[index].table),
        )

    def for_other_row(self, table: Table) -> "Guard":
        """For a row yet to be scanned, an earlier range's columns decide whether it is skipped."""
        if not (self.table.shares_rows(table) and table.key == self.table.key):
            read = self.ahead[0][0].subqueries_read(table) if self.ahead else None
            return Guard(table, is_scanned=False, read=read)
        return replace(self, table=table, ordered_by=self.ordered_by | self.earlier_bounds)

    @property
    def checks_upserts(self) -> bool:
        return bool(self.ahead) or self.read is not None

    @property
    def watched(self) -> set[str]:
        return {*self.table.key, *self.ordered_by, *self.later_bounds, *(self.read or ())}

    @property
    def watches_only_key(self) -> bool:
        return len(self.watched) == len(self.table.key)

    def watches(self, names: Iterable[str]) -> set[str]:
        return self.table.touched(names, self.watched)

    def unnamed(self) -> set[str]:
        """Watched columns that a write can change without naming them. Only a re-read tells."""
        if self.is_scanned and self.table.has_triggers:
            return self.watched
        return self.watches(self.table.computed)

    def check(self, before: Row, patch: Row, cause: str = "the patch") -> bool:
        """Raise if the patch is refused. True if it then needs `check_moved`, once written."""
        altered = {name for name in self.watches(patch) if self.table.alters(before, patch, name)}
        if refused := altered.intersection(self.table.key):
            raise RefusedError(
                f"{cause} changes {min(refused)!r}, and the primary key must not change. "
                "Insert a new row and delete this one."
            )
        if refused := altered & self.ordered_by:
            raise RefusedError(
                f"{cause} changes {min(refused)!r}, which the scan is ordered by, "
                f"so the row could come up again. {_ADVICE}"
            )
        if refused := altered.intersection(self.read or ()):
            raise RefusedError(f"{cause} changes {min(refused)!r}, which {_SUBQUERY}")
        return bool(altered)

    def check_deleted(self) -> None:
        if self.read is not None:
            raise RefusedError(f"it deletes a row of {self.table.name!r}, which {_SUBQUERY}")

    async def check_written(self, key: Key, before: Row, now: Row | None, moved: bool) -> None:
        """Look at what the database did to a row. `moved` is what `check` gave."""
        if now is None:
            # A trigger may also have deleted it, which is harmless only if a new key would be.
            if self.ahead or not self.table.has_triggers:
                raise RefusedError(
                    f"the write changes {self.table.key[0]!r}, or has the row deleted, and the "
                    "primary key must not change. Insert a new row and delete this one."
                )
        elif self.check(before, now, "the write") or moved:
            await self.check_moved(key)

    def check_other_rows(self) -> None:
        """A trigger has changed rows that carpool cannot name."""
        if self.read is not None:
            raise RefusedError(
                f"a trigger or cascade changes other rows of {self.table.name!r}, which {_SUBQUERY}"
            )
        if self.table.has_triggers and (columns := self.watched.difference(self.table.key)):
            raise RefusedError(
                f"a trigger changes other rows of {self.table.name!r}, and may change "
                f"{min(columns)!r}, which the scan is ordered by. Select the rows with where in "
                f"place of ranges. {_ADVICE}"
            )

    async def check_own_statement(self, statement: object) -> None:
        if self.ahead:
            writes = await self.ahead[0][0].statement_writes(statement)
            await self._check_indirect("a statement given to ctx", writes)

    async def check_set_off(self, table: Table, verb: Verb, columns: Iterable[str]) -> None:
        # A patch may repeat the key, but never changes it.
        named = frozenset(columns).difference(table.key if verb == "UPDATE" else ())
        if self.ahead and (writes := await self.ahead[0][0].set_off_by(table, verb, named)):
            cause = f"through a trigger, cascade, view or function, a write to {table.name!r}"
            await self._check_indirect(cause, writes)

    async def _check_indirect(self, cause: str, writes: Iterable[IndirectWrite]) -> None:
        """These have no keys to look for afterwards, so they are judged by all that they may do."""
        table, watched = self.table, self.for_other_row(self.table).watched
        for write in writes:
            if write.is_read:
                raise RefusedError(f"{cause} may change {write.table!r}, which {_SUBQUERY}")
            if not write.is_scanned or write.verb == "DELETE":
                continue
            if write.columns is None:
                named = watched if write.verb == "INSERT" else watched.difference(table.key)
            else:
                named = table.touched(write.columns, watched)
            if write.verb == "UPDATE" and named:
                raise RefusedError(
                    f"{cause} may change {min(named)!r}, which the scan is ordered by, so a row "
                    f"could be missed or come up again. {_ADVICE}"
                )
            if write.verb == "INSERT" and not await self._comes_last(named):
                raise RefusedError(
                    f"{cause} may insert a row into {table.name!r} within what is being scanned, "
                    f"so it could be migrated too. {_ADVICE}"
                )

    async def _comes_last(self, named: set[str]) -> bool:
        """Whether the scan follows a key that counts up, and an insert leaves it to the counter."""
        key = self.table.key
        is_by_key = all(scan.ordered_by == key for scan, _ in self.ahead)
        if len(key) > 1 or key[0] in named or not is_by_key:
            return False
        # SQLite's rowid and MongoDB's _id have no declared type.
        declared = (await self.table.value_types() or {}).get(key[0])
        return declared is None or declared.name in ("int", "uint")

    async def check_moved(self, key: Key) -> None:
        if await _any_holds(self.ahead[1:], key):
            raise RefusedError(f"the patch moves the row into a later range. {_ADVICE}")

    async def check_inserted(self, key: Key) -> None:
        if self.read is not None:
            raise RefusedError(f"it inserts a row into {self.table.name!r}, which {_SUBQUERY}")
        if key and await _any_holds(self.ahead, key):
            raise RefusedError(
                f"the row inserted into {self.table.name!r} lies within what is being scanned, "
                f"so it could be migrated too. {_ADVICE}"
            )


async def _any_holds(ranges: Sequence[tuple[Scan, Position | None]], key: Key) -> bool:
    for scan, upper in ranges:
        if upper is not None and await scan.holds(key, upper):
            return True
    return False
