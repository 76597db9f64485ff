"""The options that `Batcher`, `ThreadBatcher` and `@batched` share, checked once."""

from __future__ import annotations

import contextvars
import functools
import inspect
import sys
from collections.abc import Awaitable, Callable, Hashable, Iterable, Mapping, Sequence
from concurrent.futures import Executor
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from typing import Any, Literal, Protocol, TypeAlias, TypedDict, TypeVar

from carpool._core.clock import Clock, check_clock
from carpool._core.durations import Duration, to_seconds
from carpool._core.options import (
    ErrorFilter,
    error_filter,
    flag,
    function,
    is_kind,
    plain_function,
    positive_number,
    whole_number,
    wrong_type,
)
from carpool._native import Options as NativeOptions
from carpool._native import identity
from carpool.batching._executor import Workers
from carpool.batching._nesting import holders_of
from carpool.batching._sizer import BatchSizer
from carpool.batching._split import PassBy
from carpool.batching._variables import Carry
from carpool.resilience import Hedging, Pipeline, Retry
from carpool.resilience._pipeline import strategies_of, with_each

_Result = TypeVar("_Result")
_Entry = TypeVar("_Entry", covariant=True)

NO_DEFAULT: Any = object()
MAX_SIZE = 1_000
# Where `put` waits, with no `max_pending`.
_MOST_PUT = 10_000


class Indexed(Protocol[_Entry]):
    def __len__(self) -> int: ...
    def __getitem__(self, position: int, /) -> _Entry: ...


# pyright takes an error out of an inferred result only if it is named here exactly.
Results: TypeAlias = (
    Sequence[_Result | Exception | BaseException]
    | Mapping[Any, _Result | Exception | BaseException]
    | Indexed[_Result | Exception | BaseException]
    | None
)
AsyncResults: TypeAlias = Awaitable[Results[_Result]] | Results[_Result]
Follows: TypeAlias = Literal["maker", "opener", "first"]

# It has no strategies, so it never reads its clock; it gives each call a `current_context()`.
_JUST_CALL = Pipeline()


class Options(TypedDict, total=False):
    """The optional arguments that `Batcher` describes, for the signatures that pass them on."""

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
    name: str | None
    context: contextvars.Context | None
    executor: Executor | None
    max_queue_time: Duration | None
    padded: bool
    cancel_abandoned: bool
    carry: Iterable[contextvars.ContextVar[Any]] | None
    on_error: Callable[[list[Any], Any], object] | None
    retry_items: Retry | None


def name_of(run: object) -> str:
    while isinstance(run, functools.partial):
        run = run.func
    return str(getattr(run, "__name__", type(run).__name__))


def _count(value: object, name: str) -> int:
    return min(whole_number(value, name), sys.maxsize)


def _instance(value: Any, name: str, kind: type) -> Any:
    if value is not None and not isinstance(value, kind):
        raise wrong_type(name, f"a {kind.__name__}", value)
    return value


class Settings:
    """Native code reads the attributes that `options.rs` names."""

    def __init__(
        self,
        run: Callable[..., Any],
        blocking: bool,
        follows: Follows = "maker",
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
        name: str | None = None,
        context: contextvars.Context | None = None,
        executor: Executor | None = None,
        max_queue_time: Duration | None = None,
        padded: bool = False,
        cancel_abandoned: bool = False,
        carry: Iterable[contextvars.ContextVar[Any]] | None = None,
        on_error: Callable[[list[Any], Any], object] | None = None,
        retry_items: Retry | None = None,
    ) -> None:
        self.blocking = blocking
        self.name: str = _instance(name, "name", str) or name_of(run)
        self.task_name = f"carpool batch: {self.name}"
        self.context: contextvars.Context | None = _instance(
            context, "context", contextvars.Context
        )
        # Whose variables a batch has. The drop-ins take them from the load that opened the queue,
        # or from the first of each batch that is cut from it.
        self.follows_opener = follows != "maker" and context is None
        self.keeps_origins = follows == "first" and context is None
        self.cancel_abandoned = flag(cancel_abandoned, "cancel_abandoned")
        if executor is not None and not isinstance(executor, Executor):
            raise wrong_type("executor", "a concurrent.futures.Executor", executor)
        self.workers = None if executor is None else Workers(executor)
        if is_kind(inspect.iscoroutinefunction, function(run, "run")):
            if blocking:
                raise TypeError(
                    "run must be a plain function; for `async def`, use carpool.Batcher"
                )
            if executor is not None:
                raise TypeError("an executor can run only a plain function, and run is `async def`")
        if is_kind(inspect.isgeneratorfunction, run) or is_kind(inspect.isasyncgenfunction, run):
            raise TypeError(
                f"run must not be a generator function, as {self.name!r} is: calling one does none "
                "of its work. Return a list in place of yielding."
            )

        self.max_size = _count(max_size, "max_size")
        self.max_wait = _wait(max_wait)
        self.max_pending = None if max_pending is None else _count(max_pending, "max_pending")
        self.most_put = self.max_pending or _MOST_PUT
        self.max_queue_time = _queue_time(max_queue_time, self.max_wait or 0)
        self.clock = check_clock(clock)

        self.key = plain_function(key, "key")
        self.item_is_key = key is identity
        self.partition = plain_function(partition, "partition")
        self.carry = None if carry is None else Carry(carry, partition)
        if self.carry is not None:
            self.partition = self.carry
        self.weight = plain_function(weight, "weight")
        self.max_weight = None if max_weight is None else positive_number(max_weight, "max_weight")
        if max_weight is not None and weight is None:
            raise ValueError("max_weight needs weight=, the function that weighs an item")
        self.padded = flag(padded, "padded")
        if padded and weight is None:
            raise ValueError("padded needs weight=, the function that gives an item's length")

        self.results = flag(results, "results")
        self.default = default
        self.default_factory = plain_function(default_factory, "default_factory")
        if default is not NO_DEFAULT and default_factory is not None:
            raise ValueError("give default or default_factory, not both")

        if on_error is not None:
            _check_on_error(on_error, blocking=blocking)
        self.on_error = on_error
        self.retry_items: Retry | None = _instance(retry_items, "retry_items", Retry)

        if max_concurrency is None and blocking:
            max_concurrency = 1
        self.capped = max_concurrency is not None
        self.places = _count(max_concurrency, "max_concurrency") if self.capped else sys.maxsize
        # With no cap of its own, a batcher sends no more batches than its executor can start.
        self.paced_by_workers = executor is not None and not self.capped
        self.queues = self.capped or self.paced_by_workers

        if lock is not None and not hasattr(type(lock), "__enter__" if blocking else "__aenter__"):
            kind = "a threading.Lock" if blocking else "an asyncio.Lock"
            raise wrong_type("lock", f"a context manager such as {kind}", lock)
        self.lock = lock
        self.holders = None if lock is None else holders_of(lock)

        self.sizer: BatchSizer | None = _instance(sizer, "sizer", BatchSizer)
        if sizer is not None:
            _check_metrics(sizer, weighed=weight is not None)
        self.adaptive = sizer is not None
        self.pipeline: Pipeline = _instance(pipeline, "pipeline", Pipeline) or _JUST_CALL
        if lock is not None and any(isinstance(s, Hedging) for s in strategies_of(self.pipeline)):
            raise ValueError(
                "Hedging runs two attempts at once, and lock= guards what only one may use. "
                "Use Retry in its place, or give each attempt a connection of its own and no lock."
            )
        self.split_on = None if split_on is None else error_filter(split_on, "split_on")
        if self.split_on is not None:
            self.pipeline = with_each(self.pipeline, PassBy(self.split_on))

        # Whether nothing comes between a batch and its one call, or looks at it afterwards.
        between = pipeline, sizer, executor, max_queue_time, retry_items
        self.plain = all(each is None for each in between)
        self.timed = max_queue_time is not None or retry_items is not None
        self.native = NativeOptions(self)


def _wait(value: Duration) -> float | None:
    """None for `"auto"`."""
    if isinstance(value, str) and value.strip().casefold() == "auto":
        return None
    try:
        return to_seconds(value, "max_wait")
    except (TypeError, ValueError) as error:
        raise type(error)(f"{str(error).rstrip('.')}. Or leave it as 'auto'.") from None


def _check_on_error(on_error: Callable[..., object], *, blocking: bool) -> None:
    """Its first call comes when items are being lost: too late to learn that it cannot work."""
    (plain_function if blocking else function)(on_error, "on_error")
    try:
        inspect.signature(on_error).bind([], None)
    except ValueError:
        pass  # Some built-ins publish no signature.
    except TypeError:
        raise wrong_type("on_error", "a function of (items, error)", on_error) from None


def _queue_time(value: Duration | None, max_wait: float) -> float | None:
    if value is None:
        return None
    if (seconds := to_seconds(value, "max_queue_time")) <= max_wait:
        raise ValueError(
            f"max_queue_time ({seconds:g} s) must be longer than max_wait ({max_wait:g} s), "
            "or even an idle batcher would shed loads"
        )
    return seconds


def _check_metrics(sizer: BatchSizer, *, weighed: bool) -> None:
    for metric in sizer.limits:
        if metric == "weight" and not weighed:
            raise ValueError("the sizer's limit on 'weight' needs weight=, to weigh each item")
        if metric not in ("time", "weight"):
            raise ValueError(
                f"the sizer has a limit on {metric!r}, but a batcher measures only 'time' and "
                "'weight'. Call that limit 'weight', and pass weight= to measure each item."
            )
