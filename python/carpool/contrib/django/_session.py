"""What has been set on one of Django's connections, such as a tenant's search path."""

import contextlib
import functools
import threading
from collections.abc import Callable
from typing import Any

from django.db import Error, connections
from django.db.backends.base.base import BaseDatabaseWrapper

from carpool.migrations import UnreachableError
from carpool.migrations.adapters import ConnectionSettings

_POSTGRESQL = """
    SELECT setting, source = 'session', current_schema(), current_setting('role'),
        current_setting('TimeZone')
    FROM pg_settings WHERE name = 'search_path'
"""
_MYSQL = "SELECT DATABASE(), nullif(@@session.time_zone, @@global.time_zone)"


def settings_of(connection: BaseDatabaseWrapper) -> ConnectionSettings:
    if connection.vendor == "sqlite":
        return ConnectionSettings(functions=_sqlite_functions(connection.alias))
    if connection.vendor not in ("postgresql", "mysql"):
        return ConnectionSettings()
    with contextlib.ExitStack() as stack:
        if connection.connection is None:
            # Nothing else would close it, in a thread that serves no request.
            stack.callback(connection.close)
        try:
            with connection.cursor() as cursor:
                # Compiling a query may need the version, where Django refuses to ask for it.
                connection.get_database_version()
                cursor.execute(_POSTGRESQL if connection.vendor == "postgresql" else _MYSQL)
                found = cursor.fetchone()
        except Error as error:
            reason = str(error).strip().partition("\n")[0]
            raise UnreachableError(
                f"cannot use DATABASES[{connection.alias!r}]: {reason}"
            ) from None
    if connection.vendor == "mysql":
        database, zone = found
        is_switched = database != connection.settings_dict["NAME"]
        return ConnectionSettings(schema=database if is_switched else None, time_zone=zone)
    path, is_switched, first, role, zone = found
    if role == "none":
        # Through a pooler, Django's SET ROLE may have gone to another of the server's sessions.
        role = connection.settings_dict["OPTIONS"].get("assume_role") or role
    tenant = first if is_switched and first != "public" else None
    return ConnectionSettings(schema=tenant, search_path=path, role=role, time_zone=zone)


@functools.cache
def _sqlite_functions(alias: str) -> dict[str, Callable[..., Any]]:
    """Those that Django's queries call. Only a connection that it has opened can run them."""
    twin, lock = connections.create_connection(alias), threading.Lock()
    twin.settings_dict = twin.settings_dict | {"NAME": ":memory:", "OPTIONS": {}}
    lender = twin.get_new_connection(twin.get_connection_params())

    def call(name: str, *arguments: Any) -> Any:
        marks = ", ".join("?" * len(arguments))
        with lock:
            return lender.execute(f'SELECT "{name}"({marks})', arguments).fetchone()[0]

    listed = "SELECT name FROM pragma_function_list GROUP BY name HAVING max(builtin) = 0"
    names = [name for (name,) in lender.execute(f"{listed} AND max(type) = 's'")]
    return {name: functools.partial(call, name) for name in names if not _is_sqlites_own(name)}


def _is_sqlites_own(name: str) -> bool:
    """Its extensions' functions are listed beside Django's."""
    extensions = "fts", "rtree", "geopoly", "match", "snippet", "offsets", "optimize", "highlight"
    return name.startswith((*extensions, "bm25", "json"))
