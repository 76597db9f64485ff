"""carpool's own tables stop no subscriber, and are open only to the roles that are named."""

import shlex

import psycopg
import pytest

from carpool.cli import execute
from carpool.migrations import Migrations, SetupError
from tests.migrations import backends
from tests.migrations.helpers import counting
from tests.servers import postgres as servers
from tests.servers import wait_until


def name_of(url):
    return url.removeprefix("postgresql://").partition("@")[0]


def open_to(db, role):
    privileges = "SELECT, INSERT, UPDATE, DELETE, TRUNCATE, TRIGGER, REFERENCES"
    sql = "SELECT relname FROM pg_stat_user_tables WHERE has_table_privilege(%s, relid, %s)"
    return {name for (name,) in db.sql(sql, [role, privileges])}


@pytest.fixture(scope="module")
def publishing_server():
    with servers.postgres(fsync="off", wal_level="logical") as server:
        yield server


@pytest.mark.parametrize("tables", ["ALL TABLES", "TABLES IN SCHEMA public"])
def test_a_subscriber_goes_on(publishing_server, postgres, tables, capsys):
    if "SCHEMA" in tables and postgres.sql("SHOW server_version_num")[0][0] < "15":
        pytest.skip("needs PostgreSQL 15")
    publisher, subscriber = backends.Postgres(publishing_server), postgres
    publisher.items(3)
    subscriber.items(3)
    publisher.sql(f"CREATE PUBLICATION everything FOR {tables}")
    subscriber.sql(
        f"CREATE SUBSCRIPTION {subscriber.database} CONNECTION '{publisher.url}' "
        "PUBLICATION everything WITH (copy_data = false)"
    )
    try:
        migrations = counting(publisher.url)
        with pytest.raises(SetupError, match=r"publication 'everything'.*carpool setup"):
            migrations.run_sync()
        assert execute(["setup", "--sql", "--db", publisher.url]) == 0
        subscriber.sql(capsys.readouterr().out)
        assert publisher.tables() == {"items"}
        assert execute(["setup", "--db", publisher.url]) == 0
        migrations.run_sync(max_lag="1m")
        publisher.add("items", "n")
        wait_until(lambda: subscriber.column() == [2] * 3, "the subscriber")
    finally:
        subscriber.sql(f"DROP SUBSCRIPTION {subscriber.database}")


def test_a_publication_that_leaves_the_state_out_is_no_obstacle(postgres):
    postgres.items(1)
    postgres.sql("CREATE PUBLICATION some_tables FOR TABLE items")
    assert counting(postgres.url).run_sync()[0].state == "done"


def test_new_tables_are_their_owners_alone_until_a_role_is_let_in(postgres):
    postgres.items(1)
    url = postgres.role("ALL ON items")
    role = name_of(url)
    postgres.sql(f"ALTER DEFAULT PRIVILEGES GRANT ALL ON TABLES TO {role}, PUBLIC")
    counting(postgres.url).run_sync()
    assert open_to(postgres, role) == {"items"}
    with pytest.raises(SetupError, match=f"carpool setup --grant {role}$") as caught:
        counting(url).status_sync()
    command = shlex.split(str(caught.value).rpartition(": ")[2])
    assert execute([*command[1:], "--db", postgres.url]) == 0
    assert counting(url).run_sync("m", reset=True)[0].state == "done"
    with psycopg.connect(url) as theirs, pytest.raises(psycopg.errors.InsufficientPrivilege):
        theirs.execute("TRUNCATE carpool_migrations")


def test_setup_closes_old_tables_and_remembers_whom_it_let_in(postgres):
    postgres.items(1)
    runner, stranger = name_of(postgres.role()), name_of(url := postgres.role())
    migrations = counting(postgres.url)
    migrations.setup_sync(grant=runner)
    postgres.sql(f"GRANT ALL ON ALL TABLES IN SCHEMA public TO {stranger} WITH GRANT OPTION")
    postgres.sql(f"SET ROLE {stranger}; GRANT SELECT ON carpool_runs TO PUBLIC")
    with pytest.raises(SetupError, match="must be owner"):
        Migrations(url).setup_sync()
    migrations.setup_sync()
    assert open_to(postgres, stranger) == {"items"}
    postgres.sql("DROP TABLE carpool_runs")  # as if a new format had added it
    migrations.run_sync()
    assert open_to(postgres, runner) == postgres.tables() - {"items"}


def test_a_role_that_may_create_nothing_is_served_by_the_script(postgres):
    postgres.items(1)
    role, schema = 'it\'s $carpool$ "x"; --', 'a\'b $carpool$ "c" {d}'
    quoted = psycopg.sql.Identifier(role).as_string()
    postgres.sql(f"CREATE ROLE {quoted}; GRANT ALL ON items TO {quoted}")
    options = "-crole%3D" + "".join(f"%5C%{ord(each):X}" for each in role)
    migrations = counting(f"{postgres.url}?options={options}").using(state_schema=schema)
    with pytest.raises(SetupError, match="carpool setup --grant") as caught:
        migrations.run_sync()
    assert shlex.split(str(caught.value).partition("run: ")[2])[3::2] == [role, schema]
    for _ in range(2):
        postgres.sql(migrations.setup_sync(sql=True, grant=[role]))
    assert migrations.run_sync()[0].state == "done"


def test_a_grant_to_nobody_changes_nothing(postgres):
    with pytest.raises(SetupError, match='role "typo" does not exist'):
        Migrations(postgres.url).setup_sync(grant="typo")
    assert postgres.tables() == set()


def test_a_table_that_citus_manages_is_refused(postgres):
    """Its catalog is imitated."""
    postgres.items(1)
    postgres.sql(
        "SET allow_system_table_mods = on; CREATE TABLE pg_catalog.pg_dist_partition "
        "AS SELECT 'items'::regclass AS logicalrelid"
    )
    with pytest.raises(SetupError, match="managed by Citus"):
        counting(postgres.url).run_sync()
    postgres.sql("DELETE FROM pg_dist_partition")
    assert counting(postgres.url).run_sync()[0].state == "done"
