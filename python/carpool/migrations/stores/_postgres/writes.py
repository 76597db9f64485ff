"""The statements that write to a PostgreSQL table."""

from collections.abc import Mapping, Sequence
from typing import Any

from carpool.migrations._model.errors import RefusedError
from carpool.migrations.stores._postgres import settings
from carpool.migrations.stores._postgres.catalog import Description
from carpool.migrations.stores._postgres.connection import PostgresConnection
from carpool.migrations.stores._postgres.dialect import DIALECT
from carpool.migrations.stores._postgres.values import array
from carpool.migrations.stores._protocol import Key
from carpool.migrations.stores._sql.connection import KeyTaken
from carpool.migrations.stores._sql.pages import by_column
from carpool.migrations.stores._sql.schema import Column
from carpool.migrations.stores._sql.table import Rows, Targets
from carpool.migrations.stores._sql.text import has_subquery, where

# The server's own count, which includes what triggers and cascades did.
_WRITTEN = """
SELECT sum(pg_stat_get_xact_tuples_updated(relid) + pg_stat_get_xact_tuples_deleted(relid))
FROM unnest({tree}) AS relid WHERE current_setting('track_counts')::boolean"""

_SHORTEST_STRETCH = 32
_SPARSEST_STRETCH = 4  # possible keys for each row

_VERSION = Column("xmin", "", type="xid")

_UNWRITABLE = "row-level security lets this role read the row, but not write it"


class Writes:
    """Rows are locked in the order of an index, as an application that avoids deadlocks does.

    So a write is planned to follow the index, unless that would alter a plan of the user's.
    """

    def __init__(self, connection: PostgresConnection, described: Description) -> None:
        self._connection, self._described, self._traits = connection, described, described.traits
        self._table = described.relation.sql
        self._key = [each.column for each in described.key_order]
        self._written = 0

    def insert(
        self, columns: Sequence[Column], rows: Sequence[Sequence[Any]], unique: Sequence[str]
    ) -> list[Key]:
        """`unique` names an index whose check cannot be deferred, or nothing."""
        sql, params = f"SELECT FROM generate_series(1, {len(rows)})", list[str]()
        if columns:
            lists = by_column(list(map(tuple, rows)))
            source, values, params = self._connection.encoder.unnest(columns, lists)
            names = DIALECT.names(column.name for column in columns)
            sql = f"({names}) OVERRIDING SYSTEM VALUE SELECT {', '.join(values)} FROM {source}"
        if unique:
            sql += f" ON CONFLICT ({DIALECT.names(unique)}) DO NOTHING"
        sql = f"INSERT INTO {self._table} {sql}"
        if not self._key:
            self._connection.write(sql, params)
            return [()] * len(rows)
        keys = self._returning_keys(sql, params)
        if len(keys) == len(rows):
            return keys
        if unique:
            raise KeyTaken("another transaction inserted the row first, or a trigger left it out")
        if keys:
            raise RefusedError("a trigger left some rows out, so their keys cannot be matched up")
        return [()] * len(rows)

    def _returning_keys(self, sql: str, params: list[str]) -> list[Key]:
        run, output = self._connection.run, self._connection.output
        keys = [DIALECT.quote(column.name) for column in self._key]
        if output.differs:
            keys = [output.text_of(key, exact=True) for key in keys]
        found = run(f"{sql} RETURNING {', '.join(keys)}", params, exact=False).fetchall()
        if found and output.differs:
            # The triggers have run, so the texts can now be read back as values.
            unnest = self._connection.encoder.unnest
            source, _, texts = unnest(self._key, by_column(found), exact=len(keys))
            values = ", ".join(
                f"carpool_{at}::{column.type}" for at, column in enumerate(self._key)
            )
            found = run(f"SELECT {values} FROM {source}", texts).fetchall()
        return found

    def write_where(self, write: str, rows: Rows) -> int:
        connection, visible = self._connection, 0
        if self._traits.has_policies:
            counting = f"SELECT count(*) FROM {self._table}{rows.where}"
            ((visible,),) = connection.run(counting, exact=False)
        joins = self._traits.joins_in_writes or has_subquery(" ".join([write, *rows.filters]))
        if joins or not rows.order_by:
            count = connection.write(write + rows.where)
        else:
            gated = rows._replace(conditions=[settings.RUN_FREELY, *rows.conditions])
            count = connection.seek(write + gated.where, exact=False).rowcount
        if count < visible:
            raise RefusedError(_UNWRITABLE)
        return count

    def update_rows(
        self, targets: Targets, values: Mapping[Column, Sequence[Any]], kept: Sequence[Column]
    ) -> int:
        def update(items: Sequence[str]) -> str:
            pairs = [*zip(values, items, strict=True), *((each, each.sql) for each in kept)]
            assignments = ", ".join(f"{DIALECT.quote(each.name)} = {sql}" for each, sql in pairs)
            return f"UPDATE {self._table} SET {assignments}"

        if self._is_stretch(targets.identities):
            items, conditions, params = self._stretch(targets, values)
            return self._run(update(items), conditions, params, targets, is_join=False)
        source, items, conditions, params = self._join(targets, values)
        return self._run(f"{update(items)} FROM {source}", conditions, params, targets)

    def delete_rows(self, targets: Targets) -> int:
        source, _, conditions, params = self._join(targets, {})
        return self._run(f"DELETE FROM {self._table} USING {source}", conditions, params, targets)

    def _join(
        self, targets: Targets, values: Mapping[Column, Sequence[Any]]
    ) -> tuple[str, list[str], list[str], list[str]]:
        """What to join to, SQL for each of a row's values, the conditions, and the parameters."""
        exact = dict(zip(self._key, targets.identities, strict=True))
        if targets.versions is not None:
            exact[_VERSION] = targets.versions
        source, sql, params = self._connection.encoder.unnest(
            [*exact, *values], [*exact.values(), *values.values()], exact=len(exact)
        )
        conditions = [
            f"{DIALECT.collated(each)} {self._described.operator(each.column, '=')} {key}"
            for each, key in zip(self._described.key_order, sql, strict=False)
        ]
        conditions += [f"{targets.version} = {item}" for item in sql[len(self._key) : len(exact)]]
        return source, sql[len(exact) :], conditions, params

    def _is_stretch(self, identities: Sequence[Any]) -> bool:
        """Whether these are ascending integer keys with few others between them."""
        traits, keys = self._traits, identities[0]
        return (
            [column.kind for column in self._key] == ["int"]
            and not (traits.is_inherited or traits.joins_in_writes)
            and _SHORTEST_STRETCH <= len(keys) > (keys[-1] - keys[0]) / _SPARSEST_STRETCH
            and keys == sorted(keys)
        )

    def _stretch(
        self, targets: Targets, values: Mapping[Column, Sequence[Any]]
    ) -> tuple[list[str], list[str], list[str]]:
        """Like `_join`, to pass along the index once and find each row's values by their place.

        That costs the server a quarter less than to descend the index for each row.
        """
        encoder, (key,), (keys,) = self._connection.encoder, self._key, targets.identities
        conditions, params = [f"{key.sql} BETWEEN {keys[0]} AND {keys[-1]}"], []
        if keys[-1] - keys[0] + 1 == len(keys):
            place = f"({key.sql}::bigint - ({keys[0]}) + 1)::integer"
        else:
            place = f"width_bucket({key.sql}::bigint, $1::bigint[])"
            params.append(encoder.column(key, keys, exact=True)[0])
            conditions.append(f"($1::bigint[])[{place}] = {key.sql}")
        if targets.versions is not None:
            params.append(array(targets.versions))
            conditions.append(f"{targets.version} = (${len(params)}::xid[])[{place}]")
        items = []
        for column, some in values.items():
            param, item = encoder.indexed(column, some, f"${len(params) + 1}", place)
            params.append(param)
            items.append(item)
        return items, conditions, params

    def _run(
        self,
        write: str,
        conditions: list[str],
        params: list[str],
        targets: Targets,
        *,
        is_join: bool = True,
    ) -> int:
        traits, identities = self._traits, targets.identities
        if not (traits.joins_in_writes or (is_join and traits.is_large)):
            self._connection.write("; ".join(settings.FOLLOW_INDEX))
            conditions = [settings.RUN_FREELY, *conditions]
        count = self._connection.write(write + where([*conditions, *targets.filters]), params)
        self._written += count
        expected = len(set(zip(*identities, strict=True)) if traits.is_inherited else identities[0])
        if count > expected:
            raise RefusedError(
                "several rows have this key, in tables that inherit from one another"
            )
        if count < expected and traits.has_policies:
            raise RefusedError(_UNWRITABLE)
        return count

    def other_rows_changed(self) -> int | None:
        if not self._traits.has_side_effects:
            return 0
        ((count,),) = self._connection.run(_WRITTEN.format(tree=self._described.tree))
        return None if count is None or self._traits.has_foreign_rows else count - self._written
