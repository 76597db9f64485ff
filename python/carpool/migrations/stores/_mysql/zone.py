"""Moments in the session's time zone, which only the server knows.

The session keeps the user's zone. A TIMESTAMP is stored in UTC, but is compared as the clock in
that zone shows it, and when clocks go back two moments show alike.
"""

import datetime
import json
from collections.abc import Sequence
from decimal import Decimal
from typing import NamedTuple

from carpool.migrations.stores._mysql.session import Session

_FURTHEST_BACK = 3 * 3600  # seconds that clocks are put back at once
_EPOCH = datetime.datetime(1970, 1, 1, tzinfo=datetime.UTC)


class Span(NamedTuple):
    """Clock readings around a moment: later moments show at least `low`, earlier at most `high`.

    They are equal, and are that moment's own reading, unless a change of the clocks is near.
    """

    low: str
    high: str


def _each(session: Session, select: str, values: Sequence[str]) -> list[tuple[object, ...]]:
    source = (
        f"JSON_TABLE({session.syntax.string(json.dumps(values))}, '$[*]' "
        "COLUMNS (place FOR ORDINALITY, given VARCHAR(40) PATH '$')) AS moments"
    )
    return session.rows(f"SELECT {select} FROM {source} ORDER BY place")


def spans(session: Session, moments: Sequence[str]) -> list[Span]:
    """For each moment, given as seconds since 1970."""

    def reading(shift: int) -> str:
        # By the offset that holds `shift` seconds away. NULL beyond what a TIMESTAMP can hold.
        seconds = f"CAST(given AS DECIMAL(20, 6)) + {shift}"
        return f"CAST(FROM_UNIXTIME({seconds}) AS DATETIME(6)) - INTERVAL {shift} SECOND"

    select = ", ".join(map(reading, (0, _FURTHEST_BACK, -_FURTHEST_BACK)))
    return [
        Span(min(str(own), str(later or own)), max(str(own), str(earlier or own)))
        for own, later, earlier in _each(session, select, moments)
    ]


def local_times(
    session: Session, moments: Sequence[datetime.datetime]
) -> list[tuple[object, bool]]:
    """Each moment's reading, or None, and whether the server takes that reading for the moment."""
    utc = [each.astimezone(datetime.UTC).replace(tzinfo=None) for each in moments]
    if session.is_utc:
        return [(each, True) for each in utc]
    local = "CONVERT_TZ(CAST(given AS DATETIME(6)), '+00:00', @@time_zone)"
    found = _each(session, f"{local}, UNIX_TIMESTAMP({local})", list(map(str, utc)))
    # Outside a TIMESTAMP's range the server converts nothing, and counts no seconds.
    return [
        (time if seconds else None, seconds == _seconds(moment))
        for moment, (time, seconds) in zip(moments, found, strict=True)
    ]


def are_repeated(session: Session, readings: Sequence[datetime.datetime]) -> list[bool]:
    """For each clock reading, whether two moments show it."""
    local = "CAST(given AS DATETIME(6))"
    shifts = (way * minutes * 60 for way in (1, -1) for minutes in (30, 60, 120, 180))
    others = ", ".join(f"FROM_UNIXTIME(UNIX_TIMESTAMP({local}) + {shift})" for shift in shifts)
    found = _each(session, f"{local} IN ({others})", list(map(str, readings)))
    return [bool(is_repeated) for (is_repeated,) in found]


def _seconds(moment: datetime.datetime) -> Decimal:
    return Decimal((moment - _EPOCH) // datetime.timedelta(microseconds=1)).scaleb(-6)
