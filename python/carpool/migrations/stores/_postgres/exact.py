"""PostgreSQL's exact values: integers, and for every other type the server's own text."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from carpool._native import patch_columns
from carpool.migrations._model.deltas import Columns, Delta
from carpool.migrations._model.errors import RefusedError
from carpool.migrations._model.values import Row
from carpool.migrations.stores._exact import CHANGED
from carpool.migrations.stores._postgres import effects, settings
from carpool.migrations.stores._postgres.dialect import DIALECT, quoted
from carpool.migrations.stores._postgres.table import PostgresTable
from carpool.migrations.stores._sql.exact import SqlExactTable
from carpool.migrations.stores._sql.pages import Pages, by_column
from carpool.migrations.stores._sql.schema import Column, Reference
from carpool.migrations.stores._sql.text import where

_HAS_HEIRS = """
SELECT FROM pg_catalog.pg_inherits JOIN pg_catalog.pg_class c ON c.oid = inhrelid
WHERE inhparent = {}::regclass AND NOT c.relispartition LIMIT 1"""

_PLACE = Column("place", "", kind="int")
_PLAIN_TYPES = {"int": {int, type(None)}, "text": {str, type(None)}}


def _are_plain(columns: Sequence[Column], lists: Columns) -> bool:
    """Whether these values are both the user's and exact."""
    pairs = zip(columns, lists, strict=True)
    return all(set(map(type, values)) <= _PLAIN_TYPES.get(c.kind, set()) for c, values in pairs)


class PostgresExactTable(SqlExactTable):
    _table: PostgresTable

    def _is_derived(self, column: Column) -> bool:
        return column.name in self._table.computed  # An identity column's value is its own.

    def as_stored(self, columns: Sequence[str], patches: list[Row]) -> Columns | None:
        if self._table.has_triggers or (by_name := patch_columns(patches)) is None:
            return None
        lists = [by_name[name] for name in columns]
        if not _are_plain(described := self._described(columns), lists):
            return None
        for column, values in zip(described, lists, strict=True):
            # A varchar drops the spaces that do not fit, without a word.
            if column.type == "character varying" and " \0" in "\0".join(
                [*filter(None, values), ""]
            ):
                return None
        return lists

    def _unnest(
        self, columns: Sequence[Column], lists: Columns
    ) -> tuple[str, list[str], list[str]]:
        # The column may have had another type when its values were read.
        lists = [
            values if column.kind == "int" else [str(v) if type(v) is int else v for v in values]
            for column, values in zip(columns, lists, strict=True)
        ]
        return self._table.connection.encoder.unnest(columns, lists, exact=len(columns))

    def _join(
        self, ids: Columns, columns: Sequence[Column] = (), lists: Columns = ()
    ) -> tuple[str, list[str], list[str], list[str]]:
        """What to join to, SQL for each of a row's values, the conditions, and the parameters."""
        table = self._table
        source, items, params = self._unnest([*self._key, *columns], [*ids, *lists])
        collated = {each.column: DIALECT.collated(each) for each in table.key_order}
        conditions = [
            f"{collated[column]} {table.operator(column, '=')} {item}"
            for column, item in zip(self._key, items, strict=False)
        ]
        return source, items[len(ids) :], conditions, params

    def _run_of_keys(
        self, ids: Columns, columns: Sequence[Column], lists: Columns
    ) -> tuple[str, list[str], list[str], list[str]] | None:
        """`_join`, with each row's place last, for integer keys that nearly follow one another.

        It joins nothing: the server passes along the index once, which costs it a third less.
        """
        key, keys, encoder = self._key[0], ids[0], self._table.connection.encoder
        is_plain = (
            len(ids) == 1 and key.kind == "int" and _are_plain([key, *columns], [keys, *lists])
        )
        if not (is_plain and keys[-1] - keys[0] < 4 * len(keys) and keys == sorted(keys)):
            return None
        conditions, params, items = [f"{key.sql} BETWEEN {keys[0]} AND {keys[-1]}"], [], []
        place = f"({key.sql}::bigint - ({keys[0]}) + 1)::integer"
        if keys[-1] - keys[0] >= len(keys):
            place = f"width_bucket({key.sql}::bigint, $1::bigint[])"
            params.append(encoder.column(key, keys, exact=True)[0])
            conditions.append(f"($1::bigint[])[{place}] = {key.sql}")
        for column, values in zip(columns, lists, strict=True):
            param, item = encoder.indexed(column, values, f"${len(params) + 1}", place)
            params.append(param)
            items.append(item)
        return "", [*items, f"{place} - 1"], conditions, params

    def _select(self, select: str, ids: Columns, conditions: list[str]) -> Pages:
        table, connection, count = self._table, self._table.connection, len(ids[0])
        source, (place,), matching, params = self._join(ids, [_PLACE], [range(count)])
        sql = f"SELECT {select}, {place} FROM {source}, {table.sql}{where(matching + conditions)}"
        sql += f" FOR NO KEY UPDATE OF {table.bare_sql}" * connection.locking
        return connection.pages(sql, count, table.pager, lambda text: connection.run(text, params))

    def _referred(self, ids: Columns, references: Sequence[Reference]) -> dict[int, Reference]:
        table = self._table
        if references and table.connection.locking:
            # Only this lock keeps others from adding a reference until the transaction ends.
            source, _, matching, params = self._join(ids)
            rows = f"SELECT FROM {source}, {table.sql}{where(matching)}"
            table.connection.run(f"{rows} FOR UPDATE OF {table.bare_sql}", params)
        return super()._referred(ids, references)

    def _rendered(self, columns: Sequence[Column], lists: Columns, *, exact: bool) -> Any:
        source, items, params = self._unnest(columns, lists)
        render = self._table.exact if exact else self._table.shown
        select = ", ".join(
            render(replace(column, sql=f"{item}::{column.type}"))
            for column, item in zip(columns, items, strict=True)
        )
        return self._table.connection.run(f"SELECT {select} FROM {source}", params).fetchall()

    def _as_now_read(self, columns: Sequence[Column], values: Columns) -> Columns:
        """A moment's text depends on the session's time zone."""
        return list(by_column(self._rendered(columns, values, exact=True)))

    def _decode(self, column: Column, values: Sequence[Any]) -> Sequence[Any]:
        if column.kind in _PLAIN_TYPES:
            return values
        rows = self._table.decode([column], self._rendered([column], [values], exact=False))
        return [row[column.name] for row in rows]

    def _assignments(self, columns: Sequence[Column], items: Sequence[str]) -> str:
        pairs = zip(columns, items, strict=False)
        return ", ".join(f"{self._quote(column.name)} = {item}" for column, item in pairs)

    def _update(self, ids: Columns, columns: Sequence[Column], values: Columns) -> int:
        source, items, matching, params = self._join(ids, columns, values)
        sql = f"UPDATE {self._table.sql} SET {self._assignments(columns, items)} FROM {source}"
        return self._table.connection.write(sql + where(matching), params)

    def _revert(self, delta: Delta, volatile: set[str]) -> dict[int, str]:
        """In one statement, where nothing of the user's runs with it."""
        table, columns = self._table, self._described(delta.columns)
        if table.has_triggers or table.hides_rows or self._lossy_references(delta.columns):
            return super()._revert(delta, volatile)
        both, lists = [*columns, *columns], [*delta.old, *delta.new]
        source, (*items, place), matching, params = self._run_of_keys(
            delta.ids, both, lists
        ) or self._join(delta.ids, [*both, _PLACE], [*lists, range(len(delta))])
        matching += [
            f"{column.sql} IS NOT DISTINCT FROM {item}"
            if column.kind == "int"
            else f'{column.sql}::text COLLATE "C" IS NOT DISTINCT FROM {item}::text'
            for column, item in zip(columns, items[len(columns) :], strict=True)
        ]
        table.connection.run("; ".join(settings.FOLLOW_INDEX))
        source = source and f" FROM {source}"
        restored = table.connection.run(
            f"UPDATE {table.sql} SET {self._assignments(columns, items)}{source}"
            f"{where([settings.RUN_FREELY, *matching])} RETURNING {place}",
            params,
        )
        if restored.rowcount == len(delta):
            return {}
        left = sorted(set(range(len(delta))).difference(at for (at,) in restored))
        reasons = self._changed_since(delta.only(left))
        return {place: reasons.get(at, CHANGED) for at, place in enumerate(left)}

    def _insert(self, columns: Sequence[Column], values: Columns) -> int:
        source, items, params = self._unnest(columns, values)
        names = DIALECT.names(column.name for column in columns)
        return self._table.connection.write(
            f"INSERT INTO {self._table.sql} ({names}) OVERRIDING SYSTEM VALUE "
            f"SELECT {', '.join(items)} FROM {source}",
            params,
        )

    def _delete(self, ids: Columns) -> int:
        source, _, matching, params = self._join(ids)
        sql = f"DELETE FROM {self._table.sql} USING {source}{where(matching)}"
        return self._table.connection.write(sql, params)

    def _lossy_references(self, columns: Sequence[str] | None) -> list[Reference]:
        table = self._table
        if columns is None and table.connection.run(_HAS_HEIRS.format(quoted(table.sql))).rowcount:
            raise RefusedError(
                f"other tables inherit from {table.name!r}, so an undo could not tell which to put "
                "a deleted row back in. Migrate each by itself, or do without reversible=True."
            )
        return super()._lossy_references(columns)

    def _read_references(self) -> list[Reference]:
        return effects.references(self._table.connection, self._table.sql)
