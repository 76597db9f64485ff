"""`max_lag`, beside members that cannot be reached."""

from concurrent.futures import ThreadPoolExecutor

from tests.migrations import backends
from tests.migrations.helpers import counting
from tests.servers import free_port, wait_until
from tests.servers.mongodb import mongodb


def test_a_member_that_is_down_is_waited_for():
    with mongodb() as server, server.client() as client, ThreadPoolExecutor(1) as pool:
        db = backends.Mongo(server, client)
        db.items(2)
        alone = client.admin.command("replSetGetConfig")["config"]["members"]

        def set_members(members):
            config = client.admin.command("replSetGetConfig")["config"]
            config |= {"version": config["version"] + 1, "members": members}
            client.admin.command("replSetReconfig", config)

        down = {"_id": 1, "host": f"127.0.0.1:{free_port()}", "votes": 0, "priority": 0}
        set_members([*alone, down])
        migrations = counting(db.url)
        run = pool.submit(migrations.run_sync, max_lag="1h")
        wait_until(lambda: run.done() or migrations.status_sync("m")[0].waiting_for, "the wait")
        before = db.column()
        set_members(alone)
        assert (before, run.result()[0].state) == ([0, 0], "done")
