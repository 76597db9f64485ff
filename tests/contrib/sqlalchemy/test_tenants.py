"""A migration changes the tenant that the engine would."""

import pytest
import sqlalchemy as sa
from sqlalchemy.ext.asyncio import create_async_engine

from carpool.migrations import SetupError
from tests.contrib.sqlalchemy.conftest import engine_of
from tests.migrations.helpers import increment, unhurried

SCHEMAS = "public", "a", "b c"


@pytest.fixture
def tenants(postgres):
    for schema in SCHEMAS:
        postgres.sql(
            f'CREATE SCHEMA IF NOT EXISTS "{schema}"; '
            f'CREATE TABLE "{schema}".items (id int PRIMARY KEY, n int); '
            f'INSERT INTO "{schema}".items VALUES (1, 0)'
        )
    return lambda: [postgres.sql(f'SELECT n FROM "{each}".items')[0][0] for each in SCHEMAS]


def items(schema=None):
    columns = sa.Column("id", sa.Integer, primary_key=True), sa.Column("n", sa.Integer)
    return sa.Table("items", sa.MetaData(schema=schema), *columns)


@pytest.mark.parametrize(
    ("table", "key"),
    [
        ("items", None),
        (items(), None),
        (sa.select(items()).where(sa.column("n") == 0), None),
        (sa.select(table := items("tenant")).where(table.c.n == 0), "tenant"),
    ],
)
def test_a_schema_translate_map(postgres, tenants, table, key):
    migrations = unhurried(postgres.url)
    migrations.define("m", table)(increment)
    for tenant in "a", "b c", "a":
        engine = engine_of(postgres).execution_options(schema_translate_map={key: tenant})
        migrations.run_sync(url=engine)
    assert tenants() == [0, 1, 1]


@pytest.mark.parametrize("is_async", [False, True])
def test_what_an_engine_sets_as_it_connects(postgres, tenants, is_async):
    options = {"connect_args": {"options": "-c search_path=a"}}
    engine = engine_of(postgres, **options)
    migrations = unhurried(create_async_engine(engine.url, **options) if is_async else engine)
    migrations.define("m", items())(increment)
    migrations.run_sync()
    assert tenants() == [0, 1, 0]


def test_a_schema_is_a_tenant_with_its_own_state(postgres, tenants):
    migrations = unhurried(postgres.url)
    migrations.define("m", items())(increment)
    assert migrations.schemas_sync("b*", "a") == ["b c", "a"]
    migrations.using(schema="a").run_sync()
    assert tenants() == [0, 1, 0]
    states = [migrations.using(schema=each).status_sync("m")[0].state for each in SCHEMAS]
    assert states == ["not_started", "done", "not_started"]
    with pytest.raises(SetupError, match="matches 'x"):
        migrations.schemas_sync("x*")
