"""From a database URL to its store."""

import os
import re
from dataclasses import dataclass, field
from urllib.parse import unquote

from carpool._core.options import wrong_type
from carpool.migrations._model.errors import SetupError, missing_extra
from carpool.migrations.stores._protocol import Store

ENVIRONMENT_VARIABLE = "CARPOOL_DATABASE_URL"

_SCHEME = re.compile(r"(([a-z][a-z0-9]+)(?:\+\w+)?)://(.*)", re.IGNORECASE | re.DOTALL)
_SCHEMES = "sqlite", "postgresql", "postgres", "mongodb"
_FOREIGN_KEYS = re.compile(r"\b_?foreign_keys=(1|on|true|yes)\b", re.IGNORECASE)
# What would otherwise pass for the path of a SQLite file.
_MISTAKES = {
    "is in quotes. Leave them out": re.compile(r"""['"].*://.*['"]$"""),
    "is a JDBC URL. Leave out 'jdbc:'": re.compile(r"jdbc:", re.IGNORECASE),
    "is a list of keywords. Write it as postgresql://user:password@host:port/database": re.compile(
        r"(host|hostaddr|port|dbname|user|password|service)\s*="
    ),
}
# The first runs to the last "@", because people leave "@" and "/" in passwords unescaped.
_PASSWORDS = (
    re.compile(r"(:/+[^:/]*:)(.*)(?=@)", re.DOTALL),
    re.compile(r"(password\s*=\s*)('[^']*'|[^&\s]*)", re.IGNORECASE),
)


def hide_password(url: str) -> str:
    for pattern in _PASSWORDS:
        url = pattern.sub(r"\1***", url)
    return url


def scrub(message: str, url: str) -> str:
    """A driver's message without the URL's password, or the pieces that it was misread as."""
    secrets = {match[2] for pattern in _PASSWORDS for match in pattern.finditer(url)}
    secrets |= {unquote(secret) for secret in secrets}
    secrets |= {piece for secret in secrets for piece in re.split(r"[@/:?#,&=]", secret)}
    for secret in sorted(filter(None, secrets), key=len, reverse=True):
        message = re.sub(rf"(?<!\w){re.escape(secret)}(?!\w)", "***", message)
    return message


def checked_url(url: object) -> str:
    text = os.fspath(url) if isinstance(url, os.PathLike) else url
    if not isinstance(text, str):
        raise wrong_type("url", "a database URL or a path", type(url))
    text = text.strip()
    if not text:
        raise SetupError("url is empty. Give a database URL, or the path of a SQLite file.")
    for mistake, pattern in _MISTAKES.items():
        if pattern.match(text) and not os.path.exists(text):
            raise SetupError(f"url {mistake}.")
    if (match := _SCHEME.match(text)) and match[2].lower() not in _SCHEMES:
        raise SetupError(
            f"url has the scheme {match[1]!r}, which carpool does not know. "
            "Use sqlite:///path, postgresql://, mongodb:// or mongodb+srv://."
        )
    return text


@dataclass(frozen=True)
class Address:
    """Everything needed to open a store, in this process or another."""

    url: str = field(repr=False)
    state_schema: str | None = None

    @classmethod
    def of(cls, url: object, state_schema: str | None) -> "Address":
        if url is None and not (url := os.environ.get(ENVIRONMENT_VARIABLE)):
            raise SetupError(f"no database is given. Pass a url, or set {ENVIRONMENT_VARIABLE}.")
        return cls(checked_url(url), state_schema)

    def store(self) -> Store:
        """A new store, not yet connected."""
        from carpool.migrations.stores._sqlite.store import SqliteStore

        match = _SCHEME.match(self.url)
        if match is None:
            return SqliteStore(self.url)
        scheme, rest = match[2].lower(), match[3]
        if scheme == "sqlite":
            path = rest.removeprefix("/")
            if os.path.exists(path):
                return SqliteStore(path)
            path, _, query = path.partition("?")
            return SqliteStore(unquote(path), foreign_keys=bool(_FOREIGN_KEYS.search(query)))
        if scheme == "mongodb":
            try:
                from carpool.migrations.stores._mongodb.store import MongoStore
            except ImportError as error:
                raise missing_extra("mongodb", "MongoDB") from error
            srv = "+srv" if match[1].lower() == "mongodb+srv" else ""
            return MongoStore(f"mongodb{srv}://{rest}")
        try:
            from carpool.migrations.stores._postgres.store import PostgresStore
        except ImportError as error:
            raise missing_extra("postgres", "PostgreSQL") from error
        return PostgresStore(f"postgresql://{rest}", self.state_schema or "public")
