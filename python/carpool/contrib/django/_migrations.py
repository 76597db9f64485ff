"""`Migrations` on a database of the settings, with models as tables."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, Self

from asgiref.sync import sync_to_async
from django.apps import apps as installed_apps
from django.apps.registry import Apps
from django.db import DEFAULT_DB_ALIAS

import carpool.migrations
from carpool.contrib.django._adapter import DjangoAdapter, watch_connections
from carpool.contrib.django._settings import SettingsUrl, connection_of
from carpool.migrations import SetupError

# The methods that write to the user's tables.
WRITING = "run", "undo"


def refuse_transaction(alias: str | None) -> None:
    """It looks at the connection of the thread that calls it."""
    connection = connection_of(alias or DEFAULT_DB_ALIAS)
    if connection.in_atomic_block or (connection.connection and not connection.get_autocommit()):
        raise SetupError(
            "a backfill cannot run inside a transaction of Django's: it has its own connection, "
            "which would not see that transaction's rows and would wait for its locks. In a "
            "migration, set `atomic = False`. In a test, use TransactionTestCase."
        )


class Migrations(carpool.migrations.Migrations):
    """`carpool.migrations.Migrations`, on a database of `settings.DATABASES`.

    A table is a model, its label such as `"shop.Customer"`, a QuerySet, or a table's name. Each
    call follows the caller's own connection: its database, tenant, role and time zone.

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
        super().__init__(url, adapter=DjangoAdapter(using), **options)
        self.alias = using
        watch_connections()

    def on(self, alias: str, apps: Apps | None = None) -> Self:
        """A copy that works on another database of the settings.

        Args:
            alias: The database's alias.
            apps: The models to look labels up in, such as those that `RunPython` passes.
        """
        other = self.using(SettingsUrl(alias), adapter=DjangoAdapter(alias, apps or installed_apps))
        other.alias = alias
        return other


def on_this_connection(migrations: Migrations, *, writes: bool = False) -> Migrations:
    """A copy that keeps to this thread's tenant, in any thread or event loop."""
    if writes:
        refuse_transaction(migrations.alias)
    adapter = migrations.adapter
    return migrations.using(adapter=adapter.asked() if isinstance(adapter, DjangoAdapter) else None)


def _follow_the_caller(name: str, method: Callable[..., Any], twin: Callable[..., Any]) -> None:
    """An event loop has connections of its own, so Django's is asked before one is entered."""
    prepare = functools.partial(on_this_connection, writes=name in WRITING)

    @functools.wraps(method)
    async def awaiting(self: Migrations, /, *args: Any, **kwargs: Any) -> Any:
        return await method(await sync_to_async(prepare)(self), *args, **kwargs)

    @functools.wraps(twin)
    def blocking(self: Migrations, /, *args: Any, **kwargs: Any) -> Any:
        return twin(prepare(self), *args, **kwargs)

    setattr(Migrations, name, awaiting)
    setattr(Migrations, f"{name}_sync", blocking)


for _name, _method in inspect.getmembers(Migrations, inspect.iscoroutinefunction):
    if not _name.startswith("_"):
        _follow_the_caller(_name, _method, getattr(Migrations, f"{_name}_sync"))
