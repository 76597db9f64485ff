"""Django's `Migrations`, its command and its batcher, inside a real project."""

import pytest

from tests.contrib.django.conftest import fill, names, settings_of

# These run under `manage.py test`, so that they meet Django's own test databases and cases.
TESTS = """
import asyncio, io

from asgiref.sync import sync_to_async
from django.core.management import CommandError, call_command
from django.db import transaction
from django.test import TestCase, TransactionTestCase

from carpool import identity
from carpool.contrib.django import Migrations, ThreadBatcher
from carpool.migrations import MigrationFailedError, Progress, SetupError
from carpool.testing import inline
from shop.backfills import migrations
from shop.models import Customer


def lock(key):
    with transaction.atomic():
        Customer.objects.select_for_update().filter(pk=key).update(last="orm")


async def create(ctx, row):
    await Customer.objects.acreate(first="x", last="orm")


WRITERS = [
    create,
    lambda ctx, row: create(ctx, row),
    lambda ctx, row: Customer.objects.update(last="orm"),
    lambda ctx, row: Customer.objects.all().adelete(),
    lambda ctx, row: sync_to_async(lock)(row["id"]),
]


class Committed(TransactionTestCase):
    def setUp(self):
        self.key = Customer.objects.create(first="A", last="b").pk
        self.migrations = Migrations()

    def test_a_table_is_a_model_a_label_or_a_name(self):
        tables = Customer, "shop.Customer", "shop.customer", "shop_customer"
        for number, table in enumerate(tables):

            @self.migrations.define(f"table {number}", table)
            async def copy(ctx, row, table=table):
                return {"first": (await ctx.get(table, row["id"]))["first"] + "+"}

        self.migrations.run_sync()
        self.assertEqual(Customer.objects.get().first, "A++++")

    def test_an_orm_write_is_refused(self):
        for number, function in enumerate(WRITERS):
            for external in False, True:
                name = f"writer {number} {external}"
                self.migrations.define(name, Customer, external=external)(function)
                with self.subTest(name), self.assertRaisesRegex(MigrationFailedError, "ctx.patch"):
                    self.migrations.run_sync(name)
        self.assertEqual([each.last for each in Customer.objects.all()], ["b"])

    async def test_an_outside_call_may_read_and_a_step_may_write(self):
        @self.migrations.define("reader", Customer, external=True)
        async def reader(ctx, row):
            return {"full_name": (await Customer.objects.aget(last="b")).first}

        @self.migrations.step("step")
        async def step(cursor, size):
            return Progress(None, await Customer.objects.aupdate(last="step"), done=True)

        await self.migrations.run()
        customer = await Customer.objects.aget()
        self.assertEqual((customer.full_name, customer.last), ("A", "step"))

    def test_call_command(self):
        call_command("carpool", "run", "full_name", "--reset", stdout=(out := io.StringIO()))
        self.assertIn("done", out.getvalue())
        self.assertEqual(Customer.objects.get().full_name, "A b")

    @classmethod
    def tearDownClass(cls):
        from django.db import connections

        asyncio.run(sync_to_async(connections.close_all)())


class Uncommitted(TestCase):
    def test_a_run_is_refused(self):
        with self.assertRaisesRegex(SetupError, "use TransactionTestCase"):
            migrations.run_sync()
        with self.assertRaisesRegex(CommandError, "use TransactionTestCase"):
            call_command("carpool", "run")

    async def test_an_async_run_is_refused(self):
        with self.assertRaisesRegex(SetupError, "use TransactionTestCase"):
            await migrations.run()

    def test_inline_batches_see_the_rows(self):
        key = Customer.objects.create(first="A", last="b").pk
        batcher = ThreadBatcher(Customer.objects.in_bulk, max_size=9, max_wait=0, key=identity)
        with inline():
            self.assertEqual([batcher.load(key).last for _ in range(2)], ["b", "b"])
"""


@pytest.fixture
def db(request, shop):
    db = request.getfixturevalue(request.param)
    shop.use(settings_of(db))
    return db


def on(*stores):
    return pytest.mark.parametrize("db", stores, indirect=True)


@on("sqlite", "postgres", "mysql")
def test_under_manage_py_test(db, shop):
    shop.write("shop/tests.py", TESTS)
    assert "Ran 7 tests" in shop.manage("test", "--noinput")
    assert db.tables() == set()


@on("sqlite")
def test_the_command_finds_each_app_and_keeps_the_exit_status(db, shop):
    shop.write("blog/__init__.py", "")
    shop.write(
        "blog/backfills.py",
        """
        from carpool.contrib.django import Migrations
        from shop.backfills import migrations as shared

        migrations = Migrations()
        migrations.update("shout", "shop.Customer", set="full_name = upper(full_name)")
        """,
    )
    shop.append("site_/settings.py", 'INSTALLED_APPS += ["blog"]')
    shop.manage("migrate")
    fill(db, "b")
    printed = shop.manage("carpool", "status", "--check", status=3)
    assert printed.index("full_name") < printed.index("shout")
    shop.manage("carpool", "run", "--settings", "site_.settings")
    assert names(db) == ["A B"]
    assert "no database 'x'" in shop.manage("carpool", "run", "--database", "x", status=1)


@on("postgres")
def test_the_options_of_postgresql_are_obeyed_also_by_shards(db, shop):
    role = f"{db.database} owner"
    db.sql(f'CREATE ROLE "{role}" SUPERUSER; CREATE SCHEMA tenant')
    options = {"options": "-c search_path=tenant", "assume_role": role, "sslmode": "disable"}
    options |= {"server_side_binding": True, "isolation_level": 2}
    secret = {"PASSWORD": "p@ss/w:rd%?#", "TIME_ZONE": "Asia/Tokyo", "OPTIONS": options}
    shop.use(settings_of(db) | secret)
    shop.write(
        "shop/backfills.py",
        """
        from carpool.contrib.django import Migrations
        from shop.models import Customer

        migrations = Migrations()

        @migrations.define("who", Customer)
        async def who(ctx, row):
            (found,) = await ctx.query("SELECT current_user AS who, current_setting('TimeZone')")
            return {"full_name": f"{Customer.__name__}: " + ", ".join(found.values())}
        """,
    )
    shop.manage("migrate")
    db.sql(
        "INSERT INTO tenant.shop_customer (first, last) SELECT 'A', 'b' FROM generate_series(1, 9)"
    )
    shop.manage("carpool", "run", "--shards", "2")
    found = db.sql("SELECT DISTINCT full_name FROM tenant.shop_customer")
    assert found == [(f"Customer: {role}, Asia/Tokyo",)]


@on("mysql")
def test_the_options_of_mysql_are_obeyed(db, shop):
    options = {"init_command": "SET @who = 'init'", "charset": "utf8mb4", "use_unicode": True}
    shop.use(settings_of(db) | {"HOST": str(db.server.socket), "PORT": "", "OPTIONS": options})
    shop.append("shop/backfills.py", 'migrations.update("who", "shop.Customer", set="last = @who")')
    shop.manage("migrate")
    fill(db, "b")
    shop.manage("carpool", "run", "who")
    assert db.column("last", "shop_customer") == ["init"]


@on("postgres")
def test_a_batcher_outlives_its_connection(db, shop):
    shop.use(settings_of(db) | {"CONN_MAX_AGE": None, "CONN_HEALTH_CHECKS": True})
    printed = shop.shell("""
        from django.db import connection
        from carpool.contrib.django import ThreadBatcher

        def backends(items):
            with connection.cursor() as cursor:
                return cursor.execute("SELECT pg_backend_pid()").fetchone()

        batcher = ThreadBatcher(backends, max_size=1, max_wait=0)
        first = batcher.load(1)
        print(batcher.load(2) == first)
        connection.cursor().execute("SELECT pg_terminate_backend(%s, 5000)", [first])
        print(batcher.load(3) == first)
    """)
    assert printed.split() == ["True", "False"]
