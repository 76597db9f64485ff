"""The settings that carpool needs, and how they are kept from the user's SQL.

Each is set with SET LOCAL, so that none outlives a transaction on a pooled connection.
"""

import math
import re
from collections.abc import Mapping, Sequence

from carpool.migrations.stores._postgres.dialect import DIALECT, quoted
from carpool.migrations.stores._settings import StoreSettings

_LONGEST_LOCK_WAIT = 5
_LONGEST_TIMEOUT_MS = 2**31 - 1

# With these off, a window is read from the index even without statistics, and locked in its order.
# The planner then takes any other plan for costly enough to compile, so that goes off too.
_PLANNER = "enable_seqscan", "enable_bitmapscan", "jit"
FOLLOW_INDEX = [f"SET LOCAL {name} = off" for name in _PLANNER]
# A condition that undoes it before its statement touches any row, but after it is planned. Each
# goes back to its default, or to the URL's value, which is kept under carpool.NAME.
RUN_FREELY = "(SELECT {} IS NOT NULL)".format(
    " || ".join(
        f"set_config('{name}', nullif(current_setting('carpool.{name}', true), ''), true)"
        for name in _PLANNER
    )
)
PLAN_FREELY = [f"SELECT {RUN_FREELY}"]

# Under these, keys and values are rendered the same way everywhere, and without rounding.
_EXACT = {"DateStyle": "ISO", "IntervalStyle": "postgres", "extra_float_digits": "1"}
SHOW_OUTPUT = "SELECT " + ", ".join(f"current_setting('{name}')" for name in _EXACT)


def for_each_transaction(options: Mapping[str, str], settings: StoreSettings) -> list[str]:
    """The statements that apply the URL's `options`, and over them the settings."""
    own = {"search_path": settings.search_path, "timezone": settings.time_zone}
    given = {**options, **{name: value for name, value in own.items() if value is not None}}
    given |= {f"carpool.{name}": given[name] for name in _PLANNER if name in given}
    # The transaction has begun, so its defaults come too late. carpool chooses its isolation.
    statements = []
    if read_only := given.pop("default_transaction_read_only", None):
        statements.append(f"SET LOCAL transaction_read_only = {quoted(read_only)}")
    # Last, since the role may not be allowed to make the others.
    if role := settings.role or given.get("role"):
        given.pop("role", None)
        given["role"] = role
    values = [(name, quoted(value)) for name, value in given.items()]
    if settings.schema:
        first = quoted(DIALECT.quote(settings.schema))
        rest = "nullif(btrim(current_setting('search_path')), '')"
        values.append(("search_path", f"concat_ws(', ', {first}, {rest})"))
    return statements + [f"SELECT set_config({quoted(k)}, {v}, true)" for k, v in values]


def undone_by(statement: str, prelude: Sequence[str]) -> list[str]:
    """Those of `for_each_transaction` whose setting the user's SET or RESET gave its default."""
    words = re.findall(r"[\w.]+", re.sub(r"time\s+zone", "timezone", statement.lower()))
    if "reset" not in words and words[-1:] != ["default"]:
        return []
    starts = tuple(f"SELECT set_config({quoted(word)}," for word in words)
    return [each for each in prelude if "all" in words or each.startswith(starts)]


def time_limits(seconds: float | None) -> list[str]:
    limit = seconds or math.inf
    timeouts = {
        "statement_timeout": seconds or 0,
        # Shorter than the statement's, so that waiting for a lock is told apart from work.
        "lock_timeout": min(limit / 2, _LONGEST_LOCK_WAIT),
        # Longer than the limit: a live runner sees that for itself, and keeps its connection.
        "idle_in_transaction_session_timeout": limit + 1 if seconds else 0,
    }
    return [
        f"SET LOCAL {name} = {min(math.ceil(value * 1000), _LONGEST_TIMEOUT_MS)}"
        for name, value in timeouts.items()
    ]


class Output:
    """The user's settings for rendering values, where they are not exact. Usually there are none.

    Otherwise the session has the user's while the user's SQL runs, and the exact ones for reading.
    """

    def __init__(self, shown: Sequence[str] = ("ISO", "postgres", "1")) -> None:
        dates, intervals, digits = shown
        is_exact = dates.startswith("ISO"), intervals == "postgres", int(digits) > 0
        pairs = zip(_EXACT, shown, is_exact, strict=True)
        self._users = {name: value for name, value, exact in pairs if not exact}
        self._exact: bool | None = False  # None where a statement may have left either

    @property
    def differs(self) -> bool:
        return bool(self._users)

    def _values(self, *, exact: bool) -> Mapping[str, str]:
        return {name: _EXACT[name] for name in self._users} if exact else self._users

    def switch(self, *, exact: bool) -> list[str]:
        """The statements that it takes to have these settings. The caller runs them."""
        if self._exact is exact:
            return []
        self._exact = exact
        values = self._values(exact=exact)
        return [f"SET LOCAL {name} = {quoted(value)}" for name, value in values.items()]

    def forget(self) -> None:
        self._exact = None

    def text_of(self, expression: str, *, exact: bool) -> str:
        """`expression` as text, evaluated under these settings, and leaving the others in force."""
        before, after = (
            " || ".join(
                f"set_config('{name}', {quoted(value)}, true)"
                for name, value in self._values(exact=wanted).items()
            )
            for wanted in (exact, not exact)
        )
        return f"(ARRAY[{before}, ({expression})::text, {after}])[2]"
