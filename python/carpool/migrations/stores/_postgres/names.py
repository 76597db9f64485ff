"""Finding tables and schemas by name, at a cost that does not grow with the number of tenants."""

from collections.abc import Sequence

from carpool.migrations._model.errors import resolve
from carpool.migrations.stores._postgres.catalog import Relation
from carpool.migrations.stores._postgres.connection import PostgresConnection
from carpool.migrations.stores._postgres.dialect import DIALECT, quoted

_TABLES = """
SELECT c.oid, n.nspname, c.relname, pg_table_is_visible(c.oid)
FROM pg_catalog.pg_class c JOIN pg_catalog.pg_namespace n ON n.oid = c.relnamespace
WHERE c.relkind IN ('r', 'p', 'v', 'm', 'f') AND """
_OF_USERS = "nspname !~ '^pg_' AND nspname <> 'information_schema'"


def _oid(schema: str, name: str) -> str:
    """Unlike to_regclass, this needs no right to use the schema."""
    return (
        f"(SELECT oid FROM pg_catalog.pg_class WHERE relname = {quoted(name)} AND relnamespace = "
        f"(SELECT oid FROM pg_catalog.pg_namespace WHERE nspname = {quoted(schema)}))"
    )


def _tables(connection: PostgresConnection, condition: str) -> list[tuple[Relation, bool]]:
    """Each says whether it is on the search path."""
    return [(Relation(*row[:3]), row[3]) for row in connection.run(_TABLES + condition)]


def _among(connection: PostgresConnection, oids: Sequence[str]) -> list[tuple[Relation, bool]]:
    return _tables(connection, f"c.oid = ANY (ARRAY[{', '.join(oids)}])")


def _qualified(name: str) -> list[str]:
    """Either part of schema.table may have dots of its own."""
    return [_oid(name[:at], name[at + 1 :]) for at, each in enumerate(name[:128]) if each == "."]


def existing(connection: PostgresConnection, schema: str, names: Sequence[str]) -> set[str]:
    return {each.bare_name for each, _ in _among(connection, [_oid(schema, n) for n in names])}


def oid_of(connection: PostgresConnection, name: str) -> str | None:
    """Of the table whose `Relation.name` is exactly this."""
    found = _among(connection, [_oid("public", name), *_qualified(name)])
    return next((str(each.oid) for each, _ in found if each.name == name), None)


def find_table(connection: PostgresConnection, name: str) -> Relation:
    def by_name(found: list[tuple[Relation, bool]]) -> dict[str, Relation]:
        # A name with a dot in it beats schema.table.
        bare = {each.bare_name: each for each, visible in found if visible}
        return {f"{each.schema}.{each.bare_name}": each for each, _ in found} | bare

    on_path = [f"to_regclass({quoted(DIALECT.quote(name))})::oid"] if name else ["0::oid"]
    if name not in (tables := by_name(_among(connection, on_path + _qualified(name)))):
        tables = by_name(_tables(connection, _OF_USERS))
    return tables[resolve("table", name, tables)]


def schemas(connection: PostgresConnection) -> list[str]:
    sql = f"SELECT nspname FROM pg_catalog.pg_namespace WHERE {_OF_USERS}"
    return [name for (name,) in connection.run(sql)]
