"""`diff`, `undo` and `finalize`."""

import json

from carpool.cli import execute
from carpool.migrations import DELETE
from tests.migrations.helpers import unhurried


def test_a_mistake_is_seen_and_taken_back(sqlite, capsys):
    sqlite.items(5, name=lambda key: "[red]\x1b")
    migrations = unhurried(sqlite.url)
    wrong = migrations.define("m", "items", reversible=True)
    wrong(lambda ctx, row: DELETE if row["id"] == 1 else {"n": 1, "name": "x"})

    def carpool(*arguments, exits=0):
        assert execute([*arguments, "--db", sqlite.url]) == exits
        return "".join(capsys.readouterr())

    migrations.run_sync()
    out = carpool("diff", "m", "--limit", "2")
    assert "(deleted)" in out and r"'[red]\x1b'" in out and "and 3 more" in out
    assert "items: 4 rows patched (n 4, name 4)" in out and "items: 1 row deleted" in out
    listed = json.loads(carpool("diff", "m", "--json"))
    assert listed["changes"][1]["before"] == {"n": 0, "name": "[red]\x1b"}
    assert listed["counts"][0] == {"table": "items", "action": "delete", "column": None, "count": 1}
    assert "5 changes kept for undo" in carpool("status")
    assert "finalize" in carpool("forget", "m", exits=2)

    sqlite.add("items", "n", id=3)
    out = carpool("undo", "m", exits=3)
    assert "4 changes taken back, 1 left" in out and "3: the patch in 'items' stays" in out
    assert "undoing" in carpool("status", "--check", exits=3)
    assert "undone" in carpool("undo", "m", "--accept-skipped")
    assert sqlite.column() == [0, 0, 2, 0, 0]

    migrations.run_sync()
    assert "cannot be undone" in carpool("finalize", "m")
    assert "keeps no old values" in carpool("diff", "m")
    assert "finalized" in carpool("undo", "m", exits=2)
