"""Projects made by `alembic init`, driven through Alembic's commands."""

import pytest

from tests.contrib.projects import Project
from tests.migrations.conftest import *  # noqa: F403 - the fixtures of the servers
from tests.servers.postgres import pgbouncer

MODELS = """
from sqlalchemy import String
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

class Base(DeclarativeBase):
    pass

class Customer(Base):
    __tablename__ = "customers"
    id: Mapped[int] = mapped_column(primary_key=True)
    last: Mapped[str] = mapped_column(String(50))
    shout: Mapped[str] = mapped_column(String(50))
"""
BACKFILLS = """
from carpool.migrations import Migrations
from models import Customer

migrations = Migrations(initial_batch_size=2)

@migrations.define("shout", Customer)
def shout(ctx, customer):
    if customer["last"] == "bad":
        raise ValueError("a bad name")
    return {"shout": customer["last"].upper()}
"""
REVISION = """
import sqlalchemy as sa
from alembic import op
from backfills import migrations
from carpool.contrib.alembic import forget_backfill, require_backfill, run_backfill

revision, down_revision = {revision!r}, {before!r}

def upgrade():
    {upgrade}

def downgrade():
    {downgrade}
"""
NULLABLE = (
    'with op.batch_alter_table("customers") as table: '
    'table.alter_column("shout", existing_type=sa.String(50), nullable={})'
)
REVISIONS = {
    "create": (
        'op.create_table("customers", sa.Column("id", sa.Integer, primary_key=True), '
        'sa.Column("last", sa.String(50), nullable=False))',
        'op.drop_table("customers")',
    ),
    "add": (
        'op.add_column("customers", sa.Column("shout", sa.String(50)))',
        'op.drop_column("customers", "shout")',
    ),
    "fill": ('run_backfill(migrations, "shout")', 'forget_backfill(migrations, "shout")'),
    "constrain": (NULLABLE.format(False), NULLABLE.format(True)),
}
DRIVERS = {"postgresql:": "postgresql+psycopg:", "mysql:": "mysql+pymysql:"}
ENV = "alembic/env.py"


class Alembic(Project):
    def __init__(self, folder, url, template="generic"):
        super().__init__(folder / "project")
        self("init", "--template", template, "alembic")
        for plain, with_driver in DRIVERS.items():
            url = url.replace(plain, with_driver)
        self.replace("alembic.ini", "driver://user:pass@localhost/dbname", url)
        self.write("models.py", MODELS)
        self.write("backfills.py", BACKFILLS)
        before = None
        for revision, (upgrade, downgrade) in REVISIONS.items():
            text = REVISION.format(
                revision=revision, before=before, upgrade=upgrade, downgrade=downgrade
            )
            self.write(f"alembic/versions/{revision}.py", text)
            before = revision

    def __call__(self, *arguments, status=0):
        return self.python("-m", "alembic", *arguments, status=status)

    def refusal(self, *arguments):
        printed = self(*arguments, status=255)
        assert "Traceback" not in printed
        return printed


@pytest.fixture(params=["sqlite", "postgres", "mysql"])
def db(request):
    return request.getfixturevalue(request.param)


def fill(db, *lasts):
    db.insert("customers", [{"last": last} for last in lasts])


def test_add_backfill_constrain_go_back_and_go_forward(db, tmp_path):
    alembic = Alembic(tmp_path, db.url)
    alembic("upgrade", "create")
    fill(db, "b", "c", "bad", "e")

    assert "customers.id = 3: ValueError: a bad name" in alembic("upgrade", "head", status=1)
    assert db.column("shout", "customers") == ["B", "C", None, None]
    assert db.sql("SELECT version_num FROM alembic_version") == [("add",)]
    db.sql("UPDATE customers SET last = 'd' WHERE id = 3")
    alembic("upgrade", "head")
    assert db.column("shout", "customers") == ["B", "C", "D", "E"]

    alembic("downgrade", "create")
    db.sql("UPDATE customers SET last = 'z'")
    alembic("upgrade", "head")
    assert db.column("shout", "customers") == ["Z"] * 4


def test_require_passes_on_a_new_database_and_stops_on_rows(db, tmp_path):
    alembic = Alembic(tmp_path, db.url)
    alembic.replace("alembic/versions/fill.py", "    run_backfill", "    require_backfill")
    alembic("upgrade", "head")
    assert db.sql("SELECT state FROM carpool_migrations") == [("done",)]

    alembic("downgrade", "create")
    fill(db, "b")
    assert "shout is not started. Finish with `carpool run`" in alembic.refusal("upgrade", "head")
    alembic.python("-m", "carpool", "run", "backfills.py", "--db", db.url)
    alembic("upgrade", "head")
    assert db.sql("SELECT version_num FROM alembic_version") == [("constrain",)]


@pytest.mark.parametrize("db", ["sqlite", "postgres"], indirect=True)
def test_an_async_env(db, tmp_path):
    alembic = Alembic(tmp_path, db.url.replace("sqlite:", "sqlite+aiosqlite:"), "async")
    alembic("upgrade", "create")
    fill(db, "b")
    alembic("upgrade", "head")
    assert db.column("shout", "customers") == ["B"]


def test_include_name_keeps_autogenerate_from_the_state(sqlite, tmp_path):
    alembic = Alembic(tmp_path, sqlite.url)
    imports = "from carpool.contrib.alembic import include_name\nfrom models import Base\n"
    alembic.replace(ENV, "target_metadata = None", f"{imports}target_metadata = Base.metadata")
    alembic.replace(
        ENV, "connection=connection,", "connection=connection, include_name=include_name,"
    )
    alembic("upgrade", "head")
    assert "No new upgrade operations" in alembic("check")
    sqlite.sql("CREATE TABLE carpool_rides (id INTEGER PRIMARY KEY)")
    assert "carpool_rides" in alembic.refusal("check")


def test_offline_mode_is_refused(postgres, tmp_path):
    alembic = Alembic(tmp_path, postgres.url)
    assert "cannot be written as SQL" in alembic.refusal("upgrade", "head", "--sql")


def test_a_transaction_that_alembic_cannot_commit_is_refused(postgres, tmp_path):
    alembic = Alembic(tmp_path, postgres.url)
    alembic.replace(ENV, "connectable.connect()", "connectable.begin()")
    assert "not engine.begin()" in alembic.refusal("upgrade", "head")
    assert postgres.tables() == set()


def test_the_tenant_that_env_chose_is_the_one_backfilled(postgres, tmp_path):
    alembic = Alembic(tmp_path, postgres.url)
    opened = "with connectable.connect() as connection:"
    switch = "connection.exec_driver_sql('SET search_path = \"a b\", pg_temp'); connection.commit()"
    alembic.replace(ENV, opened, f"{opened}\n        {switch}")
    postgres.sql('CREATE SCHEMA "a b"')
    postgres.create("customers", [{"id": 1, "last": "public", "shout": ""}])
    alembic("upgrade", "create")
    postgres.sql("""INSERT INTO "a b".customers (last) VALUES ('b')""")
    alembic("upgrade", "head")
    assert postgres.sql('SELECT shout FROM "a b".customers') == [("B",)]
    assert postgres.column("shout", "customers") == [""]


def test_require_passes_on_an_empty_table_with_no_key(postgres, tmp_path):
    alembic = Alembic(tmp_path, postgres.url)
    alembic.replace("alembic/versions/fill.py", "    run_backfill", "    require_backfill")
    alembic.replace("backfills.py", '"shout", Customer', '"shout", "log"')
    postgres.sql("CREATE TABLE log (last TEXT)")
    alembic("upgrade", "head")
    assert postgres.sql("SELECT state FROM carpool_migrations") == [("done",)]


def test_a_schema_translate_map_through_a_pooler(postgres, tmp_path):
    for schema in "public", "a", "b":
        postgres.sql(
            f"CREATE SCHEMA IF NOT EXISTS {schema}; "
            f"CREATE TABLE {schema}.customers (id int PRIMARY KEY, last text, shout text); "
            f"INSERT INTO {schema}.customers VALUES (1, '{schema}')"
        )
    with pgbouncer(postgres.server) as port:
        alembic = Alembic(tmp_path, postgres.server.url(postgres.database, port=port))
        opened = "with connectable.connect() as connection:"
        translated = "schema_translate_map={None: context.get_x_argument()[0]}"
        alembic.replace(
            ENV, opened, f"{opened}\n        connection.execution_options({translated})"
        )
        alembic.replace("alembic/versions/fill.py", "'fill', 'add'", "'fill', None")
        for tenant in "ab":
            alembic("-x", tenant, "upgrade", "fill")
    shouts = [postgres.sql(f"SELECT shout FROM {each}.customers") for each in ("public", "a", "b")]
    assert shouts == [[(None,)], [("A",)], [("B",)]]


def test_going_down_undoes_a_reversible_backfill(sqlite, tmp_path):
    alembic = Alembic(tmp_path, sqlite.url)
    alembic.replace("alembic/versions/fill.py", "forget_backfill", "undo_backfill")
    alembic.replace("backfills.py", "Customer)", "Customer, reversible=True)")
    alembic("upgrade", "create")
    fill(sqlite, "b", "c")
    alembic("upgrade", "fill")
    sqlite.sql("UPDATE customers SET shout = 'mine' WHERE id = 2")
    alembic.refusal("downgrade", "add")
    assert sqlite.sql("SELECT version_num FROM alembic_version") == [("fill",)]
    sqlite.sql("UPDATE customers SET shout = 'C' WHERE id = 2")
    alembic("downgrade", "add")
    assert sqlite.column("shout", "customers") == [None, None]
