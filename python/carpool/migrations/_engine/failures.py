"""What a failed attempt means, and what to tell the user when a batch of one still fails."""

import contextlib
from typing import NamedTuple

from carpool.migrations._engine.checkpoints import TooManySkipped
from carpool.migrations._engine.database import Database
from carpool.migrations._engine.run import Run
from carpool.migrations._kinds.protocol import RemoteKind, Replay, Request, Unreadable
from carpool.migrations._model.errors import (
    FatalError,
    LimitExceededError,
    OverLimit,
    SchemaChanged,
)
from carpool.migrations._model.specs import METRICS, Limits
from carpool.migrations.stores._protocol import ErrorClass


class OutOfTime(TimeoutError):
    """We cancelled the batch at its time limit."""


class FirstRowFails(FatalError):
    """The row after the checkpoint does not go through, even in a batch of its own."""


class FailedAttempt(NamedTuple):
    error: Exception
    error_class: ErrorClass
    metric: str | None = None  # the limit that is to blame

    @property
    def halves(self) -> bool:
        """Whether fewer rows may go through, or at least bring the culprit to the front."""
        narrowed = isinstance(self.error, Unreadable | TooManySkipped)
        return narrowed or self.error_class in (
            ErrorClass.TIMEOUT,
            ErrorClass.TOO_LARGE,
            ErrorClass.CONFLICT,
        )

    @property
    def outcome(self) -> str:
        """What the history calls it."""
        if isinstance(self.error, Replay | SchemaChanged):
            return "replayed"
        return "error" if self.error_class is ErrorClass.HALT else self.error_class.value


def classified(database: Database, error: Exception) -> FailedAttempt:
    if isinstance(error, LimitExceededError):
        return FailedAttempt(error, ErrorClass.TOO_LARGE, error.metric)
    error_class = ErrorClass.TIMEOUT if isinstance(error, OutOfTime) else database.classify(error)
    return FailedAttempt(error, error_class, "time" if error_class is ErrorClass.TIMEOUT else None)


async def final_error(run: Run, failed: FailedAttempt, request: Request) -> FatalError:
    """The failure for a batch of one that still does not go through."""
    error = failed.error
    if isinstance(error, TooManySkipped):
        most, skip = run.recipe.settings.max_skipped, error.skip
        return FatalError(
            f"{skip.error}\nSkipping this row would be one more than max_skipped={most:,}.",
            skip.key,
            skip.place,
            "Remove the cause or raise max_skipped, and run again to resume.",
        )
    if isinstance(run.kind, RemoteKind):
        failure = run.kind.too_much(error)
    else:
        key, place = None, ""
        with contextlib.suppress(Exception):
            key, place = await run.read(lambda: run.kind.locate(request), run.time_limit)
        if isinstance(error, Unreadable):
            return FirstRowFails.of(error.__cause__ or error, key, place)
        reason, advice = _too_much(run, failed)
        failure = FirstRowFails(reason, key, place, advice)
    if isinstance(error, OverLimit | OutOfTime):
        error = LimitExceededError(failed.metric, str(error)).with_traceback(error.__traceback__)
    failure.__cause__ = error
    return failure


def _too_much(run: Run, failed: FailedAttempt) -> tuple[str, str]:
    """The reason, and the advice."""
    error, error_class, metric = failed
    detail = str(error).partition("\n")[0]
    if error_class is ErrorClass.CONFLICT:
        reason = f"this row kept conflicting with another transaction ({detail})."
        return reason, "Run again to resume once that is over."
    if not run.kind.transactional:
        return f"a step of one item is still too much: {detail}.", ""
    if error_class is ErrorClass.TIMEOUT and run.time_limit is not None:
        detail = f"takes longer than the time limit of {Limits.format('time', run.time_limit)}"
    elif not isinstance(error, OverLimit):
        detail = f"is too much: {detail}"
    advice = f"Raise Limits({metric}=...) and run again to resume." if metric in METRICS else ""
    return f"this row alone {detail}.", advice
