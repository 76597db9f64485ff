"""Lines up what the bulk call returned with the items it was given."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import types
from collections.abc import Callable, Mapping, Sequence, Set
from typing import Any, NamedTuple

from carpool._core.errors import AbortedError
from carpool._core.values import own_copy
from carpool._native import Batch, samples
from carpool.batching._errors import BatchResultError, MissingResultError, seal
from carpool.batching._settings import NO_DEFAULT, Settings

# Raised in a caller, these would look like its own cancellation or the program's end.
_NOT_FOR_CALLERS = (asyncio.CancelledError, GeneratorExit, KeyboardInterrupt, SystemExit)
# Work that has not been done yet, and that nobody will do.
_UNDONE = (types.GeneratorType, types.AsyncGeneratorType, types.CoroutineType, map, filter)
_TEXT = (str, bytes, bytearray, memoryview)


class Reordered(NamedTuple):
    """What a bulk call returned after it had changed the order of its list."""

    results: Any


class _Missing(BaseException):
    """The entry for a key that has a default, which is made anew for each caller."""

    def __init__(self, make: Callable[[], Any]) -> None:
        self.make = make


def for_callers(error: BaseException, name: str) -> BaseException:
    """What to fail loads with, for an error that the bulk call raised or returned."""
    if not isinstance(error, _NOT_FOR_CALLERS):
        return error
    aborted = AbortedError(f"the bulk call of {name!r} ended with {type(error).__name__}")
    aborted.__cause__ = error
    return aborted


def for_one_caller(entry: BaseException, name: str) -> Any:
    """The result, or the error, for an entry of `line_up` that is an exception."""
    answer = entry.make() if isinstance(entry, _Missing) else entry
    return seal(for_callers(answer, name)) if isinstance(answer, BaseException) else answer


def line_up(results: Any, batch: Batch, settings: Settings) -> list[Any]:
    """One entry for each item, in order. An exception among them fails its item."""
    if type(results) is list and settings.results and len(results) == len(batch):
        return results
    if reordered := type(results) is Reordered:
        results = results.results
    if not settings.results and not _errors_in(results, settings):
        return [None] * len(batch)
    if reordered and not isinstance(results, Mapping):
        raise BatchResultError(
            f"the bulk call of {settings.name!r} changed the order of its list, so its results "
            "cannot be matched to their items. Sort a copy, and return results in the order given; "
            "or give the batcher a key= and return a mapping."
        )
    if settings.results:
        return _entries(results, batch, settings)
    try:
        entries = _entries(results, batch, settings)
        errors = [each if isinstance(each, BaseException) else None for each in entries]
        if {*map(id, _errors_in(results, settings))} <= {*map(id, errors)}:
            return errors
    except BatchResultError:
        pass
    # Some write has failed, and there is no telling which.
    return [_errors_in(results, settings)[0]] * len(batch)


def _errors_in(results: Any, settings: Settings) -> list[BaseException]:
    """The failures that a write returned. Anything else that it returns means nothing."""
    entries = [results]
    if isinstance(results, Mapping):
        entries = list(results.values())
    elif _may_hold_errors(results):
        entries = list(results)
    kinds = samples(entries)
    if undone := [each for each in kinds if isinstance(each, _UNDONE)]:
        for each in entries:
            if isinstance(each, types.CoroutineType):
                each.close()
        raise BatchResultError(
            f"the bulk call of {settings.name!r} returned a {type(undone[0]).__name__} that has "
            "not been run, so nothing was stored. Await it, or loop over it, before returning."
        )
    if not any(isinstance(each, BaseException) for each in kinds):
        return []
    return [each for each in entries if isinstance(each, BaseException)]


def _may_hold_errors(results: Any) -> bool:
    if isinstance(results, Sequence | Set):
        return not isinstance(results, (*_TEXT, range))
    is_array = hasattr(type(results), "dtype") and getattr(results, "ndim", 0) == 1
    return is_array and str(results.dtype) == "object"


def _entries(results: Any, batch: Batch, settings: Settings) -> list[Any]:
    if settings.results and isinstance(results, tuple) and any(map(_is_column, results)):
        raise BatchResultError(
            f"the bulk call of {settings.name!r} returned a tuple of lists or arrays. If they are "
            "columns, such as (labels, scores), return list(zip(labels, scores)). If each is one "
            "item's result, return a list."
        )
    if isinstance(results, Mapping):
        return _by_key(results, batch, settings)
    if (count := _length_by_position(results)) is None:
        kind = "None" if results is None else f"a {type(results).__name__}"
        raise BatchResultError(
            f"the bulk call returned {kind}, in {settings.name!r}. It must return a sequence or an "
            "array with one entry for each item, or a mapping by key; for a write with no results, "
            "pass results=False."
        )
    if count != len(batch):
        raise BatchResultError(
            f"the bulk call returned {count} results for {len(batch)} items, in {settings.name!r}. "
            "If it can skip or reorder items, give the batcher a key= and return a mapping."
        )
    return list(results) if isinstance(results, Sequence) else [results[at] for at in range(count)]


def _is_column(entry: object) -> bool:
    return isinstance(entry, list) or bool(hasattr(type(entry), "shape") and entry.shape)  # type: ignore[attr-defined]


def _length_by_position(results: Any) -> int | None:
    """The length of `results`, if `results[0]` is its first entry."""
    if isinstance(results, _TEXT):
        return None
    # A data frame's index picks a column, and that of a pandas Series picks a label.
    labelled = hasattr(type(results), "columns") or hasattr(type(results), "keys")
    if not isinstance(results, Sequence) and (labelled or not hasattr(results, "__getitem__")):
        return None
    try:
        return len(results)
    except TypeError:  # as an array with no dimensions raises
        return None


def _by_key(results: Mapping[Any, Any], batch: Batch, settings: Settings) -> list[Any]:
    if settings.key is None:
        raise BatchResultError(
            f"the bulk call returned a mapping, but the batcher {settings.name!r} has no key to "
            "look results up by. Pass key=carpool.identity if each item is its own key."
        )
    keys = batch.keys()
    if type(results) is dict:
        with contextlib.suppress(Exception):
            return [results[key] for key in keys]
    return [_entry(results, key, settings) for key in keys]


def _entry(results: Mapping[Any, Any], key: object, settings: Settings) -> Any:
    try:
        return results[key]
    except KeyError:
        pass
    except Exception as error:
        return error
    if not settings.results:
        return None
    if settings.default_factory is not None:
        return _Missing(settings.default_factory)
    if settings.default is NO_DEFAULT:
        return MissingResultError(key, settings.name)
    if settings.default is None:
        return None
    return _Missing(functools.partial(own_copy, settings.default))
