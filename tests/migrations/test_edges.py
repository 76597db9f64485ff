"""Empty selections, and values that are awkward to send in bulk."""

from carpool.migrations import Migrations


def test_a_dry_run_of_an_update_that_selects_nothing(db, migrations):
    db.items(3)
    migrations.update("m", "items", set=db.set_increment("n"), where=db.where_at_least("n", 1))
    (status,) = migrations.run_sync(dry_run=True)
    assert (status.processed, status.preview) == (3, [])


def test_text_in_bulk_keeps_quotes_and_backslashes(sql_db):
    texts = ['","', "\\", '\\"', "", "NULL", "{a,b}", " "]
    sql_db.items(len(texts), text=str)
    migrations = Migrations(sql_db.url)
    migrations.define("m", "items")(lambda ctx, row: {"text": texts[row["id"] - 1]})
    migrations.run_sync()
    assert sql_db.column("text") == texts


def test_a_nul_in_postgres_text_names_its_row(postgres):
    postgres.items(3, text=str)
    migrations = Migrations(postgres.url)
    migrations.define("m", "items")(lambda ctx, row: {"text": "a\0b" if row["id"] == 2 else "c"})
    (status,) = migrations.run_sync(check=False)
    assert "items.id = 2" in status.error
    assert postgres.column("text") == ["1", "2", "3"]
