"""Checks for the arguments of `Migrations`."""

import copy
import inspect
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

from carpool._core.options import function, wrong_type
from carpool.batching import BatchSizer
from carpool.migrations._model.definition import Definition
from carpool.migrations._model.specs import Limits, Range, checked_name, limits_in_force
from carpool.migrations.stores._protocol import Selection

_T = TypeVar("_T")
AnyDefinition = TypeVar("AnyDefinition", bound=Definition)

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


def _several(value: object, kind: type, argument: str, wanted: str) -> tuple[Any, ...]:
    items = (value,) if isinstance(value, kind) or not isinstance(value, Iterable) else tuple(value)
    if not all(isinstance(item, kind) for item in items):
        raise wrong_type(argument, wanted, value)
    return items


def selection(
    table: str, ranges: object, where: object, columns: object, set_: object = None
) -> Selection:
    walked: tuple[Range, ...] = ()
    if ranges is not None:
        walked = _several(ranges, Range, "ranges", "a Range or a list of them")
        if not 0 < len(walked) <= _MOST_RANGES:
            raise ValueError(
                f"ranges must hold 1 to {_MOST_RANGES} ranges, not {len(walked)}. "
                "None walks the whole table."
            )
    if not isinstance(where, str | Mapping | None):
        raise wrong_type("where", "SQL text or a MongoDB filter", where)
    if isinstance(where, str) and not where.strip():
        raise ValueError("where is blank. None selects every row.")
    names = None if columns is None else _several(columns, str, "columns", "a list of names")
    return Selection(checked_name(table, "table"), walked, copy.deepcopy(where), names, set_)


def set_(value: object) -> object:
    if not isinstance(value, str | Mapping | list):
        raise wrong_type("set", "SQL text, or a MongoDB update document or pipeline", value)
    if not (value.strip() if isinstance(value, str) else value):
        raise ValueError("set is empty")
    return copy.deepcopy(value)


def step_limits(limits: object) -> dict[str, float]:
    if isinstance(limits, Limits):
        return limits_in_force(limits)
    if not isinstance(limits, Mapping):
        raise wrong_type("limits", "a mapping of metric names to limits", limits)
    in_force = {name: limit for name, limit in limits.items() if limit not in (None, math.inf)}
    return dict(BatchSizer(in_force).limits)
