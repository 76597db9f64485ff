"""What PostgreSQL's catalog says of a table, and whether that still holds."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import psycopg

from carpool.migrations.stores._postgres.compound import PostgresColumn, describe
from carpool.migrations.stores._postgres.connection import PostgresConnection
from carpool.migrations.stores._postgres.dialect import DIALECT, quoted
from carpool.migrations.stores._sql.schema import Column, Ordered
from carpool.migrations.stores._sql.words import Name

# The table, its partitions and the tables that inherit from it.
_TREE = """
WITH RECURSIVE tree (relid) AS (
  SELECT {oid}::oid
  UNION SELECT inhrelid FROM pg_catalog.pg_inherits JOIN tree ON inhparent = relid)
SELECT relid FROM tree"""

_RELATIVES = """
WITH RECURSIVE above (relid) AS (
  SELECT {oid}::oid
  UNION SELECT inhparent FROM pg_catalog.pg_inherits JOIN above ON inhrelid = relid)
SELECT nspname, relname FROM pg_catalog.pg_class c
JOIN pg_catalog.pg_namespace n ON n.oid = relnamespace
WHERE c.oid = ANY ({tree} || ARRAY(SELECT relid FROM above))"""

# DDL writes a new version of some catalog row, which has another xmin. The last value is true if
# the table was rewritten after this transaction's snapshot, in which it would then look empty.
_VERSION = """
SELECT to_regclass({name})::oid, row_security_active({oid}::oid),
  ARRAY(SELECT xmin::text FROM pg_catalog.pg_class WHERE oid = ANY ({tree})
    UNION ALL SELECT xmin::text FROM pg_catalog.pg_attribute WHERE attrelid = {oid}
    UNION ALL SELECT xmin::text FROM pg_catalog.pg_index WHERE indrelid = {oid}
    UNION ALL SELECT xmin::text FROM pg_catalog.pg_inherits WHERE inhparent = ANY ({tree})
    UNION ALL SELECT xmin::text FROM pg_catalog.pg_trigger WHERE tgrelid = ANY ({tree})
    UNION ALL SELECT xmin::text FROM pg_catalog.pg_rewrite WHERE ev_class = {oid} ORDER BY 1)::text,
  EXISTS (SELECT FROM pg_catalog.pg_class WHERE oid = ANY ({tree})
          AND relfilenode <> 0 AND relfilenode IS DISTINCT FROM pg_relation_filenode(oid))"""

_TRAITS = """
SELECT has_any_column_privilege(c.oid, 'SELECT'),
  c.relkind IN ('r', 'p') AND has_any_column_privilege(c.oid, 'UPDATE'),
  c.relkind IN ('r', 'p') AND has_table_privilege(c.oid, 'DELETE'),
  row_security_active(c.oid),
  c.relkind = 'r' AND cardinality({tree}) > 1,
  c.relkind NOT IN ('r', 'm') OR c.relhassubclass
  OR EXISTS (SELECT FROM pg_catalog.pg_inherits WHERE inhrelid = c.oid),
  c.relhasrules
  OR EXISTS (SELECT FROM pg_catalog.pg_trigger WHERE tgrelid = ANY ({tree}) AND NOT tgisinternal),
  EXISTS (SELECT FROM pg_catalog.pg_trigger t JOIN pg_catalog.pg_constraint k
          ON k.oid = t.tgconstraint WHERE tgrelid = ANY ({tree}) AND confrelid = ANY ({tree})
          AND (confdeltype NOT IN ('a', 'r') OR confupdtype NOT IN ('a', 'r'))),
  c.relkind NOT IN ('r', 'p') OR c.relhasrules OR row_security_active(c.oid)
  OR EXISTS (SELECT FROM pg_catalog.pg_trigger WHERE tgrelid = c.oid AND tgtype & 3 = 2),
  EXISTS (SELECT FROM pg_catalog.pg_class WHERE oid = ANY ({tree}) AND relkind = 'f'),
  c.relkind = 'r' AND NOT c.relhassubclass
  AND coalesce(pg_relation_size(nullif(c.reltoastrelid, 0)), 0) = 0,
  pg_relation_size(c.oid) > 8 << 20 AND NOT c.relhassubclass,
  has_table_privilege(c.oid, 'SELECT')
  AND NOT EXISTS (SELECT FROM pg_catalog.pg_class t LEFT JOIN pg_catalog.pg_am m ON m.oid = t.relam
    WHERE t.oid = ANY ({tree}) AND relkind <> 'p' AND amname IS DISTINCT FROM 'heap')
FROM pg_catalog.pg_class c WHERE c.oid = {oid}"""

# The type is the one under any domains, and has no length: an explicit cast to varchar(3) would
# cut a longer value short, where the assignment that follows refuses it.
_COLUMNS = """
WITH RECURSIVE based (attnum, typid) AS (
  SELECT attnum, atttypid FROM pg_catalog.pg_attribute WHERE attrelid = {oid}
  UNION ALL
  SELECT attnum, typbasetype FROM based JOIN pg_catalog.pg_type t ON t.oid = typid
  WHERE typtype = 'd')
SELECT a.attnum, a.attname, t.oid, format_type(t.oid, -1), t.typcategory = 'A', a.attnotnull,
  EXISTS (SELECT FROM pg_catalog.pg_constraint
          WHERE conrelid = {oid} AND contype = 'n' AND NOT convalidated AND conkey[1] = a.attnum),
  a.attgenerated <> '', a.attidentity = 'a', has_column_privilege(a.attrelid, a.attnum, 'SELECT'),
  nullif(a.attcollation, 0)::regcollation::text,
  (SELECT opcnamespace::regnamespace::text FROM pg_catalog.pg_opclass
   JOIN pg_catalog.pg_am m ON m.oid = opcmethod AND amname = 'btree'
   WHERE opcintype = t.oid AND opcdefault AND opcnamespace <> 'pg_catalog'::regnamespace)
FROM pg_catalog.pg_attribute a JOIN based USING (attnum)
JOIN pg_catalog.pg_type t ON t.oid = based.typid AND t.typtype <> 'd'
WHERE a.attrelid = {oid} AND a.attnum > 0 AND NOT a.attisdropped ORDER BY a.attnum"""

_INDEXES = """
SELECT c.relname, i.indisunique, i.indimmediate,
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
WHERE i.indrelid = {oid} ORDER BY i.indisprimary DESC, i.indexrelid"""

_KINDS = {
    **dict.fromkeys(["smallint", "integer", "bigint"], "int"),
    **dict.fromkeys(["text", "character varying"], "text"),
    **dict.fromkeys(["json[]", "jsonb[]"], "json[]"),
    "json": "json",
    "jsonb": "jsonb",
}
_DESCENDING, _NULLS_FIRST = 1, 2


class Relation(NamedTuple):
    oid: int
    schema: str
    bare_name: str

    @property
    def name(self) -> str:
        return self.bare_name if self.schema == "public" else f"{self.schema}.{self.bare_name}"

    @property
    def sql(self) -> str:
        return f"{DIALECT.quote(self.schema)}.{DIALECT.quote(self.bare_name)}"


class Traits(NamedTuple):
    may_select: bool
    may_update: bool
    may_delete: bool
    has_policies: bool  # row-level security applies to this role
    is_inherited: bool  # so its keys and NOT NULLs bind only some of the rows that it shows
    shares_rows: bool  # with a table above or below it, or behind it if it is a view
    has_triggers: bool  # or rules
    has_cascades: bool
    # The user's SQL is planned with a write, or runs before its first row: a view, a rule, a
    # policy, or a BEFORE trigger for each statement.
    joins_in_writes: bool
    has_foreign_rows: bool
    is_narrow: bool  # it has no value in TOAST, so its rows are small as stored
    is_large: bool  # no planner would read it all to find ten rows by their keys
    has_xmin: bool  # that this role can read. Other kinds of storage than the heap have none

    @property
    def has_side_effects(self) -> bool:
        return self.has_triggers or self.has_cascades


@dataclass(frozen=True)
class BTree:
    order: list[Ordered]
    is_unique: bool
    is_deferrable: bool

    @property
    def is_key(self) -> bool:
        return self.is_unique and all(each.column.not_null for each in self.order)


class Description:
    def __init__(self, connection: PostgresConnection, relation: Relation) -> None:
        self._connection, self.relation = connection, relation
        tree = connection.seek(_TREE.format(oid=relation.oid)).fetchall()
        self.tree = f"'{{{','.join(str(oid) for (oid,) in tree)}}}'::oid[]"
        # First, so that a change while the rest is read shows as a change.
        self._version = connection.run(self._about(_VERSION)).fetchall()
        traits = self._read(_TRAITS)
        self.traits = Traits(*traits[0] if traits else [False] * len(Traits._fields))
        self.names = [Name(relation.schema, relation.bare_name)]
        if self.traits.shares_rows:
            self.names += [Name(*row) for row in self._read(_RELATIVES)]
        self.computed: set[str] = set()
        self.unvalidated: list[str] = []  # NOT NULL NOT VALID
        self._operator_schemas: dict[str, str] = {}  # of the columns whose type is an extension's
        self._shape: list[tuple[str, int]] = []
        by_number = {number: self._column(*row) for number, *row in self._read(_COLUMNS)}
        indexes = self._read(_INDEXES)
        self.indexes = _btrees(indexes, by_number)
        keys = (each for each in self.indexes.values() if isinstance(each, BTree) and each.is_key)
        self.key_order = next((each.order for each in keys), [])
        if self.traits.is_inherited:
            # Only the key is checked in the tables below, so no other column is known to be there.
            key = [each.column for each in self.key_order]
            by_number = {n: replace(c, not_null=c in key) for n, c in by_number.items()}
            self.indexes = _btrees(indexes, by_number)
        self.columns = list(by_number.values())

    def _about(self, query: str) -> str:
        return query.format(oid=self.relation.oid, name=quoted(self.relation.sql), tree=self.tree)

    def _read(self, query: str) -> list[Any]:
        return self._connection.seek(self._about(query)).fetchall()

    def _column(self, name: str, type_oid: int, type_: str, is_array: bool, *facts: Any) -> Column:
        not_null, unvalidated, computed, always_identity, readable, collation, schema = facts
        self._shape.append((name, type_oid))
        if computed:
            self.computed.add(name)
        if unvalidated:
            self.unvalidated.append(name)
        if schema:
            self._operator_schemas[name] = schema
        return PostgresColumn(
            name,
            f"{self.relation.sql}.{DIALECT.quote(name)}",
            not_null=not_null and not unvalidated,
            generated=computed or always_identity,
            readable=readable,
            type=type_,
            kind=_KINDS.get(type_, "array" if is_array else ""),
            collation=collation or "",
            described=describe(self._connection.run, type_oid, type_),
        )

    def operator(self, column: Column, symbol: str) -> str:
        # Off the search path, citext's bare `>` would be text's, and disagree with its index.
        schema = self._operator_schemas.get(column.name)
        return f"OPERATOR({schema}.{symbol})" if schema else symbol

    def is_current(self) -> bool:
        """Takes the lock that keeps columns and indexes as they are until the transaction ends."""
        table = self.relation.sql
        source = f" FROM {table}" if self.traits.may_select else ""
        # The catalog's rows are those of the snapshot, but a row type is always the present one.
        shape = f"SELECT (NULL::{table}).*{source} LIMIT 0"
        try:
            cursor = self._connection.run(f"{shape}; {self._about(_VERSION)}")
        except (
            psycopg.errors.UndefinedTable,
            psycopg.errors.UndefinedObject,
            psycopg.errors.InvalidSchemaName,
        ):
            return False
        columns = [(each.name, each.type_code) for each in cursor.description or ()]
        cursor.nextset()
        version = cursor.fetchall()
        return columns == self._shape and version == self._version and not version[0][-1]


def _btrees(rows: list[Any], columns: dict[int, Column]) -> dict[str, BTree | str]:
    """Each index, or why it cannot be walked."""
    indexes: dict[str, BTree | str] = {}
    for name, unique, immediate, flaw, numbers, options, collations in rows:
        # INCLUDE columns have numbers but no options, and so drop out.
        entries = zip(numbers, options, collations, strict=False)
        indexes[name] = flaw or BTree(
            [_ordered(columns[number], *rest) for number, *rest in entries], unique, not immediate
        )
    return indexes


def _ordered(column: Column, option: int, collation: str | None) -> Ordered:
    own = "" if collation in (None, column.collation) else str(collation)
    return Ordered(column, bool(option & _DESCENDING), bool(option & _NULLS_FIRST), own)
