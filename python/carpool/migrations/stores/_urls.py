"""Database URLs, taken apart. A message may show only parts that are known not to be secret."""

import difflib
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import Any, TypeAlias
from urllib.parse import unquote

from carpool.migrations._model.errors import SetupError, UnreachableError
from carpool.migrations.stores._secrets import MASK, mask, names_a_secret, words_of

Query: TypeAlias = tuple[tuple[str, str], ...]

FORM = "scheme://user:password@host:port/database"

# As in libpq, these end at the first "@", if that comes before any "/". `urlsplit` would end them
# at a "?" or "#" in the password, and takes no list of hosts.
_CREDENTIALS = re.compile(r"(?:([^@/?:]*)(?::([^@/]*))?@)?(.*)")
_HOST = re.compile(r"(\[[\w:.%-]+\]|[\w.%-]*)(?::([0-9]{0,5}))?")
_PLAIN = re.compile(r"[\w.$+-]*")
_PLAIN_HOST = re.compile(r"[\w./-]*|[0-9a-fA-F:.]*")
_BAD_ESCAPE = re.compile(r"%(?![0-9a-f]{2})|%00", re.IGNORECASE)
_STRAY_PASSWORD = re.compile(r"[\s;,?/#](password|passwd|pwd|pass)\s*[=:]", re.IGNORECASE)
_ESCAPES = "write @ as %40, / as %2F, : as %3A, & as %26 and % as %25"


@dataclass(frozen=True, repr=False, kw_only=True)
class Url:
    """Every part is decoded, and is empty if it was left out. `str` gives a form safe to show."""

    scheme: str  # in lower case, without the driver
    driver: str = ""  # what follows "+" in the scheme
    user: str = ""
    password: str = ""
    hosts: tuple[tuple[str, int | None], ...] = ()
    database: str = ""  # or a file's path
    query: Query = ()
    label: str = ""  # what `str` gives, if not the parts
    suspect: str = ""  # what may be secret although it was not read as the password

    def __str__(self) -> str:
        user = _if_plain(self.user) + (f":{MASK}" if self.password else "")
        hosts = ",".join(
            host_and_port(name, port) if _PLAIN_HOST.fullmatch(name) else MASK
            for name, port in self.hosts
        )
        scheme = self.scheme + (self.driver and f"+{self.driver}")
        return self.label or f"{scheme}://{user and f'{user}@'}{hosts}/{_if_plain(self.database)}"

    def __repr__(self) -> str:
        return f"<URL {self}>"

    def secrets(self) -> set[str]:
        return {self.password, *(value for name, value in self.query if names_a_secret(name))}

    def cannot_connect(self, reason: str, kind: type[SetupError] = UnreachableError) -> SetupError:
        """The error for a failed connection. `reason` may be a driver's, and quote any part."""
        odd = [part for part in (self.user, self.database) if not _PLAIN.fullmatch(part)]
        odd += [name for name, _ in self.hosts if not _PLAIN_HOST.fullmatch(name)]
        odd += [self.suspect, unquote(self.suspect), self.suspect.lower()]
        secrets = self.secrets().union(*map(words_of, odd))
        line = mask(reason, secrets).strip().partition("\n")[0]
        return kind(f"cannot connect to {self}: {' '.join(line.split())}")

    def bad_parameter(self, name: str, why: str) -> SetupError:
        """The error for a parameter, named only if it cannot be the tail of a password."""
        names = [each for each, _ in self.query]
        before = names[: names.index(name)]
        if self.suspect or any(map(names_a_secret, before)) or not _PLAIN.fullmatch(name):
            reason = f"parameter number {len(before) + 1} {why}. In a password, {_ESCAPES}."
        else:
            reason = f"the parameter {name!r} {why}"
        return SetupError(f"cannot connect to {self}: {reason}")

    def check_parameters(self, known: Collection[str]) -> None:
        """Refuse the first parameter that the store would not obey."""
        for name, _ in self.query:
            if name not in known:
                nearest = difflib.get_close_matches(name.lower(), known, n=1)
                hint = f" (did you mean {nearest[0]!r}?)" if nearest else ""
                raise self.bad_parameter(name, f"is unknown{hint}")


class UrlSource:
    """Where a store gets its URL: once for each connection, as a password may have expired."""

    def __init__(self, ask: Callable[[], Url]) -> None:
        self._ask = ask
        self.last = ask()
        self._secrets = self.last.secrets()

    def fresh(self) -> Url:
        """May block on the user's function, and raises `UnreachableError` if that fails."""
        url = self._ask()
        if url.scheme != self.last.scheme:
            raise SetupError(f"url changed from {self.last} to {url}, another kind of database")
        self.last, self._secrets = url, self._secrets | url.secrets()
        return url

    def mask(self, text: str) -> str:
        """`text` without any password that this has given out."""
        return mask(text, self._secrets)

    def __str__(self) -> str:
        return str(self.last)


def parse_server_url(scheme: str, driver: str, rest: str) -> Url:
    """Read `user:password@host:port,host:port/database?name=value`, which follows the `://`."""
    if scheme == "mongodb":
        # To its driver "+" is a space anywhere, and ";" may separate the parameters.
        place, mark, query = rest.replace("+", "%20").partition("?")
        rest = place + mark + (query if "&" in query or "@" in query else query.replace(";", "&"))
    user, password, place = _CREDENTIALS.findall(rest)[0]
    place, _, query = place.partition("?")
    authority, _, database = place.partition("/")
    # Either "@" might be the one that ends the password.
    is_ambiguous = ("@" in query and ":" in rest.rpartition("@")[0]) or (
        re.search(r"\?.*=", password) or _STRAY_PASSWORD.search(f"{user}:{password}")
    )
    url = Url(scheme=scheme, driver=driver, label=f"{scheme}://{MASK}", suspect=rest)
    try:
        if "@" in place:
            raise ValueError(f"the user name and the password must be escaped: {_ESCAPES}")
        if re.search(r"[=&;]", database):
            raise ValueError("parameters follow the database's name as ?name=value&name=value")
        url = replace(url, hosts=tuple(map(_host, authority.split(",") if authority else ())))
        url = url if is_ambiguous else replace(url, label="", suspect="")
        return replace(
            url,
            user=_decoded(user),
            password=_decoded(password),
            database=_decoded(database),
            # SQLAlchemy, whose URLs name a driver, writes a space as "+".
            query=parse_query(query.replace("+", " ") if driver else query),
        )
    except ValueError as why:
        raise SetupError(f"cannot connect to {url}: {why}") from None


def parse_query(text: str) -> Query:
    """Raises a `ValueError` that quotes nothing. `parse_qsl` would pass over a bad escape."""
    pairs = [pair.partition("=") for pair in text.split("&") if pair]
    if not all(name and equals for name, equals, _ in pairs):
        raise ValueError(f"a parameter is not of the form name=value. In a password, {_ESCAPES}.")
    if any(_STRAY_PASSWORD.search(value) for name, _, value in pairs if not names_a_secret(name)):
        raise ValueError("parameters must be separated by &")
    return tuple((_decoded(name), _decoded(value)) for name, _, value in pairs)


def from_sqlalchemy(url: Any) -> Url:
    """From its parts, since its text loses what SQLAlchemy does not escape."""
    scheme, _, driver = url.drivername.lower().partition("+")
    return Url(
        scheme=scheme,
        driver=driver,
        user=url.username or "",
        password="" if url.password is None else str(url.password),
        hosts=((url.host or "", url.port),) if url.host or url.port else (),
        database=url.database or "",
        query=tuple((name, each) for name, all_ in url.normalized_query.items() for each in all_),
    )


def host_and_port(name: str, port: int | None) -> str:
    return (f"[{name}]" if ":" in name else name) + ("" if port is None else f":{port}")


def _host(text: str) -> tuple[str, int | None]:
    if not (match := _HOST.fullmatch(text)) or int(match[2] or 0) > 65_535:
        raise ValueError(f"it is not of the form {FORM}. In a password, {_ESCAPES}.")
    return unquote(match[1].strip("[]")), int(match[2]) if match[2] else None


def _decoded(text: str) -> str:
    try:
        if not _BAD_ESCAPE.search(text):
            return unquote(text, errors="strict")
    except UnicodeError:
        pass
    raise ValueError("a % must be escaped as %25, unless it begins an escape of UTF-8 text")


def _if_plain(part: str) -> str:
    return part if _PLAIN.fullmatch(part) else MASK
