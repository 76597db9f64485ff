"""From a PostgreSQL URL to libpq's parameters."""

import os
import re
from typing import Any

from psycopg import pq

from carpool.migrations.stores._urls import Url

# With these, a server that has fallen silent is given up after about half a minute.
_DEFAULTS = {
    "application_name": "carpool",
    "connect_timeout": "10",
    "keepalives": "1",
    "keepalives_idle": "10",
    "keepalives_interval": "5",
    "keepalives_count": "4",
    "tcp_user_timeout": "30000",
}
# What other drivers' URLs use to turn prepared statements off. carpool prepares none.
_ALWAYS_OBEYED = "prepared_statement_cache_size", "statement_cache_size", "pgbouncer"
_SSL_MODES = {"true": "require", "1": "require", "false": "disable", "0": "disable"}
# As the server reads `options`: spaces separate them, unless a backslash comes first.
_OPTION = re.compile(r"(-c\s*|--)?((?:\\.|\S)+)", re.DOTALL)
# These mean something only when a session starts.
_OF_A_SESSION = re.compile(r"idle_session_timeout|log_(dis)?connections|\w+_preload_libraries")


def split_options(options: str) -> tuple[dict[str, str], str]:
    """The settings that each transaction can make for itself, and the rest of `options`.

    A pooler refuses the parameter, or drops it. The rest is for a proxy, such as Neon's endpoint.
    """
    settings, rest = {}, []
    for option in _OPTION.finditer(options):
        name, equals, value = re.sub(r"\\(.)", r"\1", option[2]).partition("=")
        name = name.lower().replace("-", "_")
        if option[1] and equals and not _OF_A_SESSION.fullmatch(name):
            settings[name] = value
        else:
            rest.append(option[0])
    return settings, " ".join(rest)


def connection_options(url: Url) -> dict[str, Any]:
    """The keywords for `psycopg.connect`. Each of the URL's parameters is obeyed or refused."""
    variables = {each.keyword.decode(): each.envvar for each in pq.Conninfo.get_defaults()}
    url.check_parameters([*variables, *_ALWAYS_OBEYED, "ssl"])
    given = {"user": url.user, "password": url.password, "dbname": url.database}
    given |= _places(url.hosts)
    given |= {name: value for name, value in url.query if name in variables}
    # SQLAlchemy lists several servers as host=a:5432&host=b:5432.
    listed = [re.fullmatch(r"([^/:]*):(\d+)|.*", v) for name, v in url.query if name == "host"]
    if len(listed) > 1 or any(each and each[1] for each in listed):
        given |= _places(tuple((each[1] or each[0], each[2]) for each in listed if each))
    if ssl := dict(url.query).get("ssl"):
        given.setdefault("sslmode", _SSL_MODES.get(ssl.lower(), ssl))
    if re.sub(r"[-_]", "", given.get("client_encoding", "utf8").lower()) not in ("utf8", "unicode"):
        raise url.bad_parameter("client_encoding", "must be UTF8, which holds any value")
    defaults = {
        name: value
        for name, value in _DEFAULTS.items()
        if name in variables and (variables[name] or b"").decode() not in os.environ
    }
    return defaults | {k: v for k, v in given.items() if v} | {"client_encoding": "UTF8"}


def _places(hosts: tuple[tuple[str, object], ...]) -> dict[str, str]:
    places = {"host": ",".join(name for name, _ in hosts)}
    if any(port for _, port in hosts):
        places["port"] = ",".join(str(port or "") for _, port in hosts)
    return places
