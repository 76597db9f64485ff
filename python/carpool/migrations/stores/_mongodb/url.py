"""From a MongoDB URL to what the driver takes."""

from urllib.parse import quote

from pymongo.errors import ConfigurationError
from pymongo.uri_parser import parse_uri

from carpool.migrations._model.errors import SetupError
from carpool.migrations.stores._urls import Url, host_and_port

_DEFAULTS = {
    "serverselectiontimeoutms": "5000",
    "connecttimeoutms": "10000",
    "servermonitoringmode": "poll",
    "uuidrepresentation": "standard",
}
# How long past a statement's time limit an answer may take. It covers the wait for a majority.
_SILENCE_SECONDS = 20
_LONGEST_SILENCE_SECONDS = 86_400
# An application's URL has these for its own sake. A migration always reads from the primary,
# commits to a majority, and does its own timing and retrying.
_REPLACED = frozenset(
    {"w", "wtimeoutms", "journal", "fsync", "readconcernlevel", "retryreads", "retrywrites"}
    | {"readpreference", "readpreferencetags", "maxstalenessseconds", "timeoutms", "appname"}
)
# The driver checks these only along with a DNS lookup.
_OF_SRV = "srvservicename", "srvmaxhosts"


def connection_string(url: Url, time_limit: float | None) -> str:
    """For a client whose statements take at most `time_limit`. Refuses what would be ignored."""
    if not url.database:
        raise SetupError(
            f"{url} names no database. Put its name after the hosts, "
            "as in mongodb://host:27017/shop."
        )
    options = dict(_DEFAULTS)
    if time_limit is not None:
        silence = min(time_limit + _SILENCE_SECONDS, _LONGEST_SILENCE_SECONDS)
        options["sockettimeoutms"] = str(int(1000 * silence))
    for name, value in url.query:
        if name.lower() not in _REPLACED:
            options |= _checked(url, name, value)
    user = quote(url.user, safe="") + (f":{quote(url.password, safe='')}" if url.password else "")
    hosts = ",".join(host_and_port(quote(name, safe=":"), port) for name, port in url.hosts)
    scheme = "mongodb+srv" if url.driver == "srv" else "mongodb"
    database = quote(url.database, safe="")
    return f"{scheme}://{user}{'@' if user else ''}{hosts}/{database}?{_query(options)}"


def _checked(url: Url, name: str, value: str) -> dict[str, str]:
    """The driver itself only warns of a wrong parameter, and quotes it as it does."""
    option = {name.lower(): value}
    try:
        if name.lower() not in _OF_SRV:
            parse_uri(f"mongodb://localhost/?{_query(option)}")
    except OSError:
        raise url.bad_parameter(name, "names a file that cannot be read") from None
    except (ConfigurationError, ValueError, TypeError):
        raise url.bad_parameter(name, "is unknown, or cannot have that value") from None
    return option


def _query(options: dict[str, str]) -> str:
    return "&".join(f"{quote(k, safe='')}={quote(v, safe=':,')}" for k, v in options.items())
