"""A whole database as a file, for the fixtures of each format of the stored state."""

import dataclasses
import json
import subprocess

from bson import json_util


def dump(db, store, folder):
    if store == "mongo":
        collections = {
            name: {"indexes": db.database[name].index_information(), "documents": db.rows(name)}
            for name in sorted(db.tables())
        }
        text = json_util.dumps(collections, json_options=json_util.CANONICAL_JSON_OPTIONS)
        (folder / "mongo.json").write_text(text + "\n")
    else:
        lines = {"sqlite": _sqlite, "postgres": _postgres}.get(store, _mysql)(db)
        (folder / f"{store}.sql").write_text("\n".join(lines) + "\n")


def _sqlite(db):
    with db.connect() as connection:
        yield from connection.iterdump()


def _postgres(db):
    command = ["pg_dump", "--no-owner", "--rows-per-insert=100", db.url]
    lines = subprocess.check_output(command, text=True).splitlines()
    return [line for line in lines if line.strip() and not line.startswith(("--", "\\"))]


def _mysql(db):
    """A statement on each line."""
    with db.connect() as connection:
        for table in sorted(db.tables()):
            yield db.sql(f"SHOW CREATE TABLE {table}")[0][1].replace("\n", "")
            if rows := db.sql(f"SELECT * FROM {table}"):
                yield f"INSERT INTO {table} VALUES {', '.join(map(connection.escape, rows))}"


def restore(db, store, folder):
    if store == "mongo":
        for name, dumped in json_util.loads((folder / "mongo.json").read_text()).items():
            db.create(name, dumped["documents"])
            for index, about in dumped["indexes"].items():
                if index != "_id_":
                    fields, unique = [tuple(f) for f in about["key"]], about.get("unique", False)
                    db.database[name].create_index(fields, name=index, unique=unique)
        return
    script = (folder / f"{store}.sql").read_text()
    with db.connect() as connection:
        run = connection.executescript if store == "sqlite" else connection.execute
        for statements in [script] if store in ("sqlite", "postgres") else script.splitlines():
            run(statements)


def report(migrations):
    """Each migration's status and history, as JSON gives them back."""
    reported = {
        status.name: dataclasses.asdict(status)
        | {"history": migrations.history_sync(status.name)["rows"].tolist()}
        for status in migrations.status_sync()
    }
    return json.loads(json.dumps(reported, default=str))


def write_fixture(db, store, folder, migrations):
    dump(db, store, folder)
    (folder / f"{store}.status.json").write_text(json.dumps(report(migrations), indent=1) + "\n")


def read_report(store, folder):
    return json.loads((folder / f"{store}.status.json").read_text())


def assert_reads_as_it_did(db, migrations, then):
    """Later releases may add fields to a status. Reading writes nothing."""
    before = contents(db)
    now = report(migrations)
    assert {name: {field: now[name][field] for field in then[name]} for name in now} == then
    assert contents(db) == before


def contents(db):
    return {table: db.rows(table) for table in db.tables()}
