"""Batches in the test's own thread."""

import contextlib
from collections.abc import Iterator

from carpool.batching._workers import INLINE


@contextlib.contextmanager
def inline() -> Iterator[None]:
    """Have every `ThreadBatcher` run this thread's loads at once, in this thread.

    The bulk function then shares the test's database connection, and so sees the uncommitted rows
    of a Django `TestCase`. Each `load()`, `load_many()` or `submit()` makes its own batches, with
    no `max_wait`. Use it in a `with` statement, or as a decorator.
    """
    token = INLINE.set(True)
    try:
        yield
    finally:
        INLINE.reset(token)
