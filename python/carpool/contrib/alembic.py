"""Backfills as Alembic revisions, on the database that the revision is being applied to."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from alembic import op
from alembic.util import CommandError

from carpool.contrib.sqlalchemy import SqlAlchemyAdapter
from carpool.migrations import Definition, MigrationIncompleteError, Migrations, SetupError
from carpool.migrations.adapters import STATE_TABLES

__all__ = ["forget_backfill", "include_name", "require_backfill", "run_backfill", "undo_backfill"]


def run_backfill(migrations: Migrations, *names: Definition | str, **options: Any) -> None:
    """For `upgrade()`: run these backfills, or resume them after a failure.

    The earlier revisions are committed first, so that the backfill sees their columns and does not
    wait for their locks. Give it a revision of its own, with no DDL: a failure would leave that DDL
    committed and the revision not applied.

    Args:
        migrations: Where they are defined. Its own `url` is not used.
        names: Definitions, or their names. With none, all that `migrations` has.
        options: Those of `Migrations.run`, such as `pause`.
    """
    _refuse_options("run_backfill", options)
    with _on_this_database(migrations, "run_backfill") as here:
        here.run_sync(*names, **options)


def require_backfill(migrations: Migrations, *names: Definition | str) -> None:
    """For `upgrade()`: stop it until these backfills are done.

    It is for a large table, which `carpool run` backfills between two deploys. On an empty table it
    passes, and records the backfill as done. The arguments are those of `run_backfill`.
    """
    with _on_this_database(migrations, "require_backfill") as here:
        wanted = names or [each for each in here.definitions.values() if not each.recurring]
        for name in wanted:
            here.mark_done_if_empty_sync(name)
        try:
            here.require_done_sync(*wanted)
        except MigrationIncompleteError as error:
            raise CommandError(f"{error} Finish with `carpool run`, and upgrade again.") from error


def undo_backfill(migrations: Migrations, *names: Definition | str, **options: Any) -> None:
    """For `downgrade()`: undo these `reversible` backfills, the last one first.

    The downgrade stops if a row cannot be restored. The arguments are those of `run_backfill`,
    with the options of `Migrations.undo`.
    """
    _refuse_options("undo_backfill", options)
    with _on_this_database(migrations, "undo_backfill") as here:
        for name in reversed(names or list(here.definitions)):
            here.undo_sync(name, **options)


def forget_backfill(migrations: Migrations, *names: Definition | str) -> None:
    """For `downgrade()`: forget these backfills, so that the next upgrade runs them again.

    The rows stay as they are. The arguments are those of `run_backfill`.
    """
    with _on_this_database(migrations, "forget_backfill") as here:
        for name in names or here.definitions:
            here.forget_sync(name)


def include_name(name: str | None, type_: str, parent_names: object) -> bool:
    """For `context.configure(include_name=...)`: keeps autogenerate from dropping carpool's tables.

    If you have such a function already, call this one from it.
    """
    return not (type_ == "table" and name in STATE_TABLES)


def _refuse_options(caller: str, options: Mapping[str, object]) -> None:
    if refused := options.keys() & {"url", "check", "dry_run"}:
        raise TypeError(
            f"{caller} does not take {min(refused)}: the revision would be recorded although its "
            "work is not done on its database"
        )


@contextlib.contextmanager
def _on_this_database(migrations: Migrations, caller: str) -> Iterator[Migrations]:
    if not isinstance(migrations, Migrations):
        raise TypeError(f"{caller} takes the Migrations object first, and then names")
    context = op.get_context()
    if context.as_sql:
        raise CommandError(
            f"{caller} needs the database, so it cannot be written as SQL (--sql). Make a script "
            "for the revisions before this one and another for those after it. Between them, "
            "upgrade to this revision without --sql."
        )
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(context.autocommit_block())
        except AssertionError:
            raise CommandError(
                f"{caller} must commit the earlier revisions, or it would wait for their locks. "
                "But this transaction began before Alembic had the connection. In env.py, use "
                "engine.connect() and not engine.begin(), and call connection.commit() before "
                "context.configure()."
            ) from None
        try:
            connection = op.get_bind()
            yield migrations.using(connection.engine.url, adapter=SqlAlchemyAdapter(connection))
        except (SetupError, MigrationIncompleteError) as error:
            # Alembic prints these as a message. A failure keeps its traceback.
            raise CommandError(str(error)) from error
