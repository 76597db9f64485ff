"""A backfill changes the tenant that Django's own connection is on."""

import pytest

from tests.contrib.django.conftest import settings_of
from tests.servers.postgres import pgbouncer

TENANTS = """
from django_tenants.models import DomainMixin, TenantMixin

class Client(TenantMixin):
    pass

class Domain(DomainMixin):
    pass
"""
SETTINGS = """
SHARED_APPS, TENANT_APPS = ["django_tenants", "clients", "carpool.contrib.django"], ["shop"]
INSTALLED_APPS = ["django.contrib.contenttypes", *SHARED_APPS, *TENANT_APPS]
TENANT_MODEL, TENANT_DOMAIN_MODEL = "clients.Client", "clients.Domain"
DATABASE_ROUTERS = ["django_tenants.routers.TenantSyncRouter"]
"""
STORY = """
import asyncio

from django.core.management import call_command
from django_tenants.utils import schema_context

from clients.models import Client
from shop.backfills import migrations
from shop.models import Customer

def names():
    found = []
    for schema in "abc":
        with schema_context(schema):
            found.append(Customer.objects.get().full_name)
    return found

migrations.update("shout", Customer.objects.exclude(last=""), set="full_name = full_name || '!'")
call_command("makemigrations", "clients")
call_command("migrate_schemas", shared=True)
for schema in "abc":
    Client.objects.create(schema_name=schema)
    with schema_context(schema):
        Customer.objects.create(first="A", last=schema)
call_command("migrate_schemas", "shop", "0002", tenant=True)
call_command("migrate_schemas", tenant=True)
assert names() == ["A a", "A b", "A c"]

with schema_context("a"):
    migrations.run_sync("shout")
    migrations.using(schema="b").run_sync("shout")
assert names() == ["A a!", "A b!", "A c"]
with schema_context("c"):
    assert migrations.status_sync("shout")[0].state == "not_started"
    call_command("carpool", "run")
call_command("carpool", "run", "--schema", "?", "--jobs", "2")
call_command("carpool", "status", "--schema", "?", "--check")
assert names() == ["A a!", "A b!", "A c!"]
"""


def test_django_tenants(postgres, shop):
    pytest.importorskip("django_tenants")
    shop.use(settings_of(postgres) | {"ENGINE": "django_tenants.postgresql_backend"})
    shop.append("site_/settings.py", SETTINGS)
    shop.write("clients/__init__.py", "")
    shop.write("clients/models.py", TENANTS)
    shop.add_migration("0003_fill", 'RunBackfill("shop.backfills", "full_name", True)')
    postgres.create("shop_customer", [{"id": 1, "first": "A", "last": "public", "full_name": ""}])
    shop.shell(STORY)
    assert postgres.column("full_name", "shop_customer") == [""]


def test_a_pooler_with_its_default_settings(postgres, shop):
    role = f"{postgres.database}_owner"
    postgres.sql(f"CREATE ROLE {role} SUPERUSER")
    with pgbouncer(postgres.server) as port:
        options = {"PORT": port, "TIME_ZONE": "Asia/Tokyo", "OPTIONS": {"assume_role": role}}
        shop.use(settings_of(postgres) | options)
        shop.shell("""
            from django.core.management import call_command
            from shop.backfills import migrations
            from shop.models import Customer

            call_command("migrate")
            Customer.objects.create()
            who = "first = current_user, last = current_setting('TimeZone')"
            migrations.run_sync(migrations.update("who", Customer, set=who))
        """)
    assert postgres.sql("SELECT first, last FROM shop_customer") == [(role, "Asia/Tokyo")]
