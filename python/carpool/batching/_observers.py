"""Lets tracing and metrics see every batch of a process."""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

from carpool._core.observers import Observers
from carpool._native import Batch, observe

_log = logging.getLogger("carpool")


@dataclasses.dataclass(frozen=True, slots=True)
class BatchInfo:
    """What an observer learns of a batch. It holds no item and no key."""

    name: str
    """The batcher's name."""
    size: int
    """The number of items."""
    queue_time: float
    """The seconds since its oldest load was made."""
    callers: Sequence[contextvars.Context]
    """For each `load()` or `load_many()` that waits for it, a copy of that caller's context."""


OBSERVERS: Observers[BatchInfo] = Observers()
_CHANGING = threading.RLock()


def observe_batches(
    observer: Callable[[BatchInfo], AbstractContextManager[object] | None],
) -> Callable[[], None]:
    """Call `observer` for every batch of every batcher and drop-in loader in this process.

    If it returns a context manager, that is entered around the pipeline and the bulk call, in the
    batch's own task or thread. It sees their error, but cannot suppress it. The observer's own
    errors are logged. Each half of a split batch is observed as a batch.

    Returns:
        A function that removes the observer.
    """

    def remove() -> None:
        with _CHANGING:
            forget()
            observe(bool(OBSERVERS))

    with _CHANGING:
        forget = OBSERVERS.add(observer)
        observe(True)
    return remove


@contextlib.contextmanager
def observed(batch: Batch, name: str) -> Iterator[None]:
    info = BatchInfo(name, len(batch), batch.queue_time(), batch.contexts())
    with contextlib.ExitStack() as stack:
        for manager in OBSERVERS.notify(info):
            if manager is not None:
                with _logging_errors():
                    manager.__enter__()
                    stack.push(_harmless(manager.__exit__))
        yield


def _harmless(leave: Callable[..., object]) -> Callable[..., None]:
    def leave_harmlessly(*error: Any) -> None:
        with _logging_errors():
            leave(*error)

    return leave_harmlessly


@contextlib.contextmanager
def _logging_errors() -> Iterator[None]:
    try:
        yield
    except Exception:
        _log.exception("an observer of batches failed")
