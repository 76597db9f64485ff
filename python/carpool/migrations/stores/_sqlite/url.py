"""The ways to name a SQLite file, and the parameters that may follow."""

import configparser
import os
import re
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote, unquote, urlencode

from carpool.migrations._model.errors import MissingFileError, SetupError
from carpool.migrations.stores._urls import Query, Url, parse_query

_PREFIX = re.compile(r"sqlite3?(?:\+\w+)?:(?:///?)?", re.IGNORECASE)
_FILE_PREFIX = re.compile(r"file:(?://(?:localhost)?(?=/))?(?:/(?=[a-z]:))?", re.IGNORECASE)
# Anything else may be a connection string, with a password in it.
_PLAINLY_A_PATH = re.compile(
    r"([a-z]:|\.{0,2}|~\w*)[/\\][^:;=]*|[^:;=]*\.(db|sqlite)3?", re.IGNORECASE
)
_FLAGS = configparser.ConfigParser.BOOLEAN_STATES
# What SQLite itself reads from a URI, and the values that it understands.
_OF_SQLITE = {
    "mode": ("ro", "rw", "rwc", "memory"),
    "cache": ("shared", "private"),
    "immutable": _FLAGS,
    "nolock": _FLAGS,
    "psow": _FLAGS,
}
# The last two are SQLAlchemy's. Either value holds here: the name is always opened as a URI, and
# a connection stays in one thread.
_CHOICES = _OF_SQLITE | dict.fromkeys(
    ["foreign_keys", "_foreign_keys", "uri", "check_same_thread"], _FLAGS
)


class SqliteFile(NamedTuple):
    uri: str  # for `sqlite3.connect(uri, uri=True)`
    foreign_keys: bool
    timeout: float | None  # how long the URL says to wait for a lock, in seconds


def parse_file_url(text: str) -> Url:
    """A path, `sqlite:///path` or `file:path`, with any parameters."""
    prefix = _PREFIX.match(text)
    path, _, query = text[prefix.end() if prefix else 0 :].partition("?")
    try:
        parameters = parse_query(query)
    except ValueError as why:
        raise SetupError(f"cannot connect to {file_url(path)}: {why}") from None
    return file_url(unquote(path) if prefix and not _FILE_PREFIX.match(path) else path, parameters)


def file_url(path: str, query: Query = ()) -> Url:
    if prefix := _FILE_PREFIX.match(path):
        path = unquote(path[prefix.end() :])
    label = repr(path) if _PLAINLY_A_PATH.fullmatch(path) else "that url names"
    query = tuple((name.lower(), value) for name, value in query)
    return Url(scheme="sqlite", database=path, query=query, label=f"the SQLite file {label}")


def locate(url: Url) -> SqliteFile:
    """How to open the file, which must exist. Each parameter is obeyed or refused."""
    given = _parameters(url)
    native = {"mode": "rw"} | {name: given[name] for name in [*_OF_SQLITE, "vfs"] if name in given}
    if url.database in ("", ":memory:") or native["mode"] == "memory":
        # With a shared cache, every connection of this process reaches the same one.
        if not url.database or native.get("cache") != "shared":
            raise SetupError("an in-memory SQLite database cannot be migrated. Give a file's path.")
        name, native["mode"] = f"file:{quote(url.database)}", "memory"
    else:
        name = _existing(url, may_create=native["mode"] == "rwc").as_uri()
    foreign_keys = _FLAGS[given.get("foreign_keys", given.get("_foreign_keys", "on"))]
    timeout = float(given["timeout"]) if "timeout" in given else None
    return SqliteFile(f"{name}?{urlencode(native)}", foreign_keys, timeout)


def _parameters(url: Url) -> dict[str, str]:
    url.check_parameters([*_CHOICES, "vfs", "timeout"])
    for name, value in url.query:
        if name in _CHOICES and value.lower() not in _CHOICES[name]:
            raise url.bad_parameter(name, f"must be one of {', '.join(_CHOICES[name])}")
        if name == "timeout" and not re.fullmatch(r"\d{0,9}\.?\d{1,20}", value):
            raise url.bad_parameter(name, "must be a number of seconds")
    return {name: value.lower() if name in _CHOICES else value for name, value in url.query}


def _existing(url: Url, *, may_create: bool) -> Path:
    if "\0" in url.database:
        raise SetupError("url has a control character")
    path = Path(os.path.expanduser(url.database)).absolute()
    if os.path.isdir(path):
        raise SetupError(f"{url} is a folder")
    if not (may_create or os.path.isfile(path)):
        raise MissingFileError(
            f"{url} does not exist. "
            "A relative path is sqlite:///name.db, and an absolute one sqlite:////dir/name.db."
        )
    return path
