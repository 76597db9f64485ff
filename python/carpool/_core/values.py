"""Values that are used up or changed by use, so that two uses must not share one."""

import copy
import io
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import AsyncIterator, Coroutine, Iterator
from typing import Any, TypeVar

_T = TypeVar("_T")

_SCALARS = frozenset([str, bytes, int, float, bool, type(None)])
_DICTS = frozenset([dict, defaultdict, OrderedDict, Counter])
_FLAT = frozenset([set, bytearray, io.BytesIO, io.StringIO])


def is_one_shot(value: Any) -> bool:
    """Whether reading it uses it up, as with a generator, a file or a coroutine."""
    if isinstance(value, io.IOBase | Coroutine):
        return True
    if isinstance(value, Iterator):
        return iter(value) is value  # a mock has the methods, and is no iterator
    if isinstance(value, AsyncIterator):
        return aiter(value) is value
    own = getattr(value, "__dict__", None)
    if type(own) is not dict:
        return False
    # Temporary files, uploads, and the unread responses of requests and httpx.
    raw = own.get("raw")
    inner = own.get("file", None if isinstance(raw, io.BytesIO) else raw)
    is_open = isinstance(inner, io.IOBase) and not inner.closed
    return is_open or own.get("is_stream_consumed") is False


def one_shots_in(*values: object) -> Iterator[Any]:
    """Those among `values`, and at any depth of the built-in containers among them."""
    stack, seen = list(values), set()
    while stack:
        value = stack.pop()
        if type(value) in _SCALARS or id(value) in seen:
            continue
        if isinstance(value, list | tuple | set | frozenset | deque | dict):
            seen.add(id(value))
            stack.extend(value.values() if isinstance(value, dict) else value)
        elif is_one_shot(value):
            yield value


def own_copy(value: _T) -> _T:
    """`value`, with a copy of each built-in container, buffer and numpy array in it.

    Any other object may stand for something that must not be copied, so it stays shared.
    """
    return value if type(value) in _SCALARS else _copy(value, {})


def _copy(value: Any, copies: dict[int, Any]) -> Any:
    kind = type(value)
    own: Any
    if id(value) in copies:
        return copies[id(value)]
    if kind is list or kind is deque:
        own = copies[id(value)] = [] if kind is list else deque(maxlen=value.maxlen)
        own.extend(_copy(each, copies) for each in value)
    elif kind in _DICTS:
        own = copies[id(value)] = value.copy()
        for key, each in value.items():
            own[key] = _copy(each, copies)
    elif kind is tuple or (isinstance(value, tuple) and hasattr(kind, "_make")):
        parts = [_copy(each, copies) for each in value]
        is_same = all(new is old for new, old in zip(parts, value, strict=True))
        own = value if is_same else getattr(kind, "_make", tuple)(parts)
    elif kind in _FLAT or kind is getattr(sys.modules.get("numpy"), "ndarray", None):
        own = copies[id(value)] = copy.copy(value)
    else:
        own = value
    return own
