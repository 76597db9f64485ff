"""A mapped class or a select() means the same rows and values as it does to SQLAlchemy."""

import datetime
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest
import sqlalchemy as sa
from sqlalchemy import orm, select

from carpool.migrations import DELETE, MigrationFailedError, Range, SetupError
from tests.contrib.sqlalchemy.conftest import App, engine_of
from tests.contrib.sqlalchemy.models import (
    VALUES,
    Comment,
    Director,
    Employee,
    Engineer,
    Intern,
    Manager,
    Mood,
    Post,
    Team,
    Thing,
)
from tests.migrations import backends

EVERYONE = {"employee", "manager", "director", "engineer", "intern"}


def test_values_are_read_and_stored_as_the_orm_does(app):
    app.add(Thing(id=uuid.UUID(int=1), **VALUES), Thing(id=uuid.UUID(int=2)))
    seen = []

    @app.migrations.define("m", Thing)
    def copy(ctx, row):
        seen.append({name: row[name] for name in VALUES})
        return VALUES if row["id"] == uuid.UUID(int=2) else None

    app.migrations.run_sync()
    assert seen == [VALUES, dict.fromkeys(VALUES)]
    assert all(map(isinstance, seen[0].values(), map(type, VALUES.values())))
    by_orm, by_carpool = app.db.rows("things")
    different = {name for name in VALUES if by_orm[name] != by_carpool[name]}
    assert different == {"secret"}
    assert app.all(select(Thing.secret)) == ["s3cret"] * 2


def test_a_whole_row_keeps_its_ciphertext_and_a_named_value_is_encrypted_anew(app):
    app.add(Thing(**VALUES))
    (before,) = app.db.rows("things")
    app.migrations.define("whole", Thing)(lambda ctx, row: {**row, "code": "x"})
    app.migrations.define("rotate", Thing)(lambda ctx, row: {"secret": row["secret"]})
    app.migrations.run_sync("whole")
    assert app.db.rows("things") == [before | {"code": "x"}]
    app.migrations.run_sync("rotate")
    assert app.db.column("secret", "things") != [before["secret"]]
    assert app.all(select(Thing.secret)) == ["s3cret"]


def test_a_name_stays_raw(small_app):
    small_app.add(Thing(**VALUES))
    small_app.migrations.define("m", "things")(lambda ctx, row: {"code": row["mood"]})
    small_app.migrations.run_sync()
    assert small_app.all(select(Thing.code)) == ["SAD"]


def test_ranges_take_the_models_values(app):
    moment = VALUES["moment"]
    later = moment + datetime.timedelta(seconds=1)
    app.add(*(Thing(mood=mood, moment=each) for mood in Mood for each in (moment, later)))
    ranges = Range("by_mood", eq={"mood": Mood.SAD}, gt=moment)
    app.migrations.define("m", Thing, ranges=ranges)(lambda ctx, row: {"flag": True})
    app.migrations.run_sync()
    assert [(t.mood, t.moment) for t in app.all(select(Thing).where(Thing.flag))] == [
        ("sad", later)
    ]


QUERIES = {
    "a class that shares its table": (Manager, {"manager", "director"}),
    "its subclass": (Director, {"director"}),
    "a class with its own table": (Engineer, {"engineer", "intern"}),
    "a class that shares that": (Intern, {"intern"}),
    "all": (select(Manager), {"manager", "director"}),
    "a filter": (select(Manager).where(Manager.id > 12).order_by(Manager.name), {"director"}),
    "a list": (select(Manager).where(Manager.name.in_({"manager", "x", "intern"})), {"manager"}),
    "an empty list": (select(Manager).where(Manager.id.in_([])), set()),
    "a pattern": (select(Manager).where(Manager.name.startswith("man")), {"manager"}),
    "a join": (select(Manager).join(Team).where(Team.name == "it's \\ 100% :blue"), {"director"}),
    "no join": (select(Manager).where(Team.id == Manager.team_id, Team.id == 1), {"manager"}),
    "an outer join": (select(Employee).outerjoin(Team).where(Team.id.is_(None)), {"employee"}),
    "has": (select(Manager).where(Manager.team.has(name="red")), {"manager"}),
    "the parent's column": (select(Engineer).where(Engineer.name == "intern"), {"intern"}),
    "an attack": (select(Manager).where(Manager.name == "\\' OR 1=1 -- ' OR '' = '"), set()),
    "criteria": (
        select(Manager).options(orm.with_loader_criteria(Manager, Manager.id == 12)),
        {"manager"},
    ),
    "a Query": (orm.Query(Manager).filter_by(name="manager"), {"manager"}),
    "a table": (select(Employee.__table__).where(Employee.__table__.c.id == 11), {"employee"}),
}


def test_each_query_selects_and_deletes_its_own_rows(app):
    for name, (query, wanted) in QUERIES.items():
        app.staff()
        seen = set()
        app.migrations.define(name, query)(lambda ctx, row, seen=seen: seen.add(row["full_name"]))
        app.migrations.delete(f"delete {name}", query)
        statuses = app.migrations.run_sync(name, f"delete {name}")
        assert (name, seen, statuses[1].changed) == (name, wanted, len(wanted))
        assert set(app.names()) == EVERYONE - wanted
        assert len(app.db.rows("engineers")) == len({"engineer", "intern"} - wanted)
        for table in "engineers", "employees", "teams":
            app.db.sql(f"DELETE FROM {table}")
        app.migrations.require_done_sync(name, f"delete {name}")


def test_a_filters_values_are_converted(app):
    app.add(Thing(**VALUES), Thing())
    names = "mood", "moment", "day", "time", "span", "price", "ratio", "flag", "data", "other"
    query = select(Thing).where(*(getattr(Thing, name) == VALUES[name] for name in names))
    query = query.where(
        Thing.other.in_([VALUES["other"]]), Thing.document["a"][0].as_integer() == 1
    )
    app.migrations.update("m", query, set="code = 'x'", where="code IS NULL -- a comment")
    assert app.migrations.run_sync()[0].changed == 1


@pytest.mark.parametrize(
    ("query", "reason"),
    [
        (select(Team).limit(1), "sliced"),
        (select(Team).offset(1), "sliced"),
        (select(Team).distinct(), "distinct"),
        (select(Team).group_by(Team.id), "groups"),
        (select(Team).union(select(Team)), "union"),
        (select(Team, Post), "one class"),
        (select(orm.aliased(Team)), "alias"),
        (select(sa.func.count(Team.id)), "one class"),
        (select(Team).join(Employee, full=True), "full"),
        (Team, "every row"),
        (select(Post), r"Post\.comments"),
    ],
)
def test_what_cannot_be_honoured_is_refused(small_app, query, reason):
    small_app.add(Team(name="red"), Post())
    small_app.migrations.delete("m", query)
    with pytest.raises(SetupError, match=reason):
        small_app.migrations.run_sync()
    assert len(small_app.all(select(Team)) + small_app.all(select(Post))) == 2


@pytest.mark.parametrize("function", [lambda ctx, row: DELETE, lambda ctx, _: ctx.delete(Post, 1)])
def test_a_function_leaves_no_orphans(small_app, function):
    small_app.add(Post(id=1, comments=[Comment()]))
    small_app.migrations.define("m", Post)(function)
    with pytest.raises(MigrationFailedError, match=r"Post\.comments"):
        small_app.migrations.run_sync()
    assert small_app.all(select(Post.id)) == [1]


def test_a_changed_value_is_named(small_app):
    small_app.add(*(Thing(moment=VALUES["moment"]) for _ in range(3)))

    def before(year):
        migrations = small_app.migrations.using()
        padding = [Thing.code.is_(None)] * 20
        query = select(Thing).where(
            *padding, Thing.moment < datetime.datetime(year, 1, 1), *padding
        )
        migrations.update("m", query, set="flag = 1")
        return migrations

    before(2030).run_sync(max_rows=1, check=False)
    with pytest.raises(SetupError, match=r"(?s)moment < .{1,2}2030.*2031"):
        before(2031).run_sync()


@pytest.mark.parametrize("parallelize", [False, True])
def test_a_child_is_read_and_patched_across_its_tables(app, parallelize):
    app.staff()
    query = select(Engineer).where(Engineer.name.in_(["engineer", "intern"]))

    @app.migrations.define("m", query, parallelize=parallelize)
    def swap(ctx, row):
        if row["kind"] == "intern":
            return {"full_name": "junior"}
        return {"language": row["secret"], "secret": row["language"], "full_name": "senior"}

    assert app.migrations.run_sync()[0].changed == 2
    found = [
        (e.name, e.language, e.secret) for e in app.all(select(Engineer).order_by("full_name"))
    ]
    assert found == [("junior", "Python", None), ("senior", "e", "Rust")]


def test_ctx_takes_models(app):
    app.staff()
    app.add(Post(id=1))

    @app.migrations.define("m", "posts")
    async def use(ctx, row):
        assert await ctx.get(Manager, 14) is None
        assert not await ctx.patch(Manager, 11, {"full_name": "wrong"})
        assert not await ctx.delete(Manager, 11)
        assert (await ctx.get(Engineer, 14))["secret"] == "e"
        assert [each["id"] for each in await ctx.find(Manager, team_id=1)] == [12]
        assert [each["language"] for each in await ctx.find(Engineer, team_id=1)] == ["Rust"]
        assert await ctx.find(Engineer, team_id=2, language="Rust") == []
        assert await ctx.delete(Engineer, 15)
        assert await ctx.patch(Engineer, 14, {"secret": "new", "language": "C"})
        key = await ctx.insert(Intern, {"full_name": "new"})
        assert await ctx.upsert(Intern, {"id": key, "full_name": "newer"}) == key
        await ctx.upsert(Director, {"id": 20, "full_name": "boss"})

        key = await ctx.insert(Thing, {"code": "a", **VALUES})
        assert await ctx.upsert(Thing, {"code": "a", "mood": Mood.GLAD}, on="code") == key
        assert await ctx.upsert(Thing, {"code": "b"}, on="code") != key
        assert await ctx.find(Thing, mood=Mood.GLAD) == [await ctx.get(Thing, key)]

    app.migrations.run_sync()
    engineers = app.all(select(Engineer).order_by("full_name"))
    found = [(type(each), each.name, each.language, each.secret) for each in engineers]
    assert found == [(Engineer, "engineer", "C", "new"), (Intern, "newer", "Python", None)]
    assert app.names() == ["boss", "director", "employee", "engineer", "manager", "newer"]
    assert app.all(select(Thing.secret).order_by(Thing.code)) == ["s3cret", None]


def test_a_call_on_a_model_must_be_awaited(small_app):
    small_app.add(Post(id=1))

    @small_app.migrations.define("m", "posts")
    async def forgetful(ctx, row):
        ctx.insert(Engineer, {"full_name": "lost"}).close()

    with pytest.raises(MigrationFailedError, match="never awaited"):
        small_app.migrations.run_sync()


def test_instances_write_only_what_changed(app):
    app.staff()
    app.add(Thing(**VALUES))
    (before,) = app.db.rows("things")

    @app.migrations.define("things", Thing, instances=True)
    def edit(ctx, thing):
        thing.document["a"].append(2)
        thing.tags.add("z")
        thing.mood = Mood.GLAD
        return thing

    @app.migrations.define("staff", Engineer, instances=True)
    def rename(ctx, engineer):
        if not isinstance(engineer, Intern):
            engineer.name = f"{type(engineer).__name__} {engineer.secret}"
        return engineer

    assert [status.changed for status in app.migrations.run_sync()] == [1, 1]
    (after,), (thing,) = app.db.rows("things"), app.all(select(Thing))
    assert {name for name in after if after[name] != before[name]} == {"document", "tags", "mood"}
    assert (thing.document, thing.tags) == ({"a": [1, None, 2]}, {"x", "y", "z"})
    assert "Engineer e" in app.names()


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda ctx, manager: manager.team, "not bound to a Session"),
        (lambda ctx, manager: Manager(), "the instance that it was given"),
        (lambda ctx, manager: setattr(manager, "team", Team()) or manager, r"Employee\.team"),
        (lambda ctx, manager: setattr(manager, "name", Manager.kind + "") or manager, "expression"),
    ],
)
def test_what_an_instance_cannot_do_is_an_error(small_app, function, reason):
    small_app.staff()
    small_app.migrations.define("m", Manager, instances=True)(function)
    with pytest.raises(MigrationFailedError, match=reason):
        small_app.migrations.run_sync()


def test_a_conversion_in_sql_is_refused(sqlite):
    class Hidden(sa.TypeDecorator):
        impl, cache_ok = sa.Text, True

        def bind_expression(self, value):
            return sa.func.hex(value)

    sqlite.items(1)
    columns = sa.Column("id", sa.Integer, primary_key=True), sa.Column("n", Hidden)
    migrations = App(sqlite).migrations
    migrations.define("m", sa.Table("items", sa.MetaData(), *columns))(lambda ctx, row: {"n": "x"})
    with pytest.raises(MigrationFailedError, match="converts 'n' with SQL"):
        migrations.run_sync()


@pytest.mark.parametrize("external", [False, True])
@pytest.mark.parametrize("table", [Team, "teams"])
def test_a_write_through_a_session_is_refused(small_app, table, external):
    small_app.staff()

    @small_app.migrations.define("m", table, external=external)
    def write(ctx, row):
        assert small_app.all(select(Team.id)) == [1, 2]
        small_app.add(Post())

    with pytest.raises(MigrationFailedError, match="through SQLAlchemy"):
        small_app.migrations.run_sync(dry_run=True)
    assert small_app.all(select(Post)) == []


def test_an_outside_call_may_write_to_another_database(small_app, tmp_path):
    small_app.staff()
    archive = App(backends.Sqlite(tmp_path / "archive.db"))
    copy = lambda ctx, row: archive.add(Team(**row))  # noqa: E731
    small_app.migrations.define("inside", Team)(copy)
    small_app.migrations.define("outside", Team, external=True)(copy)
    with pytest.raises(MigrationFailedError, match="external=True"):
        small_app.migrations.run_sync("inside")
    small_app.migrations.run_sync("outside", on_batch=lambda status: small_app.add(Post()))
    assert archive.all(select(Team.id)) == [1, 2]


@pytest.mark.parametrize("instances", [False, True])
def test_shards_convert_too(postgres, instances):
    app = App(postgres)
    app.staff()

    @app.migrations.define("m", select(Engineer).where(Engineer.id < 15), instances=instances)
    def mark(ctx, row):
        if not instances:
            return {"secret": row["secret"] + "!"}
        row.secret += "!"
        return row

    with ThreadPoolExecutor(2) as threads:
        app.migrations.run_sync(shards=2, executor=threads)
    assert app.all(select(Engineer.secret).order_by(Engineer.id)) == ["e!", None]


def test_the_engines_json_serializer_is_used(app):
    app.add(Thing())
    engine = engine_of(app.db, json_serializer=lambda document: f'"{document}"')
    migrations = app.migrations.using(engine)
    migrations.define("m", Thing)(lambda ctx, row: {"document": VALUES["day"]})
    migrations.run_sync()
    assert app.all(select(Thing.document)) == ["2024-02-29"]


@pytest.mark.parametrize("instances", [False, True])
def test_a_function_for_a_page(small_app, instances):
    small_app.staff()

    @small_app.migrations.define_bulk("m", Engineer, instances=instances)
    def shout(ctx, engineers):
        for each in engineers:
            if instances:
                each.secret = each.name.upper()
            yield each if instances else {"secret": each["full_name"].upper()}

    small_app.migrations.define_bulk("sorts", Manager)(lambda ctx, rows: rows.reverse() or rows)
    with pytest.raises(MigrationFailedError, match=r"sorts .* reordered"):
        small_app.migrations.run_sync()
    assert small_app.all(select(Engineer.secret).order_by(Engineer.id)) == ["ENGINEER", "INTERN"]


def test_an_outside_call_reads_a_parent_and_writes_only_the_child(small_app):
    small_app.staff()
    define = small_app.migrations.define
    define("child", Engineer, external=True)(lambda ctx, row: {**row, "language": row["secret"]})
    define("parent", Engineer, external=True)(lambda ctx, row: {"secret": "x"})
    with pytest.raises(MigrationFailedError, match=r"parent .* a query of that parent"):
        small_app.migrations.run_sync()
    found = [(each.language, each.secret) for each in small_app.all(select(Engineer))]
    assert found == [("e", "e"), (None, None)]


def test_a_filter_on_the_column_that_is_filled(small_app):
    small_app.staff()
    query = select(Employee).join(Team).where(Team.name == "red", Employee.name != "x")
    small_app.migrations.update("m", query, set="full_name = 'x'")
    assert small_app.migrations.run_sync()[0].changed == 2


def test_undo_restores_each_table_and_keeps_no_plaintext(app):
    app.staff()
    tables = "employees", "engineers"
    before = [app.db.rows(table) for table in tables]

    @app.migrations.define("patch", Engineer, reversible=True)
    def patch(ctx, row):
        return {"secret": "plaintext", "language": "C"} if row["id"] == 14 else DELETE

    app.migrations.delete("delete", Engineer, reversible=True)
    app.migrations.run_sync()
    assert app.db.rows("engineers") == []
    changes = app.migrations.diff_sync("patch") + app.migrations.diff_sync("delete")
    assert b"plaintext".hex() in str(changes)
    assert "plaintext" not in str(changes)
    for name in "delete", "patch":
        app.migrations.undo_sync(name)
    assert [app.db.rows(table) for table in tables] == before


def test_a_foreign_key_that_only_the_model_has_is_not_trusted(app):
    app.add(Team(id=1, name="red"), Team(id=2, name="blue"))
    for key in 1, 2:
        app.migrations.delete(f"delete {key}", Team, where=f"id = {key}")
    app.migrations.define("function", Team)(lambda ctx, row: DELETE)
    app.migrations.run_sync("delete 1")
    for table in "engineers", "employees":
        app.db.sql(f"DROP TABLE {table}")
    app.db.create("employees", [{"id": 1, "team_id": 2}])
    for name, error in ("delete 2", SetupError), ("function", MigrationFailedError):
        with pytest.raises(error, match=r"Team\.members"):
            app.migrations.run_sync(name)
    app.db.sql("DROP TABLE employees")
    assert app.migrations.run_sync("delete 2")[0].changed == 1


def test_a_child_whose_filter_reads_other_rows_is_still_guarded(small_app):
    small_app.staff()
    other = orm.aliased(Employee)
    query = select(Engineer).where(Engineer.name.in_(select(other.name)))
    small_app.migrations.define("m", query)(lambda ctx, row: {"full_name": "x"})
    with pytest.raises(MigrationFailedError, match="subquery"):
        small_app.migrations.run_sync()
