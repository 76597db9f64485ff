"""What can go wrong, inside the package and in setting a migration up."""

import asyncio
import difflib
import reprlib
from collections.abc import Iterable

from carpool._core.errors import CarpoolError
from carpool.migrations._model.status import Status, StoppedBy

_LONGEST_MESSAGE = 4000

_short = reprlib.Repr()
_short.maxstring = _short.maxother = _short.maxlong = 200


class LimitExceededError(CarpoolError, RuntimeError):
    """A batch crossed the limit on `metric`. A migration retries it at half the size."""

    def __init__(self, metric: str | None = None, message: str | None = None) -> None:
        limit = "a limit" if metric is None else f"the {metric} limit"
        super().__init__(message or f"the batch crossed {limit}")
        self.metric = metric


class MigrationFailedError(CarpoolError, RuntimeError):
    """A migration stopped on an error, which is its `__cause__`. Earlier batches stay.

    Attributes:
        status: The migration's status.
        key: The key of the row that is to blame, or None if there is no such row.
        statuses: The status of each migration of the series.
    """

    def __init__(self, message: str, status: Status, key: object = None) -> None:
        super().__init__(message)
        self.status = status
        self.key = key
        self.statuses = [status]


class MigrationIncompleteError(CarpoolError, RuntimeError):
    """A migration is not done, though it has not failed in this call.

    It was cancelled, is running elsewhere, is `partial`, or did not pass `require_done`.

    Attributes:
        statuses: The status of each migration that was asked for.
    """

    def __init__(self, message: str, statuses: list[Status]) -> None:
        super().__init__(message)
        self.statuses = statuses


class SetupError(CarpoolError, ValueError):
    """A migration cannot start as it was set up. The message is all that the user needs."""


class UnknownNameError(SetupError, LookupError):
    """There is no such table, column, index or migration."""


class UnreachableError(ConnectionError, SetupError):
    """The database cannot be reached or used, though the settings may be right."""


class MissingFileError(FileNotFoundError, SetupError):
    """The SQLite file does not exist."""


class MissingExtraError(ImportError, SetupError):
    """An optional dependency is not installed."""


class RefusedError(CarpoolError, ValueError):
    """A migration's function did something that would break a guarantee."""


class RunCancelled(Exception):
    """The run is to end unfinished. The message, if any, reads on from "it"."""


class Stopped(RunCancelled):
    """The run was told to stop."""

    def __init__(self, by: StoppedBy) -> None:
        super().__init__(by)
        self.by = by

    def __str__(self) -> str:
        return "was cancelled" if self.by in ("cancel", "signal") else f"reached {self.by}"


class RunningElsewhere(RunCancelled):
    """Somebody else is running the migration. The message, if any, says how to stop them."""


class SchemaChanged(Exception):
    """A table is not as it was described: roll back, and look everything up again."""


class OverLimit(LimitExceededError):
    """Carpool's own count crossed a limit. The message reads on from "this row alone"."""


class FatalError(Exception):
    """Ends the migration. `place` names the row that `key` belongs to, if one is to blame."""

    def __init__(self, reason: str, key: object = None, place: str = "", advice: str = "") -> None:
        super().__init__(reason, key, place, advice)
        self.reason, self.key, self.place, self.advice = reason, key, place, advice

    @classmethod
    def of(cls, error: BaseException, key: object = None, place: str = "") -> "FatalError":
        if isinstance(error, FatalError):
            return error
        ours = isinstance(error, RefusedError | SetupError)
        fatal = cls(str(error) if ours else f"{type(error).__name__}: {error}", key, place)
        fatal.__cause__ = error
        return fatal


def raise_if_ours(error: BaseException) -> None:
    """A CancelledError is the function's own error, unless this task is being cancelled."""
    task = asyncio.current_task()
    if isinstance(error, asyncio.CancelledError) and task is not None and task.cancelling():
        raise error


def shown(value: object) -> str:
    """A repr of bounded length, for messages."""
    return _short.repr(value)


def storable(message: str) -> str:
    """A message of bounded length, without the characters that some database rejects."""
    if len(message) > _LONGEST_MESSAGE:
        message = f"{message[: _LONGEST_MESSAGE - 500]} [...] {message[-500:]}"
    return message.encode(errors="backslashreplace").decode().replace("\0", "\\x00")


def unknown(what: str, name: object, known: Iterable[str], within: str = "") -> UnknownNameError:
    """The error for a name that does not exist, offering the nearest one that does."""
    by_fold = {each.casefold(): each for each in known}
    message = f"there is no {what} {shown(name)}" + (f" in {within}" if within else "")
    if nearest := difflib.get_close_matches(str(name)[:200].casefold(), by_fold, n=1):
        return UnknownNameError(f"{message}. Did you mean {by_fold[nearest[0]]!r}?")
    if 0 < len(by_fold) <= 10:
        return UnknownNameError(f"{message}. There is: {', '.join(map(repr, by_fold.values()))}.")
    return UnknownNameError(f"{message}.")


def resolve(what: str, name: str, known: Iterable[str], within: str = "") -> str:
    """`name` if it exists as written, else the only name that differs from it just in case."""
    names = list(known)
    if name in names:
        return name
    alike = {each for each in names if each.casefold() == name.casefold()}
    if len(alike) != 1:
        raise unknown(what, name, names, within)
    return alike.pop()


def missing_extra(extra: str, needed_for: str) -> MissingExtraError:
    return MissingExtraError(f"{needed_for} needs carpool's `{extra}` extra")
