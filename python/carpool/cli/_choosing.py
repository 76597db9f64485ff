"""Which of several `Migrations` objects a name on the command line belongs to."""

import contextlib
import difflib
import reprlib
from collections.abc import Iterable, Sequence

from carpool.migrations import Migrations, SetupError

_quoted = reprlib.Repr()
_quoted.maxstring = 200


def defining(found: Sequence[Migrations], name: str) -> list[Migrations]:
    """There can be several, each for another database."""
    return [migrations for migrations in found if name in migrations.definitions]


def knowing(found: Sequence[Migrations], name: str) -> list[Migrations]:
    """Those that define it, or else the first in whose database it has started, or the last."""
    if owners := defining(found, name):
        return owners
    for migrations in found[:-1]:
        with contextlib.suppress(LookupError):
            migrations.status_sync(name)
            return [migrations]
    return [found[-1]]


def to_run(found: Sequence[Migrations], names: Sequence[str]) -> list[tuple[Migrations, str]]:
    """The named migrations in the order given, or all in the order that they were defined."""
    defined = [(migrations, name) for migrations in found for name in migrations.definitions]
    for name in names:
        if not defining(found, name):
            raise unknown("migration", name, [known for _, known in defined])
    named = [(owner, name) for name in dict.fromkeys(names) for owner in defining(found, name)]
    return named or defined


def unknown(what: str, name: str, known: Iterable[str]) -> SetupError:
    """The error for a word that names nothing, offering the nearest one that does."""
    choices, message = list(known), f"there is no {what} {_quoted.repr(name)}."
    if nearest := difflib.get_close_matches(name[:200], choices, n=1):
        message += f" Did you mean {nearest[0]!r}?"
    elif 0 < len(choices) <= 10:
        message += f" There is: {', '.join(map(repr, choices))}."
    return SetupError(message)
