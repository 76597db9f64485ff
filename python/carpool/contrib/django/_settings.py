"""From an entry of `settings.DATABASES` to carpool's URL."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlencode

from django.db import connections
from django.db.backends.base.base import BaseDatabaseWrapper

from carpool.migrations import SetupError

# These set up Django's own driver objects, and change nothing that the server does.
_OF_THE_DRIVER = frozenset(
    [
        *("context", "cursor_factory", "prepare_threshold"),
        *("autocommit", "binary_prefix", "charset", "client_flag", "compress", "conv"),
        *("cursorclass", "local_infile", "multi_statements", "use_unicode"),
    ]
)


@dataclass(frozen=True)
class SettingsUrl:
    """Reads the settings at each call, since the test runner points them at another database."""

    alias: str

    def __call__(self) -> str:
        connection = connection_of(self.alias)
        if (url_of := _BY_VENDOR.get(connection.vendor)) is None:
            raise SetupError(
                f"DATABASES[{self.alias!r}] is {connection.display_name}. With Django, carpool "
                "works on PostgreSQL, MySQL, MariaDB and SQLite."
            )
        return url_of(connection, connection.get_connection_params())

    def __reduce__(self) -> tuple[Callable[..., object], tuple[object, ...]]:
        """A shard's worker gets the URL itself, as its own settings know of no test database."""
        return functools.partial, (str, self())


def connection_of(alias: str) -> BaseDatabaseWrapper:
    if alias not in connections:
        known = ", ".join(map(repr, connections))
        raise SetupError(f"there is no database {alias!r} in settings.DATABASES. There is: {known}")
    return connections[alias]


def _sqlite(connection: BaseDatabaseWrapper, given: dict[str, Any]) -> str:
    name = str(given["database"])
    if name != ":memory:" and not name.startswith("file:"):
        name = Path(name).absolute().as_uri()
    options = {"timeout": given.get("timeout")}
    return f"{name}{'&' if '?' in name else '?'}{_query(options)}"


def _postgresql(connection: BaseDatabaseWrapper, given: dict[str, Any]) -> str:
    return _server_url("postgresql", given.pop("dbname", ""), given)


def _mysql(connection: BaseDatabaseWrapper, given: dict[str, Any]) -> str:
    if isinstance(tls := given.get("ssl"), Mapping):
        given |= {f"ssl_{name}": value for name, value in tls.items()} | {"ssl": bool(tls) or None}
    return _server_url("mysql", given.pop("database", ""), given)


_BY_VENDOR = {"sqlite": _sqlite, "postgresql": _postgresql, "mysql": _mysql}


def _server_url(scheme: str, database: str, given: dict[str, Any]) -> str:
    user, password = (_escaped(given.pop(name, "")) for name in ("user", "password"))
    host, port = str(given.get("host", "")), given.get("port", "")
    # A socket's path, a list of hosts or an IPv6 address stays among the parameters.
    place = ""
    if host and not {"/", ",", ":", "@"} & set(host):
        place = f"{_escaped(host)}:{port}"
        given = given | {"host": None, "port": None}
    return f"{scheme}://{user}:{password}@{place}/{_escaped(database)}?{_query(given)}"


def _escaped(part: object) -> str:
    return quote(str(part), safe="")


def _query(options: Mapping[str, object]) -> str:
    kept = {k: v for k, v in options.items() if v not in (None, "") and k not in _OF_THE_DRIVER}
    return urlencode(kept, quote_via=quote)
