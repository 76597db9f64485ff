"""A project made by `startproject`, with the app `shop` and its table of customers."""

import shutil

import pytest

from tests.contrib.projects import Project
from tests.migrations import backends
from tests.migrations.conftest import *  # noqa: F403 - the fixtures of the servers

MODELS = """
from django.db import models

class Customer(models.Model):
    first = models.CharField(max_length=50)
    last = models.CharField(max_length=50)
"""
BACKFILLS = """
from carpool.contrib.django import Migrations

migrations = Migrations(initial_batch_size=2)

@migrations.define("full_name", "shop.Customer")
def full_name(ctx, customer):
    if customer["last"] == "bad":
        raise ValueError("a bad name")
    return {"full_name": f"{customer['first']} {customer['last']}"}
"""
MIGRATION = """
from django.db import migrations, models

from carpool.contrib.django import RequireBackfill, RunBackfill

class Migration(migrations.Migration):
    atomic = {atomic}
    dependencies = [("shop", "{after}")]
    operations = [{operations}]
"""


def settings_of(db):
    if isinstance(db, backends.Sqlite):
        return {"ENGINE": "django.db.backends.sqlite3", "NAME": str(db.path)}
    engine, user = (
        ("mysql", "root") if isinstance(db, backends.Mysql) else ("postgresql", "postgres")
    )
    place = {"NAME": db.database, "USER": user, "HOST": "127.0.0.1", "PORT": db.server.port}
    return {"ENGINE": f"django.db.backends.{engine}", **place}


class Shop(Project):
    def manage(self, *arguments, status=0):
        return self.python("manage.py", *arguments, status=status)

    def shell(self, code):
        self.write("script.py", code)
        return self.manage("shell", "-v0", "-c", "import script")

    def use(self, default, **others):
        databases = {"default": default, **others}
        self.append("site_/settings.py", f"DATABASES = {databases!r}\n")

    def add_migration(self, name, operations, *, after="0002_add", atomic=False):
        text = MIGRATION.format(atomic=atomic, after=after, operations=operations)
        self.write(f"shop/migrations/{name}.py", text)


@pytest.fixture(scope="session")
def template(tmp_path_factory):
    """Its migrations are 0001_initial and 0002_add, which adds a `full_name` that may be NULL."""
    shop = Shop(tmp_path_factory.mktemp("django"))
    shop.python("-m", "django", "startproject", "site_", ".")
    shop.manage("startapp", "shop")
    shop.write("site_/urls.py", "urlpatterns = []")
    shop.append(
        "site_/settings.py",
        """
        import pymysql
        pymysql.install_as_MySQLdb()
        INSTALLED_APPS = ["carpool.contrib.django", "shop"]
        MIDDLEWARE = []
        """,
    )
    shop.write("shop/models.py", MODELS)
    shop.manage("makemigrations", "shop")
    shop.replace(
        "shop/models.py", "    last", "    full_name = models.TextField(null=True)\n    last"
    )
    shop.manage("makemigrations", "--name", "add")
    shop.write("shop/backfills.py", BACKFILLS)
    return shop.folder


@pytest.fixture
def shop(template, tmp_path):
    return Shop(shutil.copytree(template, tmp_path / "project"))


def fill(db, *lasts):
    db.insert("shop_customer", [{"first": "A", "last": last} for last in lasts])


def names(db):
    return db.column("full_name", "shop_customer")
