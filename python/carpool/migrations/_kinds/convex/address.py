"""Which deployment, with which key, and which of its functions.

No message here quotes text that did not parse, since that may be a key in the wrong place.
"""

import os
import re
from dataclasses import dataclass
from typing import NoReturn
from urllib.parse import urlsplit

from carpool.migrations._model.errors import SetupError
from carpool.migrations.stores._secrets import MASK

_CLOUD_URL, _SELF_HOSTED_URL = "CONVEX_URL", "CONVEX_SELF_HOSTED_URL"
_CLOUD_KEY, _SELF_HOSTED_KEY = "CONVEX_DEPLOY_KEY", "CONVEX_SELF_HOSTED_ADMIN_KEY"

# No real key is shorter, and a shorter one could be part of any word.
_SHORTEST_SECRET = 10

_URL = re.compile(r"https?://([\w.-]+|\[[\da-f:.]+\])(:\d{1,5})?(/[\w.~-]*)*", re.I | re.A)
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

    def hide(self, text: str) -> str:
        # What comes before the bar is only the deployment's name.
        secret = self._text.rpartition("|")[2]
        return text.replace(secret, MASK) if len(secret) >= _SHORTEST_SECRET else text

    def __repr__(self) -> str:
        return f"<the key in {self.source}>"

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            f"a Convex key cannot be pickled. Leave key= out, and set {_CLOUD_KEY} instead."
        )


@dataclass(frozen=True)
class Address:
    """What the user gave. The rest is read from the environment when it is needed."""

    given_url: str | None
    given_key: AdminKey | None

    def url(self) -> str:
        if self.given_url is not None:
            return self.given_url
        for variable in _CLOUD_URL, _SELF_HOSTED_URL:
            if _setting(variable):
                return checked_url(_setting(variable), variable)
        raise SetupError(
            f"no Convex deployment is given. Set {_CLOUD_URL} or {_SELF_HOSTED_URL}, "
            "or pass its URL (url=, or --url)."
        )

    def key(self) -> AdminKey:
        if self.given_key is not None:
            return self.given_key
        variables = [_CLOUD_KEY, _SELF_HOSTED_KEY]
        if _setting(_SELF_HOSTED_URL).rstrip("/").lower() == self.url().lower():
            variables.reverse()
        for variable in variables:
            if _setting(variable):
                return checked_key(_setting(variable), variable)
        raise SetupError(
            f"no key for {self.url()} is given. Set {_CLOUD_KEY} to its deploy key, "
            f"or {_SELF_HOSTED_KEY} to its admin key."
        )


def _setting(variable: str) -> str:
    # Some tools pass on the quotes of an env file.
    return os.environ.get(variable, "").strip().strip("'\"")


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
