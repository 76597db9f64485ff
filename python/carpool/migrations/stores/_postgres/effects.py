"""The views, functions, triggers and foreign keys through which SQL reaches other tables."""

from collections.abc import Iterator, Sequence, Set

from carpool.migrations.stores._postgres.connection import PostgresConnection
from carpool.migrations.stores._postgres.dialect import DIALECT, quoted
from carpool.migrations.stores._protocol import Verb
from carpool.migrations.stores._sql.schema import Reference
from carpool.migrations.stores._sql.words import Name

_VIEWS = """
SELECT pg_get_viewdef(c.oid) FROM pg_catalog.pg_class c
JOIN pg_catalog.pg_namespace n ON n.oid = relnamespace
WHERE relname IN ({names}) AND relkind = 'v'
  AND (nspname IN ({schemas}) OR pg_table_is_visible(c.oid))"""
_FUNCTIONS = """
SELECT CASE prosrc WHEN '' THEN pg_get_functiondef(p.oid) ELSE prosrc END FROM pg_catalog.pg_proc p
JOIN pg_catalog.pg_namespace n ON n.oid = pronamespace AND nspname <> 'pg_catalog'
WHERE proname IN ({names}) AND (nspname IN ({schemas}) OR pg_function_is_visible(p.oid))"""
_TABLES = """
SELECT c.oid::text FROM pg_catalog.pg_class c JOIN pg_catalog.pg_namespace n ON n.oid = relnamespace
WHERE relname IN ({names}) AND relkind IN ('r', 'p', 'v', 'f')
  AND (nspname IN ({schemas}) OR '' IN ({schemas}) AND pg_table_is_visible(c.oid))"""
_TRIGGERS = """
SELECT prosrc FROM pg_catalog.pg_trigger JOIN pg_catalog.pg_proc p ON p.oid = tgfoid
WHERE tgrelid = {oid} AND NOT tgisinternal AND tgenabled <> 'D' AND tgtype & {bit} <> 0
UNION ALL SELECT pg_get_ruledef(oid) FROM pg_catalog.pg_rewrite
WHERE ev_class = {oid} AND ev_type = '{event}'"""
# Each one's bit in pg_trigger, and its number in pg_rewrite.
_EVENTS = {"INSERT": (4, 3), "DELETE": (8, 4), "UPDATE": (16, 2)}
_NAMES = """ARRAY(SELECT attname::text FROM unnest({0}key) WITH ORDINALITY AS u (number, place)
  JOIN pg_catalog.pg_attribute ON attrelid = {0}relid AND attnum = number ORDER BY place)"""
_REFERENCES = f"""
SELECT n.nspname, c.relname, {_NAMES.format("con")}, {_NAMES.format("conf")},
  confdeltype, confupdtype,
  row_security_active(c.oid) OR NOT has_any_column_privilege(c.oid, 'SELECT')
FROM pg_catalog.pg_constraint JOIN pg_catalog.pg_class c ON c.oid = conrelid
JOIN pg_catalog.pg_namespace n ON n.oid = c.relnamespace
WHERE contype = 'f' AND (conparentid = 0 OR NOT c.relispartition) AND (confrelid = $1::regclass
  OR conparentid = 0 AND confrelid IN (SELECT relid FROM pg_partition_tree($1::regclass)))"""
_RULES = {"c": "CASCADE", "n": "SET NULL", "d": "SET DEFAULT"}


def _listed(spellings: Sequence[str]) -> str:
    return ", ".join(map(quoted, {*spellings, *map(str.lower, spellings)}))


def bodies(connection: PostgresConnection, views: Set[Name], functions: Set[Name]) -> Iterator[str]:
    for wanted, query in (views, _VIEWS), (functions, _FUNCTIONS):
        if wanted:
            schemas, names = map(_listed, zip(*wanted, strict=True))
            yield from (
                sql for (sql,) in connection.run(query.format(names=names, schemas=schemas))
            )


def oids(connection: PostgresConnection, table: Name) -> list[str]:
    """Of the tables that this may stand for. Unlike a cast, it needs no privilege."""
    query = _TABLES.format(names=_listed([table.name]), schemas=_listed([table.schema]))
    return [oid for (oid,) in connection.run(query)]


def triggers(connection: PostgresConnection, oid: str, verb: Verb) -> list[str]:
    bit, event = _EVENTS[verb]
    return [sql for (sql,) in connection.run(_TRIGGERS.format(oid=oid, bit=bit, event=event))]


def references(connection: PostgresConnection, table: str) -> list[Reference]:
    """`table` is its oid, or SQL for it."""
    rows = connection.run(_REFERENCES, [table])
    return [
        Reference(
            Name(schema, name),
            f"{DIALECT.quote(schema)}.{DIALECT.quote(name)}",
            columns,
            targets,
            _RULES.get(on_delete, ""),
            _RULES.get(on_update, ""),
            is_hidden,
        )
        for schema, name, columns, targets, on_delete, on_update, is_hidden in rows
    ]
