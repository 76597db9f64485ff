import pytest

from tests.cli.conftest import INCREMENT


@pytest.mark.parametrize(
    ("name", "target"),
    [
        ("backfill.py", "backfill"),
        ("backfill.py", "./backfill.py:migrations"),
        ("0007 add-n.v2.py", "0007 add-n.v2.py"),
        ("json.py", "json.py"),
        ("jobs/backfill.py", "jobs/backfill.py"),
        ("jobs/backfill.py", "jobs.backfill"),
        ("jobs/__init__.py", "jobs/"),
    ],
)
def test_ways_to_name_a_file(carpool, sqlite, name, target):
    sqlite.items(3)
    carpool.write(INCREMENT, "if __name__ == '__main__': 1 / 0", name=name)
    carpool("run", target)
    assert sqlite.column() == [1] * 3


def test_a_file_imports_from_its_package_its_folder_and_the_current_one(carpool, sqlite):
    sqlite.items(3)
    for name in "jobs/__init__.py", "jobs/near.py", "jobs/beside.py", "settings.py":
        carpool.write(name=name, prelude="")
    carpool.write("from . import near\nimport beside, settings", INCREMENT, name="jobs/backfill.py")
    carpool("run", "jobs/backfill.py")
    assert sqlite.column() == [1] * 3


def test_one_of_several_objects_must_be_chosen(carpool, app):
    carpool.write(
        INCREMENT, "other = Migrations('app.db'); other.update('m', 'items', set='n = 5')"
    )
    assert "backfill.py:migrations, backfill.py:other" in carpool("run", "backfill.py", exits=2).err
    carpool("run", "backfill.py:other")
    assert app.column() == [5] * 300


@pytest.mark.parametrize(
    ("target", "text", "message"),
    [
        ("backfil.py", "", "there is no file 'backfil.py'. Did you mean 'backfill.py'?"),
        ("no.such", "", "there is no file or module 'no.such'"),
        ("backfill.py", "", "backfill.py defines no migration"),
        ("backfill.py", "del migrations", "has no Migrations object"),
        ("backfill.py:migration", "", "Did you mean 'migrations'?"),
        ("backfill", "import absent", "line 4: ModuleNotFoundError: No module named 'absent'"),
        ("backfill.py", "def (", "SyntaxError: invalid syntax (backfill.py, line 4)"),
        ("backfill.py", "raise SystemExit(0)", "line 4: SystemExit"),
        ("backfill.py", "Limits(time='soon')", "line 4: ValueError: time='soon' is not a duration"),
        ("backfill.py", INCREMENT + "migrations.run_sync()", "importing the file runs its"),
    ],
)
def test_a_file_that_cannot_be_used_gets_one_line(carpool, app, target, text, message):
    carpool.write(text)
    (line,) = carpool("run", target, exits=2).err.splitlines()
    assert message in line
    assert app.tables() == {"items"}
