"""Which store serves which URL. A store is a folder here, and a line in `_STORES`."""

import contextlib
import fnmatch
import functools
import importlib
import inspect
import os
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol, TypeAlias

from carpool._core.options import wrong_type
from carpool.migrations._model.errors import SetupError, UnreachableError, missing_extra
from carpool.migrations.stores._lag import Replicated
from carpool.migrations.stores._protocol import Store
from carpool.migrations.stores._secrets import mask
from carpool.migrations.stores._settings import StoreSettings
from carpool.migrations.stores._sqlite.url import file_url, parse_file_url
from carpool.migrations.stores._urls import Url, UrlSource, from_sqlalchemy, parse_server_url


class _Entry(NamedTuple):
    title: str
    schemes: tuple[str, ...]
    folder: str
    class_name: str  # in the folder's store.py, made from a `UrlSource` and `StoreSettings`
    driver: str
    # The extra that installs the driver, and then any that adds the native library which it loads.
    extras: tuple[str, ...] = ()
    # The URL as the driver's users write it, in the form that `parse_server_url` reads.
    respell: Callable[[str], str] = str


def _as_pymongo_reads(rest: str) -> str:
    """There "+" is a space, and ";" may separate the parameters."""
    place, mark, query = rest.replace("+", "%20").partition("?")
    return place + mark + (query if "&" in query or "@" in query else query.replace(";", "&"))


_STORES = (
    _Entry("SQLite", ("sqlite", "sqlite3", "file"), "_sqlite", "SqliteStore", "sqlite3"),
    _Entry(
        "PostgreSQL",
        ("postgresql", "postgres"),
        "_postgres",
        "PostgresStore",
        "psycopg",
        ("postgres", "postgres-binary"),
    ),
    _Entry("MySQL", ("mysql", "mariadb"), "_mysql", "MysqlStore", "pymysql", ("mysql",)),
    _Entry(
        "MongoDB",
        ("mongodb",),
        "_mongodb",
        "MongoStore",
        "pymongo",
        ("mongodb",),
        _as_pymongo_reads,
    ),
)
_BY_SCHEME = {scheme: entry for entry in _STORES for scheme in entry.schemes}
_FILES = _STORES[0]

ENVIRONMENT_VARIABLE = "CARPOOL_DATABASE_URL"

_LONGEST_URL = 32_768
_SCHEME = re.compile(r"([a-z][a-z0-9]{1,20})(?:\+(\w{1,30}))?://(.*)", re.IGNORECASE | re.DOTALL)
_FORM = "scheme://user:password@host:port/database"
# What would otherwise pass for the path of a SQLite file.
_MISTAKES = {
    r"""['"`“‘<]""": "is in quotes. Leave them out",  # noqa: RUF001
    r"jdbc:": "is a JDBC URL. Leave out 'jdbc:'",
    r"\$[{(]?\w+[})]?$|%\w+%$": "is the name of a variable, which the shell did not expand",
    r"(sqlite3?(\+\w+)?|file):": None,
    r"[^?]*://": "has something in front of its scheme, or a character in it that does not belong",
    r"[a-z][\w ]*=": f"is a list of keywords. Write it as {_FORM}",
    rf"({'|'.join(_BY_SCHEME)})(\+\w+)?(:|//)": "needs :// after its scheme",
    r"[^/\\]*@|[\w.-]{2,}:": f"has no scheme. Write it as {_FORM}",
}


class AdministeredStore(Store, Replicated, Protocol):
    """What an operator may ask of a store, and a run does not."""

    async def schemas(self) -> list[str]:
        """All but the system's own, or a `SetupError` if the database has no such thing."""

    async def set_up(self, roles: Sequence[str]) -> None:
        """Create the missing tables of the state, wherever that is, and let these roles use all."""

    def setup_script(self, roles: Sequence[str]) -> str:
        """SQL that does the same, whichever tables exist. It needs no connection."""


class _SqlAlchemyUrl(Protocol):
    def render_as_string(self, hide_password: bool = ...) -> str: ...


class _SqlAlchemyEngine(Protocol):
    @property
    def url(self) -> _SqlAlchemyUrl: ...


_Fixed: TypeAlias = str | os.PathLike[str] | _SqlAlchemyUrl | _SqlAlchemyEngine
# What users may give as `url`.
DatabaseUrl: TypeAlias = _Fixed | Callable[[], _Fixed]
CheckedUrl: TypeAlias = Url | Callable[[], object]


def checked_url(url: object) -> CheckedUrl:
    """Refuse at once what cannot work. A function is not called, and nothing is imported."""
    if inspect.iscoroutinefunction(url):
        raise TypeError("url must be a plain function, not an async one")
    return url if callable(url) else _parse(url)


def mask_url(url: CheckedUrl | None, text: str) -> str:
    """`text` without the secrets of `url`, or of the environment's. A function is not called."""
    with contextlib.suppress(SetupError):
        url = url or _parse(os.environ.get(ENVIRONMENT_VARIABLE, ""))
    return mask(text, url.secrets() if isinstance(url, Url) else ())


@dataclass(frozen=True)
class Address:
    """Everything needed to open a store, in this process or another. It prints no secret."""

    source: UrlSource
    settings: StoreSettings = field(default_factory=StoreSettings)

    @classmethod
    def of(cls, url: object, state_schema: str | None = None, **settings: Any) -> "Address":
        """`url` is what the user gave, checked or not, or None for the environment's."""
        if url is None and not (url := os.environ.get(ENVIRONMENT_VARIABLE)):
            raise SetupError(
                f"no database is given. Pass --db URL, or set {ENVIRONMENT_VARIABLE}. "
                "In Python, give Migrations a url."
            )
        source = UrlSource(functools.partial(_resolve, checked_url(url)))
        return cls(source, StoreSettings(state_schema=state_schema, **settings))

    def using(self, **settings: Any) -> "Address":
        """A copy with those of these `StoreSettings` that are not None."""
        given = {name: value for name, value in settings.items() if value is not None}
        return replace(self, settings=replace(self.settings, **given))

    async def schemas(self, patterns: Iterable[str]) -> list[str]:
        """The schemas that have these names, or match these shell patterns. Each must match."""
        store = replace(self, settings=replace(self.settings, schema=None)).store()
        try:
            await store.connect()
            known = dict.fromkeys(sorted(await store.schemas()))
        finally:
            await store.close()
        found: list[str] = []
        for pattern in patterns:
            matches = (each for each in known if fnmatch.fnmatchcase(each, pattern))
            if not (names := [pattern] if pattern in known else list(matches)):
                raise SetupError(f"no schema of {self} matches {pattern!r}")
            found += names
        return list(dict.fromkeys(found))

    def store(self) -> AdministeredStore:
        """A new store, not yet connected."""
        entry = _BY_SCHEME[self.source.last.scheme]
        try:
            importlib.import_module(entry.driver)
        except ImportError as error:
            if not entry.extras:
                raise
            extra = entry.extras[0 if isinstance(error, ModuleNotFoundError) else -1]
            raise missing_extra(extra, entry.title) from error
        module = importlib.import_module(f"{__package__}.{entry.folder}.store")
        kind: Callable[[UrlSource, StoreSettings], AdministeredStore] = getattr(
            module, entry.class_name
        )
        return kind(self.source, self.settings)

    def mask(self, text: str) -> str:
        """`text` without the URL's secrets. For errors: names and values are not masked."""
        return self.source.mask(text)

    def __str__(self) -> str:
        return str(self.source)


def _resolve(url: CheckedUrl) -> Url:
    if isinstance(url, Url):
        return url
    try:
        given = url()
    except SetupError:
        raise
    except Exception as error:
        reason = mask(f"{type(error).__name__}: {error}", ())
        raise UnreachableError(f"the function given as url raised {reason}") from None
    return _parse(given)


def _parse(url: object) -> Url:
    if isinstance(url, Url):
        return url
    if hasattr(parts := getattr(url, "url", url), "render_as_string"):
        parsed = from_sqlalchemy(parts)
        is_file = _entry(parsed.scheme) is _FILES
        return file_url(parsed.database, parsed.query) if is_file else parsed
    text = os.fspath(url) if isinstance(url, os.PathLike) else url
    if not isinstance(text, str):
        raise wrong_type("url", "a database URL, a path, or a function that gives one", type(url))
    return _parse_text(text.strip().removeprefix("\N{BYTE ORDER MARK}"))


def _parse_text(text: str) -> Url:
    if not text:
        raise SetupError("url is empty. Give a database URL, or the path of a SQLite file.")
    if len(text) > _LONGEST_URL:
        raise SetupError(f"url is longer than {_LONGEST_URL:,} characters")
    match = _SCHEME.match(text)
    if match is None and (os.path.exists(text) or os.path.isfile(text.partition("?")[0])):
        return parse_file_url(text)
    if re.search(r"[\0-\x1f\ud800-\udfff]", text):
        raise SetupError("url has a line break, a control character or bytes that are not UTF-8")
    if match is not None:
        scheme, driver, rest = match[1].lower(), (match[2] or "").lower(), match[3]
        if (entry := _entry(scheme)) is not _FILES:
            return parse_server_url(scheme, driver, entry.respell(rest))
    elif mistake := next((v for k, v in _MISTAKES.items() if re.match(k, text, re.I)), None):
        raise SetupError(f"url {mistake}.")
    return parse_file_url(text)


def _entry(scheme: str) -> _Entry:
    if scheme not in _BY_SCHEME:
        known = ", ".join(f"{entry.schemes[0]}://" for entry in _STORES)
        raise SetupError(
            f"url has the scheme {scheme!r}, which carpool does not know. Use one of {known}"
        )
    return _BY_SCHEME[scheme]
