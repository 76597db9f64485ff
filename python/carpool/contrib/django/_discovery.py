"""The backfills of a project: those in each installed app's backfills.py."""

import importlib
import importlib.util

from django.apps import apps

from carpool.migrations import Migrations, defining_only


def find_migrations() -> list[Migrations]:
    """In the order of INSTALLED_APPS. Two apps may share one object."""
    found: list[Migrations] = []
    for app in apps.get_app_configs():
        name = f"{app.name}.backfills"
        if hasattr(app.module, "__path__") and importlib.util.find_spec(name):
            found += migrations_in(name)
    return list(dict.fromkeys(found))


def migrations_in(name: str) -> list[Migrations]:
    with defining_only():
        module = importlib.import_module(name)
    return [each for each in vars(module).values() if isinstance(each, Migrations)]
