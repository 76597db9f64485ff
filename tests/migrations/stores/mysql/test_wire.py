"""The rows that Rust makes from the server's packets are those that the driver would make."""

import contextlib

import pymysql
import pytest

from carpool._native import mysql_row, mysql_rows
from carpool.migrations import Limits, Migrations
from carpool.migrations.stores._mysql.network import open_link
from carpool.migrations.stores._mysql.url import connection_options
from carpool.migrations.stores._mysql.wire import Result
from carpool.migrations.stores._registry import Address
from carpool.migrations.stores._settings import StoreSettings
from tests.migrations.helpers import increment

VALUES = {
    "tinyint": "-128",
    "bigint": str(-(2**63)),
    "bigint unsigned": str(2**64 - 1),
    "int(5) zerofill": "7",
    "year": "2024",
    "bit(9)": "257",
    "decimal(30, 10)": "-1.5",
    "float": "0.1",
    "double": "1e300",
    "date": "'2024-02-29'",
    "datetime(6)": "'2024-02-29 01:02:03.000004'",
    "timestamp null": "'2024-02-29 01:02:03'",
    "time(2)": "'-838:00:01.5'",
    "char(3)": "''",
    "varchar(300)": "repeat('é', 126)",
    "text character set latin1": "'é'",
    "mediumtext": "repeat('😀', 20000)",
    "varbinary(4)": "x'fbfefF00'",
    "enum('a', 'b')": "'b'",
    "set('a', 'b')": "'a,b'",
    "json": """'{"a": "é"}'""",
    "geometry": "point(1, 2)",
}
COUNTING = "WITH RECURSIVE c (n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM c WHERE n < 900)"


def linked(db):
    options = connection_options(Address.of(db.url).source.last, StoreSettings())
    return contextlib.closing(open_link(options))


@pytest.fixture
def link(db):
    with linked(db) as link:
        yield link


def select(link, sql):
    return Result(link, link.stream, sql.encode())


def by_the_driver(link, sql):
    cursor = link.driver.cursor()
    cursor.execute(sql)
    return list(cursor.fetchall())


def test_each_type(db, link):
    columns = ", ".join(f"c{at} {type_}" for at, type_ in enumerate(VALUES))
    db.sql(f"CREATE TABLE t ({columns}) CHARACTER SET utf8mb4")
    db.sql(f"INSERT INTO t VALUES ({', '.join(VALUES.values())}); INSERT INTO t () VALUES ()")
    many = ", ".join(map(str, range(300)))
    for sql in "SELECT * FROM t", f"SELECT NULL, {many}", "SELECT * FROM t LIMIT 0":
        assert repr(select(link, sql).fetchmany(9)) == repr(by_the_driver(link, sql))


@pytest.mark.parametrize("length", [2**24 - 6, 2**24 - 5, 2**24])
def test_a_row_that_fills_a_packet(db, length):
    with db.server.set_globally(max_allowed_packet=2**26), linked(db) as link:
        sql = f"SELECT repeat('x', {length}) UNION ALL SELECT 'y'"
        assert select(link, sql).fetchmany(9) == [("x" * length,), ("y",)]
        assert select(link, f"SELECT 1 /* {'x' * (length - 11)} */").fetchmany(9) == [(1,)]


def test_rows_come_as_many_as_are_asked_for_and_the_rest_are_dropped(link):
    result = select(link, f"{COUNTING} SELECT n, repeat('x', n) FROM c")
    assert result.fetchmany(1) + result.fetchmany(599) == [(n, "x" * n) for n in range(1, 601)]
    result.close()
    assert by_the_driver(link, "SELECT 5") == [(5,)]


def test_errors_are_the_drivers(link):
    with pytest.raises(pymysql.ProgrammingError, match="nowhere"):
        select(link, "SELECT * FROM nowhere")
    with pytest.raises(pymysql.Error, match="out of range"):
        select(link, f"{COUNTING} SELECT exp(n) FROM c").fetchmany(900)
    assert select(link, "SELECT 5").fetchmany(9) == [(5,)]


def test_a_lost_connection(db, link):
    db.sql(f"KILL {link.driver.thread_id()}")
    with pytest.raises(pymysql.OperationalError) as caught:
        select(link, "SELECT sleep(5)").fetchmany(1)
    assert caught.value.args[0] in (1927, 2013)


def test_a_row_that_is_cut_short():
    assert mysql_rows((int,), b"\x02\0\0\x05\x017\x02\0\0\x06\x01", 0, 9) == ([(7,)], 6)
    for payload in b"\x017", b"\x017\x05ab", b"\x017\xfe" + b"\xff" * 8:
        with pytest.raises(ValueError, match="cut short"):
            mysql_row((int, str), payload)


@pytest.mark.posix
def test_over_a_unix_socket(db):
    db.items(300)
    migrations = Migrations(f"{db.url}?unix_socket={db.server.socket}", limits=Limits(time=None))
    migrations.define("m", "items")(increment)
    migrations.run_sync()
    assert db.column() == [1] * 300
