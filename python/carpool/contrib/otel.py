"""OpenTelemetry traces and metrics for batches, pipelines and migrations.

Only counts, times, names and types are recorded: no item, key, row, argument or error message.
"""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from typing import Any

from carpool import BatchInfo, observe_batches
from carpool.migrations import Status, observe_progress
from carpool.resilience import CircuitBreaker, Event, Failure, observe_events

try:
    from opentelemetry import context, metrics, trace
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "carpool.contrib.otel needs opentelemetry-api, from carpool's `otel` extra", name=error.name
    ) from error

__all__ = ["instrument", "uninstrument"]

_MOST_LINKS = 128  # what an SDK keeps by default
# The default buckets suit milliseconds.
_SECONDS = 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10
_STATES = "closed", "open", "half_open", "isolated"
_MIGRATION_COUNTS = "processed", "changed", "skipped", "total", "batch_size"

_lock = threading.RLock()
_removers: list[Callable[[], None]] = []
# The breakers that have changed state, with their pipelines' names. A meter keeps the first
# callback of a gauge for good, so this outlives `uninstrument`.
_breakers: weakref.WeakKeyDictionary[CircuitBreaker, str | None] = weakref.WeakKeyDictionary()


def instrument(
    tracer_provider: trace.TracerProvider | None = None,
    meter_provider: metrics.MeterProvider | None = None,
) -> None:
    """Start recording every batcher, pipeline and migration of this process.

    A second call replaces the first.

    Args:
        tracer_provider: Where spans go. By default, the global provider.
        meter_provider: Where metrics go. By default, the global provider.
    """
    for name, provider, kind in [
        ("tracer_provider", tracer_provider, trace.TracerProvider),
        ("meter_provider", meter_provider, metrics.MeterProvider),
    ]:
        if provider is not None and not isinstance(provider, kind):
            raise TypeError(f"{name} must be a {kind.__name__}, not {type(provider).__name__}")
    tracer = trace.get_tracer("carpool", tracer_provider=tracer_provider)
    meter = metrics.get_meter("carpool", meter_provider=meter_provider)
    with _lock:
        uninstrument()
        _removers.append(observe_batches(_Batches(tracer, meter).record))
        _removers.append(observe_events(_Pipelines(meter).record))
        _removers.append(observe_progress(_Migrations(meter).record))


def uninstrument() -> None:
    """Stop recording."""
    with _lock:
        while _removers:
            _removers.pop()()
        _breakers.clear()


class _Batches:
    def __init__(self, tracer: trace.Tracer, meter: metrics.Meter) -> None:
        self._tracer = tracer
        self._size = meter.create_histogram("carpool.batch.size", "{item}", "Items in a batch")
        self._queue_time = meter.create_histogram(
            "carpool.batch.queue_time",
            "s",
            "How long the oldest load of a batch waited",
            explicit_bucket_boundaries_advisory=_SECONDS,
        )

    @contextlib.contextmanager
    def record(self, batch: BatchInfo) -> Iterator[None]:
        named = {"carpool.batcher": batch.name}
        self._size.record(batch.size, named)
        self._queue_time.record(batch.queue_time, named)
        spans = [caller.copy().run(trace.get_current_span) for caller in batch.callers]
        # A batch that serves several traces, or a caller with none, starts a trace of its own.
        is_one_trace = len({span.get_span_context().trace_id for span in spans}) == 1
        parent = spans[0] if is_one_trace else trace.INVALID_SPAN
        with self._tracer.start_as_current_span(
            f"batch {batch.name}",
            context=trace.set_span_in_context(parent, context.Context()),
            links=_links(spans),
            attributes={**named, "carpool.batch.size": batch.size},
            record_exception=False,
            set_status_on_exception=False,
        ) as span:
            try:
                yield
            except Exception as error:
                span.set_attribute("error.type", type(error).__qualname__)
                span.set_status(trace.StatusCode.ERROR)
                raise


def _links(spans: list[trace.Span]) -> list[trace.Link]:
    links: dict[tuple[int, int], trace.Link] = {}
    for span in (each.get_span_context() for each in spans):
        if span.is_valid:
            links[span.trace_id, span.span_id] = trace.Link(span)
            if len(links) == _MOST_LINKS:
                break
    return list(links.values())


class _Pipelines:
    def __init__(self, meter: metrics.Meter) -> None:
        self._events = meter.create_counter(
            "carpool.pipeline.events", "{event}", "What strategies did, by kind"
        )
        self._retries = meter.create_counter(
            "carpool.pipeline.retries", "{attempt}", "Attempts after a failure"
        )
        meter.create_observable_gauge(
            "carpool.breaker.state",
            [_count_breakers],
            "{breaker}",
            "Circuit breakers in each state, of those that have ever changed state",
        )

    def record(self, event: Event) -> None:
        failure = event.outcome.error if isinstance(event.outcome, Failure) else None
        labels = _known(
            {
                "carpool.pipeline": event.pipeline,
                "carpool.strategy": type(event.strategy).__name__,
                "carpool.strategy.name": event.name,
                "carpool.function": event.function,
                "carpool.state": event.state,
                "carpool.reason": event.reason,
                "error.type": None if failure is None else type(failure).__qualname__,
            }
        )
        self._events.add(1, {**labels, "carpool.event": event.kind})
        if event.kind == "retry":
            self._retries.add(1, labels)
        elif event.kind == "state_change" and isinstance(event.strategy, CircuitBreaker):
            with _lock:
                _breakers[event.strategy] = event.pipeline or _breakers.get(event.strategy)
        if (span := trace.get_current_span()).is_recording():
            numbers = {"attempt": event.attempt, "delay": event.delay, "limit": event.limit}
            known = _known({f"carpool.{name}": n for name, n in numbers.items()})
            span.add_event(f"carpool.{event.kind}", {**labels, **known})


def _known(attributes: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in attributes.items() if value is not None}


def _count_breakers(_: metrics.CallbackOptions) -> list[metrics.Observation]:
    counts: defaultdict[tuple[str | None, str | None], Counter[str]] = defaultdict(Counter)
    with _lock:
        for breaker, pipeline in _breakers.items():
            counts[pipeline, breaker.name][breaker.state] += 1
    return [
        metrics.Observation(
            states[state],
            _known(
                {
                    "carpool.pipeline": pipeline,
                    "carpool.strategy.name": name,
                    "carpool.state": state,
                }
            ),
        )
        for (pipeline, name), states in counts.items()
        for state in _STATES
    ]


class _Migrations:
    def __init__(self, meter: metrics.Meter) -> None:
        self._gauges = {
            count: meter.create_gauge(f"carpool.migration.{count}", "{row}", f"Status.{count}")
            for count in _MIGRATION_COUNTS
        }

    def record(self, status: Status) -> None:
        for count, gauge in self._gauges.items():
            if (rows := getattr(status, count)) is not None:
                gauge.set(rows, {"carpool.migration": status.name})
