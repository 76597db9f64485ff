"""The base of carpool's errors. Each of them is also the built-in that one would catch."""

from typing import Any


def _rebuild(kind: type[BaseException], args: tuple[object, ...]) -> BaseException:
    # TimeoutError brings OSError's layout, which only its own __new__ may allocate.
    error = (OSError if issubclass(kind, OSError) else kind).__new__(kind)
    error.args = args
    return error


class CarpoolError(Exception):
    """The base of every error that carpool defines."""

    def __reduce__(self) -> tuple[Any, ...]:
        # Skips __init__, so a subclass survives pickling whatever arguments it takes.
        return _rebuild, (type(self), self.args), self.__dict__


class AbortedError(CarpoolError, RuntimeError):
    """The work was given up: the default reason of a `Signal`."""

    def __init__(self, message: str = "the work was aborted") -> None:
        super().__init__(message)
