"""What a deployment's answer means: a value, or the error that says what to do next."""

import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from carpool.migrations._kinds.protocol import Conflict
from carpool.migrations._model.errors import LimitExceededError, SetupError, UnreachableError


class Metric(NamedTuple):
    field: str  # in the `metrics` that carpool.ts returns
    exceeded: str  # how the error for its limit begins


# Those that have names in carpool. Any other that a deployment reports counts under its own.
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
    "files_read": Metric("filesRead", "Too many files read"),
    "files_written": Metric("filesWritten", "Too many files stored"),
    "file_read_bytes": Metric("fileReadBytes", "Too large total size of the files read"),
    "file_write_bytes": Metric("fileWriteBytes", "Too large total size of the files stored"),
    "write_rate": Metric("writeRate", "Too many bytes for carpool's share"),
}
_NAMES = {metric.field: name for name, metric in METRICS.items()}
# A function's error has no code, so its wording is all that there is to go by.
_LIMIT_ERRORS = {metric.exceeded: name for name, metric in METRICS.items()} | {
    "ran out of memory": "memory",
    "Function execution timed out": "time",
}
_ANY_LIMIT = re.compile(r"\(limit: \d|Query scanned too|This is a Convex limit")
_ENVELOPE = re.compile(r"(?:\[Request ID: (\w+)\] )?(?:Server Error)?\s*(.*)", re.DOTALL)
_FUNCTION_RAN = 200, 560
_TRY_AGAIN = 408, 421, 425, 429
_LONGEST_DETAIL = 300
_MOST_LOG_LINES, _LONGEST_LOG_LINE = 20, 1000


class Unavailable(ConnectionError):
    """The deployment is busy, or its answer was lost. The call may have run, and can be resent."""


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


class Answer(NamedTuple):
    value: Any
    log_lines: list[str]


def named(metrics: Mapping[str, Any]) -> dict[str, Mapping[str, float]]:
    """What is `used` and `remaining` of every metric, by carpool's name for it."""
    return {
        _NAMES.get(field) or re.sub("(?=[A-Z])", "_", field).lower(): pair
        for field, pair in metrics.items()
        # A limit that is infinite comes as an object.
        if isinstance(pair["remaining"], int | float)
    }


def read_answer(status: int, content: str, url: str, key_source: str) -> Answer:
    """`url` and `key_source` are for messages. A function's error has its log lines as notes."""
    try:
        body = json.loads(content)
    except ValueError:
        body = None
    fields = body if isinstance(body, dict) else {}
    log_lines = [str(line) for line in fields.get("logLines") or ()]
    if status in _FUNCTION_RAN and fields.get("status") == "success":
        return Answer(fields.get("value"), log_lines)
    if status in _FUNCTION_RAN and fields.get("status") == "error":
        error = _function_error(fields)
        for line in log_lines[-_MOST_LOG_LINES:]:
            error.add_note(line[:_LONGEST_LOG_LINE])
        raise error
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
        raise Unavailable(f"{url} answered {detail}")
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
    return LimitExceededError(None, text) if _ANY_LIMIT.search(text) else FunctionError(text)
