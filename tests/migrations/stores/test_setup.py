"""`setup`, on every store."""

import pytest

from carpool.migrations import Migrations, SetupError
from tests.migrations.helpers import counting


def test_setup_makes_all_that_a_run_would_and_can_be_repeated(db):
    db.items(1)
    migrations = counting(db.url)
    assert migrations.setup_sync() is None
    tables = db.tables()
    migrations.run_sync()
    migrations.setup_sync()
    assert (db.tables(), migrations.status_sync()[0].state) == (tables, "done")


def test_the_script_makes_the_same_tables(sql_db):
    sql_db.items(1)
    migrations = counting(sql_db.url)
    script = migrations.setup_sync(sql=True)
    assert sql_db.tables() == {"items"}
    for statement in [script] if "$" in script else script.splitlines():
        sql_db.sql(statement)
    tables = sql_db.tables()
    migrations.run_sync()
    assert sql_db.tables() == tables


@pytest.mark.parametrize(
    ("url", "options", "cause"),
    [
        ("sqlite:///shop.db", {"grant": "app", "sql": True}, "SQLite has no roles"),
        ("mongodb://127.0.0.1/shop", {"sql": True}, "MongoDB takes no SQL"),
    ],
)
def test_what_a_database_has_no_notion_of_is_refused(url, options, cause):
    with pytest.raises(SetupError, match=cause):
        Migrations(url).setup_sync(**options)
