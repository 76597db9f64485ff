"""RunBackfill and RequireBackfill, through manage.py."""

import pytest

from tests.contrib.django.conftest import fill, names, settings_of
from tests.migrations import backends

RUN = 'RunBackfill("shop.backfills", "full_name")'
RUN_REVERSIBLY = 'RunBackfill("shop.backfills", "full_name", forget_on_reverse=True)'
REQUIRE = 'RequireBackfill("shop.backfills", "full_name", forget_on_reverse=True)'
CONSTRAIN = 'migrations.AlterField("customer", "full_name", models.TextField())'
A_TEST = """
from django.test import TestCase
from shop.backfills import migrations

class Test(TestCase):
    def test_the_test_database_was_backfilled(self):
        self.assertEqual([each.state for each in migrations.status_sync()], ["done"])
"""


@pytest.fixture(params=["sqlite", "postgres", "mysql"])
def db(request, shop):
    db = request.getfixturevalue(request.param)
    shop.use(settings_of(db))
    return db


@pytest.fixture
def file(sqlite, shop):
    shop.use(settings_of(sqlite))
    return sqlite


def test_add_backfill_constrain_go_back_and_go_forward(db, shop):
    shop.add_migration("0003_fill", RUN_REVERSIBLY)
    shop.add_migration("0004_constrain", CONSTRAIN, after="0003_fill", atomic=True)
    shop.manage("migrate", "shop", "0001")
    fill(db, "b", "c", "bad", "e")

    assert "shop_customer.id = 3: ValueError: a bad name" in shop.manage("migrate", status=1)
    assert names(db) == ["A b", "A c", None, None]
    db.sql("UPDATE shop_customer SET last = 'd' WHERE id = 3")
    assert "0004_constrain... OK" in shop.manage("migrate")
    assert names(db) == ["A b", "A c", "A d", "A e"]

    shop.manage("migrate", "shop", "0001")
    db.sql("UPDATE shop_customer SET first = 'Z'")
    shop.manage("migrate")
    assert names(db) == ["Z b", "Z c", "Z d", "Z e"]


@pytest.mark.parametrize("operation", [RUN, REQUIRE], ids=["run", "require"])
def test_a_test_database_is_built_from_nothing_after_the_model_is_gone(db, shop, operation):
    shop.add_migration("0003_fill", operation)
    shop.add_migration("0004_gone", 'migrations.DeleteModel("customer")', after="0003_fill")
    shop.write("shop/models.py", "")
    shop.write("shop/tests.py", A_TEST)
    assert "Ran 1 test" in shop.manage("test", "--noinput")
    assert db.tables() == set()


def test_require_stops_migrate_until_the_command_has_run(db, shop):
    shop.add_migration("0003_require", f"{REQUIRE}, {CONSTRAIN}", atomic=True)
    shop.manage("migrate", "shop", "0002")
    fill(db, "b", "c", "d")
    refusal = shop.manage("migrate", status=1)
    assert "is not started. Finish it with `manage.py carpool run full_name`" in refusal
    assert "Traceback" not in refusal
    assert names(db) == [None] * 3
    shop.manage("carpool", "run", "full_name")
    assert "0003_require... OK" in shop.manage("migrate")
    assert names(db) == ["A b", "A c", "A d"]


def test_an_atomic_migration_is_refused(db, shop):
    shop.add_migration("0003_fill", RUN, atomic=True)
    assert "set `atomic = False`" in shop.manage("migrate", status=1)
    assert "carpool_migrations" not in db.tables()


@pytest.mark.parametrize("db", ["sqlite", "postgres"], indirect=True)
def test_require_is_refused_behind_the_locks_of_its_own_migration(db, shop):
    shop.add_migration("0003_require", f"{CONSTRAIN}, {REQUIRE}", atomic=True)
    assert "a migration of its own" in shop.manage("migrate", status=1)


def test_only_an_idempotent_backfill_is_reversible_by_itself(file, shop):
    shop.add_migration("0003_fill", RUN)
    shop.manage("migrate")
    assert "is not reversible" in shop.manage("migrate", "shop", "0002", status=1)
    shop.replace("shop/backfills.py", '"shop.Customer"', '"shop.Customer", idempotent=True')
    shop.manage("migrate", "shop", "0002")
    assert file.sql("SELECT name FROM carpool_migrations") == []


def test_sqlmigrate_runs_nothing_and_a_squash_keeps_the_arguments(file, shop):
    shop.add_migration("0003_fill", RUN_REVERSIBLY)
    script = shop.manage("sqlmigrate", "shop", "0003")
    assert "-- Run backfill full_name\n--\n-- THIS OPERATION CANNOT BE WRITTEN AS SQL" in script
    assert file.tables() == set()
    shop.manage("squashmigrations", "shop", "0003", "--noinput", "--squashed-name", "all")
    squashed = shop.read("shop/migrations/0001_all.py")
    assert "carpool.contrib.django.RunBackfill(" in squashed
    assert "forget_on_reverse=True" in squashed


def test_routers_and_using_choose_the_database(file, shop, tmp_path):
    other = backends.Sqlite(tmp_path / "other #1?.db")
    shop.use(settings_of(file), other=settings_of(other))
    shop.write(
        "routers.py",
        """
        class Router:
            def allow_migrate(self, db, app_label, model_name=None, **hints):
                return db == "other" and model_name == "customer"
        """,
    )
    shop.append("site_/settings.py", 'DATABASE_ROUTERS = ["routers.Router"]')
    shop.append(
        "shop/backfills.py",
        """
        elsewhere = Migrations(using="default")
        elsewhere.update("blank", "shop.Customer", set="first = ''")
        """,
    )
    shop.add_migration("0003_fill", f'{REQUIRE}, RunBackfill("shop.backfills", "blank")')
    shop.manage("migrate")
    assert file.tables() == {"django_migrations", "sqlite_sequence"}

    shop.manage("migrate", "shop", "0002", "--database", "other")
    fill(other, "b")
    assert "full_name --database other`" in shop.manage("migrate", "--database=other", status=1)
    shop.manage("carpool", "run", "--database", "other")
    shop.manage("migrate", "--database", "other")
    assert other.sql("SELECT first, full_name FROM shop_customer") == [("A", "A b")]


def test_a_name_that_is_not_defined_lists_those_that_are(file, shop):
    shop.add_migration("0003_fill", RUN.replace("full_name", "fullname"))
    refusal = shop.manage("migrate", status=1)
    assert "shop.backfills has no backfill 'fullname'" in refusal and "'full_name'" in refusal


def test_require_passes_on_an_empty_table_with_no_key(postgres, shop):
    shop.use(settings_of(postgres))
    shop.replace("shop/backfills.py", '"shop.Customer"', '"log"')
    shop.add_migration("0003_fill", REQUIRE, atomic=True)
    postgres.sql("CREATE TABLE log (last TEXT)")
    shop.manage("migrate")
    assert postgres.sql("SELECT state FROM carpool_migrations") == [("done",)]


def test_going_backwards_undoes_a_reversible_backfill(file, shop):
    shop.replace("shop/backfills.py", '"shop.Customer"', '"shop.Customer", reversible=True')
    shop.manage("migrate")
    shop.add_migration("0003_fill", RUN)
    fill(file, "b", "c", "d")
    shop.manage("migrate")
    shop.manage("migrate", "shop", "0002")
    assert names(file) == [None] * 3
    shop.manage("migrate")
    assert names(file) == ["A b", "A c", "A d"]
    shop.shell("from shop.backfills import migrations; migrations.finalize_sync('full_name')")
    assert "Traceback" not in shop.manage("migrate", "shop", "0002", status=1)
