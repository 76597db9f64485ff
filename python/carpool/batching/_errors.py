"""The errors of batchers and sizers."""

import contextlib
import types

from carpool._core.errors import CarpoolError


class BatchResultError(CarpoolError, ValueError, TypeError):
    """What the bulk call returned cannot be matched to its items."""


class MissingResultError(CarpoolError, KeyError):
    """The mapping that the bulk call returned has no entry for `key`."""

    batcher: str | None = None

    def __init__(self, key: object, batcher: str | None = None) -> None:
        super().__init__(key)
        self.key = key
        self.batcher = batcher

    def __str__(self) -> str:
        batch = "the batch" if self.batcher is None else f"the batch of {self.batcher!r}"
        return (
            f"{batch} returned no result for key {self.key!r}. "
            "Give the batcher a default= if that is expected."
        )


class QueueFullError(CarpoolError, RuntimeError):
    """A load was refused because the batcher is at `max_pending`."""


class QueueTimeoutError(CarpoolError, TimeoutError):
    """A load was not sent within the batcher's `max_queue_time`, and never will be."""


def stale(batcher: str, seconds: float) -> QueueTimeoutError:
    return QueueTimeoutError(
        f"the batcher {batcher!r} is overloaded: it did not send this load within "
        f"its max_queue_time of {seconds:g} s. Try again later."
    )


class BatcherClosedError(CarpoolError, RuntimeError):
    """A load was made after the batcher was closed, or a close or an exit cut it off."""


class BatchSizeExhaustedError(CarpoolError, RuntimeError):
    """A batch of one item failed, so there is nothing left to halve."""

    def __init__(self, metric: str | None = None) -> None:
        cause = "failed" if metric is None else f"crossed the {metric!r} limit"
        super().__init__(f"a batch of one item {cause}, and no batch is smaller")
        self.metric = metric


def seal(error: BaseException) -> BaseException:
    """Callers share `error`. If it comes out of a task into one's `except` block, which no load can
    see, Python chains that caller's exception to it. This keeps that out of every traceback.
    """
    if not error.__suppress_context__:
        # A cause is shown in place of the context. Not an assignment, which may be refused.
        object.__setattr__(error, "__cause__", error.__context__)
    return error


def copy_of(error: BaseException) -> BaseException:
    """An error like this one, or this one if its class cannot be copied. Native code calls this."""
    kind = type(error)
    try:
        # With no `__init__`, whose arguments need not be `args`.
        copy = kind.__new__(kind, *error.args)
    except Exception:
        return error
    vars(copy).update(vars(error))
    if notes := vars(error).get("__notes__"):
        vars(copy)["__notes__"] = list(notes)
    for base in kind.__mro__:
        for name, field in vars(base).items():
            is_field = isinstance(field, types.MemberDescriptorType | types.GetSetDescriptorType)
            if is_field and name not in ("__dict__", "__class__"):
                with contextlib.suppress(AttributeError, TypeError):  # unset, or read-only
                    if (value := field.__get__(error)) is not None:
                        field.__set__(copy, value)
    if copy.__cause__ is None and copy.__context__ is None:
        object.__setattr__(copy, "__suppress_context__", False)  # See `seal`.
    return copy if type(copy) is kind else error
