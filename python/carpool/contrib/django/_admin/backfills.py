"""The backfills of a project, as the page shows them."""

import contextlib
import shlex
from dataclasses import dataclass
from datetime import timedelta
from urllib.parse import urlencode

from django.db import DEFAULT_DB_ALIAS

import carpool.migrations
from carpool.contrib.django._discovery import find_migrations
from carpool.contrib.django._migrations import Migrations, on_this_connection
from carpool.migrations import SetupError, Status


@dataclass(frozen=True)
class Entry:
    migrations: carpool.migrations.Migrations
    database: str  # an alias, or a number for a `Migrations` that has a URL of its own
    status: Status

    @property
    def query(self) -> str:
        return "" if self.database == DEFAULT_DB_ALIAS else urlencode({"database": self.database})

    @property
    def state(self) -> str:
        return self.status.state.replace("_", " ")

    @property
    def percent(self) -> int | None:
        """The total is an estimate, so it can be passed, or not reached."""
        status = self.status
        if status.state in ("done", "partial"):
            return 100
        if not status.total:
            return None if status.processed else 0
        return min(100 * status.processed // status.total, 99)

    @property
    def rows(self) -> str:
        processed, total = self.status.processed, self.status.total or 0
        is_ahead = total > processed and self.percent != 100
        return f"{processed:,} of about {total:,}" if is_ahead else f"{processed:,}"

    @property
    def rate(self) -> str:
        rate = self.status.rate
        return f"{rate:,.{0 if rate >= 10 else 1}f} rows/s" if rate else ""

    @property
    def eta(self) -> str:
        eta = self.status.eta
        return str(timedelta(seconds=round(eta.total_seconds()))) if eta else ""

    @property
    def error(self) -> str:
        return self.migrations.mask(self.status.error or "")

    @property
    def actions(self) -> list[str]:
        status, actions = self.status, []
        if status.state == "paused" or status.waiting_for == "resume":
            actions.append("resume")
        elif status.state != "done" or self._recurs:
            actions.append("pause")
        return [*actions, "cancel"] if status.runner else actions

    @property
    def _recurs(self) -> bool:
        definition = self.migrations.definitions.get(self.status.name)
        return definition is not None and definition.recurring

    @property
    def command(self) -> str | None:
        """What would run it, if that has anything to do."""
        status = self.status
        if status.runner or status.name not in self.migrations.definitions:
            return None
        if status.state == "done" and not self._recurs:
            return None
        words = ["python", "manage.py", "carpool", "undo" if self.state == "undoing" else "run"]
        if isinstance(self.migrations, Migrations):
            if self.database != DEFAULT_DB_ALIAS:
                words += ["--database", self.database]
            if schema := self.migrations.adapter.settings().schema:
                words += ["--schema", schema]
        return shlex.join([*words, *["--"] * status.name.startswith("-"), status.name])


def list_entries() -> tuple[list[Entry], list[str]]:
    """Also says why any database could not be asked."""
    entries: dict[tuple[str, str], Entry] = {}
    problems = []
    for database, migrations in _sources():
        try:
            statuses = migrations.status_sync()
        except SetupError as error:
            problems.append(migrations.mask(str(error)))
            continue
        for status in statuses:
            # Objects that share a database each list all that has started in it.
            if (database, status.name) not in entries or status.name in migrations.definitions:
                entries[database, status.name] = Entry(migrations, database, status)
    return list(entries.values()), list(dict.fromkeys(problems))


def find_entry(database: str, name: str) -> Entry | None:
    sources = [migrations for alias, migrations in _sources() if alias == database]
    owners = [migrations for migrations in sources if name in migrations.definitions]
    for migrations in (owners or sources)[:1]:
        with contextlib.suppress(LookupError):
            return Entry(migrations, database, *migrations.status_sync(name))
    return None


def _sources() -> list[tuple[str, carpool.migrations.Migrations]]:
    return [
        (each.alias or DEFAULT_DB_ALIAS, on_this_connection(each))
        if isinstance(each, Migrations)
        else (str(number), each)
        for number, each in enumerate(find_migrations() or [Migrations()], 1)
    ]
