"""What a deployment's answer means: a value, or the error that says what to do next."""

import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from carpool.migrations._kinds.protocol import Conflict
from carpool.migrations._model.errors import LimitExceededError, SetupError, UnreachableError


class Metric(NamedTuple):
    field: str  # in `ctx.meta.getTransactionMetrics()`
    exceeded: str  # how the error for its limit begins


METRICS: Mapping[str, Metric] = {
    "bytes_read": Metric("bytesRead", "Too many bytes read"),
    "rows_read": Metric("documentsRead", "Too many documents read"),
    "bytes_written": Metric("bytesWritten", "Too many bytes written"),
    "rows_written": Metric("documentsWritten", "Too many writes in a single"),
    "queries": Metric("databaseQueries", "Too many reads in a single"),
    "functions_scheduled": Metric("functionsScheduled", "Too many functions scheduled"),
    "scheduled_bytes": Metric(
        "scheduledFunctionArgsBytes", "Too large total size of the arguments of scheduled"
    ),
}
# A function's error has no code, so its wording is all that there is to go by.
_LIMIT_ERRORS = {metric.exceeded: name for name, metric in METRICS.items()} | {
    "ran out of memory": "memory",
    "Function execution timed out": "time",
}
_ENVELOPE = re.compile(r"(?:\[Request ID: (\w+)\] )?(?:Server Error)?\s*(.*)", re.DOTALL)
_FUNCTION_RAN = 200, 560
_TRY_AGAIN = 408, 421, 425, 429
_LONGEST_DETAIL = 300


class Unavailable(ConnectionError):
    """The deployment is busy, or its answer was lost. The call may have run, and can be resent."""


class WritingTooFast(Unavailable):
    """The deployment has had more bytes written in the last second than it allows."""


class FunctionError(Exception):
    """The function threw. `data` is that of a `ConvexError`."""

    def __init__(self, text: str, data: Any = None) -> None:
        super().__init__(text)
        self.data = data


class NoSuchFunction(FunctionError):
    """The function that was called is not deployed."""


class Redacted(LimitExceededError):
    """The deployment hid the error's text. It may have been a limit."""

    def __init__(self, request_id: str | None) -> None:
        super().__init__(None, f"Convex hid the error of request {request_id or '(no id)'}")


def value_of(status: int, content: str, url: str, key_source: str) -> Any:
    """What the function returned. `url` and `key_source` are for messages."""
    try:
        body = json.loads(content)
    except ValueError:
        body = None
    fields = body if isinstance(body, dict) else {}
    if status in _FUNCTION_RAN and fields.get("status") == "success":
        return fields.get("value")
    if status in _FUNCTION_RAN and fields.get("status") == "error":
        raise _function_error(fields)
    code = fields.get("code")
    words = (status, code, fields.get("message"))
    detail = " ".join(str(word) for word in words if word)[:_LONGEST_DETAIL].rstrip(".")
    if code == "SystemTimeoutError":
        raise LimitExceededError("time", detail)
    if code == "OptimisticConcurrencyControlFailure":
        raise Conflict(detail)
    if code == "FunctionPathNotFound":
        raise NoSuchFunction(detail)
    if status in _TRY_AGAIN or status >= 500:
        busy = WritingTooFast if code == "TooManyWrites" else Unavailable
        raise busy(f"{url} answered {detail}")
    if status in (401, 403):
        raise UnreachableError(
            f"{url} refused the key in {key_source} ({detail}). It needs a deploy key or admin "
            "key of this deployment that may run internal queries and mutations."
        )
    if 300 <= status < 400:
        raise SetupError(
            f"{url} answered with a redirect ({status}), which carpool does not follow with a "
            "key. Give the deployment's own URL."
        )
    if code is None:
        raise SetupError(f"{url} does not answer as a Convex deployment ({detail}). Check the URL.")
    raise FunctionError(f"{url} answered {detail}")


def _function_error(fields: Mapping[str, Any]) -> Exception:
    envelope = _ENVELOPE.fullmatch(str(fields.get("errorMessage", "")))
    assert envelope is not None
    request_id, text = envelope[1], envelope[2].strip()
    if (data := fields.get("errorData")) is not None:
        if not isinstance(data, str):
            return FunctionError(json.dumps(data), data)
        text = data.strip()
    elif not text:
        return Redacted(request_id)
    elif text.startswith("Could not find public function"):
        return NoSuchFunction(text)
    for wording, metric in _LIMIT_ERRORS.items():
        if wording in text:
            return LimitExceededError(metric, text)
    return FunctionError(text)
