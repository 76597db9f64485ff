"""Checks for the arguments of `Migrations`."""

import copy
import inspect
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, TypeVar

from carpool._core.options import function, whole_number, wrong_type
from carpool.batching import BatchSizer
from carpool.migrations._model.specs import Limits, Range, limits_in_force
from carpool.migrations.stores._registry import Address, checked_url

_T = TypeVar("_T")

_MOST_RANGES = 500


def instance(value: _T, kind: type, argument: str) -> _T:
    if not isinstance(value, kind):
        raise wrong_type(argument, f"of type {kind.__name__}", value)
    return value


def optional(check: Callable[[Any, str], _T], value: object, argument: str) -> _T | None:
    return None if value is None else check(value, argument)


def takes(fn: Callable[..., object], *arguments: str) -> None:
    try:
        signature = inspect.signature(function(fn, "fn"), follow_wrapped=False)
    except ValueError:
        return
    try:
        signature.bind(*arguments)
    except TypeError:
        raise TypeError(f"fn must take ({', '.join(arguments)}), not {signature}") from None


def several(value: object, kind: type, argument: str, wanted: str) -> tuple[Any, ...]:
    items = (value,) if isinstance(value, kind) or not isinstance(value, Iterable) else tuple(value)
    if not all(isinstance(item, kind) for item in items):
        raise wrong_type(argument, wanted, value)
    return items


def ranges(value: object) -> tuple[Range, ...]:
    if value is None:
        return ()
    walked = several(value, Range, "ranges", "a Range or a list of them")
    if not 0 < len(walked) <= _MOST_RANGES:
        raise ValueError(
            f"ranges must hold 1 to {_MOST_RANGES} ranges, not {len(walked)}. "
            "None walks the whole table."
        )
    return walked


def condition(value: object, argument: str) -> object:
    if not isinstance(value, str | Mapping):
        raise wrong_type(argument, "SQL text or a MongoDB filter", value)
    if isinstance(value, str) and not value.strip():
        raise ValueError(f"{argument} is blank. Give a condition, or leave it out.")
    return copy.deepcopy(value)


def columns(value: object, argument: str) -> tuple[str, ...]:
    return several(value, str, argument, "a list of names")


def parallelize(value: object) -> bool | int:
    return value if isinstance(value, bool) else whole_number(value, "parallelize")


def dry_run(value: object) -> bool | Literal["all"]:
    if isinstance(value, bool):
        return value
    if value != "all":
        raise wrong_type("dry_run", 'True, False or "all"', value)
    return "all"


def replicas(value: object) -> tuple[Address, ...]:
    listed = isinstance(value, Iterable) and not isinstance(value, str | tuple)
    # SQLAlchemy's URL is a named tuple.
    urls: Any = value if listed or type(value) is tuple else [value]
    return tuple(Address.of(checked_url(url)) for url in urls)


def set_(value: object) -> object:
    if not isinstance(value, str | Mapping | list):
        raise wrong_type("set", "SQL text, or a MongoDB update document or pipeline", value)
    if not (value.strip() if isinstance(value, str) else value):
        raise ValueError("set is empty")
    return copy.deepcopy(value)


def step_limits(limits: object) -> dict[str, float]:
    if isinstance(limits, Limits):
        return {k: v for k, v in limits_in_force(limits).items() if k != "lock_time"}
    if not isinstance(limits, Mapping):
        raise wrong_type("limits", "a mapping of metric names to limits", limits)
    in_force = {name: limit for name, limit in limits.items() if limit not in (None, math.inf)}
    return dict(BatchSizer(in_force).limits)
