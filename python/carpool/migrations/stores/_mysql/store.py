"""MySQL or MariaDB as a store."""

from collections.abc import Collection, Iterable, Sequence, Set
from typing import Any

import pymysql

from carpool.migrations._model.dicts import Dicts
from carpool.migrations._model.errors import RefusedError, SetupError
from carpool.migrations._model.state import STATE_FIELDS, StateTable
from carpool.migrations.stores._lag import Primary, Replica
from carpool.migrations.stores._mysql import catalog, errors, lag
from carpool.migrations.stores._mysql.connection import MysqlConnection
from carpool.migrations.stores._mysql.exact import MysqlExactTable
from carpool.migrations.stores._mysql.table import MysqlTable
from carpool.migrations.stores._mysql.text import quote
from carpool.migrations.stores._protocol import Found, ReadBudget, Verb
from carpool.migrations.stores._settings import StoreSettings
from carpool.migrations.stores._sql.connection import threaded
from carpool.migrations.stores._sql.pages import Pager, Pages
from carpool.migrations.stores._sql.schema import Reference
from carpool.migrations.stores._sql.store import SqlStore
from carpool.migrations.stores._sql.words import Name
from carpool.migrations.stores._urls import UrlSource

_SYSTEM_DATABASES = "information_schema", "mysql", "performance_schema", "sys"
# Otherwise MariaDB may take a misspelt name for a new user, who needs no password.
_TO_KNOWN_USERS = "/*M! SET STATEMENT sql_mode = 'NO_AUTO_CREATE_USER' FOR */"


class MysqlStore(SqlStore):
    connection: MysqlConnection
    _exact_table = MysqlExactTable

    def __init__(self, source: UrlSource, settings: StoreSettings) -> None:
        super().__init__(MysqlConnection(source, settings), settings)
        # The tables, as statements name them, that were found to have transactions.
        self._safe_to_write: set[tuple[str | None, str]] = set()

    def another(self) -> "MysqlStore":
        return MysqlStore(self.connection.source, self.settings)

    @property
    def _home(self) -> str:
        """The database that holds the state."""
        return self.settings.home or self.connection.session.database

    @threaded
    def schemas(self) -> list[str]:
        names = self.connection.session.rows("SHOW DATABASES")
        return [name for (name,) in names if name not in _SYSTEM_DATABASES]

    def _clock(self) -> int:
        # Not UNIX_TIMESTAMP(NOW()), which goes back an hour when the clocks do.
        sql = "SELECT TIMESTAMPDIFF(MICROSECOND, '1970-01-01', UTC_TIMESTAMP(6)) DIV 1000"
        return int(self.connection.session.rows(sql)[0][0])

    def _existing(self, names: Sequence[str]) -> Collection[str]:
        return catalog.existing(self.connection.session, self._home, names)

    def _script(
        self, missing: Sequence[StateTable], tables: Sequence[StateTable], roles: Sequence[str]
    ) -> list[str]:
        home = self.settings.home
        statements = [f"CREATE DATABASE IF NOT EXISTS {quote(home)}"] if home and missing else []
        statements += map(self._definition, missing)
        if accounts := ", ".join(map(_account, roles)):
            grant = f"{_TO_KNOWN_USERS} GRANT SELECT, INSERT, UPDATE, DELETE"
            statements += [f"{grant} ON {self._name(table)} TO {accounts}" for table in tables]
        return statements

    def _create(self, roles: Sequence[str], *, on_request: bool) -> None:
        try:
            for statement in self._script(self._missing(), [*STATE_FIELDS], roles):
                self.connection.session.run(statement)
        except pymysql.Error as error:
            if errors.number_of(error) not in errors.DENIED:
                raise
            raise SetupError(
                f"cannot create carpool's tables in database {self._home!r}: "
                f"{errors.message_of(error)}. Grant CREATE on it, name another state_schema, or "
                "have an administrator run: carpool setup --grant USER"
            ) from error

    def _refusal(self, error: Exception) -> Exception | None:
        if errors.number_of(error) not in errors.DENIED:
            return None
        return SetupError(
            f"cannot use carpool's tables: {errors.message_of(error)}. "
            "Have an administrator run: carpool setup --grant USER"
        )

    def _name_of(self, place: catalog.Place) -> str:
        """Bare beside the state, so that it holds in a copy of the database under another name."""
        return place.name if place.database == self._home else f"{place.database}.{place.name}"

    def _describe(self, name: str) -> MysqlTable:
        place = catalog.resolve_place(self.connection.session, name)
        self._check_state_schema(name, place.database, place.name)
        return MysqlTable(self.connection, place, self._name_of(place))

    def _definitions(self, views: Set[Name], functions: Set[Name]) -> Iterable[str]:
        return catalog.bodies(self.connection.session, views, functions)

    def _triggers(self, table: Name, verb: Verb) -> Iterable[str]:
        return catalog.triggers(self.connection.session, self._qualified(table), verb)

    def _references(self, table: Name) -> Iterable[Reference]:
        return catalog.references(self.connection.session, self._qualified(table))

    def _qualified(self, table: Name) -> Name:
        return Name(table.schema or self.connection.session.database, table.name)

    def _has_table(self, name: str) -> bool:
        place = catalog.named_place(self.connection.session, name, self._home)
        return place is not None and self._name_of(place) == name

    def _raw(self, statement: Any, params: Any, budget: ReadBudget | None) -> Found:
        if not isinstance(statement, str):
            raise TypeError(f"sql must be text, not {type(statement).__name__}")
        session = self.connection.session
        verb = session.syntax.checked_verb(statement)
        if not (reads := session.syntax.only_reads(statement, verb)):
            self._check_targets(statement)
        names: list[str] = []
        pager, count = Pager(), 0

        def pages() -> Pages:
            nonlocal count
            with session.stream(session.bind(statement, params), abandon=reads) as cursor:
                names.extend(column[0] for column in cursor.description or ())
                count = 0 if names else cursor.rowcount
                while names and (page := cursor.fetchmany(pager.rows)):
                    count += len(page)
                    yield list(page)
            if not reads:
                session.refuse_truncation(cursor)

        if budget is None:
            for _ in pages():
                pass
            return Found([], 0, 0 if reads else count)
        rows, nbytes = pager.gather(pages(), budget)
        return Found([list(Dicts(names, rows))], nbytes, None if reads else count)

    def _check_targets(self, statement: str) -> None:
        session, connection = self.connection.session, self.connection
        if not (named := set(session.syntax.written_tables(statement))) <= self._safe_to_write:
            for place in catalog.written_places(session, statement, session.database):
                if not place.transactional:
                    raise RefusedError(f"cannot write to {place.lacks_transactions()}")
                connection.written.add(place.sql)
            self._safe_to_write |= named

    @threaded
    def as_primary(self, *, has_named_replicas: bool) -> Primary:
        if not has_named_replicas:
            raise SetupError(
                "a MySQL or MariaDB primary does not know how far behind its replicas are. "
                "Give max_lag their URLs, as replicas=[url, ...] or with --replica."
            )
        return lag.as_primary(self.connection.session, self.connection.source)

    @threaded
    def as_replica(self, log: str) -> Replica:
        return lag.as_replica(self.connection.session, self.connection.source, log)


def _account(role: str) -> str:
    """From `user` or `user@host`, either part of which may be in quotes."""
    return "@".join(quote(part.strip("'\"`")) for part in role.rsplit("@", 1))
