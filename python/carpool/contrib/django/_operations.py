"""The operations that put a backfill among a project's migrations."""

import contextlib
import shlex
import sqlite3
from collections.abc import Iterator, Mapping
from typing import Any

from django.core.management.base import CommandError
from django.db import DEFAULT_DB_ALIAS, router
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.backends.base.schema import BaseDatabaseSchemaEditor
from django.db.migrations.operations.base import Operation
from django.db.migrations.state import ProjectState

from carpool.contrib.django._discovery import migrations_in
from carpool.contrib.django._migrations import Migrations
from carpool.contrib.django._models import model_of
from carpool.migrations import Definition, MigrationIncompleteError, SetupError


class _Backfill(Operation):
    reduces_to_sql = False

    # Not keyword-only, since `squashmigrations` drops such arguments when it writes an operation.
    def __init__(
        self,
        module: str,
        name: str,
        forget_on_reverse: bool = False,
        hints: Mapping[str, Any] | None = None,
        elidable: bool = False,
    ) -> None:
        if not (isinstance(module, str) and isinstance(name, str)):
            raise TypeError(
                f"{type(self).__name__} takes the names of a module and of a backfill in it, "
                'such as ("shop.backfills", "full_name")'
            )
        self.module, self.name, self.forget_on_reverse = module, name, forget_on_reverse
        self.hints, self.elidable = hints or {}, elidable

    @property
    def reversible(self) -> bool:  # type: ignore[override]
        with _as_command_errors():
            return self._may_forget() or self._find()[1].reversible

    def _may_forget(self) -> bool:
        return self.forget_on_reverse or self._find()[1].idempotent

    @property
    def migration_name_fragment(self) -> str:
        return self.name

    def state_forwards(self, app_label: str, state: ProjectState) -> None:
        pass

    def database_forwards(
        self,
        app_label: str,
        schema_editor: BaseDatabaseSchemaEditor,
        from_state: ProjectState,
        to_state: ProjectState,
    ) -> None:
        with _as_command_errors():
            if migrations := self._for(app_label, schema_editor.connection, from_state):
                self._forwards(migrations)

    def database_backwards(
        self,
        app_label: str,
        schema_editor: BaseDatabaseSchemaEditor,
        from_state: ProjectState,
        to_state: ProjectState,
    ) -> None:
        with _as_command_errors():
            if migrations := self._for(app_label, schema_editor.connection, from_state):
                self._backwards(migrations)

    def _backwards(self, migrations: Migrations) -> None:
        (status,) = migrations.status_sync(self.name)
        if self._may_forget() and not (status.undoable or status.state == "undoing"):
            migrations.forget_sync(self.name)
        else:
            migrations.undo_sync(self.name)

    def _forwards(self, migrations: Migrations) -> None:
        raise NotImplementedError

    def _would_deadlock(self, connection: BaseDatabaseWrapper) -> bool:
        return connection.in_atomic_block

    def _find(self) -> tuple[Migrations, Definition]:
        found = [each for each in migrations_in(self.module) if isinstance(each, Migrations)]
        for migrations in found:
            if self.name in migrations.definitions:
                return migrations, migrations.definitions[self.name]
        known = ", ".join(repr(name) for each in found for name in each.definitions)
        raise SetupError(
            f"{self.module} has no backfill {self.name!r} on a carpool.contrib.django.Migrations"
            + (f". It has: {known}." if known else ".")
            + " Keep a backfill's definition for as long as a migration names it."
        )

    def _for(
        self, app_label: str, connection: BaseDatabaseWrapper, state: ProjectState
    ) -> Migrations | None:
        """The backfill's owner, on this database and these models. None if it is not for here."""
        (migrations, definition), alias = self._find(), connection.alias
        state.clear_delayed_apps_cache()
        if self.hints or (model := model_of(definition.table, state.apps)) is None:
            allowed = router.allow_migrate(alias, app_label, **self.hints)
        else:
            allowed = router.allow_migrate_model(alias, model)
        if not allowed or migrations.alias not in (None, alias):
            return None
        if self._would_deadlock(connection):
            raise SetupError(
                f"{type(self).__name__}({self.name!r}) is inside a transaction, whose locks it "
                "would wait for. Give it a migration of its own, and set `atomic = False` there."
            )
        return migrations.on(alias, state.apps)


class RunBackfill(_Backfill):
    """A migration operation that runs a backfill, or resumes it after a failure.

    Give it a migration of its own, with `atomic = False`. Going backwards undoes a
    `reversible` backfill, and forgets an `idempotent` one, so that going forwards runs it again.
    Any other is irreversible.

    Args:
        module: The module that defines it, such as `"shop.backfills"`.
        name: The backfill's name.
        forget_on_reverse: Forget it although it is not idempotent. That is right when going
            further back drops the column that it fills.
        hints: For the routers' `allow_migrate`, in place of the backfill's model.
        elidable: Whether `squashmigrations` may drop it.
    """

    # As for RunPython. On MySQL, where it would get by, an atomic migration is then refused too.
    atomic = None  # type: ignore[assignment]

    def describe(self) -> str:
        return f"Run backfill {self.name}"

    def _forwards(self, migrations: Migrations) -> None:
        migrations.run_sync(self.name)


class RequireBackfill(_Backfill):
    """A migration operation that stops `migrate` until a backfill is done.

    It is for a large table, which `manage.py carpool run` backfills between two deploys. On an
    empty table it passes, and records the backfill as done. The arguments, and what going backwards
    does, are those of `RunBackfill`.
    """

    def describe(self) -> str:
        return f"Require backfill {self.name}"

    def _would_deadlock(self, connection: BaseDatabaseWrapper) -> bool:
        """It commits nothing of Django's, so it may come first in an atomic migration."""
        return connection.in_atomic_block and _has_written(connection)

    def _forwards(self, migrations: Migrations) -> None:
        migrations.mark_done_if_empty_sync(self.name)
        try:
            migrations.require_done_sync(self.name)
        except MigrationIncompleteError as error:
            command = ["manage.py", "carpool", "run", self.name]
            if migrations.alias != DEFAULT_DB_ALIAS:
                command += ["--database", str(migrations.alias)]
            state = error.statuses[0].state.replace("_", " ")
            raise CommandError(
                f"the backfill {self.name!r} must be done before this migration, and is {state}. "
                f"Finish it with `{shlex.join(command)}`, then migrate again."
            ) from error


def _has_written(connection: BaseDatabaseWrapper) -> bool:
    """Whether the transaction that is open may hold a lock that keeps carpool out."""
    if connection.vendor == "postgresql":
        with connection.cursor() as cursor:
            cursor.execute("SELECT txid_current_if_assigned()")
            return cursor.fetchone()[0] is not None
    if connection.vendor != "sqlite":
        return True
    # Python cannot ask SQLite who holds the write lock, but can try to take it.
    with contextlib.closing(sqlite3.connect(connection.settings_dict["NAME"], uri=True)) as other:
        try:
            other.execute("BEGIN IMMEDIATE")
        except sqlite3.OperationalError:
            return True
    return False


@contextlib.contextmanager
def _as_command_errors() -> Iterator[None]:
    """`migrate` prints these as a message. A failure keeps its traceback, for the user's frames."""
    try:
        yield
    except (SetupError, MigrationIncompleteError) as error:
        raise CommandError(str(error)) from error
