"""PostgreSQL as a store."""

import contextlib
import functools
import itertools
import shlex
from collections.abc import Iterable, Sequence, Set
from typing import Any

import psycopg

from carpool.migrations._model.errors import SetupError
from carpool.migrations._model.state import STATE_FIELDS, StateTable
from carpool.migrations.stores._lag import Primary, Replica
from carpool.migrations.stores._postgres import catalog, effects, lag, names, setup
from carpool.migrations.stores._postgres.connection import PostgresConnection
from carpool.migrations.stores._postgres.exact import PostgresExactTable
from carpool.migrations.stores._postgres.table import PostgresTable
from carpool.migrations.stores._protocol import Found, ReadBudget, Selection, Verb
from carpool.migrations.stores._settings import StoreSettings
from carpool.migrations.stores._sql.connection import threaded
from carpool.migrations.stores._sql.pages import Pager, Pages
from carpool.migrations.stores._sql.scan import SqlScan
from carpool.migrations.stores._sql.schema import Reference
from carpool.migrations.stores._sql.store import SqlStore
from carpool.migrations.stores._sql.text import WRITES, command_of, fragment, has_any, only_reads
from carpool.migrations.stores._sql.words import Name
from carpool.migrations.stores._urls import UrlSource

_CREATE_STATE_LOCK = int.from_bytes(b"carpool")


class PostgresStore(SqlStore):
    connection: PostgresConnection
    _exact_table = PostgresExactTable

    def __init__(self, source: UrlSource, settings: StoreSettings) -> None:
        super().__init__(PostgresConnection(source, settings), settings)
        self._schema = settings.home or "public"
        self._prefix = f"{self.dialect.quote(self._schema)}."
        self._source, self._replicas = source, lag.Replicas(self.connection)

    def another(self) -> "PostgresStore":
        return PostgresStore(self._source, self.settings)

    @threaded
    def schemas(self) -> list[str]:
        return names.schemas(self.connection)

    def _clock(self) -> int:
        sql = "SELECT (extract(epoch FROM clock_timestamp()) * 1000)::bigint"
        return int(self.connection.run(sql).fetchall()[0][0])

    def _existing(self, tables: Sequence[str]) -> set[str]:
        return names.existing(self.connection, self._schema, tables)

    def _script(
        self, missing: Sequence[StateTable], tables: Sequence[StateTable], roles: Sequence[str]
    ) -> list[str]:
        return [
            setup.create_schema(self._schema),
            *map(self._definition, missing),
            *setup.restrict(self._name("migrations"), [*map(self._name, tables)], roles),
        ]

    def setup_script(self, roles: Sequence[str]) -> str:
        return f"BEGIN;\n{super().setup_script(roles)}COMMIT;\n"

    def _create(self, roles: Sequence[str], *, on_request: bool) -> None:
        try:
            with self.connection.transaction():
                # IF NOT EXISTS alone fails when two sessions create a table at once.
                self.connection.run(f"SELECT pg_advisory_xact_lock({_CREATE_STATE_LOCK})")
                missing = self._missing()
                if missing and not on_request:
                    setup.check_unpublished(self.connection, self._schema, self._setup_command())
                if tables := [*STATE_FIELDS] if on_request else missing:
                    self.connection.run("; ".join(self._script(missing, tables, roles)))
        except psycopg.errors.InsufficientPrivilege as error:
            raise SetupError(
                f"cannot create carpool's tables in schema {self._schema!r}: "
                f"{error.diag.message_primary}. Grant CREATE on it, name another state_schema, or "
                f"have its owner run: {self._setup_command('--grant', self.connection.role)}"
            ) from error

    def _refusal(self, error: Exception) -> Exception | None:
        if not isinstance(error, psycopg.errors.InsufficientPrivilege):
            return None
        return SetupError(
            f"cannot use carpool's tables: {error.diag.message_primary}. "
            f"Have their owner run: {self._setup_command('--grant', self.connection.role)}"
        )

    def _setup_command(self, *options: str) -> str:
        place = [] if self._schema == "public" else ["--state-schema", self._schema]
        return shlex.join(["carpool", "setup", *options, *place])

    async def scans(self, selection: Selection) -> list[SqlScan]:
        await self.call(lambda: self.connection.allow_row_security(selection.allow_row_security))
        return await super().scans(selection)

    def _describe(self, name: str) -> PostgresTable:
        relation = names.find_table(self.connection, name)
        if self._schema != "public":
            self._check_state_schema(name, relation.schema, relation.bare_name)
        self._check_locks_hold(relation)
        return PostgresTable(self.connection, catalog.Description(self.connection, relation))

    @functools.cached_property
    def _has_citus(self) -> bool:
        return bool(names.existing(self.connection, "pg_catalog", ["pg_dist_partition"]))

    def _check_locks_hold(self, relation: catalog.Relation) -> None:
        if self.connection.is_yugabyte:
            raise SetupError(
                "YugabyteDB is not supported: a table can be altered under a batch, and a key that "
                "is sharded by hash cannot be walked in order."
            )
        sql = f"SELECT FROM pg_catalog.pg_dist_partition WHERE logicalrelid = {relation.oid}::oid"
        if self._has_citus and self.connection.run(sql).rowcount:
            raise SetupError(
                f"table {relation.name!r} is managed by Citus, which cannot lock rows across "
                "shards or read them from one snapshot. Only its plain tables are supported."
            )

    def _definitions(self, views: Set[Name], functions: Set[Name]) -> Iterable[str]:
        return effects.bodies(self.connection, views, functions)

    def _triggers(self, table: Name, verb: Verb) -> Iterable[str]:
        oids = effects.oids(self.connection, table)
        return [sql for oid in oids for sql in effects.triggers(self.connection, oid, verb)]

    def _references(self, table: Name) -> Iterable[Reference]:
        oids = effects.oids(self.connection, table)
        return [each for oid in oids for each in effects.references(self.connection, oid)]

    def _has_table(self, name: str) -> bool:
        return names.oid_of(self.connection, name) is not None

    @threaded
    def table_id(self, name: str) -> str | None:
        return names.oid_of(self.connection, name)

    async def state_id(self) -> str | None:
        return await self.table_id(catalog.Relation(0, self._schema, "carpool_migrations").name)

    @threaded
    def check_deferred(self) -> None:
        self.connection.write("SET CONSTRAINTS ALL IMMEDIATE; SET CONSTRAINTS ALL DEFERRED")

    @threaded
    def as_primary(self, *, has_named_replicas: bool) -> Primary:
        return self._replicas.look(has_named_replicas=has_named_replicas)

    @threaded
    def as_replica(self, log: str) -> Replica:
        return lag.as_replica(self.connection, self._source, log)

    def _raw(self, statement: Any, params: Any, budget: ReadBudget | None) -> Found:
        connection = self.connection
        if isinstance(statement, psycopg.sql.Composable):
            statement = statement.as_string(connection.driver)
        command = command_of(statement, nested_comments=True)
        reads, pager = only_reads(statement, command), Pager()
        connection.render(exact=False)
        with connection.driver.cursor() as cursor:
            # Streaming and binary results need the extended protocol, which takes one statement.
            if budget is None or (command in WRITES and not has_any(statement, {"RETURNING"})):
                count = max(cursor.execute(statement, params, binary=True).rowcount, 0)
                found = Found([] if budget is None else [[]], 0, 0 if reads else count)
            else:
                columns: list[str] = []
                read = self._held if reads and connection.output.differs else _streamed
                rows, nbytes = pager.gather(read(cursor, statement, params, pager, columns), budget)
                groups = [[dict(zip(columns, row, strict=True)) for row in rows]]
                found = Found(groups, nbytes, None if reads else len(rows))
        if command in ("SET", "RESET"):
            connection.note_setting(statement)
        return found

    def _held(
        self, cursor: psycopg.Cursor[Any], sql: str, params: Any, pager: Pager, names: list[str]
    ) -> Pages:
        """Run a query to its end under the user's settings, and read it under exact ones."""
        name, run = self.connection.cursor_name(), self.connection.run
        held = f"WITH carpool_rows AS MATERIALIZED ({fragment(sql, 'sql')}) TABLE carpool_rows"
        cursor.execute(f"DECLARE {name} SCROLL CURSOR FOR {held}", params, binary=True)
        run(f"MOVE ALL IN {name}; MOVE ABSOLUTE 0 IN {name}", exact=False)
        with contextlib.suppress(GeneratorExit):
            while (page := run(f"FETCH {pager.rows} FROM {name}")).rowcount:
                names[:] = [column.name for column in page.description or ()]
                yield page.fetchall()
        run(f"CLOSE {name}")


def _streamed(
    cursor: psycopg.Cursor[Any], sql: str, params: Any, pager: Pager, names: list[str]
) -> Pages:
    """A statement's rows. `names` is filled in with those of its columns."""
    stream: Any = cursor.stream(sql, params)
    try:
        with contextlib.closing(stream):
            for first in stream:
                names[:] = [column.name for column in cursor.description or ()]
                yield [first, *itertools.islice(stream, pager.rows - 1)]
    except psycopg.ProgrammingError as error:
        # psycopg has no code or class for a statement that ran well, and gives no rows.
        if error.sqlstate is not None or "didn't produce a result" not in str(error):
            raise
