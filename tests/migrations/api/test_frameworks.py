"""What a framework or a tool needs of `Migrations`."""

import functools
import inspect
import pickle
import traceback
from concurrent.futures import ThreadPoolExecutor

import pytest
import sqlalchemy
from sqlalchemy import orm
from sqlalchemy.ext.asyncio import create_async_engine

import carpool.migrations
from carpool.migrations import Migrations, SetupError, defining_only
from carpool.migrations.adapters import Adapter
from tests.migrations import backends
from tests.migrations.helpers import counting, increment


class Base(orm.DeclarativeBase):
    pass


class Item(Base):
    __tablename__ = "items"
    id: orm.Mapped[int] = orm.mapped_column(primary_key=True)


@pytest.mark.parametrize("table", [Item, Item.__table__], ids=["class", "table"])
def test_an_engine_and_its_table(sqlite, table):
    sqlite.items(2)
    migrations = Migrations(sqlalchemy.create_engine(sqlite.url))
    migrations.define("m", table)(increment)
    migrations.update("u", table, set="n = n + 1")
    migrations.delete("d", table, where="id = 2")
    migrations.run_sync()
    assert sqlite.column() == [2]


def test_a_table_in_a_schema(postgres):
    postgres.sql('CREATE SCHEMA shop; CREATE TABLE shop."Items" (id int PRIMARY KEY, n int)')
    postgres.sql('INSERT INTO shop."Items" VALUES (1, 0)')
    migrations = Migrations(sqlalchemy.make_url(postgres.url))
    migrations.define("m", sqlalchemy.Table("Items", sqlalchemy.MetaData(schema="shop")))(increment)
    migrations.run_sync()
    assert postgres.sql('SELECT n FROM shop."Items"') == [(1,)]


def test_the_same_definitions_on_another_database(sqlite, tmp_path):
    other = backends.Sqlite(tmp_path / "other.db")
    for db in sqlite, other:
        db.items(1)
    migrations = counting(sqlite.url)
    elsewhere = migrations.using(other.url)
    elsewhere.define("more", "items")(increment)
    elsewhere.run_sync()
    assert (sqlite.column(), other.column()) == ([0], [2])
    assert (list(migrations.definitions), list(elsewhere.definitions)) == (["m"], ["m", "more"])


class Shop(Adapter):
    """Its tables are keys of `names`, and it calls each function twice."""

    def __init__(self, **names):
        self.names = names

    def resolve(self, table, database):
        return self.names[table]

    def wrap(self, function, database, *, external):
        if inspect.iscoroutinefunction(function):
            return function
        return lambda ctx, row: function(ctx, function(ctx, row))


def test_a_table_is_resolved_at_each_run_and_may_then_be_gone(sqlite):
    migrations = Migrations(sqlite.url, adapter=(shop := Shop()))
    assert migrations.define("m", "Item")(increment).table == "Item"
    sqlite.items(2)
    shop.names["Item"] = "items"
    migrations.run_sync()
    shop.names.clear()
    assert migrations.run_sync()[0].state == migrations.require_done_sync()[0].state == "done"
    migrations.using(adapter=Shop(Item="items")).run_sync("m", reset=True)
    assert sqlite.column() == [4, 4]


def test_the_adapter_reaches_the_shards(postgres):
    postgres.items(4)
    migrations = Migrations(postgres.url, adapter=Shop(Item="items"))
    definition = migrations.define("m", "Item")(increment)
    with ThreadPoolExecutor(2) as threads:
        migrations.run_sync(shards=2, executor=threads)
    assert (postgres.column(), definition(None, {"n": 0})) == ([2] * 4, {"n": 1})


def test_only_an_empty_table_is_marked_done(sql_db):
    sql_db.items(1)
    migrations = counting(sql_db.url)
    assert migrations.mark_done_if_empty_sync("m").state == "not_started"
    assert (sql_db.column(), sql_db.tables()) == ([0], {"items"})
    sql_db.sql("DELETE FROM items")
    assert migrations.mark_done_if_empty_sync("m").state == "done"
    migrations.require_done_sync("m")


def test_a_function_is_asked_for_the_url_of_each_connection(postgres):
    postgres.items(4)
    asked = []
    migrations = counting(lambda: asked.append(1) or postgres.url)
    assert not asked

    def cut(status):
        asked.clear()
        postgres.kill_connections()

    migrations.run_sync(fixed_batch_size=2, on_batch=cut)
    assert asked
    assert postgres.column() == [1] * 4


def test_nothing_runs_while_a_tool_imports_a_file(sqlite):
    sqlite.items(1)
    with defining_only(), pytest.raises(SetupError, match="__main__"):
        counting(sqlite.url).run_sync()
    assert counting(sqlite.url).run_sync()[0].changed == 1


def test_every_async_method_has_a_blocking_twin():
    methods = [name for name, _ in inspect.getmembers(Migrations, inspect.iscoroutinefunction)]
    public = [name for name in methods if not name.startswith("_")]
    assert {"run", "schemas"} < set(public)
    for name in public:
        twin = getattr(Migrations, f"{name}_sync")
        assert inspect.signature(twin) == inspect.signature(getattr(Migrations, name))


def test_users_see_public_module_names(sqlite):
    exported = [getattr(carpool.migrations, name) for name in carpool.migrations.__all__]
    errors = [each for each in exported if inspect.isclass(each) and issubclass(each, Exception)]
    assert {each.__module__ for each in errors} == {"carpool.migrations"}
    with pytest.raises(SetupError) as caught:
        counting(sqlite.url).run_sync("absent")
    assert traceback.format_exception_only(caught.value)[0].startswith("carpool.migrations.Unk")
    assert type(pickle.loads(pickle.dumps(caught.value))) is type(caught.value)


@pytest.mark.parametrize("external", [False, True])
@pytest.mark.parametrize("table", [Item, Item.__table__], ids=["class", "table"])
def test_ctx_takes_a_table_as_define_does(sqlite, table, external):
    sqlite.items(2)
    sqlite.items(2, "totals")
    migrations = Migrations(sqlite.url)

    @migrations.define("m", "totals", external=external)
    async def total(ctx, row):
        return {"n": (await ctx.get(table, row["id"]))["id"] + len(await ctx.find(table, n=0))}

    migrations.run_sync()
    assert sqlite.column(table="totals") == [3, 4]


def test_the_tables_of_ctx_are_resolved_in_the_shards_too(postgres):
    postgres.items(4, "shop_items")
    postgres.items(4, "shop_copies")
    migrations = Migrations(postgres.url, adapter=Shop(items="shop_items", copies="shop_copies"))

    @migrations.define("m", "items")
    async def move(ctx, row):
        await ctx.delete("copies", row["id"])
        key = await ctx.insert("copies", {"id": -row["id"], "n": 1})
        await ctx.upsert("copies", {"id": key, "n": 2})
        await ctx.patch("copies", key, {"n": (await ctx.get("copies", key))["n"] + 1})

    with ThreadPoolExecutor(2) as threads:
        migrations.run_sync(shards=2, executor=threads)
    assert postgres.rows("shop_copies") == [{"id": key, "n": 3} for key in range(-4, 0)]


class Announced(functools.partial):
    """Prints its label as it is unpickled, which is when a framework sets a worker up."""

    def __reduce__(self):
        return functools.partial, (self.func,), self.label, None, None, announce


def announce(_, label):
    print(label)


class AnnouncedShop(Shop):
    def __reduce__(self):
        return functools.partial(Shop, items="items"), (), "adapter", None, None, announce


def test_a_worker_gets_the_adapter_before_the_function(postgres, capsys):
    postgres.items(1)
    function = Announced(increment)
    function.label = "function"
    migrations = Migrations(postgres.url, adapter=AnnouncedShop(items="items"))
    migrations.define("m", "items")(function)
    with ThreadPoolExecutor(1) as thread:
        migrations.run_sync(executor=thread)
    assert (capsys.readouterr().out.split(), postgres.column()) == (["adapter", "function"], [2])


def test_an_async_engine(postgres):
    postgres.items(2)
    url = sqlalchemy.make_url(postgres.url).set(drivername="postgresql+psycopg")
    counting(create_async_engine(url)).run_sync()
    assert postgres.column() == [1, 1]


def add(amount, ctx, row):
    return {"n": row["n"] + amount}


def test_a_partial_reaches_the_shards(postgres):
    postgres.items(2)
    migrations = Migrations(postgres.url)
    migrations.define("m", "items")(functools.partial(add, 5))
    with ThreadPoolExecutor(2) as threads:
        migrations.run_sync(shards=2, executor=threads)
    assert postgres.column() == [5, 5]
