"""How a definition differs from the one that a migration ran with."""

import json
import re
from collections.abc import Mapping
from typing import Any

# SQL's words, signs, comments and quoted texts. Dialects disagree on a backslash in quotes, so all
# that follows one is a single token.
_TOKEN = re.compile(
    r"""(?:[bxenBXEN]?'[^'\\]*')+ | (?:"[^"\\]*")+ | (?:`[^`]*`)+ | ['"`].*
    | \$(\w*)\$.*?(?:\$\1\$|\Z) | /\*.*?(?:\*/|\Z) | (?:--|\#(?![>-]))[^\n]* | \w+ | \S""",
    re.VERBOSE | re.DOTALL,
)
_SHOWN_BEFORE, _SHOWN_AFTER = 60, 140


def differs(old: Any, new: Any) -> bool:
    """For two clauses as a plan holds them. Spacing is no difference."""
    return bool(_comparable(old) != _comparable(new))


def _comparable(clause: Any) -> Any:
    if isinstance(clause, str):
        return [token[0].rstrip() for token in _TOKEN.finditer(clause)]
    return json.dumps(clause, sort_keys=True)  # since to Python, True is 1


def edits(ran: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """Each difference in words. What `ran` does not record is taken to be the same."""
    found = []
    for key, new in now.items():
        if not differs(old := ran.get(key, new), new):
            continue
        if key == "action":
            found.append(f"was a call of {old}(), and is now one of {new}()")
        else:
            was, is_ = _around_the_difference(repr(old), repr(new))
            found.append(f"ran with {key}={was}, and now has {key}={is_}")
    return found


def _around_the_difference(old: str, new: str) -> list[str]:
    unequal = (at for at, (a, b) in enumerate(zip(old, new, strict=False)) if a != b)
    at = next(unequal, min(len(old), len(new)))
    start, end = max(at - _SHOWN_BEFORE, 0), at + _SHOWN_AFTER
    return [
        "..." * (start > 0) + each[start:end] + "..." * (len(each) > end) for each in (old, new)
    ]
