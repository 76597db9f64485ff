"""Copies results out of buffers that the bulk function may write to again."""

from __future__ import annotations

import copy
import functools
import sys
from typing import Any

from carpool._native import samples

# Rows are looked for among the results, and inside each result, as in `list(zip(labels, rows))`.
_DEPTH = 2
_CONTAINERS = (list, tuple, dict)
_SCALARS = frozenset([int, float, str, bytes, bool, type(None)])
_ARRAYS = {("numpy", "ndarray"), ("numpy", "void"), ("torch", "Tensor"), ("builtins", "memoryview")}


def detached(results: Any, *, kept: bool) -> Any:
    """`results`, with no view of an array or tensor that its maker still has.

    If they are `kept` while the function may run again, its list or dict is copied too.
    """
    if _has_view(results, _DEPTH):
        return _copied(results, _DEPTH)
    return results.copy() if kept and type(results) in (list, dict) else results


def _has_view(value: Any, depth: int) -> bool:
    """Looks into only one entry of each type, so that it costs next to nothing for each item."""
    if not isinstance(value, _CONTAINERS):
        kind: type = type(value)
        return _is_array(kind)
    if not depth:
        return False
    if type(value) is not list:
        value = list(value.values() if isinstance(value, dict) else value)
    for entry in samples(value):
        if type(entry) not in _SCALARS and _has_view(entry, depth - 1):
            return True
    return False


@functools.lru_cache(maxsize=256)
def _is_array(kind: type) -> bool:
    return any((base.__module__, base.__name__) in _ARRAYS for base in kind.__mro__)


def _copied(value: Any, depth: int) -> Any:
    if depth and isinstance(value, _CONTAINERS):
        if isinstance(value, dict):
            mapping = copy.copy(value)
            mapping.update({key: _copied(entry, depth - 1) for key, entry in value.items()})
            return mapping
        entries = [_copied(entry, depth - 1) for entry in value]
        if type(value) in (list, tuple):
            return type(value)(entries)
        return value._make(entries) if hasattr(value, "_make") else value
    # Nothing can be an array unless its library has been imported.
    numpy, torch = sys.modules.get("numpy"), sys.modules.get("torch")
    if numpy is not None and isinstance(value, numpy.ndarray | numpy.void):
        # An entry that owns its memory is no row of anything, and a mapped file may be huge.
        is_shared = depth == _DEPTH or value.base is not None
        return value.copy() if is_shared and not isinstance(value, numpy.memmap) else value
    if torch is not None and isinstance(value, torch.Tensor):
        return value.clone()
    if type(value) is memoryview and value.format == "B" and value.ndim == 1:
        return value if value.readonly else memoryview(bytearray(value))
    return value
