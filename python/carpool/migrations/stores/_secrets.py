"""Keeping passwords out of messages."""

import re
from collections.abc import Iterable

MASK = "***"

# It runs to the last "@", because people leave "@" and "/" in passwords unescaped. Left alone are
# the example in a hint, and a port that is followed by a path such as /npm/@scope.
_PASSWORD_OF_A_URL = re.compile(r"(://[^\s:/@]*:)(?!password@|\d+/[^\s@]*/@)\S{1,2000}(?=@)")
_SECRET_NAME = re.compile(r"pass|pwd|secret|token|credential|key$|properties", re.IGNORECASE)


def names_a_secret(parameter: str) -> bool:
    return _SECRET_NAME.search(parameter) is not None


def mask(text: str, secrets: Iterable[str]) -> str:
    """`text` without these secrets, and without the password of any URL that it quotes."""
    spellings = {each for secret in secrets for each in (secret, repr(secret)[1:-1])}
    for secret in sorted(filter(str.strip, spellings), key=len, reverse=True):
        # A short one, such as "app", would otherwise be cut out of ordinary words.
        alone = re.escape(secret) if len(secret) > 8 else rf"(?<!\w){re.escape(secret)}(?!\w)"
        text = re.sub(alone, MASK, text)
    return _PASSWORD_OF_A_URL.sub(rf"\1{MASK}", text)


def words_of(text: str) -> set[str]:
    """The pieces that a driver may quote, if it has split a secret in the wrong place."""
    return set(re.findall(r"[^\W_]+", text)) | set(re.findall(r"\w+", text))
