"""Which store serves which URL. A store is a folder here, and a line in `_BY_SCHEME`."""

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
from carpool.migrations.stores._urls import FORM, Url, UrlSource, from_sqlalchemy, parse_server_url


class _Entry(NamedTuple):
    title: str
    folder: str
    class_name: str  # in the folder's store.py, made from a `UrlSource` and `StoreSettings`
    driver: str
    # The extra that installs the driver, and then any that adds the native library which it loads.
    extras: tuple[str, ...] = ()


_FILES = _Entry("SQLite", "_sqlite", "SqliteStore", "sqlite3")
_POSTGRES = _Entry(
    "PostgreSQL", "_postgres", "PostgresStore", "psycopg", ("postgres", "postgres-binary")
)
_MYSQL = _Entry("MySQL", "_mysql", "MysqlStore", "pymysql", ("mysql",))
_BY_SCHEME = {
    **dict.fromkeys(["sqlite", "sqlite3", "file"], _FILES),
    **dict.fromkeys(["postgresql", "postgres"], _POSTGRES),
    **dict.fromkeys(["mysql", "mariadb"], _MYSQL),
    "mongodb": _Entry("MongoDB", "_mongodb", "MongoStore", "pymongo", ("mongodb",)),
}

ENVIRONMENT_VARIABLE = "CARPOOL_DATABASE_URL"

_LONGEST_URL = 32_768
_SCHEME = re.compile(r"([a-z][a-z0-9]{1,20})(?:\+(\w{1,30}))?://(.*)", re.IGNORECASE)
_OR_A_FILE = f"Write it as {FORM}, or a file's name as ./name"
# The first that matches says what is wrong, or with None that nothing is. The rest are paths.
_MISTAKES = {
    r"$": "is empty. Give a database URL, or the path of a SQLite file",
    r".*[\0-\x1f]": "has a line break or a control character",
    r"(sqlite3?(\+\w+)?|file):|[\w@=~-](?!.* \w+=)[^:;?]*\.(db|sqlite)3?(\?|$)": None,
    r"[^/]*://.*[\ud800-\udfff]": "has bytes that are not UTF-8",
    _SCHEME.pattern: None,
    r"""['"`“‘<]""": "is in quotes. Leave them out",  # noqa: RUF001
    r"jdbc:": "is a JDBC URL. Leave out 'jdbc:'",
    r"\$[{(]?\w+[})]?$|%\w+%$": "is the name of a variable, which the shell did not expand",
    r"[^?]*://": "has something in front of its scheme, or a character in it that does not belong",
    r"[a-z][\w ]*=": f"is a list of keywords. {_OR_A_FILE}",
    rf"({'|'.join(_BY_SCHEME)})(\+\w+)?(:|//)": "needs :// after its scheme",
    r"[^/\\]*@|[\w.-]{2,}:": f"has no scheme. {_OR_A_FILE}",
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
    if isinstance(url, os.PathLike):
        return file_url(os.fsdecode(url))
    if not isinstance(url, str):
        raise wrong_type("url", "a database URL, a path, or a function that gives one", type(url))
    if len(url) > _LONGEST_URL:
        raise SetupError(f"url is longer than {_LONGEST_URL:,} characters")
    text = url.strip().removeprefix("\N{BYTE ORDER MARK}")
    if mistake := next((v for k, v in _MISTAKES.items() if re.match(k, text, re.I)), None):
        raise SetupError(f"url {mistake}.")
    if (match := _SCHEME.match(text)) and _entry(match[1].lower()) is not _FILES:
        return parse_server_url(match[1].lower(), (match[2] or "").lower(), match[3])
    return parse_file_url(text)


def _entry(scheme: str) -> _Entry:
    if scheme not in _BY_SCHEME:
        known = "sqlite://, postgresql://, mysql://, mariadb:// and mongodb://"
        raise SetupError(
            f"url has the scheme {scheme!r}, which carpool does not know. Use one of {known}"
        )
    return _BY_SCHEME[scheme]
