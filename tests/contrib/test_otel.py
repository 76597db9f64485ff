import asyncio
import contextlib
import functools
import sqlite3

import pytest
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.trace import StatusCode

from carpool import Batcher, ThreadBatcher
from carpool.contrib.otel import instrument, uninstrument
from carpool.migrations import Migrations
from carpool.resilience import CircuitBreaker, Pipeline, Retry
from carpool.testing import FakeClock
from tests.resilience.helpers import Rig

SECRET = "hunter2"


class Telemetry:
    def __init__(self):
        self.exporter, self.reader = InMemorySpanExporter(), InMemoryMetricReader()
        tracers = TracerProvider(shutdown_on_exit=False)
        tracers.add_span_processor(SimpleSpanProcessor(self.exporter))
        self.providers = tracers, MeterProvider([self.reader], shutdown_on_exit=False)
        self.span = tracers.get_tracer("test").start_as_current_span

    def spans(self):
        return {span.name: span for span in self.exporter.get_finished_spans()}

    def points(self):
        data = self.reader.get_metrics_data()
        return {
            metric.name: metric.data.data_points
            for resource in (data.resource_metrics if data else ())
            for scope in resource.scope_metrics
            for metric in scope.metrics
        }

    def everything(self):
        return repr([span.to_json() for span in self.spans().values()]) + repr(self.points())


@pytest.fixture
def otel():
    telemetry = Telemetry()
    instrument(*telemetry.providers)
    yield telemetry
    uninstrument()


async def test_a_batch_has_a_span_that_links_to_its_callers(otel):
    async def fetch(keys):
        with otel.span("query"):
            return keys

    clock = FakeClock()
    with otel.span("start-up"):
        batcher = Batcher(fetch, max_size=9, max_wait="5ms", clock=clock, name="users")

    async def request(name):
        with otel.span(name):
            await asyncio.gather(batcher.load(SECRET), batcher.load(name))

    requests = asyncio.gather(request("a"), request("b"))
    await clock.advance("5ms")
    await requests
    spans, points = otel.spans(), otel.points()
    batch = spans["batch users"]
    assert [link.context for link in batch.links] == [spans["a"].context, spans["b"].context]
    assert (batch.parent, spans["query"].parent) == (None, batch.context)
    assert [point.sum for point in points["carpool.batch.size"]] == [4]
    assert [point.sum for point in points["carpool.batch.queue_time"]] == [pytest.approx(0.005)]
    assert SECRET not in otel.everything()


def test_a_failed_batch_records_its_retries_and_no_message(otel):
    def store(rows):
        raise KeyError(rows)

    pipeline = Pipeline(Retry(max_retries=1, delay=0))
    batcher = ThreadBatcher(store, max_size=1, max_wait=0, pipeline=pipeline, name="store")
    with batcher, otel.span("request"), contextlib.suppress(KeyError):
        batcher.load(SECRET)
    spans = otel.spans()
    batch = spans["batch store"]
    assert [link.context for link in batch.links] == [batch.parent] == [spans["request"].context]
    assert (batch.status.status_code, batch.attributes["error.type"]) == (
        StatusCode.ERROR,
        "KeyError",
    )
    assert [event.name for event in batch.events] == ["carpool.retry", "carpool.gave_up"]
    assert SECRET not in otel.everything()


@pytest.mark.parametrize("blocking", [False, True])
def test_pipeline_events_go_on_the_current_span(otel, blocking):
    rig, breaker = Rig(blocking), CircuitBreaker(min_calls=2)
    with otel.span("request"):
        rig.settle(rig.pipeline(Retry(jitter=False), breaker), rig.script(OSError(SECRET)), SECRET)
    events = otel.spans()["request"].events
    assert [event.name.removeprefix("carpool.") for event in events] == [
        *("retry", "state_change", "retry", "rejection")
    ]
    assert dict(events[0].attributes) == {
        "carpool.strategy": "Retry",
        "carpool.function": "Script.blocking" if blocking else "Script.awaiting",
        "error.type": "OSError",
        "carpool.attempt": 1,
        "carpool.delay": 0.1,
    }

    def states():
        points = otel.points()["carpool.breaker.state"]
        return [point.attributes["carpool.state"] for point in points if point.value]

    assert [point.value for point in otel.points()["carpool.pipeline.retries"]] == [2]
    assert states() == ["open"]
    breaker.reset()
    assert states() == ["closed"]
    assert SECRET not in otel.everything()


def test_named_breakers_are_told_apart(otel):
    breakers = [CircuitBreaker(min_calls=1, name=name) for name in ("cards", "banks")]
    for breaker in breakers:
        Pipeline(breaker, name="pay").settle_sync(functools.partial(int, SECRET))
    breakers[1].reset()
    points = otel.points()
    keys = "carpool.pipeline", "carpool.strategy.name", "carpool.state"
    states = {
        tuple(map(p.attributes.get, keys)) for p in points["carpool.breaker.state"] if p.value
    }
    assert states == {("pay", "cards", "open"), ("pay", "banks", "closed")}
    assert [point.value for point in points["carpool.pipeline.events"]] == [1, 1, 1]
    assert SECRET not in otel.everything()


def test_migration_progress(otel, tmp_path):
    with contextlib.closing(sqlite3.connect(tmp_path / "app.db")) as db, db:
        db.execute("CREATE TABLE users (id INTEGER PRIMARY KEY, name TEXT)")
        db.executemany("INSERT INTO users VALUES (?, ?)", [(n, SECRET) for n in range(30)])
    migrations = Migrations(f"sqlite:///{tmp_path / 'app.db'}")

    @migrations.define("shout", "users")
    def shout(ctx, user):
        return {"name": user["name"].upper()} if user["id"] % 3 == 0 else None

    migrations.run_sync("shout")
    points = otel.points()
    [processed], [changed] = (points[f"carpool.migration.{n}"] for n in ("processed", "changed"))
    assert (processed.value, changed.value) == (30, 10)
    assert dict(processed.attributes) == {"carpool.migration": "shout"}


def test_instrumenting_twice_records_once_and_uninstrument_stops(otel):
    rig = Rig(blocking=True)
    instrument(*otel.providers)
    for _ in range(2):
        rig.execute(rig.pipeline(Retry()), rig.script(OSError, "ok"))
        uninstrument()
    assert [point.value for point in otel.points()["carpool.pipeline.retries"]] == [1]


def test_swapped_providers_are_named(otel):
    with pytest.raises(TypeError, match="tracer_provider"):
        instrument(*reversed(otel.providers))
