"""What a failed attempt means, and what to tell the user when a batch of one still fails."""

import contextlib
from typing import NamedTuple

from carpool.migrations._engine.ledger import TooManySkipped
from carpool.migrations._engine.opened import Opened
from carpool.migrations._engine.session import Session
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


class Setback(NamedTuple):
    error: Exception
    verdict: ErrorClass
    metric: str | None = None  # the limit that is to blame

    @property
    def halves(self) -> bool:
        """Whether fewer rows may go through, or at least bring the culprit to the front."""
        narrowed = isinstance(self.error, Unreadable | TooManySkipped)
        return narrowed or self.verdict in (
            ErrorClass.TIMEOUT,
            ErrorClass.TOO_LARGE,
            ErrorClass.CONFLICT,
        )

    @property
    def outcome(self) -> str:
        """What the history calls it."""
        if isinstance(self.error, Replay | SchemaChanged):
            return "replayed"
        return "error" if self.verdict is ErrorClass.HALT else self.verdict.value


def judge(session: Session, error: Exception) -> Setback:
    if isinstance(error, LimitExceededError):
        return Setback(error, ErrorClass.TOO_LARGE, error.metric)
    verdict = ErrorClass.TIMEOUT if isinstance(error, OutOfTime) else session.classify(error)
    return Setback(error, verdict, "time" if verdict is ErrorClass.TIMEOUT else None)


async def last_word(opened: Opened, setback: Setback, request: Request) -> FatalError:
    """The failure for a batch of one that still does not go through."""
    error = setback.error
    if isinstance(error, TooManySkipped):
        most, skip = opened.recipe.settings.max_skipped, error.skip
        return FatalError(
            f"{skip.error}\nSkipping this row would be one more than max_skipped={most:,}.",
            skip.key,
            skip.place,
            "Remove the cause or raise max_skipped, and run again to resume.",
        )
    if isinstance(opened.kind, RemoteKind):
        failure = opened.kind.too_much(error)
    else:
        key, place = None, ""
        with contextlib.suppress(Exception):
            key, place = await opened.read(lambda: opened.kind.locate(request), opened.time_limit)
        if isinstance(error, Unreadable):
            return FirstRowFails.of(error.__cause__ or error, key, place)
        reason, advice = _too_much(opened, setback)
        failure = FirstRowFails(reason, key, place, advice)
    if isinstance(error, OverLimit | OutOfTime):
        error = LimitExceededError(setback.metric, str(error)).with_traceback(error.__traceback__)
    failure.__cause__ = error
    return failure


def _too_much(opened: Opened, setback: Setback) -> tuple[str, str]:
    """The reason, and the advice."""
    error, verdict, metric = setback
    detail = str(error).partition("\n")[0]
    if verdict is ErrorClass.CONFLICT:
        reason = f"this row kept conflicting with another transaction ({detail})."
        return reason, "Run again to resume once that is over."
    if not opened.kind.transactional:
        return f"a step of one item is still too much: {detail}.", ""
    if verdict is ErrorClass.TIMEOUT and opened.time_limit is not None:
        detail = f"takes longer than the time limit of {Limits.format('time', opened.time_limit)}"
    elif not isinstance(error, OverLimit):
        detail = f"is too much: {detail}"
    advice = f"Raise Limits({metric}=...) and run again to resume." if metric in METRICS else ""
    return f"this row alone {detail}.", advice
