"""However a URL is mangled, no message holds its password."""

import importlib
import re
import socket
import traceback
import warnings
from urllib.parse import quote

import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from carpool.cli import execute
from carpool.migrations import Migrations, SetupError
from carpool.migrations.stores._registry import Address
from carpool.migrations.stores._secrets import mask
from carpool.migrations.stores._settings import StoreSettings

# A password is these pieces, with anything between them. One of them could pass for a port.
PIECES = "Zq7xK", "wvj_KW", "4821"
SEPARATORS = [*"@/:?&#=%;, '\"\\+[]{}$.\n\té", "", "%2", "%40", "://", "@@", "/?", "=&"]
SCHEMES = [
    *("postgresql://", "postgres+asyncpg://", "mysql://", "mariadb+pymysql://", "mongodb://"),
    *("sqlite:///", "file:", "oracle://", "jdbc:mysql://", "postgresql:/", "postgresql:", "://"),
    *("postgresql//", "postgre sql://", "DATABASE_URL=postgresql://", "//", ""),
]
FORMS = [
    *("{scheme}app:{secret}@{place}/shop", "{scheme}:{secret}@{place}"),
    *("{scheme}app@corp:{secret}@{place}/shop?connect_timeout=1", "{scheme}app:{secret}"),
    *("{scheme}{place}/shop?password={secret}", "{scheme}{place}/shop?PWD={secret}&user=app"),
    *("{scheme}{place}/shop&password={secret}", "{scheme}{place};Pwd={secret}"),
    *("{scheme}{place}/shop?user=app;password={secret}", "{scheme}{place}/shop password={secret}"),
    *("Server={place};Uid=app;Pwd={secret}", "sslmode=disable password={secret} user=app"),
]
WRAPPINGS = ["{}"] * 6 + ["'{}'", '"{}', " {}\r\n", "<{}>", "{}?"]
OPTIONS = {
    "postgres": lambda url: _url_module("_postgres").connection_options(url),
    "mysql": lambda url: _url_module("_mysql").connection_options(url, StoreSettings()),
    "mongodb": lambda url: _url_module("_mongodb").connection_string(url, None),
}
OPTIONS |= {"postgresql": OPTIONS["postgres"], "mariadb": OPTIONS["mysql"]}


def _url_module(folder):
    return importlib.import_module(f"carpool.migrations.stores.{folder}.url")


@st.composite
def mangled_urls(draw):
    pieces = draw(st.permutations(PIECES))[: draw(st.integers(1, 3))]
    secret = "".join(piece + draw(st.sampled_from(SEPARATORS)) for piece in pieces)
    secret = draw(st.sampled_from([secret, secret, quote(secret, safe="")]))
    form = draw(st.sampled_from(FORMS))
    if form.endswith("app:{secret}"):
        # With no host, a number would be a port, and what follows an "@" a host.
        secret = PIECES[0] + secret.replace("@", "")
    url = form.replace("{scheme}", draw(st.sampled_from(SCHEMES[:5] * 3 + SCHEMES)))
    return draw(st.sampled_from(WRAPPINGS)).format(url.replace("{secret}", secret))


@pytest.fixture(scope="module")
def closed_port():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield reserved.getsockname()[1]


def assert_no_secret(text, port):
    text = text.replace(str(port), "").lower()
    assert not [piece for piece in PIECES if piece.lower() in text], text


def parsed(text):
    """The URL or None, and every message that it can lead to short of connecting."""
    url, said = None, []
    try:
        address = Address.of(text)
        url = address.source.last
        # The worst that a driver could do is to quote every part that it was given.
        hosts = [str(part) for host in url.hosts for part in host]
        parts = [url.user, url.password, *hosts, url.database]
        said += [str(address), repr(address), repr(url)]
        if url.scheme in OPTIONS:
            said.append(str(url.cannot_connect(f"refused {parts!r}")))
            OPTIONS[url.scheme](url)
    except SetupError as error:
        said += traceback.format_exception(error, limit=0)
    return url, "\n".join(said)


@settings(max_examples=1500)
@given(mangled_urls())
@example("app:Zq7xK@{place}/shop")
@example("Server=h;Uid=app;Pwd=Zq7xK")
@example("postgresql://{place}/shop?password=Zq7xK&wvj_KW")
@example("postgresql://app:4821/Zq7xK?wvj_KW=@{place}/shop")
def test_no_message_about_a_url_holds_its_password(text):
    with warnings.catch_warnings(action="error"):
        _, said = parsed(text.replace("{place}", "127.0.0.1:1"))
    assert said
    assert_no_secret(said, 1)


@settings(max_examples=80, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(text=mangled_urls(), split=st.booleans())
def test_neither_the_command_nor_the_api_prints_a_password(closed_port, capfd, text, split):
    text = text.replace("{place}", f"127.0.0.1:{closed_port}")
    for words in [text], text.split() if split else [text]:
        url, _ = parsed(words[0])
        # What has been misread as another server is not dialled.
        if url is None or url.scheme == "sqlite" or url.hosts == (("127.0.0.1", closed_port),):
            assert execute(["cancel", "m", "--db", *words]) in (1, 2)
            with pytest.raises(SetupError) as caught:
                Migrations(words[0]).status_sync()
            said = [*traceback.format_exception(caught.value, limit=0), *capfd.readouterr()]
            assert_no_secret("".join(said), closed_port)


def test_a_refused_login_is_one_line_and_exit_status_1(server_db, capsys):
    url = re.sub(r"//([^@]*@)?", f"//stranger:{PIECES[0]}@", server_db.url)
    assert execute(["status", "--db", url]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert ("stranger:***@" in line, PIECES[0] in line, len(line) < 250) == (True, False, True)


@pytest.mark.parametrize(
    ("text", "secrets", "masked"),
    [
        ("postgresql://me:p@ss/w:rd@db:1/x", [], "postgresql://me:***@db:1/x"),
        ("postgresql://me@db:1/x", [], "postgresql://me@db:1/x"),
        ("host=db password='a b' user=me", ["a b"], "host=db password='***' user=me"),
        ("reset_password=null happened to app", ["app"], "reset_password=null happened to ***"),
    ],
)
def test_masking(text, secrets, masked):
    assert mask(text, secrets) == masked


def test_a_function_that_fails_to_give_a_url_is_reported_without_one():
    def url():
        raise KeyError("postgresql://me:Zq7xK@127.0.0.1/shop")

    with pytest.raises(ConnectionError, match=r"given as url raised KeyError.*me:\*\*\*@"):
        Migrations(url).status_sync()
