"""URLs, TLS, the session's settings, and servers that cannot be used."""

import re
import socket
from urllib.parse import quote

import pytest

from carpool.migrations import Limits, Migrations, SetupError
from carpool.migrations.stores._mysql.session import check_version
from carpool.resilience import Retry
from tests.migrations import backends
from tests.migrations.helpers import increment

PASSWORD = "s3cr:t/p@ss é€"


def answers(url, query):
    """What a migration's function is told when it asks this."""
    migrations, rows = Migrations(url, limits=Limits(time=None)), []

    @migrations.define("ask", "items")
    async def ask(ctx, row):
        rows.extend(await ctx.query(query))

    migrations.run_sync(ask, reset=True)
    return list(rows[0].values())


def cipher(url):
    return answers(url, "SHOW SESSION STATUS LIKE 'Ssl_cipher'")[1]


def refusal(url):
    with pytest.raises(SetupError) as caught:
        Migrations(url).status_sync()
    return caught.value


@pytest.mark.posix
def test_each_form_of_url_connects(db, account, tmp_path):
    db.items(1)
    user, _ = account(options=f"IDENTIFIED BY '{PASSWORD}'")
    secret, port, path = quote(PASSWORD, safe=""), db.server.port, str(db.server.socket)
    options = tmp_path / "my.cnf"
    options.write_text(
        f"[app]\nuser = {user}\npassword = '{PASSWORD}'\nhost = 127.0.0.1\nport = {port}\nquick\n",
        encoding="utf-8",
    )
    for url in (
        f"mysql://{user}:{secret}@/{db.database}?unix_socket={path}",
        f"mysql://{user}:{secret}@{quote(path, safe='')}/{db.database}",
        f"mariadb://{user}:{secret}@127.0.0.1:{port}/{db.database}",
        f"mysql+mysqldb://127.0.0.1:{port}/{db.database}?user={user}&passwd={secret}&charset=utf8",
        f"mysql+pymysql:///{db.database}?read_default_file={options}&read_default_group=app",
    ):
        assert answers(url, "SELECT current_user()") == [f"{user}@%"]


def test_the_users_sql_sees_the_urls_settings(db):
    db.items(1)
    init = quote("SET @a = ';'; SET NAMES latin1; SET TRANSACTION ISOLATION LEVEL SERIALIZABLE")
    query = f"time_zone=-03:00&collation=utf8mb4_bin&sql_mode=PIPES_AS_CONCAT&init_command={init}"
    asked = "SELECT @@time_zone, @@collation_connection, @a || '日'"
    assert answers(f"{db.url}?{query}", asked) == ["-03:00", "utf8mb4_bin", ";日"]


def test_the_servers_defaults_change_no_guarantee(db, migrations):
    db.items(5, kind=lambda key: 0)

    @migrations.define("m", "items")
    async def count(ctx, row):
        return {"n": len(await ctx.find("items", kind=0))}

    defaults = {"sql_select_limit": 1, "sql_safe_updates": 1, "completion_type": "RELEASE"}
    with db.server.set_globally(**defaults, default_storage_engine="MyISAM"):
        (status,) = migrations.run_sync(fixed_batch_size=2)
    assert (db.column(), status.retries) == ([5] * 5, 0)
    engines = "SELECT DISTINCT engine FROM information_schema.tables WHERE table_schema = %s"
    assert db.sql(engines, [db.database]) == [("InnoDB",)]


@pytest.mark.parametrize(
    ("rest", "reason"),
    [
        ("/", "names no database"),
        (",127.0.0.1/db", "several hosts"),
        ("/db?ssl-mdoe=REQUIRED", "'ssl-mdoe' is unknown.*'ssl_mode'"),
        ("/db?local_infile=1", "'local_infile' is unknown"),
        ("/db?charset=latin1", "'charset' must be utf8mb4"),
        ("/db?collation=latin1_bin", "'collation' must be"),
        ("/db?connect_timeout=0", "'connect_timeout' must be a number of seconds"),
        ("/db?port=x", "'port' must be a number"),
        ("/db?ssl-mode=yes", "'ssl-mode' must be one of"),
        ("/db?ssl=maybe", "'ssl' must be true or false"),
        ("/db?ssl_mode=REQUIRED&sslmode=DISABLED", "given twice"),
        ("/db?ssl_mode=PREFERRED&ssl_verify_cert=true", "needs ssl_mode=VERIFY_CA"),
        ("/db?ssl_disabled=true&ssl_ca=ca.pem", "'ssl_ca' needs ssl_mode"),
        ("/db?ssl_ca=missing.pem", "'ssl_ca' cannot be used: No such file"),
        ("/db?ssl_key=client.key", "'ssl_key' needs ssl_cert"),
        ("/db?read_default_file=missing.cnf", "cannot be read: No such file"),
        ("/db?password=SEC&RET=1", "parameter number 2 is unknown"),
    ],
)
def test_a_parameter_is_obeyed_or_refused(rest, reason):
    with socket.create_server(("127.0.0.1", 0)) as unused:
        error = refusal(f"mysql://app:SECRET@127.0.0.1:{unused.getsockname()[1]}{rest}")
    assert not isinstance(error, ConnectionError)
    assert re.search(reason, str(error))
    assert "SEC" not in str(error)
    assert "RET" not in str(error)


def test_a_broken_option_file_is_not_quoted(db, tmp_path):
    (options := tmp_path / "my.cnf").write_text("password = SECRET\n")
    assert str(refusal(f"{db.url}?read_default_file={options}")).endswith("not an option file")


def test_a_refused_login_says_why_and_shows_no_password(db, account):
    user, url = account(options="IDENTIFIED BY 'right'")
    wrong = refusal(url.replace("@", ":SECRET@"))
    assert isinstance(wrong, ConnectionError)
    assert f"Access denied for user '{user}'" in str(wrong)
    assert "SECRET" not in str(wrong)
    assert "Unknown database 'absent'" in str(refusal(db.server.url("absent")))


def test_a_server_that_never_greets_is_given_up():
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"mysql://app@127.0.0.1:{silent.getsockname()[1]}/db?connect_timeout=0.1"
        for mode in "PREFERRED", "DISABLED":
            assert isinstance(refusal(f"{url}&ssl_mode={mode}"), ConnectionError)


def test_tls(db, second_server, certificates):
    secure = backends.Mysql(second_server)
    secure.items(1)
    url, own, other = secure.url, certificates / "own.pem", certificates / "other.pem"
    assert cipher(url)
    assert cipher(f"{url}?ssl=true")
    assert cipher(f"{url}?ssl-mode=VERIFY_IDENTITY&ssl-ca={own}")
    assert not cipher(f"{url}?ssl_disabled=true")
    assert "certificate verify failed" in str(refusal(f"{url}?ssl_ca={other}"))
    assert "certificate verify failed" in str(refusal(f"{url}?ssl_mode=VERIFY_CA"))

    # The certificate names the address, and not this other name for it.
    by_name = url.replace("127.0.0.1", "localhost")
    assert cipher(f"{by_name}?ssl_ca={own}")
    assert "mismatch" in str(refusal(f"{by_name}?ssl_ca={own}&ssl_verify_identity=true"))

    secure.sql("CREATE USER holder REQUIRE X509; GRANT ALL ON *.* TO holder")
    url = url.replace("root@", "holder@")
    assert "Access denied" in str(refusal(url))
    url += f"?ssl_cert={own}&ssl_key={own.with_suffix('.locked')}"
    assert cipher(f"{url}&ssl_key_password=hunter2")
    assert "ssl_key_password" in str(refusal(url))
    assert "hunter3" not in str(refusal(f"{url}&ssl_key_password=hunter3"))
    secure.drop()


def test_required_tls_never_falls_back(db):
    db.items(1)
    assert not cipher(db.url)
    assert "SSL is required" in str(refusal(f"{db.url}?ssl_mode=REQUIRED"))
    assert "SSL is required" in str(refusal(f"{db.url}?ssl=true&unix_socket={db.server.socket}"))


def test_statement_logging_is_explained(db, migrations):
    db.items(1)
    migrations.define("m", "items")(increment)
    with db.server.set_globally(binlog_format="STATEMENT"):
        with pytest.raises(SetupError, match=r"binlog_format=STATEMENT.*ROW or MIXED"):
            migrations.run_sync()
        assert db.column() == [0]
    with db.server.set_globally(binlog_format="MIXED"):
        migrations.run_sync()
    assert db.column() == [1]


def test_a_server_that_turns_read_only_is_waited_for(db, account):
    db.items(4)
    _, url = account()
    connections = []

    def fail_over(status):
        if status.batches == 1:
            connections.clear()
            db.sql("SET GLOBAL read_only = 1")

    def address():
        connections.append(url)
        if len(connections) > 2:
            db.sql("SET GLOBAL read_only = 0")
        return url

    reconnect = Retry(max_retries=100, delay="1ms")
    migrations = Migrations(address, limits=Limits(time=None), reconnect=reconnect)
    migrations.define("m", "items")(increment)
    with db.server.set_globally(read_only=0):
        migrations.run_sync(fixed_batch_size=2, on_batch=fail_over)
    assert db.column() == [1] * 4
    assert "reconnect" in migrations.history_sync("m")["outcome"]


def test_a_user_who_cannot_create_the_state_is_told_so(db, account):
    db.items(1)
    migrations = Migrations(account("SELECT, UPDATE")[1])
    migrations.define("m", "items")(increment)
    with pytest.raises(SetupError, match=r"cannot create carpool's tables.*Grant CREATE"):
        migrations.run_sync()


@pytest.mark.parametrize("version", ["5.7.44-log", "8.0.21", "10.5.27-MariaDB-log"])
def test_an_old_server_is_refused(version):
    with pytest.raises(SetupError, match=rf"{version}, and carpool needs (8.0.22|10.6.0) or later"):
        check_version(version)
