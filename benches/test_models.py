"""A backfill of a Django model beside Django's own way, and the cost of a tenant in a fleet."""

import contextlib
import io
import itertools
import time

import django
import psycopg
import pytest
from django.conf import settings
from django.db import connection, models

from benches import databases
from carpool.cli import execute
from carpool.contrib.django import Migrations as DjangoMigrations
from carpool.migrations import Migrations
from tests.servers.postgres import postgres as postgres_server

ROWS = 50_000
DJANGO = "iterator() and bulk_update"
FLEETS = 50, 1000
# Not more, since the CASE that bulk_update writes is tried for each of its rows.
PAGE = 500


@pytest.fixture
def server():
    with postgres_server(max_locks_per_transaction=512) as server:
        yield server


def test_a_model_beside_bulk_update(bench, server):
    place = {"NAME": "postgres", "USER": "postgres", "HOST": "127.0.0.1", "PORT": server.port}
    settings.configure(DATABASES={"default": {"ENGINE": "django.db.backends.postgresql", **place}})
    django.setup()

    class Item(models.Model):
        id = models.IntegerField(primary_key=True)
        owner_id, kind, n = (models.IntegerField() for _ in range(3))
        name, email = (models.TextField() for _ in range(2))

        class Meta:
            app_label, db_table = "bench", "items"

    def with_django(_):
        items = Item.objects.iterator(chunk_size=2000)
        while page := list(itertools.islice(items, PAGE)):
            Item.objects.bulk_update([increment(None, item) for item in page], ["n"])

    def increment(ctx, item):
        item.n += 1
        return item

    migrations, db = DjangoMigrations(), databases.Postgres(server.url())
    migrations.define("dicts", Item)(lambda ctx, row: {"n": row["n"] + 1})
    migrations.define("instances", Item, instances=True)(increment)
    seconds = bench.race(
        "Django",
        "PostgreSQL, a patch for each row",
        {
            "dicts": lambda _: migrations.run_sync("dicts", reset=True),
            "instances": lambda _: migrations.run_sync("instances", reset=True),
            DJANGO: with_django,
        },
        setup=lambda _: db.create("items", databases.item_rows(ROWS)),
        check=lambda *_: db.count("items", n=1) == ROWS,
        per=(ROWS, "row"),
        clock="wall",
        rounds=3,
        warmup=0,
    )
    for name, target in ("dicts", 10), ("instances", 5):
        ratio = seconds[DJANGO] / seconds[name]
        bench.figures(
            "Beside Django", name, {"times": ratio}, target=f"{target}", met=ratio >= target
        )
    connection.close()


def test_the_cost_of_a_tenant(bench, server):
    migrations = Migrations(server.url())
    migrations.define("m", "items")(lambda ctx, row: {"n": row["n"] + 1})

    def milliseconds_each(prefix, tenants):
        with psycopg.connect(server.url(), autocommit=True) as admin:
            for schema in (f"{prefix}_{number}" for number in range(tenants)):
                admin.execute(
                    f"CREATE SCHEMA {schema}; CREATE TABLE {schema}.items (id int PRIMARY KEY, n "
                    f"int); INSERT INTO {schema}.items SELECT generate_series(1, 100), 0"
                )
        for command in ["run"], ["status", "--check"]:
            start = time.perf_counter()
            with contextlib.redirect_stdout(io.StringIO()):
                assert execute([*command, "--schema", f"{prefix}_*"], migrations=[migrations]) == 0
            yield (time.perf_counter() - start) * 1000 / tenants

    few, many = (list(milliseconds_each(f"fleet{size}", size)) for size in FLEETS)
    for command, small, large in zip(["run", "status --check"], few, many, strict=True):
        values = {f"ms each, of {FLEETS[0]:,}": small, f"ms each, of {FLEETS[1]:,}": large}
        bench.figures(
            "Tenants", command, values, target="within 1.5 times", met=large < 1.5 * small
        )
