"""A PostgreSQL table: its values, and reading its rows."""

import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import datetime
from typing import Any

from carpool.migrations._model.errors import RefusedError, SetupError, resolve, shown
from carpool.migrations._model.plan import Sorting
from carpool.migrations._model.types import ValueType
from carpool.migrations.stores._postgres import compound
from carpool.migrations.stores._postgres.catalog import BTree, Description
from carpool.migrations.stores._postgres.connection import PostgresConnection
from carpool.migrations.stores._postgres.dialect import DIALECT, quoted
from carpool.migrations.stores._postgres.types import value_types
from carpool.migrations.stores._postgres.values import JSON_KINDS, MOMENTS, is_aware
from carpool.migrations.stores._postgres.writes import Writes
from carpool.migrations.stores._protocol import Got, Key, ReadBudget, Selection, WriteIgnoredError
from carpool.migrations.stores._sql.dialect import Params
from carpool.migrations.stores._sql.pages import Pager, Pages, Tuples, by_column
from carpool.migrations.stores._sql.schema import Column, Index, Ordered
from carpool.migrations.stores._sql.table import Intent, Rows, SqlTable, Targets
from carpool.migrations.stores._sql.text import where

_INSERTED = """
SELECT sum(pg_stat_get_xact_tuples_inserted(oid)) FROM pg_catalog.pg_class
WHERE oid = ANY ({tree}) AND relkind = 'r' AND current_setting('track_counts')::boolean"""
_PLACE = Column("place", "", kind="int")
# Up to this many rows by the planner's guess, counting them is quick enough.
_WORTH_COUNTING = 50_000
_NARROW_PAGE_ROWS = 1024
_PLAIN_TYPES = "boolean", "bytea", "numeric", "uuid"


class PostgresTable(SqlTable):
    connection: PostgresConnection

    def __init__(self, connection: PostgresConnection, described: Description) -> None:
        self.connection, self._described, self._traits = connection, described, described.traits
        self.name, self.sql = described.relation.name, described.relation.sql
        self.names = described.names
        self.bare_sql = DIALECT.quote(described.relation.bare_name)  # as FOR UPDATE OF needs it
        self.visible, self.computed = described.columns, described.computed
        self.columns = {column.name: column for column in self.visible}
        self.key_order, self.by_key = described.key_order, self.sql
        self.identity = [each.column for each in self.key_order]
        self.key = tuple(column.name for column in self.identity)
        # Each unique index's columns, and whether its check can be deferred.
        self.unique: dict[frozenset[str], bool] = {
            frozenset(each.column.name for each in index.order): index.is_deferrable
            for index in described.indexes.values()
            if isinstance(index, BTree) and index.is_unique
        }
        self.has_side_effects = self._traits.shares_rows or self._traits.has_side_effects
        self.has_triggers = self._traits.has_triggers
        self.hides_rows = self._traits.has_policies
        # Even a narrow table's pages start small: a value may be compressed a hundredfold in place.
        self.pager = Pager(most=_NARROW_PAGE_ROWS) if self._traits.is_narrow else Pager()
        self._writes = Writes(connection, described)
        self._decoders = {column.name: self._decoder(column) for column in self.visible}

    def _decoder(self, column: Column) -> compound.Decoder | None:
        assert isinstance(column, compound.PostgresColumn)
        json = self.connection.json
        if column.kind in JSON_KINDS:
            return json.loads if column.kind == "jsonb" else json.loads_verbatim
        return compound.decoder(self.connection.driver, column.described)

    def is_current(self) -> bool:
        return self._described.is_current()

    def check(self, selection: Selection) -> None:
        if not self.key and (columns := self._described.unvalidated):
            raise SetupError(
                f"table {self.name!r} has no key: column {columns[0]!r} is NOT NULL NOT VALID, so "
                "it may hold NULLs. Run ALTER TABLE ... VALIDATE CONSTRAINT, or add a primary key."
            )
        super().check(selection)
        if self._traits.is_inherited:
            self._check_inherited_keys()

    def _check_inherited_keys(self) -> None:
        """No index spans tables that inherit from one another, so only reading them all tells."""
        key = ", ".join(map(DIALECT.collated, self.key_order))
        nulls = " OR ".join(f"{DIALECT.collated(each)} IS NULL" for each in self.key_order)
        sql = f"SELECT {key} FROM {self.sql} GROUP BY {key} HAVING count(*) > 1 OR {nulls} LIMIT 1"
        for values in self.connection.run(sql):
            raise SetupError(
                f"other tables inherit from {self.name!r}, and among them ({', '.join(self.key)}) "
                f"is not a key: ({', '.join(map(shown, values))}) is NULL or belongs to several "
                "rows. Make the keys distinct, or detach those tables and migrate each by itself."
            )

    def value_types(self) -> dict[str, ValueType]:
        return value_types(self.connection, self._described.relation.oid)

    def index(self, name: str) -> Index:
        indexes = self._described.indexes
        if name not in indexes:
            name = name.removeprefix(f"{self._described.relation.schema}.")
        name = resolve("index", name, indexes, f"table {self.name!r}")
        if isinstance(index := indexes[name], str):
            raise self.unwalkable(name, index)
        indexed = set(map(DIALECT.collated, index.order))
        ties = [each for each in self.key_order if DIALECT.collated(each) not in indexed]
        is_key = index.is_key and not self._traits.is_inherited
        return Index(self.sql, index.order, [] if is_key else ties)

    def sorting(self, ordered: Ordered) -> Sorting:
        column = ordered.column
        return Sorting(
            column.name,
            ordered.descending,
            ordered.nulls_first,
            ordered.collation or column.collation,
            "" if column.kind == "int" else column.kind or column.type,
        )

    def shown(self, column: Column) -> str:
        # As text, so that its size is known and a document that is not needed is not parsed.
        return f"{column.sql}::text" if column.kind in JSON_KINDS else column.sql

    def exact(self, column: Column) -> str:
        return column.sql if column.kind in ("int", "text") else f"{column.sql}::text"

    def decoder(self, column: Column) -> Callable[[Any], Any] | None:
        return self._decoders[column.name]

    def encode(self, column: Column, value: Any) -> Any:
        if type(value) is int and column.kind == "int":
            return value
        return self.connection.encoder.text(column, value, stored=False)

    def assigned(self, params: Params, column: Column, value: Any) -> str:
        return self.literal(
            params, column, self.connection.encoder.text(column, value, stored=True)
        )

    def literal(self, params: Params, column: Column, exact: Any) -> str:
        if type(exact) is int:
            return str(exact)
        # As a number, not as the column's type: 2.0 is a fine integer, and 1.5 a fine bound.
        if column.kind == "int" and exact is not None:
            return f"{quoted(exact)}::{'bigint' if exact.isdecimal() else 'numeric'}"
        return f"{quoted(exact)}::{column.type}"

    def user_literal(self, params: Params, column: Column, value: Any) -> str:
        if isinstance(value, datetime) and column.type in MOMENTS:
            # As its own type, so that a bound at noon on a date is not taken for midnight.
            return f"{quoted(value.isoformat())}::timestamp{'tz' * is_aware(value)}"
        return super().user_literal(params, column, value)

    def is_lossless(self, column: Column) -> bool:
        # The others have an array's bounds and json's spacing, among more.
        is_plain = column.kind in ("int", "text", "jsonb") or column.type in _PLAIN_TYPES
        return is_plain and not column.generated

    def version(self, columns: Sequence[Column], fingerprints: Sequence[str]) -> str | None:
        # With any of these, a row that is not written need not have changed.
        traits = self._traits
        is_plain = not (traits.has_triggers or traits.has_policies or traits.is_inherited)
        return f"{self.sql}.xmin" if traits.has_xmin and is_plain else None

    def fingerprint(self, column: Column) -> str:
        size = f"pg_column_size({column.sql})"
        return (
            f"CASE WHEN {size} > 2000 THEN {size} ELSE hashtextextended({column.sql}::text, 0) END"
        )

    def operator(self, column: Column, symbol: str) -> str:
        return self._described.operator(column, symbol)

    def _equal(self, left: str, column: Column, right: str) -> str:
        return f"{left} {self.operator(column, '=')} {right}"

    def compare(self, ordered: Ordered, one: Any, other: Any) -> int:
        if type(one) is int and type(other) is int:
            return (one > other) - (one < other)
        column = ordered.column
        left, right = (self.literal({}, column, each) for each in (one, other))
        if collation := ordered.collation or column.collation:
            left += f" COLLATE {collation}"
        tests = ", ".join(f"{left} {self.operator(column, symbol)} {right}" for symbol in "><")
        ((greater, less),) = self.connection.run(f"SELECT {tests}").fetchall()
        return int(greater - less)

    def _locks(self) -> bool:
        """Whether to lock the rows that are read. What this role cannot write needs no lock."""
        traits = self._traits
        if not (self.connection.locking and (traits.may_update or traits.may_delete)):
            return False
        # Locking takes the UPDATE privilege, and silently leaves out what a policy would deny it.
        if traits.has_policies or not traits.may_update:
            raise self.connection.do_without_locks()
        return True

    def lock(self, rows: Iterable[Rows], count: int) -> None:
        if self.connection.locking and self._traits.may_update:
            return
        # Under REPEATABLE READ, locking a row that has changed since it was read is a conflict.
        lockable = rows if self._traits.may_update else ()
        locked = sum(len(self.seek(f"{some.select('1')} FOR SHARE", {})) for some in lockable)
        if locked < count and (self._traits.has_policies or not self._traits.may_update):
            raise RefusedError(
                f"this role may not update this row of {self.name!r}, and so cannot lock it while "
                "what was written from it commits. Grant UPDATE on any one column."
            )

    def _unmoved(self, order: Sequence[Ordered]) -> str:
        """After a wait for a row's lock the server returns its new version, in the old's place.

        This subquery still sees the old, and so drops a row that has moved meanwhile.
        """
        same = [self._equal(f"was.{DIALECT.quote(c.name)}", c, c.sql) for c in self.identity] + [
            f"was.{DIALECT.quote(each.column.name)} IS NOT DISTINCT FROM {each.column.sql}"
            for each in order
            if each.column not in self.identity
        ]
        return f"EXISTS (SELECT FROM {self.sql} AS was{where(same)} OFFSET 0)"

    def seek(self, sql: str, params: Params) -> Tuples:
        return self.connection.seek(sql).fetchall()

    def read(self, select: str, rows: Rows, order: Sequence[Ordered], limit: int) -> Pages:
        connection, output, lock = self.connection, self.connection.output, ""
        if self._locks():
            rows = rows._replace(conditions=[*rows.conditions, self._unmoved(order)])
            lock = " FOR NO KEY UPDATE"
        if output.differs:
            # Each row is tested under the user's settings, and then rendered under exact ones.
            tests = [f"{output.text_of(each, exact=False)}::boolean" for each in rows.filters]
            rows = rows._replace(filters=tests)

        def run_filtered(sql: str) -> Any:
            cursor = connection.run(sql, exact=False)
            output.forget()
            return cursor

        sql = f"{rows.select(select)} LIMIT {limit}{lock}"
        run = run_filtered if rows.filters else connection.seek
        return connection.pages(sql, limit, self.pager, run)

    def join(
        self,
        select: str,
        columns: Sequence[Column],
        wanted: Sequence[Key],
        conditions: list[str],
        intent: Intent,
    ) -> Pages:
        source, params = "(SELECT 0) AS carpool_rows (carpool_0)", list[str]()
        if columns:
            lists = [range(len(wanted)), *by_column(wanted)]
            unnest = self.connection.encoder.unnest
            source, (_, *values), params = unnest([_PLACE, *columns], lists, stored=False)
            pairs = zip(columns, values, strict=True)
            conditions = [self._equal(c.sql, c, value) for c, value in pairs] + conditions
        sql = f"SELECT {select}, carpool_0 FROM {source}, {self.sql}{where(conditions)}"
        is_unique = frozenset(column.name for column in columns) in self.unique
        if self.key and not is_unique:
            sql += f" ORDER BY carpool_0, {', '.join(map(DIALECT.sorted, self.key_order))}"
        return self._looked_up(sql, params, len(wanted) if is_unique else math.inf, intent)

    def get_many(self, keys: Sequence[Any], budget: ReadBudget) -> Got:
        (key,) = self.identity
        if key.kind != "int" or set(map(type, keys)) != {int}:
            return super().get_many(keys, budget)
        # Integers are equal in Python just when they are here, so the server need not pair them up.
        array, array_type, _ = self.connection.encoder.column(key, sorted(keys), exact=True)
        wanted = f"{key.sql} = ANY ((SELECT $1::{array_type})::{array_type})"
        sql = f"SELECT {self.whole_row} FROM {self.sql} WHERE {wanted}"
        pages = self._looked_up(sql, [array], len(keys), Intent.READ)
        found, nbytes = self.pager.gather(pages, budget)
        return self._got(found, self.visible.index(key), keys, nbytes)

    def _looked_up(self, sql: str, params: list[str], limit: float, intent: Intent) -> Pages:
        if self._locks():
            # Shared, so that shards which look up the same rows do not wait for each other.
            strength = "SHARE" if intent is Intent.READ else "NO KEY UPDATE"
            sql += f" FOR {strength} OF {self.bare_sql}"
        run = functools.partial(self.connection.run, params=params)
        return self.connection.pages(sql, limit, self.pager, run)

    def estimate(self, rows: Rows) -> int:
        ((plan,),) = self.connection.run(f"EXPLAIN (FORMAT JSON) {rows.select('')}").fetchall()
        if (guess := int(plan[0]["Plan"]["Plan Rows"])) <= _WORTH_COUNTING:
            # The guess may be far too low, so the count is bounded too.
            sql = (
                f"SELECT count(*) FROM ({rows.select('')} LIMIT {20 * _WORTH_COUNTING}) AS counted"
            )
            guess = self.connection.run(sql).fetchall()[0][0]
        return guess

    def insert(
        self, columns: Sequence[Column], rows: Sequence[Sequence[Any]], unique: Sequence[str]
    ) -> list[Key]:
        is_deferrable = self.unique.get(frozenset(unique))
        before = self._inserted()
        keys = self._writes.insert(columns, rows, () if is_deferrable else unique)
        # A trigger that moves the row to a child table gives no key either, but has made the write.
        if before is not None and not all(keys) and (self._inserted() or 0) < before + len(rows):
            raise WriteIgnoredError(self.name)
        return keys

    def _inserted(self) -> int | None:
        """The server's count for this transaction, if a trigger or rule could leave a row out."""
        if not self.has_triggers or self._traits.has_foreign_rows:
            return None
        ((count,),) = self.connection.run(_INSERTED.format(tree=self._described.tree))
        return None if count is None else int(count)

    def update_where(self, rows: Rows, assignments: str) -> int:
        return self._writes.write_where(f"UPDATE {self.sql} SET {assignments}", rows)

    def delete_where(self, rows: Rows) -> int:
        return self._writes.write_where(f"DELETE FROM {self.sql}", rows)

    def update_rows(
        self, targets: Targets, values: Mapping[Column, Sequence[Any]], kept: Sequence[Column]
    ) -> int:
        return self._writes.update_rows(targets, values, kept)

    def delete_rows(self, targets: Targets) -> int:
        return self._writes.delete_rows(targets)

    def other_rows_changed(self) -> int | None:
        return self._writes.other_rows_changed()
