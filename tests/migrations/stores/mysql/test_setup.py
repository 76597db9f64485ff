"""A user who may not create tables, and waits for locks that are not carpool's."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from carpool.migrations import Limits, Migrations, SetupError
from tests.migrations.helpers import counting, failure
from tests.servers import wait_until


def test_setup_lets_a_user_in(db, account):
    db.items(1)
    user, url = account("")
    db.sql(f"GRANT SELECT, UPDATE ON items TO {user}")
    with pytest.raises(SetupError, match="carpool setup --grant"):
        counting(url).run_sync()
    with pytest.raises(SetupError, match="cannot set up"):
        Migrations(db.url + "?sql_mode=").setup_sync(grant="typo")
    assert not db.sql("SELECT 1 FROM mysql.user WHERE user = 'typo'")
    Migrations(db.url).setup_sync(grant=f"'{user}'@'%'")
    assert counting(url).run_sync()[0].state == "done"


@pytest.fixture(params=["with PROCESS", "without"])
def url(request, db, account):
    return db.url if request.param == "with PROCESS" else account()[1]


def test_another_sessions_wait_is_not_taken_for_ours(db, url):
    db.items(1)
    db.items(1, "others")
    migrations = Migrations(url, limits=Limits(time="400ms"))
    migrations.update("m", "items", set="n = 1 + sleep(id * 3600)")
    with ThreadPoolExecutor(1) as pool, db.holding("others", 1):
        pool.submit(db.add, "others", "n")
        db.until_someone_waits()
        failure(migrations, fixed_batch_size=1, match="time")
    assert set(migrations.history_sync("m")["outcome"]) == {"timeout"}


def test_our_own_wait_is_a_conflict_though_the_limit_is_short(db, url):
    db.items(2)
    migrations = Migrations(url, limits=Limits(time="900ms"))
    migrations.update("m", "items", set="n = n + 1")
    with ThreadPoolExecutor(1) as pool, db.holding("items", 2):
        run = pool.submit(migrations.run_sync, fixed_batch_size=1)
        wait_until(lambda: run.done() or migrations.status_sync("m")[0].retries, "a retry")
    assert (run.result()[0].state, db.column()) == ("done", [1, 1])
    assert "conflict" in migrations.history_sync("m")["outcome"]
