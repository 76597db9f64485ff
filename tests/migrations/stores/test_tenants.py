"""A schema for each tenant, and the settings that a connection is given."""

from urllib.parse import quote

import pytest

from carpool.migrations import Migrations, SetupError
from carpool.migrations.adapters import Adapter, ConnectionSettings
from carpool.resilience import Retry
from tests.migrations import backends
from tests.migrations.helpers import increment
from tests.servers.postgres import pgbouncer


@pytest.fixture(params=["postgres", "mysql"])
def fleet(request):
    """A database with `items`, and two tenants that have their own."""
    db = request.getfixturevalue(request.param)
    db.items(3)
    tenants = [f"{db.database}_a", f"{db.database}_b"]
    for tenant in tenants:
        db.sql(f"CREATE SCHEMA {tenant}")
        db.sql(f"CREATE TABLE {tenant}.items (id integer PRIMARY KEY, n integer)")
        db.sql(f"INSERT INTO {tenant}.items VALUES (1, 0)")
    yield db, tenants
    for tenant in tenants if isinstance(db, backends.Mysql) else ():
        db.sql(f"DROP SCHEMA {tenant}")


def counting(url, table="items", **settings):
    migrations = Migrations(url)
    migrations.define("m", table)(increment)
    return migrations.using(**settings)


def test_a_tenant_has_its_own_tables_and_state(fleet):
    db, tenants = fleet
    for tenant in tenants * 2:
        counting(db.url, schema=tenant).run_sync()
    assert [db.sql(f"SELECT n FROM {each}.items")[0][0] for each in tenants] == [1, 1]
    assert db.column() == [0] * 3
    assert counting(db.url).status_sync()[0].state == "not_started"


def test_a_table_outside_the_tenant_is_refused(fleet):
    db, (a, b) = fleet
    with pytest.raises(SetupError, match=f"is not in schema '{a}'"):
        counting(db.url, f"{b}.items", schema=a).run_sync()
    db.sql(f"DROP TABLE {a}.items")
    with pytest.raises(SetupError, match="items"):
        counting(db.url, schema=a).run_sync()
    with pytest.raises(SetupError, match="there is no schema 'typo'"):
        counting(db.url, schema="typo").status_sync()
    assert db.column() == [0] * 3


def test_a_tenants_state_beside_anothers_table_is_refused(fleet):
    db, (a, _) = fleet
    with pytest.raises(SetupError, match=f"give schema='{a}'") as caught:
        counting(db.url, state_schema=a).run_sync()
    assert db.column() == [0] * 3
    counting(db.url, str(caught.value).split("'")[-2], state_schema=a).run_sync()
    assert db.column() == [1] * 3


def test_schemas_are_found_by_name_or_pattern(fleet):
    db, (a, b) = fleet
    schemas = Migrations(db.url).schemas_sync
    assert schemas(b, f"{db.database}_[a-z]") == [b, a]
    assert "information_schema" not in schemas("*")
    with pytest.raises(SetupError, match=r"matches 'none_\*'"):
        schemas(a, "none_*")


@pytest.mark.parametrize("url", ["sqlite:///shop.db", "mongodb://127.0.0.1/shop"])
def test_a_database_without_schemas_says_so(url):
    with pytest.raises(SetupError, match="has no schemas"):
        counting(url, schema="a").run_sync()


@pytest.mark.parametrize("through", ["options", "settings"])
def test_settings_hold_through_a_pooler_and_do_not_outlast_a_transaction(postgres, through):
    role = postgres.role().removeprefix("postgresql://").partition("@")[0]
    postgres.sql(
        f'CREATE SCHEMA "a b" AUTHORIZATION {role}; SET ROLE {role}; '
        'CREATE TABLE "a b".items (id int PRIMARY KEY, seen text); '
        'INSERT INTO "a b".items SELECT generate_series(1, 5)'
    )
    seen = "concat_ws('|', current_user, current_setting('TimeZone'), current_setting('jit'))"
    options, settings = "--jit=off", {}
    if through == "options":
        options += rf' -c search_path="a\ b" -crole={role} --TimeZone=Asia/Tokyo'
    else:
        settings = {"search_path": '"a b"', "role": role, "time_zone": "Asia/Tokyo"}

    class Framework(Adapter):
        def settings(self):
            return ConnectionSettings(**settings)

    with pgbouncer(postgres.server) as port:
        url = postgres.server.url(postgres.database, port=port)
        migrations = Migrations(f"{url}?options={quote(options)}", adapter=Framework())
        migrations.update("m", "items", set=f"seen = {seen}")
        migrations.run_sync(fixed_batch_size=2)
        assert postgres.sql('SELECT seen FROM "a b".items') == [(f"{role}|Asia/Tokyo|off",)] * 5
        postgres.sql(f"REVOKE ALL ON carpool_migrations FROM {role}")
        with pytest.raises(SetupError, match=f"permission denied.*--grant {role}"):
            migrations.status_sync()
        postgres.url, direct = url, postgres.url
        try:
            for _ in range(4):
                assert postgres.sql(f"SELECT {seen}")[0][0].startswith("postgres|")
        finally:
            postgres.url = direct


@pytest.mark.parametrize("undo", ["RESET search_path", "SET search_path TO DEFAULT", "reset all;"])
def test_a_setting_that_is_reset_is_the_tenants_again(postgres, undo):
    postgres.items(1)
    postgres.sql("CREATE SCHEMA a; CREATE TABLE a.items (LIKE items INCLUDING ALL)")
    postgres.sql("INSERT INTO a.items TABLE items")
    migrations = Migrations(postgres.url)

    @migrations.define("m", "items")
    async def write(ctx, row):
        await ctx.execute("SET LOCAL search_path = pg_catalog")
        await ctx.execute(undo)
        await ctx.execute("UPDATE items SET n = 5")

    migrations.using(schema="a").run_sync()
    assert (postgres.sql("SELECT n FROM a.items"), postgres.column()) == ([(5,)], [0])


def test_options_that_the_server_rejects_or_that_forbid_writing_are_obeyed(postgres):
    postgres.items(1)
    with pytest.raises(SetupError, match="work_men"):
        counting(postgres.url + "?options=-cwork_men%3D1MB").run_sync()
    read_only = Migrations(
        postgres.url + "?options=-cdefault_transaction_read_only%3Don",
        reconnect=Retry(max_retries=0),
    )
    read_only.define("m", "items")(increment)
    assert read_only.status_sync()[0].state == "not_started"
    with pytest.raises(Exception, match="read-only"):
        read_only.run_sync()
    assert postgres.column() == [0]
