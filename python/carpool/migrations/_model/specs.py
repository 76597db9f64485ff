"""The small values that users hand to a migration: `Range`, `Limits` and `Progress`."""

import functools
import math
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field, fields, replace
from typing import Any, TypeVar

from carpool._core.durations import Duration, to_seconds
from carpool._core.options import whole_number, wrong_type

_T = TypeVar("_T")

_LONGEST_NAME = 255
_MIB = 1024 * 1024


def checked_name(value: object, argument: str) -> str:
    if not isinstance(value, str):
        raise wrong_type(argument, "text", value)
    if not value.strip() or len(value) > _LONGEST_NAME:
        raise ValueError(f"{argument} must be 1 to {_LONGEST_NAME} characters, and not blank")
    if any(char == "\0" or "\ud800" <= char <= "\udfff" for char in value):
        raise ValueError(f"{argument} has a character that no database stores: {value!r}")
    return value


def checked_time(value: object, argument: str) -> float | None:
    """A time limit in seconds, or None for no limit."""
    seconds = math.inf if value is None else to_seconds(value, argument)
    if seconds == 0:
        raise ValueError(f"{argument} must be longer than zero. None lifts the limit.")
    return None if seconds == math.inf else seconds


@dataclass(frozen=True)
class Range:
    """Part of an index, for a migration to walk in that index's order.

    Keep it fixed: a bound that is computed from the time of day differs at the next start, which
    then cannot resume.

    Args:
        index: The index's name. Expression, partial and hash indexes cannot be walked.
        eq: Values for its leading columns. None matches NULL.
        gt: The next column is greater than this.
        gte: It is at least this.
        lt: It is less than this.
        lte: It is at most this.
    """

    index: str
    _: KW_ONLY
    eq: Mapping[str, Any] | None = field(default=None, hash=False)
    gt: Any = None
    gte: Any = None
    lt: Any = None
    lte: Any = None

    def __post_init__(self) -> None:
        checked_name(self.index, "index")
        if self.eq is not None:
            if not isinstance(self.eq, Mapping) or not all(isinstance(c, str) for c in self.eq):
                raise wrong_type("eq", "a mapping from column names to values", self.eq)
            object.__setattr__(self, "eq", dict(self.eq))
        for strict, loose in ("gt", "gte"), ("lt", "lte"):
            if getattr(self, strict) is not None and getattr(self, loose) is not None:
                raise ValueError(f"give {strict} or {loose}, not both")


def bounds_of(range_: Range) -> dict[str, Any]:
    """The bounds that are set, by their names."""
    names = "gt", "gte", "lt", "lte"
    return {name: value for name in names if (value := getattr(range_, name)) is not None}


def _remembers_what_was_named(cls: type[_T]) -> type[_T]:
    """A dataclass cannot tell a default from the same value given by name."""
    init = cls.__init__

    @functools.wraps(init)
    def remembering(self: _T, *given: object, **named: object) -> None:
        init(self, *given, **named)
        vars(self)["_named"] = tuple(named)

    cls.__init__ = remembering  # type: ignore[method-assign,assignment]
    return cls


@_remembers_what_was_named
@dataclass(frozen=True, kw_only=True)
class Limits:
    """What one transaction may use. None lifts a limit.

    A batch that crosses one is rolled back and halved. Bytes are those of the values that pass
    through carpool, and all counts include what `ctx` does. Given to a definition, it changes only
    the limits that it names, and the rest stay those of `Migrations`.

    Args:
        bytes_read: 16 MiB by default.
        rows_read: It counts the rows that `where` leaves out too.
        bytes_written: 16 MiB by default.
        rows_written: The rows patched, inserted or deleted.
        queries: Calls of `ctx` that travel together count as one.
        time: The server also enforces it on each statement and lock wait, and an async function is
            cancelled at it. It is kept as seconds.
        lock_time: How long a batch may hold its locks, and so keep the application waiting, apart
            from a few round trips. It only sizes batches, and never fails one. For a while after
            a conflict with another writer, they are sized for a third of it.
    """

    bytes_read: int | None = 16 * _MIB
    rows_read: int | None = 32_000
    bytes_written: int | None = 16 * _MIB
    rows_written: int | None = 16_000
    queries: int | None = 4_096
    time: Duration | None = "1s"
    lock_time: Duration | None = "80ms"

    def __post_init__(self) -> None:
        for name in METRICS:
            if (value := getattr(self, name)) is not None:
                check = checked_time if name in ("time", "lock_time") else whole_number
                object.__setattr__(self, name, check(value, name))

    @staticmethod
    def format(metric: str, value: float) -> str:
        """An amount of a metric as messages give it, such as `16 MiB`, `0.5 s` or `32,000`."""
        if metric in ("time", "lock_time"):
            return f"{value:.3g} s"
        if not metric.startswith("bytes"):
            return f"{value:,.0f}"
        for unit, size in ("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10):
            if value >= size:
                return f"{value / size:.1f}".removesuffix(".0") + f" {unit}"
        return f"{value:,.0f} bytes"


METRICS = tuple(each.name for each in fields(Limits))
# One more metric, of a function that is `external`: the seconds that a batch spends calling it.
CALLS = "calls"


def named_limits(limits: Limits) -> dict[str, Any]:
    """Those that it was given, as opposed to its defaults. None is one that it lifts."""
    return {name: getattr(limits, name) for name in vars(limits)["_named"]}


def laid_over(limits: Limits, base: Limits) -> Limits:
    return replace(base, **named_limits(limits))


def limits_in_force(limits: Limits) -> dict[str, float]:
    return {name: value for name in METRICS if (value := getattr(limits, name)) is not None}


@dataclass(frozen=True)
class Progress:
    """What one call of a step did.

    Args:
        cursor: Where the next call goes on. Any JSON value.
        processed: How many items it took.
        done: Whether that was the last of them.
        usage: What it used of each metric in the step's `limits`.
    """

    cursor: Any
    processed: int
    done: bool
    usage: Mapping[str, float] = field(default_factory=dict)

    def __post_init__(self) -> None:
        object.__setattr__(self, "processed", whole_number(self.processed, "processed", least=0))
        if self.done not in (True, False):
            raise wrong_type("done", "True or False", self.done)
        if not isinstance(self.usage, Mapping):
            raise wrong_type("usage", "a mapping from metric names to numbers", self.usage)
