"""The errors of pipelines, and the two exceptions that carry an error through one."""

import functools

from carpool._core.errors import CarpoolError


class RejectedError(CarpoolError, RuntimeError):
    """A strategy refused a call or gave up on it.

    Attributes:
        name: The strategy's `name=`, if it has one. The message starts with it too.
        pipeline: The same for its pipeline.
        from_strategy: False for one that the call itself made.
    """

    name: str | None = None
    pipeline: str | None = None
    from_strategy = False

    def __str__(self) -> str:
        names = label(self.pipeline, self.name)
        return f"{names}: {super().__str__()}" if names else super().__str__()


def label(*names: str | None) -> str:
    return "/".join(name for name in names if name)


def sign(error: RejectedError, strategy: object, pipeline: str | None) -> None:
    error.name, error.pipeline, error.from_strategy = strategy_name(strategy), pipeline, True


def strategy_name(strategy: object) -> str | None:
    name = getattr(strategy, "name", None)
    return name if isinstance(name, str) else None


class TimeoutRejectedError(RejectedError, TimeoutError):
    """The call ran past its `Timeout`."""


class _TryLaterError(RejectedError):
    def __init__(self, message: str = "", retry_after: float | None = None) -> None:
        super().__init__(message)
        self.retry_after = retry_after


class CircuitOpenError(_TryLaterError):
    """The circuit is open. `retry_after` is the seconds until it may let a call through.

    Its `__cause__` is the error that opened the circuit, or describes the result or slow call that
    did.
    """


class RateLimitRejectedError(_TryLaterError):
    """The rate limit is spent. `retry_after` is the seconds until there are enough permits."""


class ConcurrencyRejectedError(RejectedError):
    """Every place is taken and the queue is full."""


class NotRepeatableError(RejectedError):
    """A strategy called again, after an attempt had said that this would not be safe."""


class MisuseError(CarpoolError, TypeError):
    """A pipeline was asked for what it cannot do. No strategy retries or replaces this."""


class NeedsLoopError(MisuseError):
    """A blocking call met something that only an event loop can run."""


class Misuse(BaseException):
    """Carries a `MisuseError` past strategies that would retry or hide it."""


class Stopped(RuntimeError):
    """Stands in for its cause, a StopIteration, which cannot leave a coroutine."""


def original(error: Exception) -> Exception:
    """The error as the user's function raised it."""
    cause = error.__cause__
    return cause if type(error) is Stopped and isinstance(cause, StopIteration) else error


def name_of(fn: object) -> str:
    """Never a repr, which could show arguments."""
    while isinstance(fn, functools.partial):
        fn = fn.func
    name = getattr(fn, "__qualname__", None)
    return name if isinstance(name, str) else type(fn).__qualname__


def needs_a_loop(fn: object) -> NeedsLoopError:
    return NeedsLoopError(
        f"{name_of(fn)} gives a coroutine or a future, which a blocking call cannot await. "
        "Use `await pipeline.execute(...)`, or decorate an `async def` function."
    )


def needs_a_stream(fn: object) -> MisuseError:
    return MisuseError(
        f"{name_of(fn)} is a generator function: its body would run after the call has returned, "
        "unprotected. Use `pipeline.stream(...)`, or `stream_sync` in blocking code."
    )
