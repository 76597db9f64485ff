"""Migrations on MySQL and MariaDB, beside the loops that people write.

The servers keep their default settings and a binary log, so every commit is durable.
"""

import itertools
import json

import pytest

from benches import backfills
from benches.databases import item_rows
from benches.processes import in_new_process
from tests.servers import mysql as servers

ROWS = 100_000
BY_HAND, IN_BULK, AT_ONCE = "hand-written loop", "expert's bulk loop", "one whole-table UPDATE"
# The page at which each loop is about as fast as it gets.
PAGES = {BY_HAND: 1_000, IN_BULK: 10_000}


class Database:
    def __init__(self, server):
        self.name = {"mysql": "MySQL", "mariadb": "MariaDB"}[server.scheme]
        self._server, self.url = server, server.url("bench") + "?ssl_mode=DISABLED"
        server.sql("CREATE DATABASE bench")

    def sql(self, statement):
        return self._server.sql(f"USE bench; {statement}")

    def create(self, count):
        """`items` is copied from a table that is loaded once, which is much quicker."""
        source = f"items_{count}"
        if not self.sql(f"SHOW TABLES LIKE '{source}'"):
            self.sql(
                f"CREATE TABLE {source} (id int PRIMARY KEY, owner_id int, kind int, "
                "name varchar(100), email varchar(100), n int)"
            )
            rows, insert = item_rows(count), f"INSERT INTO {source} VALUES ({'%s, ' * 5}%s)"
            with self._server.connect("bench") as connection:
                while some := list(itertools.islice(rows, 20_000)):
                    connection.cursor().executemany(insert, some)
        self.sql(
            f"DROP TABLE IF EXISTS items; CREATE TABLE items LIKE {source};"
            f"INSERT INTO items SELECT * FROM {source}; ANALYZE TABLE items"
        )

    def count_changed(self):
        return self.sql("SELECT count(*) FROM items WHERE n = 1")[0][0]

    def _loop(self, page, write):
        select = f"SELECT * FROM items WHERE id > %s ORDER BY id LIMIT {page} FOR UPDATE"
        with self._server.connect("bench", autocommit=False) as connection:
            last = -1
            while rows := connection.execute(select, [last]).fetchall():
                write(connection.cursor(), [(row[5] + 1, row[0]) for row in rows])
                connection.commit()
                last = rows[-1][0]

    def patch_by_hand(self):
        update = "UPDATE items SET n = %s WHERE id = %s"
        self._loop(PAGES[BY_HAND], lambda cursor, patches: cursor.executemany(update, patches))

    def patch_in_bulk(self):
        update = (
            "UPDATE JSON_TABLE(%s, '$[*]' COLUMNS (n int PATH '$[0]', id int PATH '$[1]')) AS new "
            "STRAIGHT_JOIN items ON items.id = new.id SET items.n = new.n"
        )
        self._loop(PAGES[IN_BULK], lambda cursor, new: cursor.execute(update, [json.dumps(new)]))

    def update_at_once(self):
        self.sql("UPDATE items SET n = n + 1")


@pytest.fixture(scope="module", params=[servers.mysql, servers.mariadb], ids=["mysql", "mariadb"])
def db(request):
    with request.param(sync_binlog=1) as server:
        yield Database(server)


def race(bench, db, workload, contenders, target, *, rows, rounds):
    """Each contender starts on a new table."""
    bench.race(
        "Migrations on MySQL and MariaDB",
        f"{db.name}, {workload}",
        {name: lambda _, run=run: run() for name, run in contenders.items()},
        setup=lambda name: db.create(rows),
        check=lambda *_: db.count_changed() == rows,
        per=(rows, "row"),
        target=target,
        clock="wall",
        rounds=rounds,
        warmup=0,
    )


@pytest.mark.parametrize(("peer", "rows", "target"), [(IN_BULK, 2 * ROWS, 1), (BY_HAND, 20_000, 5)])
def test_patches(bench, db, peer, rows, target):
    contenders = {
        "carpool": lambda: backfills.migrate(db.url),
        peer: db.patch_in_bulk if peer == IN_BULK else db.patch_by_hand,
    }
    race(bench, db, f"a patch per row, {rows:,} rows", contenders, target, rows=rows, rounds=3)


def test_update(bench, db):
    contenders = {"carpool": lambda: backfills.update(db.url), AT_ONCE: db.update_at_once}
    race(bench, db, "update()", contenders, 1 / 1.5, rows=2 * ROWS, rounds=3)


def test_ten_times_the_rows(bench, db):
    measured = []
    for rows in ROWS, 10 * ROWS:
        db.create(rows)
        measured.append(in_new_process(backfills.seconds_and_peak_megabytes, db.url, "items"))
        assert db.count_changed() == rows
    (seconds, peak), (more_seconds, later_peak) = measured
    bench.figures(
        "Ten times the rows",
        f"{db.name}, whole table",
        {"s": seconds, "s at 10x": more_seconds, "MB": peak, "MB at 10x": later_peak},
        target="12x the time, the same memory",
        met=more_seconds <= 12 * seconds and later_peak <= 1.1 * peak,
    )
