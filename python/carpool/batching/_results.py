"""Lines up what the bulk call returned with the items it was given."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from carpool._native import Batch
from carpool.batching._errors import BatchResultError, MissingResultError

if TYPE_CHECKING:
    from carpool.batching._settings import Settings

NO_DEFAULT: Any = object()


def line_up(results: Any, batch: Batch, settings: Settings) -> list[Any]:
    """One entry for each item, in order. An exception among them fails its item."""
    if not settings.results:
        return [None] * len(batch)
    if type(results) is not list:
        if isinstance(results, Mapping):
            return _by_key(results, batch, settings)
        if not _is_positional(results):
            kind = "None" if results is None else f"a {type(results).__name__}"
            raise BatchResultError(
                f"the bulk call returned {kind}. It must return a sequence with one entry for "
                "each item, or a mapping by key; for a write with no results, pass results=False."
            )
        results = list(results)
    if len(results) != len(batch):
        raise BatchResultError(
            f"the bulk call returned {len(results)} results for {len(batch)} items. If it can "
            "skip or reorder items, give the batcher a key= and return a mapping."
        )
    return results  # type: ignore[no-any-return]


def _is_positional(results: object) -> bool:
    # Whoever returns an array has imported numpy, and nobody else should pay for that.
    if (numpy := sys.modules.get("numpy")) and isinstance(results, numpy.ndarray):
        return bool(results.ndim)
    return isinstance(results, Sequence) and not isinstance(
        results, str | bytes | bytearray | memoryview
    )


def _by_key(results: Mapping[Any, Any], batch: Batch, settings: Settings) -> list[Any]:
    if settings.key is None:
        raise BatchResultError(
            "the bulk call returned a mapping, but the batcher has no key to look results up by. "
            "Pass key=carpool.identity if each item is its own key."
        )
    if type(results) is dict:
        with contextlib.suppress(Exception):
            return [results[key] for key in batch.keys]
    return [_entry(results, key, settings) for key in batch.keys]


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
    return MissingResultError(key) if settings.default is NO_DEFAULT else settings.default
