"""`manage.py carpool`: carpool's commands, on the backfills of every installed app."""

import argparse
import contextlib
import sys
from collections.abc import Iterator
from typing import Any

from django.core.management.base import BaseCommand, CommandError, CommandParser

from carpool.cli import execute
from carpool.contrib.django import Migrations as DjangoMigrations
from carpool.contrib.django._discovery import find_migrations
from carpool.contrib.django._migrations import WRITING, on_this_connection
from carpool.migrations import Migrations, SetupError

__all__: list[str] = []


class Command(BaseCommand):
    help = (
        "Runs and inspects the backfills in each app's backfills.py. With no arguments, it lists "
        "its commands."
    )

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("args", nargs=argparse.REMAINDER, metavar="COMMAND ...")
        parser.add_argument("--database", help="Work on this alias of DATABASES.")

    def handle(self, *arguments: str, **options: Any) -> None:
        # What follows the command's name has not been parsed, and may hold flags of Django's.
        parser = CommandParser(add_help=False, allow_abbrev=False)
        for flag in "--database", "--settings", "--pythonpath":
            parser.add_argument(flag)
        ours, theirs = parser.parse_known_args(arguments)
        try:
            if not (defined := find_migrations()):
                raise SetupError("no installed app has a backfills.py with a Migrations object")
            writes = bool(theirs) and theirs[0] in WRITING
            found = [
                on_this_connection(each, writes=writes)
                if isinstance(each, DjangoMigrations)
                else each
                for each in _on(ours.database or options["database"], defined)
            ]
        except SetupError as error:
            raise CommandError(str(error)) from error
        with (
            contextlib.redirect_stdout(options.get("stdout") or sys.stdout),
            contextlib.redirect_stderr(options.get("stderr") or sys.stderr),
        ):
            status = execute(theirs, migrations=found, program="manage.py carpool")
        if status:
            sys.exit(status)


def _on(alias: str | None, found: list[Migrations]) -> Iterator[Migrations]:
    """With an alias, only those that may work on that database."""
    for each in found:
        if alias is None:
            yield each
        elif isinstance(each, DjangoMigrations) and each.alias in (None, alias):
            yield each.on(alias)
