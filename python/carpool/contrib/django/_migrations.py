"""`Migrations` on a database of the settings, with models as tables."""

import functools
from collections.abc import Callable, Coroutine
from typing import Any, Concatenate, ParamSpec, Self, TypeAlias, TypeVar

from asgiref.sync import sync_to_async
from django.apps import apps as installed_apps
from django.apps.registry import Apps
from django.db import DEFAULT_DB_ALIAS
from django.db.models import Model

import carpool.migrations
from carpool.contrib.django._orm_guard import OrmGuard, watch_connections
from carpool.contrib.django._settings import SettingsUrl, connection_of
from carpool.migrations import SetupError

_P = ParamSpec("_P")
_R = TypeVar("_R")
_Base: TypeAlias = carpool.migrations.Migrations


def refuse_transaction(alias: str | None) -> None:
    """It looks at the connection of the thread that calls it."""
    connection = connection_of(alias or DEFAULT_DB_ALIAS)
    if connection.in_atomic_block or (connection.connection and not connection.get_autocommit()):
        raise SetupError(
            "a backfill cannot run inside a transaction of Django's: it has its own connection, "
            "which would not see that transaction's rows and would wait for its locks. In a "
            "migration, set `atomic = False`. In a test, use TransactionTestCase."
        )


def _outside_transactions(
    run: Callable[Concatenate[_Base, _P], _R],
) -> Callable[Concatenate["Migrations", _P], _R]:
    def checked(self: "Migrations", /, *args: _P.args, **kwargs: _P.kwargs) -> _R:
        refuse_transaction(self.alias)
        return run(self, *args, **kwargs)

    return functools.update_wrapper(checked, run)


def _outside_transactions_async(
    run: Callable[Concatenate[_Base, _P], Coroutine[Any, Any, _R]],
) -> Callable[Concatenate["Migrations", _P], Coroutine[Any, Any, _R]]:
    async def checked(self: "Migrations", /, *args: _P.args, **kwargs: _P.kwargs) -> _R:
        await sync_to_async(refuse_transaction)(self.alias)
        return await run(self, *args, **kwargs)

    return functools.update_wrapper(checked, run)


class Migrations(_Base):
    """`carpool.migrations.Migrations`, on a database of `settings.DATABASES`.

    A table is a model, its label such as `"shop.Customer"`, or a table's name. Rows are dicts,
    keyed by column. The settings are read at each connect, so tests reach the test database.

    Args:
        using: The database's alias. Without it, `run` and `manage.py carpool` use the default
            one, and the operations use whichever one `migrate` is working on.
        options: Those of `carpool.migrations.Migrations`, such as `limits`.
    """

    def __init__(self, *, using: str | None = None, **options: Any) -> None:
        if not isinstance(using, str | None):
            raise TypeError(f"using must be an alias of DATABASES, not a {type(using).__name__}")
        if "url" in options:
            raise TypeError("the database comes from the settings. Pass using=ALIAS, not a url")
        url = SettingsUrl(using or DEFAULT_DB_ALIAS)
        super().__init__(url, resolve_table=table_name, wrap=OrmGuard(), **options)
        self.alias = using
        watch_connections()

    def on(self, alias: str, apps: Apps | None = None) -> Self:
        """A copy that works on another database of the settings.

        Args:
            alias: The database's alias.
            apps: The models to look labels up in, such as those that `RunPython` passes.
        """
        resolve = table_name if apps is None else functools.partial(table_name, apps=apps)
        other = self.using(SettingsUrl(alias), resolve_table=resolve)
        other.alias = alias
        return other

    run = _outside_transactions_async(_Base.run)
    run_sync = _outside_transactions(_Base.run_sync)


def model_of(table: object, apps: Apps) -> type[Model] | None:
    """The model in `apps` that `table` is or names. A class that it lacks stands for itself."""
    given = table if isinstance(table, type) and issubclass(table, Model) else None
    label = table if given is None else given._meta.label
    try:
        return apps.get_model(label) if isinstance(label, str) else None
    except (LookupError, ValueError):
        return given


def table_name(table: object, apps: Apps = installed_apps) -> str:
    if (model := model_of(table, apps)) is not None:
        # A table in another schema is spelled '"schema"."table"'.
        return model._meta.db_table.replace('"."', ".").strip('"`')
    if not isinstance(table, str):
        raise TypeError(f"table must be a model, its label or a table's name, not {table!r}")
    return table
