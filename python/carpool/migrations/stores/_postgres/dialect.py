"""PostgreSQL's spelling. Values go into the text, so that statements can share a round trip."""

import psycopg

from carpool.migrations.stores._sql.dialect import Dialect, Params
from carpool.migrations.stores._sql.schema import Ordered


def quoted(text: str | None) -> str:
    """A string literal that reads the same whatever `standard_conforming_strings` is."""
    if text is None:
        return "NULL"
    if "\0" in text:
        raise psycopg.DataError("PostgreSQL text cannot hold the character NUL")
    return "E'" + text.replace("\\", "\\\\").replace("'", "''") + "'"


class PostgresDialect(Dialect):
    bytes_type = "BYTEA"

    def bind(self, params: Params, value: str | bytes | int | None) -> str:
        if isinstance(value, bytes):
            return f"decode('{value.hex()}', 'hex')"
        return str(value) if isinstance(value, int) else quoted(value)

    def collated(self, ordered: Ordered) -> str:
        # The catalog gives a collation's name already quoted, and qualified if need be.
        return ordered.column.sql + (ordered.collation and f" COLLATE {ordered.collation}")


DIALECT = PostgresDialect()
