"""Tables and statements that would break a guarantee are refused, and the rest work."""

import pytest

from carpool.migrations import DELETE, Limits, Migrations, Range, RefusedError, SetupError
from carpool.migrations.stores._mysql.text import Syntax
from tests.migrations.helpers import failure, increment, stop_after

ROWS = "INSERT INTO t (k, n) VALUES ('a', 0), ('b', 0)"


def assert_refused(db, migrations, match):
    with pytest.raises(SetupError, match=match):
        migrations.run_sync()
    assert db.column("n", "t") == [0, 0]


@pytest.mark.parametrize(
    ("definition", "reason"),
    [
        ("(k varchar(9) PRIMARY KEY, n int) ENGINE=MyISAM", "MyISAM.*no transactions.*InnoDB"),
        ("(k varchar(9) PRIMARY KEY, n int) ENGINE=MEMORY", "MEMORY.*no transactions"),
        ("(k varchar(9), n int)", "no primary key"),
        ("(k varchar(9) UNIQUE, n int)", "no primary key"),
        ("(k text, n int, PRIMARY KEY (k(5)))", "'PRIMARY'.*only a prefix"),
    ],
)
@pytest.mark.parametrize("kind", ["define", "update"])
def test_an_unsafe_table_is_refused(db, migrations, definition, reason, kind):
    db.sql(f"CREATE TABLE t {definition}; {ROWS}")
    if kind == "define":
        migrations.define("m", "t")(increment)
    else:
        migrations.update("m", "t", set="n = n + 1")
    assert_refused(db, migrations, reason)


def test_a_view_is_refused_but_can_be_looked_up(db, migrations):
    db.sql(f"CREATE TABLE t (k char PRIMARY KEY, n int); {ROWS}; CREATE VIEW v AS SELECT * FROM t")
    migrations.define("m", "v")(increment)
    assert_refused(db, migrations, "'v' is a view")

    @migrations.define("look", "t")
    async def look(ctx, row):
        return {"n": len(await ctx.find("v", n=0))}

    migrations.run_sync(look)
    assert db.column("n", "t") == [2, 1]


def test_an_index_that_cannot_be_walked_is_refused(db):
    db.sql(f"CREATE TABLE t (k varchar(9) PRIMARY KEY, n int, body text); {ROWS}")
    db.sql(f"ALTER TABLE t ADD flags set({', '.join(repr(f'm{at}') for at in range(64))})")
    flaws = {"KEY x (body(5))": "only a prefix", "FULLTEXT x (body)": "FULLTEXT"}
    flaws |= {"KEY x (flags)": "SET of 64 members"}
    if db.is_mariadb:
        flaws |= {"KEY x (n) IGNORED": "ignored", "UNIQUE x (body)": "HASH"}
    else:
        flaws |= {"KEY x (n) INVISIBLE": "invisible", "KEY x ((n + 1))": "expression"}
    for index, reason in flaws.items():
        db.sql(f"ALTER TABLE t ADD {index}")
        migrations = Migrations(db.url)
        migrations.define("m", "t", ranges=[Range("x")])(increment)
        assert_refused(db, migrations, f"index 'x' .* cannot be walked.*{reason}")
        db.sql("ALTER TABLE t DROP KEY x")


@pytest.mark.parametrize(
    "definition",
    [
        "(k varchar(9) NOT NULL UNIQUE, n int)",
        "(k varchar(9) PRIMARY KEY, n int) PARTITION BY KEY (k) PARTITIONS 3",
        "(k varchar(9), n int, PRIMARY KEY (k(5)), id int AUTO_INCREMENT UNIQUE)",
        "(k varchar(9) PRIMARY KEY, n int, twice int AS (n * 2), kept int AS (n * 3) STORED)",
        "(k varchar(9) PRIMARY KEY, n int) /*M! WITH SYSTEM VERSIONING */",
    ],
)
def test_other_tables_are_migrated(db, migrations, definition):
    db.sql(f"CREATE TABLE t {definition}; {ROWS}")
    migrations.define("m", "t")(lambda ctx, row: row | increment(ctx, row))
    migrations.update("u", "t", set="N = n + 10 # as people write it")
    migrations.run_sync(fixed_batch_size=1)
    assert db.column("n", "t") == [11, 11]


def test_a_write_to_a_table_without_transactions_is_refused(db, migrations):
    db.items(2)
    db.sql("CREATE TABLE log (id int PRIMARY KEY) ENGINE=MyISAM; INSERT INTO log VALUES (1)")
    writes = [
        lambda ctx: ctx.insert("log", {"id": 2}),
        lambda ctx: ctx.upsert("log", {"id": 2}),
        lambda ctx: ctx.delete("log", 1),
        lambda ctx: ctx.execute(f"INSERT IGNORE INTO `{db.database}`.`log` VALUES (2)"),
        lambda ctx: ctx.execute("delete from log"),
    ]
    for at, write in enumerate(writes):

        @migrations.define(f"m{at}", "items")
        async def change(ctx, row, write=write):
            assert await ctx.get("log", 1) == {"id": 1}
            await write(ctx)

        failure(migrations, change, match="'log'.*MyISAM.*no transactions")
    db.sql("CREATE TRIGGER audit AFTER UPDATE ON items FOR EACH ROW INSERT INTO log VALUES (2)")
    migrations.define("triggered", "items")(increment)
    with pytest.raises(SetupError, match=r"a trigger on 'items' writes to .*'log'.*MyISAM"):
        migrations.run_sync("triggered")
    assert db.rows("log") == [{"id": 1}]


@pytest.mark.parametrize(
    "statement",
    [
        "COMMIT",
        "start transaction",
        "TRUNCATE items",
        "CREATE TABLE t (a int)",
        "LOCK TABLES items WRITE",
        "ANALYZE TABLE items",
        "SET autocommit = 1",
        "CALL commits()",
        "# SELECT\nCOMMIT",
        "-- SELECT\n\tCOMMIT",
        "/* /* */ COMMIT",
        "/*! COMMIT */",
        "/*!50000 CREATE TABLE t */ SELECT 1",
        "/*M! CREATE TABLE t */ SELECT 1",
        "EXECUTE IMMEDIATE 'COMMIT'",
        "",
    ],
)
def test_only_statements_that_cannot_commit_pass_the_guard(statement):
    with pytest.raises(RefusedError, match="is refused"):
        Syntax().checked_verb(statement)


def test_a_statement_cannot_commit_the_batch(db, migrations):
    db.items(2)
    for at, statement in enumerate(["DROP TABLE IF EXISTS t", "SELECT 1; COMMIT"]):

        @migrations.define(f"m{at}", "items")
        async def change(ctx, row, statement=statement):
            await ctx.execute("/* first */ UPDATE items SET n = %s WHERE id = %s", [7, 2])
            assert await ctx.query("(SELECT max(n) AS most FROM items)") == [{"most": 7}]
            await ctx.execute(statement)

        failure(migrations, change, match=["DROP is refused", "SQL syntax"][at])
    assert db.column() == [0, 0]


def test_on_update_fires_unless_the_patch_names_the_column(db, migrations):
    db.sql(
        "CREATE TABLE t (k char PRIMARY KEY, n int, "
        f"at timestamp DEFAULT '2020-01-01' ON UPDATE CURRENT_TIMESTAMP); {ROWS}"
    )
    migrations.define("m", "t")(lambda ctx, row: (row if row["k"] == "a" else {}) | {"n": 1})
    migrations.run_sync()
    assert db.sql("SELECT n, year(at) = 2020 FROM t ORDER BY k") == [(1, 1), (1, 0)]


@pytest.mark.parametrize("through", ["foreign key", "trigger", "hidden trigger"])
def test_a_row_that_a_cascade_changed_is_read_again(db, account, through):
    db.sql(
        "CREATE TABLE groups_ (id int PRIMARY KEY); INSERT INTO groups_ VALUES (1);"
        "CREATE TABLE t (id int PRIMARY KEY, n int, parent int, FOREIGN KEY (parent) REFERENCES "
        f"{'t' if through == 'foreign key' else 'groups_'} (id) ON DELETE SET NULL);"
        "INSERT INTO t VALUES (1, 0, NULL), (2, 0, 1)"
    )
    if through != "foreign key":
        db.sql("CREATE TRIGGER d AFTER DELETE ON t FOR EACH ROW DELETE FROM groups_")
    url = account()[1] if through == "hidden trigger" else db.url
    migrations = Migrations(url, limits=Limits(time=None))
    migrations.define("m", "t")(lambda ctx, row: DELETE if row["id"] == 1 else {"n": row["parent"]})
    migrations.run_sync()
    assert db.sql("SELECT * FROM t") == [(2, None, None)]


def test_a_table_that_loses_its_transactions_is_refused_at_the_next_batch(db, migrations):
    db.items(4)
    migrations.define("m", "items")(increment)
    with pytest.raises(Exception, match="MyISAM"):
        migrations.run_sync(
            fixed_batch_size=2, on_batch=lambda _: db.sql("ALTER TABLE items ENGINE=MyISAM")
        )
    assert db.column() == [1, 1, 0, 0]


def test_an_enum_key_whose_members_were_reordered_cannot_resume(db, migrations):
    db.sql(f"CREATE TABLE t (k enum('a', 'b') PRIMARY KEY, n int); {ROWS}")
    migrations.define("m", "t")(increment)
    migrations.run_sync(fixed_batch_size=1, **stop_after(1))
    db.sql("ALTER TABLE t MODIFY k enum('b', 'a')")
    with pytest.raises(SetupError, match="reset"):
        migrations.run_sync()
    assert db.sql("SELECT k, n FROM t ORDER BY n") == [("b", 0), ("a", 1)]


def test_inserts_give_their_keys_and_upserts_heed_only_their_index(db, migrations):
    db.items(6)
    db.sql("CREATE TABLE t (id int AUTO_INCREMENT PRIMARY KEY, a int UNIQUE, b int UNIQUE)")
    keys = {}

    @migrations.define("insert", "items", parallelize=True)
    async def insert(ctx, row):
        given = {2: {"id": 100}, 3: {"id": None}, 4: {"id": 0}}.get(row["id"], {})
        keys[row["id"]] = await ctx.insert("t", given | {"a": row["id"], "b": row["id"]})

    @migrations.define("upsert", "items")
    async def upsert(ctx, row):
        await ctx.upsert("t", {"a": 99, "b": 1}, on=["a"])

    migrations.run_sync(insert, url=f"{db.url}?init_command=SET auto_increment_increment%3D3")
    assert keys == dict(db.sql("SELECT a, id FROM t"))
    failure(migrations, upsert, match="Duplicate entry")
    assert db.sql("SELECT count(*) FROM t WHERE a = b") == [(6,)]


def test_state_can_live_in_another_database(db):
    db.items(2)
    state = f"{db.database}_state"
    migrations = Migrations(db.url, state_schema=state, limits=Limits(time=None))
    for name in "name", "Name", "name ", "namé", "😀" * 255:
        migrations.define(name, f"{db.database}.items")(increment)
    migrations.run_sync()
    assert db.column() == [5, 5]
    assert db.tables() == {"items"}
    assert db.sql(f"SELECT count(*) FROM {state}.carpool_migrations") == [(5,)]
    db.sql(f"DROP DATABASE {state}")
