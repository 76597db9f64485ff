"""Checks for options. Each returns the value to keep, or raises naming the argument."""

import functools
import inspect
import math
import numbers
import operator
import reprlib
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias, TypeVar

_T = TypeVar("_T")

ErrorFilter: TypeAlias = (
    type[BaseException] | Iterable[type[BaseException]] | Callable[[Any], object]
)


def wrong_type(name: str, wanted: str, value: object) -> TypeError:
    return TypeError(f"{name} must be {wanted}, not {reprlib.repr(value)}")


def whole_number(value: Any, name: str, *, least: int = 1) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise wrong_type(name, "an integer", value)
    number = operator.index(value)
    if number < least:
        raise ValueError(f"{name} must be at least {least}, not {number}")
    return number


def _real(value: object, name: str) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise wrong_type(name, "a number", value)
    try:
        return float(value)
    except OverflowError:
        return math.inf


def positive_number(value: object, name: str) -> float:
    """A finite number above zero."""
    number = _real(value, name)
    if not 0 < number < math.inf:
        raise ValueError(f"{name} must be a finite number above zero, not {number:g}")
    return number


def non_negative_number(value: object, name: str) -> float:
    """A finite number, zero or more."""
    number = _real(value, name)
    if not 0 <= number < math.inf:
        raise ValueError(f"{name} must be a finite number, zero or more, not {number:g}")
    return number


def flag(value: object, name: str) -> bool:
    if not isinstance(value, bool):
        raise wrong_type(name, "True or False", value)
    return value


def function(value: _T, name: str) -> _T:
    if not callable(value):
        raise wrong_type(name, "callable", value)
    return value


def is_kind(kind: Callable[[object], bool], fn: object) -> bool:
    """Test a function, or the method that makes an object callable."""
    while isinstance(fn, functools.partial):
        fn = fn.func
    return kind(fn) or kind(type(fn).__call__)


def plain_function(value: _T, name: str) -> _T:
    """A callable whose result is used at once, so `async def` cannot work; or None."""
    if value is not None and is_kind(inspect.iscoroutinefunction, function(value, name)):
        raise TypeError(f"{name} must be a plain function: its result is never awaited")
    return value


class ErrorTypes:
    """A predicate that matches exceptions of these types."""

    def __init__(self, kinds: tuple[type[BaseException], ...]) -> None:
        self.kinds = kinds

    def __call__(self, error: BaseException) -> bool:
        return isinstance(error, self.kinds)


def error_filter(value: Any, name: str) -> Callable[[BaseException], object]:
    """Exception types (one, several, or `A | B`) or a predicate, as a predicate."""
    if isinstance(value, type):
        kinds: tuple[Any, ...] = (value,)
    elif hasattr(value, "__args__"):
        kinds = value.__args__
    elif callable(value):
        predicate: Callable[[BaseException], object] = plain_function(value, name)
        return predicate
    else:
        kinds = tuple(value) if isinstance(value, tuple | list | set | frozenset) else (value,)
    if not all(isinstance(kind, type) and issubclass(kind, BaseException) for kind in kinds):
        raise wrong_type(name, "exception types or a predicate on the exception", value)
    return ErrorTypes(kinds)
