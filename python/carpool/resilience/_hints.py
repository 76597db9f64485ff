"""How long a service has asked its callers to wait."""

import contextlib
import math
import time
from datetime import UTC, timedelta
from typing import Any

from carpool._core.durations import to_seconds
from carpool.resilience._errors import RejectedError
from carpool.resilience._outcome import Failure, Outcome, Success


def asked_delay(outcome: Outcome[Any]) -> float | None:
    """From an error's `retry_after`, or the `Retry-After` of a response or an error about one."""
    if isinstance(outcome, Failure):
        holder, attribute = outcome.error, "retry_after"
    else:
        holder, attribute = outcome.value, "carpool_retry_after"
    if (seconds := read_hint(_attribute(holder, attribute))) is not None:
        return seconds
    if (response := _response(outcome)) is not None:
        with contextlib.suppress(Exception):
            headers = response.headers
            return read_hint(headers.get("Retry-After") or headers.get("retry-after"))
    return None


def is_about_the_quota(outcome: Outcome[Any]) -> bool:
    """A strategy's rejection is not, and nor is a 202 that says when to poll."""
    if isinstance(outcome, Failure) and isinstance(outcome.error, RejectedError):
        return not outcome.error.from_strategy
    status = _status(_response(outcome))
    return status is None or status >= 400


def describe(result: object) -> str:
    """Its type, and a response's status. The rest may be private."""
    status = _status(_response(Success(result)))
    return f"a response of status {status}" if status else f"a {type(result).__name__}"


def _response(outcome: Outcome[Any]) -> Any:
    if not isinstance(outcome, Failure):
        # Headers first: to read the `status` of an ORM's row might send a query.
        is_response = _attribute(outcome.value, "headers") is not None and _status(outcome.value)
        return outcome.value if is_response else None
    response = _attribute(outcome.error, "response")
    return outcome.error if response is None else response


def _status(response: object) -> int | None:
    for name in "status_code", "status":
        if isinstance(status := _attribute(response, name), int):
            return status
    return None


def _attribute(holder: object, name: str) -> Any:
    # Any library's object may have an attribute of this name, which may do anything.
    try:
        return getattr(holder, name, None)
    except Exception:
        return None


def read_hint(hint: object) -> float | None:
    """A duration or a Retry-After header as seconds, zero if past. None if it cannot be read."""
    if hint is None:
        return None
    if isinstance(hint, bytes):
        hint = hint.decode("latin-1")
    if isinstance(hint, str):
        with contextlib.suppress(ValueError, OverflowError):
            hint = _read_header(hint)
    elif isinstance(hint, timedelta):
        hint = hint.total_seconds()
    if isinstance(hint, int | float) and hint < 0:
        return 0.0
    try:
        return to_seconds(hint, "the hint")
    except (TypeError, ValueError):
        return None


def _read_header(text: str) -> float:
    """The seconds that a Retry-After header asks for, as a number or as a date."""
    with contextlib.suppress(ValueError):
        if math.isfinite(seconds := float(text)):
            return seconds
    from email.utils import parsedate_to_datetime  # slow to import, and seldom needed

    moment = parsedate_to_datetime(text)
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() - time.time()
