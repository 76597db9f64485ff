"""Which deployment, with which key, and which of its functions.

No message here quotes text that did not parse, since that may be a key in the wrong place.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NoReturn
from urllib.parse import urlsplit

from carpool.migrations._kinds.convex.variables import Variables
from carpool.migrations._model.errors import SetupError
from carpool.migrations.stores._secrets import MASK

_CLOUD_URL, _SELF_HOSTED_URL = "CONVEX_URL", "CONVEX_SELF_HOSTED_URL"
_CLOUD_KEYS = "CONVEX_DEPLOY_KEY", "CONVEX_DEPLOYMENT_TOKEN"
_SELF_HOSTED_KEY = "CONVEX_SELF_HOSTED_ADMIN_KEY"
# `npx convex dev` writes the one that suits the project's framework.
_CLIENT_URLS = tuple(
    prefix + _CLOUD_URL
    for prefix in ("", "VITE_", "NEXT_PUBLIC_", "EXPO_PUBLIC_", "PUBLIC_", "REACT_APP_")
)
# What `npx convex` takes for a variable that is not set.
_NO_KEY = "<ignore_deploy_key>"

# No real key is shorter, and a shorter one could be part of any word.
_SHORTEST_SECRET = 10

_URL = re.compile(r"https?://([\w.-]+|\[[\da-f:.]+\])(:\d{1,5})?(/[\w.~-]*)*", re.I | re.A)
_HOSTED = re.compile(r"https://([\w-]+)(?:\.[\w-]+)?\.convex\.cloud\b", re.I | re.A)
# Not a project's key, nor the one that creates previews: those have a team and a project here.
_KEY_OF_ONE = re.compile(r"(?:(?:dev|prod|preview|custom):)?([a-z]+(?:-[a-z]+)*-\d+)\|")
_REFERENCE = re.compile(r"(?:api|internal)\.([\w.]+)\.(\w+)", re.A)
_FUNCTION = re.compile(r"(?:\./)?((?:\w[\w.-]*/)*\w[\w.-]*?)(?:\.[jt]sx?)?(?::([\w$]+))?", re.A)


class AdminKey:
    """A deploy key or admin key, which no repr shows and no pickle holds."""

    def __init__(self, text: str, source: str) -> None:
        self._text = text
        self.source = source

    @property
    def authorization(self) -> str:
        return f"Convex {self._text}"

    @property
    def deployment(self) -> str | None:
        """The name of the hosted deployment that it is for, if it says."""
        found = _KEY_OF_ONE.match(self._text)
        return found[1] if found else None

    def hide(self, text: str) -> str:
        # What comes before the bar is only the deployment's name.
        secret = self._text.rpartition("|")[2]
        return text.replace(secret, MASK) if len(secret) >= _SHORTEST_SECRET else text

    def __repr__(self) -> str:
        return f"<the key in {self.source}>"

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            f"a Convex key cannot be pickled. Leave key= out, and set {_CLOUD_KEYS[0]} instead."
        )


@dataclass(frozen=True)
class Address:
    """What the user gave. The rest is read from variables when it is needed."""

    given_url: str | None
    given_key: AdminKey | None

    def url(self) -> str:
        if self.given_url is not None:
            return self.given_url
        for variable in _CLOUD_URL, _SELF_HOSTED_URL:
            if url := Variables().get(variable):
                return checked_url(url, variable)
        # As for `npx convex`, a deploy key prevails over the files. Those usually describe the
        # development deployment, so a URL in them counts only if it can be that of the key's.
        variables = Variables.with_files()
        key = self.given_key or _first_key(variables, _CLOUD_KEYS)
        name = key.deployment if key else None
        described = variables.get("CONVEX_DEPLOYMENT").rpartition(":")[2]
        order = _CLIENT_URLS if name else (_SELF_HOSTED_URL, *_CLIENT_URLS)
        for variable in order:
            if url := variables.get(variable):
                hosted = _HOSTED.match(url)
                if not name or (hosted[1].lower() if hosted else described or name) == name:
                    return checked_url(url, variables.source(variable))
        if name:
            return f"https://{name}.convex.cloud"
        raise SetupError(
            f"no Convex deployment is given. Set {_CLOUD_URL} or {_SELF_HOSTED_URL}, pass its URL "
            f"(url=, or --url), or set {_CLOUD_KEYS[0]} to the key of one deployment."
        )

    def key(self) -> AdminKey:
        if self.given_key is not None:
            return self.given_key
        url = self.url()
        for read in Variables, Variables.with_files:
            variables = read()
            order = [*_CLOUD_KEYS] if _HOSTED.match(url) else [*_CLOUD_KEYS, _SELF_HOSTED_KEY]
            if variables.get(_SELF_HOSTED_URL).rstrip("/").lower() == url.lower():
                order.insert(0, _SELF_HOSTED_KEY)
            if key := _first_key(variables, order):
                return key
        raise SetupError(
            f"no key for {url} is given. Set {_CLOUD_KEYS[0]} to its deploy key, "
            f"or {_SELF_HOSTED_KEY} to its admin key."
        )


def _first_key(variables: Variables, names: Iterable[str]) -> AdminKey | None:
    for name in names:
        if variables.get(name) not in ("", _NO_KEY):
            return checked_key(variables.get(name), variables.source(name))
    return None


def _text(value: object, source: str) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{source} must be text, not {type(value).__name__}")
    return value.strip()


def checked_key(value: object, source: str) -> AdminKey:
    if not re.fullmatch(r"[!-~]+", _text(value, source)):
        raise SetupError(
            f"{source} is not a Convex key: it is empty, or has a space or a character that is "
            "not ASCII. Copy it again."
        )
    return AdminKey(_text(value, source), source)


def checked_url(value: object, source: str) -> str:
    url = _text(value, source).rstrip("/")
    try:
        # Reading the port checks it.
        valid = _URL.fullmatch(url) and (parts := urlsplit(url)).port != 0
    except ValueError:
        valid = False
    if not valid:
        raise SetupError(
            f"{source} must be a deployment's URL, such as https://happy-otter-123.convex.cloud "
            "or http://127.0.0.1:3210, with no password and no parameters."
        )
    host = parts.netloc.lower()
    if host.endswith(".convex.site"):
        raise SetupError(
            f"{source} is where the deployment serves HTTP actions. "
            f"Use https://{host.removesuffix('.site')}.cloud instead."
        )
    return f"{parts.scheme}://{host}{parts.path}"


def function_name(value: object) -> str:
    """The name as the component stores it. Under any other it would run a second time."""
    name = _text(value, "name")
    if reference := _REFERENCE.fullmatch(name):
        name = f"{reference[1].replace('.', '/')}:{reference[2]}"
    if len(name) > 255 or not (found := _FUNCTION.fullmatch(name)):
        raise SetupError(
            "a Convex migration is named by its file and its export, such as "
            "migrations:addPriority, in at most 255 characters."
        )
    module, export = found.groups()
    return module if export in (None, "default") else f"{module}:{export}"
