"""The special values of a patch, and copying, comparing and sizing any value."""

import copy
import enum
import functools
from collections.abc import Iterable, Mapping
from typing import Any, Final, TypeAlias

import numpy as np

from carpool._native import same_values, total_size

Row: TypeAlias = dict[str, Any]

_SCALAR_BYTES = 8
_SCALARS = frozenset({int, float, bool, type(None)})
_UNCHANGING = _SCALARS | {str, bytes}
_CHANGING = dict, list, bytearray, np.ndarray


class Special(enum.Enum):
    """An enum, so that each value keeps its identity through pickling and copying."""

    DELETE = "DELETE"
    UNSET = "UNSET"
    JSON_NULL = "JSON_NULL"

    def __repr__(self) -> str:
        return self.name

    __str__ = __repr__

    def __bool__(self) -> bool:
        return self is Special.DELETE


DELETE: Final = Special.DELETE
"""Returned by a migration's function, it deletes the row."""
UNSET: Final = Special.UNSET
"""As a value in a patch, it removes a MongoDB field. In SQL it writes NULL."""
JSON_NULL: Final = Special.JSON_NULL
"""JSON's `null` as the whole value of a JSON column, where None is SQL's NULL."""


def own_copy(value: Any) -> Any:
    """A copy that no later edit of `value` reaches, at any depth."""
    kind = type(value)
    if kind is dict:
        if _UNCHANGING.issuperset(map(type, value.values())):
            return value.copy()
        return {name: own_copy(item) for name, item in value.items()}
    if kind is list:
        return value.copy() if _UNCHANGING.issuperset(map(type, value)) else [*map(own_copy, value)]
    return copy.deepcopy(value) if isinstance(value, _CHANGING) else value


def _same_text(one: Any, other: Any) -> bool:
    state = [getattr(each, "__dict__", None) for each in (one, other)]
    return repr(one) == repr(other) and state[0] == state[1]


same = functools.partial(same_values, _same_text)
"""Whether a value is just as it was read. Unlike `==`, it tells 1 from 1.0, and NaN is itself."""


def size_of(value: Any) -> int:
    """The length of text (as UTF-8) and of binary data, and 8 for any other scalar."""
    if type(value) in _SCALARS:
        return _SCALAR_BYTES
    if isinstance(value, str):
        return len(value) if value.isascii() else len(value.encode(errors="replace"))
    if isinstance(value, list | tuple):
        return size_of_all(value)
    if isinstance(value, dict | Mapping):
        return size_of_all(value) + size_of_all(value.values())
    if isinstance(value, bytes | bytearray | memoryview):
        return len(value)
    return _SCALAR_BYTES


def size_of_all(values: Iterable[Any]) -> int:
    """The sum of `size_of`, with no Python call for most values, or for rows of them."""
    return total_size(values, size_of)
