"""From a MySQL URL to what a connection is opened with."""

import configparser
import math
import os
import re
import ssl
from dataclasses import dataclass, field
from typing import Any

from pymysql.optionfile import Parser

from carpool.migrations._model.errors import SetupError
from carpool.migrations.stores._settings import StoreSettings
from carpool.migrations.stores._urls import Url

_TLS_MODES = "DISABLED", "PREFERRED", "REQUIRED", "VERIFY_CA", "VERIFY_IDENTITY"
_TLS_FILES = "ssl_ca", "ssl_capath", "ssl_cert", "ssl_key"
# Drivers' switches, and the weakest mode that each asks for when it is on.
_TLS_SWITCHES = {
    "ssl": "REQUIRED",
    "ssl_verify_cert": "VERIFY_CA",
    "ssl_verify_identity": "VERIFY_IDENTITY",
    "ssl_check_hostname": "VERIFY_IDENTITY",
}
_PLACE = "host", "port", "unix_socket", "user", "password", "database"
_TLS = "ssl_mode", *_TLS_FILES, "ssl_key_password", "ssl_cipher", "ssl_disabled", *_TLS_SWITCHES
_PARAMETERS = (
    *_PLACE,
    *_TLS,
    *("connect_timeout", "read_timeout", "write_timeout"),
    *("charset", "collation", "sql_mode", "time_zone", "init_command"),
    *("read_default_file", "read_default_group"),
)
_ALIASES = {"socket": "unix_socket", "sslmode": "ssl_mode", "passwd": "password", "db": "database"}
_BOOLEANS = configparser.ConfigParser.BOOLEAN_STATES
_LONGEST_TIMEOUT = 365 * 24 * 3600


class TlsContext(ssl.SSLContext):
    """For one connection. It remembers the socket that the driver has it make."""

    wrapped: ssl.SSLSocket | None = None

    def wrap_socket(self, *args: Any, **options: Any) -> ssl.SSLSocket:
        self.wrapped = super().wrap_socket(*args, **options)
        return self.wrapped


@dataclass(frozen=True, kw_only=True)
class Options:
    host: str
    port: int
    unix_socket: str | None
    user: str | None
    password: str = field(repr=False)
    database: str
    tls: TlsContext | None
    tls_required: bool
    connect_timeout: float
    read_timeout: float | None
    write_timeout: float | None
    collation: str | None
    sql_mode: str | None
    time_zone: str | None
    init_command: str | None


def connection_options(url: Url, settings: StoreSettings) -> Options:
    """Each of the URL's parameters is obeyed or refused."""
    given = _Parameters(url)
    host, unix_socket = given.get("host") or "localhost", given.get("unix_socket")
    if host.startswith("/"):
        host, unix_socket = "localhost", host
    if not (database := settings.schema or given.get("database")):
        raise url.cannot_connect("it names no database. End it with /name", SetupError)
    if not re.fullmatch(r"utf-?8(mb[34])?", given.get("charset") or "utf8", re.IGNORECASE):
        raise given.bad("charset", "must be utf8mb4, which holds any value")
    if not re.fullmatch(r"utf8mb4_\w+", given.get("collation") or "utf8mb4_bin", re.IGNORECASE):
        raise given.bad("collation", "must be a collation of utf8mb4")
    mode = _tls_mode(given, url.driver)
    required = mode not in ("DISABLED", "PREFERRED")
    return Options(
        host=host,
        port=given.port(),
        unix_socket=unix_socket,
        user=given.get("user"),
        password=given.get("password") or "",
        database=database,
        tls=_tls(given, mode) if required or (mode == "PREFERRED" and not unix_socket) else None,
        tls_required=required,
        connect_timeout=given.seconds("connect_timeout") or 10,
        read_timeout=given.seconds("read_timeout"),
        write_timeout=given.seconds("write_timeout"),
        collation=given.get("collation"),
        sql_mode=given.get("sql_mode"),
        time_zone=settings.time_zone or given.get("time_zone"),
        init_command=given.get("init_command"),
    )


def _canonical(name: str) -> str:
    name = name.lower().replace("-", "_")
    return _ALIASES.get(name, name)


class _Parameters:
    """The URL's parameters, over its other parts, over those of an option file that it names."""

    def __init__(self, url: Url) -> None:
        self._url = url
        self._spelled = {_canonical(name): name for name, _ in url.query}
        known = [name for name, _ in url.query if _canonical(name) in _PARAMETERS]
        url.check_parameters([*known, *_PARAMETERS])
        if len(url.hosts) > 1:
            raise url.cannot_connect("it names several hosts. Name only the primary", SetupError)
        self._values: dict[str, str] = {}
        for name, value in url.query:
            if self._values.setdefault(_canonical(name), value) != value:
                raise url.bad_parameter(name, "is given twice")
        host, port = url.hosts[0] if url.hosts else ("", None)
        parts = {"host": host, "port": str(port or ""), "user": url.user}
        parts |= {"password": url.password, "database": url.database}
        own = {name: value for name, value in parts.items() if value} | self._values
        self._values = self._option_file() | own

    def _option_file(self) -> dict[str, str]:
        path, group = self.get("read_default_file"), self.get("read_default_group")
        if path is None:
            if group is not None:
                raise self.bad("read_default_group", "needs read_default_file")
            return {}
        parser = Parser(strict=False)
        try:
            with open(os.path.expanduser(path), encoding="utf-8") as file:
                parser.read_file(file)
            group = group or "client"
            values = {
                _canonical(name): "on" if value is None else parser.get(group, name)
                for name, value in parser.items(group)
            }
        except (OSError, ValueError, configparser.Error) as error:
            # The parser's own message quotes a line, which may hold the password.
            why = error.strerror if isinstance(error, OSError) else "not an option file"
            why = "no such group" if isinstance(error, configparser.NoSectionError) else why
            raise self.bad("read_default_file", f"cannot be read: {why}") from None
        return {name: values[name] for name in (*_PLACE, *_TLS) if name in values}

    def get(self, name: str) -> str | None:
        return self._values.get(name)

    def bad(self, name: str, why: str) -> SetupError:
        if name in self._spelled:
            return self._url.bad_parameter(self._spelled[name], why)
        return self._url.cannot_connect(f"the option file's {name} {why}", SetupError)

    def switch(self, name: str) -> bool | None:
        if (text := self.get(name)) is not None and text.lower() not in _BOOLEANS:
            raise self.bad(name, "must be true or false")
        return None if text is None else _BOOLEANS[text.lower()]

    def port(self) -> int:
        text = self.get("port") or "3306"
        if not re.fullmatch(r"[0-9]{1,5}", text) or not 0 < int(text) < 65_536:
            raise self.bad("port", "must be a number from 1 to 65535")
        return int(text)

    def seconds(self, name: str) -> float | None:
        if (text := self.get(name)) is None:
            return None
        seconds = float(text) if re.fullmatch(r"[0-9]*\.?[0-9]+", text) else math.nan
        if not 0 < seconds <= _LONGEST_TIMEOUT:
            raise self.bad(name, "must be a number of seconds, above zero and under a year")
        return seconds


def _tls_mode(given: _Parameters, driver: str) -> str:
    """`ssl_mode`, or else the weakest mode that does all that the other parameters ask."""
    asked = {name: mode for name, mode in _TLS_SWITCHES.items() if given.switch(name)}
    asked |= {name: "REQUIRED" for name in (*_TLS_FILES, "ssl_cipher") if given.get(name)}
    mode = given.get("ssl_mode")
    if given.switch("ssl_disabled") or given.switch("ssl") is False:
        if mode is not None:
            raise given.bad("ssl_mode", "contradicts another parameter, which turns TLS off")
        mode = "DISABLED"
    if mode is None:
        modes = ["PREFERRED", *asked.values()]
        if asked.keys() & {"ssl_ca", "ssl_capath"} and given.switch("ssl_verify_cert") is not False:
            # To SQLAlchemy's pymysql URLs an authority means that the name is checked as well.
            unchecked = False in map(given.switch, ("ssl_check_hostname", "ssl_verify_identity"))
            modes.append("VERIFY_CA" if unchecked or driver != "pymysql" else "VERIFY_IDENTITY")
        return max(modes, key=_TLS_MODES.index)
    mode = mode.upper().replace("-", "_")
    if mode not in _TLS_MODES:
        raise given.bad("ssl_mode", f"must be one of {', '.join(_TLS_MODES)}")
    for name, needed in asked.items():
        if _TLS_MODES.index(needed) > _TLS_MODES.index(mode):
            raise given.bad(name, f"needs ssl_mode={needed}, but the mode is {mode}")
    return mode


def _tls(given: _Parameters, mode: str) -> TlsContext:
    context = TlsContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = mode == "VERIFY_IDENTITY"
    context.verify_mode = ssl.CERT_REQUIRED if mode.startswith("VERIFY") else ssl.CERT_NONE
    ca, capath, cert, key = (
        os.path.expanduser(path) if (path := given.get(name)) else None for name in _TLS_FILES
    )
    password, cipher = given.get("ssl_key_password"), given.get("ssl_cipher")
    if not cert and (key or password):
        raise given.bad("ssl_key" if key else "ssl_key_password", "needs ssl_cert")
    name = "ssl_ca" if ca else "ssl_capath"
    try:
        if ca or capath:
            context.load_verify_locations(ca, capath)
        elif mode.startswith("VERIFY"):
            context.load_default_certs()
        if cert:
            name = "ssl_cert"
            # With no password at all, OpenSSL would ask for one on the terminal.
            context.load_cert_chain(cert, key, password or "")
        if cipher:
            name = "ssl_cipher"
            context.set_ciphers(cipher)
    except OSError as error:
        with_key = " with its key and ssl_key_password" * (name == "ssl_cert")
        raise given.bad(name, f"cannot be used{with_key}: {error.strerror or error}") from None
    return context
