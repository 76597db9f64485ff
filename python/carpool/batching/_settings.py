"""The options that `Batcher`, `ThreadBatcher` and `@batched` share, checked once."""

from __future__ import annotations

import contextvars
import sys
from collections.abc import Awaitable, Callable, Hashable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from typing import TYPE_CHECKING, Any, TypeAlias, TypedDict, TypeVar

from carpool._core.clock import Clock, check_clock
from carpool._core.context import AMBIENT
from carpool._core.durations import Duration, to_seconds
from carpool._core.options import (
    ErrorFilter,
    error_filter,
    flag,
    plain_function,
    positive_number,
    whole_number,
    wrong_type,
)
from carpool._native import identity
from carpool.batching._nesting import holders_of
from carpool.batching._results import NO_DEFAULT
from carpool.batching._sizer import BatchSizer
from carpool.batching._split import PassBy
from carpool.resilience import Pipeline

if TYPE_CHECKING:
    from numpy.typing import NDArray

_Result = TypeVar("_Result")

Results: TypeAlias = (
    "Sequence[_Result | BaseException] | Mapping[Any, _Result | BaseException] "
    "| NDArray[Any] | None"
)
AsyncResults: TypeAlias = "Awaitable[Results[_Result]] | Results[_Result]"


# It has no strategies, so it never reads its clock; it gives each call a `current_context()`.
_JUST_CALL = Pipeline()


class Options(TypedDict, total=False):
    """The optional arguments of `Settings`, for the signatures that pass them on."""

    key: Callable[[Any], Hashable] | None
    pipeline: Pipeline | None
    default: Any
    default_factory: Callable[[], Any] | None
    results: bool
    weight: Callable[[Any], float] | None
    max_weight: float | None
    partition: Callable[[Any], Hashable] | None
    max_concurrency: int | None
    lock: AbstractAsyncContextManager[Any] | AbstractContextManager[Any] | None
    max_pending: int | None
    sizer: BatchSizer | None
    split_on: ErrorFilter | None
    clock: Clock | None


def _count(value: object, name: str) -> int:
    return min(whole_number(value, name), sys.maxsize)


def _instance(value: Any, name: str, kind: type) -> Any:
    if value is not None and not isinstance(value, kind):
        raise wrong_type(name, f"a {kind.__name__}", value)
    return value


class Settings:
    """Native code reads the attributes that `entry.rs` names."""

    def __init__(
        self,
        blocking: bool,
        /,
        *,
        max_size: int,
        max_wait: Duration,
        key: Callable[[Any], Hashable] | None = None,
        pipeline: Pipeline | None = None,
        default: Any = NO_DEFAULT,
        default_factory: Callable[[], Any] | None = None,
        results: bool = True,
        weight: Callable[[Any], float] | None = None,
        max_weight: float | None = None,
        partition: Callable[[Any], Hashable] | None = None,
        max_concurrency: int | None = None,
        lock: Any = None,
        max_pending: int | None = None,
        sizer: BatchSizer | None = None,
        split_on: ErrorFilter | None = None,
        clock: Clock | None = None,
    ) -> None:
        self.max_size = _count(max_size, "max_size")
        self.max_wait = to_seconds(max_wait, "max_wait")
        self.max_pending = None if max_pending is None else _count(max_pending, "max_pending")
        self.clock = check_clock(clock)

        self.key = plain_function(key, "key")
        self.item_is_key = key is identity
        self.partition = plain_function(partition, "partition")
        self.weight = plain_function(weight, "weight")
        self.max_weight = None if max_weight is None else positive_number(max_weight, "max_weight")
        if max_weight is not None and weight is None:
            raise ValueError("max_weight needs weight=, the function that weighs an item")

        self.results = flag(results, "results")
        self.default = default
        self.default_factory = plain_function(default_factory, "default_factory")
        if default is not NO_DEFAULT and default_factory is not None:
            raise ValueError("give default or default_factory, not both")

        if max_concurrency is None and blocking:
            max_concurrency = 1
        self.capped = max_concurrency is not None
        self.places = _count(max_concurrency, "max_concurrency") if self.capped else sys.maxsize

        if lock is not None and not hasattr(type(lock), "__enter__" if blocking else "__aenter__"):
            kind = "a threading.Lock" if blocking else "an asyncio.Lock"
            raise wrong_type("lock", f"a context manager such as {kind}", lock)
        self.lock = lock
        self.holders = None if lock is None else holders_of(lock)

        self.sizer: BatchSizer | None = _instance(sizer, "sizer", BatchSizer)
        self.adaptive = sizer is not None
        self.pipeline: Pipeline = _instance(pipeline, "pipeline", Pipeline) or _JUST_CALL
        self.split_on = None if split_on is None else error_filter(split_on, "split_on")
        if self.split_on is not None:
            self.pipeline = self.pipeline._with_each(PassBy(self.split_on))


def batch_context() -> contextvars.Context:
    """A copy of this context, outside any execution or scope, for batches to run in."""
    context = contextvars.copy_context()
    if AMBIENT.get() is not None:
        context.run(AMBIENT.set, None)
    return context
