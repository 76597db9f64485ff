"""A PostgreSQL table: what the catalog says of it, and its bulk statements."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from datetime import datetime
from typing import TYPE_CHECKING, Any

from carpool.migrations._model.errors import RefusedError, resolve
from carpool.migrations._model.values import Row
from carpool.migrations.stores._postgres.values import MOMENTS, array, is_aware, quoted
from carpool.migrations.stores._protocol import Key
from carpool.migrations.stores._sql.keyset import Column, Ordered
from carpool.migrations.stores._sql.pages import Pager, Pages, Tuples, by_column
from carpool.migrations.stores._sql.store import Params, SqlTable, where
from carpool.migrations.stores._sql.text import quote

if TYPE_CHECKING:
    from carpool.migrations.stores._postgres.store import PostgresStore

_TABLES = """
SELECT c.oid, n.nspname, c.relname, pg_table_is_visible(c.oid)
FROM pg_catalog.pg_class c JOIN pg_catalog.pg_namespace n ON n.oid = c.relnamespace
WHERE c.relkind IN ('r', 'p', 'v', 'm', 'f') AND """
_NAMED = "(c.relname::text = $1 OR n.nspname || '.' || c.relname = $1)"
_ANY = "n.nspname NOT IN ('pg_catalog', 'information_schema')"

_TRAITS = """
SELECT c.relkind IN ('r', 'p') AND has_any_column_privilege(c.oid, 'UPDATE'),
  c.relkind IN ('r', 'p') AND has_table_privilege(c.oid, 'DELETE'),
  row_security_active(c.oid),
  c.relkind NOT IN ('r', 'm') OR c.relhassubclass OR c.relispartition OR c.relhasrules
  OR EXISTS (SELECT FROM pg_catalog.pg_trigger WHERE tgrelid = c.oid AND NOT tgisinternal)
  OR EXISTS (SELECT FROM pg_catalog.pg_constraint WHERE confrelid = c.oid
             AND (confdeltype NOT IN ('a', 'r') OR confupdtype NOT IN ('a', 'r'))),
  c.relkind = 'r' AND NOT c.relhassubclass
  AND coalesce(pg_relation_size(nullif(c.reltoastrelid, 0)), 0) = 0
FROM pg_catalog.pg_class c WHERE c.oid = $1::oid"""

# The type is the one under any domains, and has no length: an explicit cast to varchar(3) would
# cut a longer value short, where the assignment that follows refuses it.
_COLUMNS = """
WITH RECURSIVE based (attnum, typid) AS (
  SELECT attnum, atttypid FROM pg_catalog.pg_attribute WHERE attrelid = $1::oid
  UNION ALL
  SELECT attnum, typbasetype FROM based JOIN pg_catalog.pg_type t ON t.oid = typid
  WHERE typtype = 'd')
SELECT a.attnum, a.attname, a.attnotnull, a.attgenerated <> '' OR a.attidentity = 'a',
  format_type(t.oid, -1), t.typcategory = 'A', nullif(a.attcollation, 0)::regcollation::text,
  a.attgenerated <> '',
  (SELECT opcnamespace::regnamespace::text FROM pg_catalog.pg_opclass
   JOIN pg_catalog.pg_am m ON m.oid = opcmethod AND amname = 'btree'
   WHERE opcintype = t.oid AND opcdefault AND opcnamespace <> 'pg_catalog'::regnamespace)
FROM pg_catalog.pg_attribute a JOIN based USING (attnum)
JOIN pg_catalog.pg_type t ON t.oid = based.typid AND t.typtype <> 'd'
WHERE a.attrelid = $1::oid AND a.attnum > 0 AND NOT a.attisdropped ORDER BY a.attnum"""

_INDEXES = """
SELECT c.relname, i.indisprimary, i.indisunique,
  CASE WHEN m.amname <> 'btree' THEN 'it is a ' || m.amname || ' index'
       WHEN i.indpred IS NOT NULL THEN 'it is partial'
       WHEN i.indexprs IS NOT NULL THEN 'it is on an expression'
       WHEN NOT i.indisvalid THEN 'it is not valid'
       WHEN EXISTS (SELECT FROM pg_catalog.pg_opclass o
                    WHERE o.oid = ANY (i.indclass::oid[]) AND NOT o.opcdefault)
         THEN 'it has an operator class of its own' END,
  i.indkey::int2[], i.indoption::int2[],
  ARRAY(SELECT nullif(each, 0)::regcollation::text FROM unnest(i.indcollation::oid[]) AS each)
FROM pg_catalog.pg_index i JOIN pg_catalog.pg_class c ON c.oid = i.indexrelid
JOIN pg_catalog.pg_am m ON m.oid = c.relam
WHERE i.indrelid = $1::oid ORDER BY i.indisprimary DESC, i.indexrelid"""

# The server's own count, which includes what triggers and cascades did.
_WRITTEN = """
SELECT sum(pg_stat_get_xact_tuples_updated(relid) + pg_stat_get_xact_tuples_deleted(relid))
FROM (SELECT $1::oid AS relid UNION SELECT relid FROM pg_partition_tree($1::oid)) AS tree"""

_KINDS = {
    **dict.fromkeys(["smallint", "integer", "bigint"], "int"),
    **dict.fromkeys(["text", "character varying"], "text"),
    **dict.fromkeys(["json[]", "jsonb[]"], "json[]"),
    "json": "json",
    "jsonb": "jsonb",
}
_JSON = "json", "jsonb"
_PLACE = Column("place", "", kind="int")
_DESCENDING, _NULLS_FIRST = 1, 2
# Up to this many rows by the planner's guess, counting them is quick enough.
_WORTH_COUNTING = 2_000_000
# For a table with no value in TOAST, whose rows are therefore small.
_NARROW_PAGE_ROWS = 512


class PostgresTable(SqlTable):
    store: PostgresStore
    _written = 0

    def __init__(self, store: PostgresStore, name: str) -> None:
        self.store = store
        tables = self._by_name(_NAMED, name)
        if name not in tables:
            tables = self._by_name(_ANY)
            name = resolve("table", name, tables)
        oid, schema, self._bare_name = tables[name]
        self._oid, self.schema, self.sql = oid, schema, f"{quote(schema)}.{quote(self._bare_name)}"
        self.name = self._bare_name if schema == "public" else f"{schema}.{self._bare_name}"
        (traits,) = store.run(_TRAITS, [oid]).fetchall()
        self._may_update, self._may_delete, self._has_policies, self.entangled, narrow = traits
        self.pager = Pager(first=_NARROW_PAGE_ROWS, most=_NARROW_PAGE_ROWS) if narrow else Pager()

        by_number, self.computed = {}, set[str]()
        for number, column, *traits in store.run(_COLUMNS, [oid]):
            not_null, generated, type_, is_array, collation, computed, operators_in = traits
            by_number[number] = Column(
                column,
                f"{self.sql}.{quote(column)}",
                not_null,
                generated,
                type_,
                _KINDS.get(type_, "array" if is_array else ""),
                f" COLLATE {collation}" if collation else "",
                operators_in or "",
            )
            if computed:
                self.computed.add(column)
        self.visible = list(by_number.values())
        self.columns = {column.name: column for column in self.visible}

        self._indexes: dict[str, tuple[list[Ordered], bool] | str] = {}
        self.key_order, self.by_key = [], self.sql
        for index, _, unique, flaw, numbers, options, collations in store.run(_INDEXES, [oid]):
            if flaw:
                self._indexes[index] = flaw
                continue
            # INCLUDE columns have numbers but no options, and so drop out.
            order = [
                _ordered(by_number[number], option, collation)
                for number, option, collation in zip(numbers, options, collations, strict=False)
            ]
            is_key = unique and all(each.column.not_null for each in order)
            self._indexes[index] = order, is_key
            if is_key and not self.key_order:
                self.key_order = order
        self.identity = [each.column for each in self.key_order]
        self.key = tuple(column.name for column in self.identity)

    def _by_name(self, condition: str, *params: str) -> dict[str, tuple[int, str, str]]:
        """Tables under each name that they go by. A name with a dot in it beats schema.table."""
        found = self.store.run(_TABLES + condition, params).fetchall()
        bare = {name: (oid, schema, name) for oid, schema, name, visible in found if visible}
        return {f"{schema}.{name}": (oid, schema, name) for oid, schema, name, _ in found} | bare

    def index(self, name: str) -> tuple[str, list[Ordered], list[Ordered]]:
        if name not in self._indexes:
            name = name.removeprefix(f"{self.schema}.")
        name = resolve("index", name, self._indexes, f"table {self.name!r}")
        index = self._indexes[name]
        if isinstance(index, str):
            raise self.unwalkable(name, index)
        order, is_key = index
        indexed = {each.sql for each in order}
        ties = [] if is_key else [each for each in self.key_order if each.sql not in indexed]
        return self.sql, order, ties

    def pages(self, sql: str, params: Any, limit: float) -> Pages:
        return self.store.pages(sql, params, limit, self.pager)

    def shown(self, column: Column) -> str:
        # As text, so that its size is known and a document that is not needed is not parsed.
        return f"{column.sql}::text" if column.kind in _JSON else column.sql

    def exact(self, column: Column) -> str:
        return column.sql if column.kind in ("int", "text") else f"{column.sql}::text"

    def decode(self, columns: Sequence[Column], rows: Tuples) -> list[Row]:
        decoded = super().decode(columns, rows)
        loads = self.store.json.loads
        for name in (column.name for column in columns if column.kind in _JSON):
            for row in decoded:
                if row[name] is not None:
                    row[name] = loads(row[name])
        return decoded

    def encode(self, column: Column, value: Any) -> Any:
        if type(value) is int and column.kind == "int":
            return value
        return self.store.encoder.text(column, value)

    def literal(self, params: Params, column: Column, value: Any) -> str:
        if isinstance(value, datetime) and column.type in MOMENTS:
            # As its own type, so that a bound at noon on a date is not taken for midnight.
            return f"{quoted(value.isoformat())}::timestamp{'tz' * is_aware(value)}"
        return super().literal(params, column, value)

    def as_read(self, column: Column, values: list[Any], read: Iterable[Any]) -> list[Any]:
        if column.kind != "json":
            return values
        # Unlike jsonb, json keeps its spacing and repeated keys, which parsing loses.
        dumps, loads = self.store.json.dumps, self.store.json.loads
        return [
            _Text(text)
            if text is not None and self.encode(column, value) == dumps(loads(text))
            else value
            for value, text in zip(values, read, strict=True)
        ]

    def _locks(self) -> bool:
        """Whether to lock the rows that are read. What this role cannot write needs no lock."""
        if not (self.store.locking and (self._may_update or self._may_delete)):
            return False
        # Locking takes the UPDATE privilege, and silently leaves out what a policy would deny it.
        if self._has_policies or not self._may_update:
            raise self.store.do_without_locks()
        return True

    def locked(self, order: Sequence[Ordered]) -> tuple[list[str], str]:
        if not self._locks():
            return [], ""
        # After waiting for a row's lock the server returns its new version, in the old one's
        # place. The subquery still sees the old, and so drops a row that has moved meanwhile.
        same = [f"was.{quote(c.name)} {c.op('=')} {c.sql}" for c in self.identity] + [
            f"was.{quote(each.column.name)} IS NOT DISTINCT FROM {each.column.sql}"
            for each in order
            if each.column not in self.identity
        ]
        pin = f"EXISTS (SELECT FROM {self.sql} AS was{where(same)} OFFSET 0)"
        return [pin], " FOR NO KEY UPDATE"

    def estimate(self, source: str, params: Params) -> int:
        ((plan,),) = self.store.run(f"EXPLAIN (FORMAT JSON) SELECT FROM {source}").fetchall()
        guess = int(plan[0]["Plan"]["Plan Rows"])
        return guess if guess > _WORTH_COUNTING else super().estimate(source, params)

    def _unnest(
        self, columns: Sequence[Column], lists: Iterable[Sequence[Any]], *, exact: int = 0
    ) -> tuple[str, list[str], list[str]]:
        """A FROM item that gives these lists side by side, SQL for each value, and parameters.

        The first `exact` lists came from `exact`, and are not encoded again.
        """
        arrays, values, params = [], [], []
        for at, (column, items) in enumerate(zip(columns, lists, strict=True)):
            kinds = set(map(type, items))
            if column.kind == "int" and kinds == {int}:
                params.append("{" + repr(list(items))[1:-1] + "}")
                array_type, cast = "bigint[]", ""
            else:
                if at >= exact and (kinds != {str} or column.kind in _JSON):
                    text = self.store.encoder.text
                    items = [v if type(v) is _Text else text(column, v) for v in items]
                params.append(array(items))
                array_type = "text[]"
                cast = "::numeric" if column.kind == "int" else f"::{column.type}"
            # The subquery hides the array's length from the planner. Expecting a few rows, it
            # probes the index for each in turn, and never joins them against the whole table.
            arrays.append(f"unnest((SELECT ${at + 1}::{array_type})) AS c{at}")
            values.append(f"carpool_rows.c{at}{cast}")
        # In a select list, unlike in FROM, the server does not copy the rows into a store first.
        return f"(SELECT {', '.join(arrays)}) AS carpool_rows", values, params

    def _matches(self, values: Sequence[str]) -> str:
        pairs = zip(self.key_order, values, strict=False)
        return where(f"{each.sql} {each.column.op('=')} {value}" for each, value in pairs)

    def update_rows(
        self, columns: Sequence[Column], identities: Sequence[Any], values: Sequence[Any]
    ) -> None:
        width = len(self.identity)
        source, sql, params = self._unnest(
            [*self.identity, *columns], [*identities, *values], exact=width
        )
        pairs = zip(columns, sql[width:], strict=True)
        assignments = ", ".join(f"{quote(column.name)} = {value}" for column, value in pairs)
        update = f"UPDATE {self.sql} SET {assignments} FROM {source}{self._matches(sql)}"
        self._write(update, params, identities)

    def delete_rows(self, identities: Sequence[Any]) -> None:
        source, sql, params = self._unnest(self.identity, identities, exact=len(self.identity))
        delete = f"DELETE FROM {self.sql} USING {source}{self._matches(sql)}"
        self._write(delete, params, identities)

    def _write(self, sql: str, params: list[str], identities: Sequence[Any]) -> None:
        expected = len(set(zip(*identities, strict=True)) if self.entangled else identities[0])
        count = self.store.run(sql, params).rowcount
        self._written += count
        if count > expected:
            raise RefusedError(
                "several rows have this key, in tables that inherit from one another"
            )
        if count < expected and self._has_policies:
            raise RefusedError("row-level security lets this role read the row, but not write it")

    def strays(self) -> int:
        return int(self.store.run(_WRITTEN, [self._oid]).fetchall()[0][0]) - self._written

    def _joined(self, columns: Sequence[Column], wanted: Sequence[Key], nulls: list[str]) -> Pages:
        source, params, conditions = "(SELECT 0) AS carpool_rows (c0)", list[str](), nulls
        if columns:
            lists = [range(len(wanted)), *by_column(wanted)]
            source, (_, *values), params = self._unnest([_PLACE, *columns], lists)
            pairs = zip(columns, values, strict=True)
            conditions = [
                f"{column.sql} {column.op('=')} {value}" for column, value in pairs
            ] + nulls
        by_key = tuple(column.name for column in columns) == self.key and bool(self.key)
        order = ", ".join(each.sorted() for each in self.key_order)
        # Shared, so that shards which look up the same rows do not wait for each other.
        lock = self._locks()
        sql = (
            f"SELECT {', '.join(map(self.shown, self.visible))}, carpool_rows.c0 "
            f"FROM {source}, {self.sql}{where(conditions)}"
            + (f" ORDER BY carpool_rows.c0, {order}" if order and not by_key else "")
            + (f" FOR SHARE OF {quote(self._bare_name)}" if lock else "")
        )
        return self.pages(sql, params, len(wanted) if by_key else math.inf)


class _Text(str):
    """A column's own text, to be sent as it is."""


def _ordered(column: Column, option: int, collation: str | None) -> Ordered:
    collate = f" COLLATE {collation}" if collation else ""
    descending, nulls_first = bool(option & _DESCENDING), bool(option & _NULLS_FIRST)
    return Ordered(column, descending, nulls_first, "" if collate == column.collate else collate)
