"""Lines up what the bulk call returned with the items it was given."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

from carpool._core.errors import AbortedError
from carpool._native import Batch
from carpool.batching._errors import BatchResultError, MissingResultError
from carpool.batching._settings import NO_DEFAULT, Settings

# Raised in a caller, these would look like its own cancellation or the program's end.
_NOT_FOR_CALLERS = (asyncio.CancelledError, GeneratorExit, KeyboardInterrupt, SystemExit)


def for_callers(error: BaseException, name: str) -> BaseException:
    """What to fail loads with, for an error that the bulk call raised or returned."""
    if not isinstance(error, _NOT_FOR_CALLERS):
        return error
    aborted = AbortedError(f"the bulk call of {name!r} ended with {type(error).__name__}")
    aborted.__cause__ = error
    return aborted


def line_up(results: Any, batch: Batch, settings: Settings) -> list[Any]:
    """One entry for each item, in order. An exception among them fails its item."""
    if not settings.results:
        return [None] * len(batch)
    if type(results) is list and len(results) == len(batch):
        return results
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


def _length_by_position(results: Any) -> int | None:
    """The length of `results`, if `results[0]` is its first entry."""
    if isinstance(results, str | bytes | bytearray | memoryview):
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
        try:
            return results[key]
        except KeyError:
            pass
        if settings.default_factory is not None:
            return settings.default_factory()
    except Exception as error:
        return error
    if settings.default is NO_DEFAULT:
        return MissingResultError(key, settings.name)
    return settings.default
