"""Django's models and connections, as `Migrations` asks for them."""

import functools
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

import django
from django.apps import apps as installed_apps
from django.apps.registry import Apps
from django.core.exceptions import SynchronousOnlyOperation
from django.db import DEFAULT_DB_ALIAS, connections, models, router
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.backends.signals import connection_created

from carpool.contrib._write_guard import guarded, refuse_write
from carpool.contrib.django._fields import Field, conversion_of
from carpool.contrib.django._models import describe, model_of
from carpool.contrib.django._session import settings_of
from carpool.contrib.django._settings import SettingsUrl, connection_of
from carpool.migrations import SetupError, UnreachableError
from carpool.migrations.adapters import Adapter, ConnectionSettings, Conversion, Database, Model


@dataclass(frozen=True)
class DjangoAdapter(Adapter):
    """Django has a connection for each thread, so `asked` must be called in the user's."""

    alias: str | None
    apps: Apps = installed_apps
    connection: BaseDatabaseWrapper | None = None
    found: ConnectionSettings | UnreachableError | None = None

    def asked(self) -> "DjangoAdapter":
        """A copy that stays with the tenant that this thread's connection is on now."""
        if self.connection is not None:
            return self
        connection = connection_of(self.alias or DEFAULT_DB_ALIAS)
        try:
            return replace(self, connection=connection, found=settings_of(connection))
        except UnreachableError as error:
            return replace(self, connection=connection, found=error)
        except SynchronousOnlyOperation:
            with ThreadPoolExecutor(1) as thread:
                return thread.submit(self.asked).result()

    def check(self, table: object) -> None:
        is_model = isinstance(table, type) and issubclass(table, models.Model)
        if not (is_model or isinstance(table, str | models.QuerySet | models.Manager)):
            raise TypeError(
                f"table must be a model, its label, a QuerySet or a table's name, not {table!r}"
            )

    def connect(self, url: object, tables: Iterable[object]) -> Adapter:
        asked = self.asked()
        if not isinstance(url, SettingsUrl):
            return replace(asked, found=None)
        if isinstance(asked.found, UnreachableError):
            raise asked.found
        return asked

    def settings(self) -> ConnectionSettings:
        return self.found if isinstance(self.found, ConnectionSettings) else ConnectionSettings()

    def resolve(self, table: object, database: Database) -> Model | str:
        self.check(table)
        if (model := model_of(table, self.apps)) is None:
            return super().resolve(table, database)
        assert self.connection is not None
        label = model._meta.label
        if database.vendor != self.connection.vendor:
            raise SetupError(
                f"{label} is stored as {self.connection.display_name} needs, and this database is "
                f"{database.vendor}. Give the table by its name, or add the database to DATABASES."
            )
        if self.alias is None and (routed := router.db_for_write(model)) != DEFAULT_DB_ALIAS:
            raise SetupError(
                f"the routers keep {label} in the database {routed!r}. Use "
                f"Migrations(using={routed!r}), or pass --database."
            )
        return describe(table, model, self.connection, self._conversions)

    def _conversions(self, fields: Sequence[Field]) -> dict[str, Conversion]:
        assert self.connection is not None
        return {field.column: conversion_of(field, self.connection) for field in fields}

    def wrap(
        self, function: Callable[..., Any], database: Database, *, external: bool
    ) -> Callable[..., Any]:
        return guarded(function, database, external=external, misuse=SynchronousOnlyOperation)

    def __reduce__(self) -> tuple[Callable[..., "DjangoAdapter"], tuple[object, ...]]:
        return _in_worker, (self.alias,)


def _in_worker(alias: str | None) -> DjangoAdapter:
    """A shard's worker needs the apps loaded before it imports a function that names a model."""
    if not installed_apps.ready:
        django.setup()
    watch_connections()
    return DjangoAdapter(alias).asked()


def _refuse_writes(
    execute: Callable[..., Any], sql: str, params: Any, many: bool, context: dict[str, Any]
) -> Any:
    refuse_write(sql, "Django's ORM", functools.partial(_database_of, context["connection"]))
    return execute(sql, params, many, context)


def _database_of(connection: BaseDatabaseWrapper) -> Database:
    given = connection.settings_dict
    return Database(connection.vendor, given["HOST"] or "", str(given["NAME"] or ""))


def _watch(connection: BaseDatabaseWrapper, **_: object) -> None:
    if _refuse_writes not in connection.execute_wrappers:
        # At the front, as `execute_wrapper()` removes its own from the end.
        connection.execute_wrappers.insert(0, _refuse_writes)


def watch_connections() -> None:
    """This thread's, and all that any thread opens from now on."""
    connection_created.connect(_watch)
    for connection in connections.all(initialized_only=True):
        _watch(connection)
