import asyncio
import contextlib
import gc
import math
import multiprocessing
import signal
import threading
import time

import pytest
import redis
import redis.asyncio
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from redis.backoff import NoBackoff
from redis.retry import Retry as RedisRetry

from carpool import CircuitOpenError, RateLimitRejectedError, TimeoutRejectedError, resilience
from carpool.contrib.redis import CircuitBreaker, RateLimit, _ledger, _script
from carpool.resilience import Pipeline, Retry, Success, Timeout
from tests.resilience.helpers import Rig
from tests.servers import free_port, wait_until
from tests.servers import redis as servers


@pytest.fixture
def redis_server():
    with servers.redis() as server:
        yield server


def connect(url, **options):
    return redis.Redis.from_url(url, retry=RedisRetry(NoBackoff(), 0), **options)


@pytest.fixture
def client(redis_server):
    with connect(redis_server.url) as client:
        yield client


def passing(pipeline, tries):
    return [pipeline.settle_sync(int) for _ in range(tries)].count(Success(0))


def work(url, together, results):
    kinds = []
    share = resilience.RateLimit(5, per="1d")
    limit = RateLimit(connect(url), "api", 50, per="1d", fallback=share)
    pipeline = Pipeline(limit, on_event=lambda event: kinds.append(event.kind))
    together.wait()
    results.put(passing(pipeline, 40))
    together.wait()
    results.put((passing(pipeline, 40), kinds.count("quota_local")))


def test_processes_keep_one_quota_which_stays_spent_when_redis_stops(redis_server):
    spawn = multiprocessing.get_context("spawn")
    together, results = spawn.Barrier(4, timeout=120), spawn.Queue()
    arguments = redis_server.url, together, results
    workers = [spawn.Process(target=work, args=arguments, daemon=True) for _ in range(3)]
    for worker in workers:
        worker.start()
    together.wait()
    assert sum(results.get(timeout=120) for _ in workers) == 50
    redis_server.stop()
    together.wait()
    assert [results.get(timeout=120) for _ in workers] == [(0, 1)] * 3
    for worker in workers:
        worker.join()


@pytest.mark.parametrize("blocking", [False, True])
def test_it_goes_back_to_redis(redis_server, client, blocking):
    rig = Rig(blocking)
    pipeline = rig.pipeline(RateLimit(client, "api", 100, per="1d", recheck_after=5))

    def call():
        return pipeline.execute_sync(int) if blocking else asyncio.run(pipeline.execute(int))

    redis_server.stop()
    assert [call(), call()] == [0, 0]
    redis_server.start()
    call()
    assert (rig.kinds(), client.keys()) == (["quota_local"], [])
    rig.clock.advance_sync(5)
    call()
    assert (rig.kinds(), client.keys()) == (["quota_local", "quota_shared"], [b"carpool:rate:api"])


async def test_async_and_blocking_clients_share_a_quota(redis_server, client):
    async with redis.asyncio.Redis.from_url(redis_server.url) as awaiting:
        pipelines = [Pipeline(RateLimit(each, "api", 7, per="1d")) for each in (client, awaiting)]
        outcomes = await asyncio.gather(*(p.settle(int) for p in pipelines for _ in range(6)))
        assert outcomes.count(Success(0)) == 7
        with pytest.raises(TypeError, match=r"redis\.Redis"):
            pipelines[1].execute_sync(int)


def test_waiting_calls_keep_to_the_rate(client):
    pipelines = [Pipeline(RateLimit(client, "api", 50, burst=1, max_wait=math.inf)) for _ in "ab"]
    start = time.monotonic()
    times = [pipeline.execute_sync(time.monotonic) for pipeline in pipelines * 5]
    assert all(moment - start >= n / 50 - 0.001 for n, moment in enumerate(times))


def test_costs_and_a_rejection_that_spends_nothing(client):
    pipeline = Pipeline(RateLimit(client, "tokens", 24, per="1d", cost=float))
    assert pipeline.execute_sync(str, 20.5) == "20.5"
    assert pipeline.settle_sync(str, 5.5).error.retry_after == pytest.approx(86400, abs=300)
    assert pipeline.settle_sync(str, 25).error.retry_after == math.inf
    assert [pipeline.execute_sync(str, cost) for cost in (3.5, 0)] == ["3.5", "0"]


def test_a_turn_past_the_deadline_is_not_reserved(client):
    pipeline = Pipeline(Timeout("1m"), RateLimit(client, "api", 1, per="1h", max_wait=math.inf))
    pipeline.execute_sync(int)
    for _ in range(2):
        with pytest.raises(RateLimitRejectedError) as raised:
            pipeline.execute_sync(int)
        assert raised.value.retry_after <= 3600


def test_keys_expire_when_idle(client):
    Pipeline(RateLimit(client, "slow", 24, per="1h")).execute_sync(int)
    Pipeline(RateLimit(client, "quick", 1000, per="10ms")).execute_sync(int)
    assert 3000 < client.ttl("carpool:rate:slow") <= 3600
    assert wait_until(lambda: not client.exists("carpool:rate:quick"), "the key to expire")


def test_a_wrong_password_is_raised(redis_server, client):
    client.config_set("requirepass", "secret")
    with connect(redis_server.url) as stranger, pytest.raises(redis.AuthenticationError):
        Pipeline(RateLimit(stranger, "api", 1)).execute_sync(int)


@pytest.mark.posix
async def test_a_redis_that_hangs_is_given_up(redis_server):
    rig = Rig()
    redis_server.process.send_signal(signal.SIGSTOP)
    with connect(redis_server.url, socket_timeout=0.05) as impatient:
        assert rig.pipeline(RateLimit(impatient, "api", 9)).execute_sync(int) == 0
    async with redis.asyncio.Redis.from_url(redis_server.url, socket_timeout=None) as patient:
        pipeline = rig.pipeline(Timeout(1), RateLimit(patient, "api", 9))
        first = await rig.start(pipeline, rig.script("ok"))
        await rig.clock.advance(1)
        with pytest.raises(TimeoutRejectedError):
            await first
        assert await pipeline.execute(int) == 0
    assert rig.kinds() == ["quota_local", "quota_local", "timeout"]


@pytest.fixture
def shared(client):
    """Makes another worker's pipeline for one quota."""

    def make(permits, *inner, clock=None, **options):
        return Pipeline(
            RateLimit(client, "api", permits, **{"per": "1h"} | options), *inner, clock=clock
        )

    return make


either_meter = pytest.mark.parametrize("burst", [False, True], ids=["window", "bucket"])


@pytest.fixture(scope="module")
def lasting_client():
    with servers.redis() as server, connect(server.url, decode_responses=True) as client:
        yield client


@settings(max_examples=40, suppress_health_check=[HealthCheck.too_slow])
@pytest.mark.parametrize("kind", ["redis"])
@given(
    is_bucket=st.booleans(),
    calls=st.lists(
        st.tuples(st.sampled_from([0, 0, 3, 100, 400, 999, 1000]), st.integers(0, 6)), max_size=25
    ),
)
def test_the_script_and_its_twin_against_a_list_of_calls(lasting_client, kind, is_bucket, calls):
    lasting_client.flushall()
    # The test tells the time, and the key does not expire by Redis's own.
    source = "now = request.now " + _ledger.SCRIPT.replace("life / 10", "1e9")
    script, rules = (
        _script.Script(lasting_client, "rate", "api", source),
        _ledger.Rules(10, 1000, is_bucket),
    )
    twin, now, started, level = _ledger.Ledger(rules, {"at": 10**13}), 10**13, [], 10
    for gap, cost in calls:
        now += gap
        request = vars(rules) | {"now": now, "cost": cost, "ahead": 0, "changes": [], "worker": "a"}
        is_granted, _, _ = _script.finish(script.run(request, True))
        twin.advance(now)
        assert is_granted == (twin.time_for(cost) == 0)
        level = min(level + gap / 100, 10)
        if is_bucket:
            assert is_granted == (cost <= level + 1e-9)
        else:
            exact, coarse = (
                sum(n for at, n in started if at > now - span) for span in (1000, 1010)
            )
            assert exact + cost <= 10 if is_granted else coarse + cost > 10
        if is_granted:
            twin.change(now, cost)
            started.append((now, cost))
            level -= cost


def test_no_stretch_has_more_than_the_permits(shared):
    pipelines = [shared(5, per="200ms", max_wait=math.inf) for _ in "ab"]
    start = time.monotonic()
    times = [pipeline.execute_sync(time.monotonic) - start for pipeline in pipelines * 6]
    assert (times[5] >= 0.199, times[10] >= 0.398) == (True, True)


@pytest.mark.parametrize("most", [None, 2])
async def test_a_full_pool_is_no_outage(redis_server, most):
    async with contextlib.AsyncExitStack() as stack:
        rig, pipelines = Rig(), []
        for _ in range(4):
            client = redis.asyncio.Redis.from_url(redis_server.url, max_connections=most)
            await stack.enter_async_context(client)
            pipelines.append(rig.pipeline(RateLimit(client, "api", 100, per="1h")))
        outcomes = await asyncio.gather(*(p.settle(int) for p in pipelines for _ in range(120)))
    assert (outcomes.count(Success(0)), set(rig.kinds())) == (100, {"rejection"})


@either_meter
def test_in_an_outage_each_takes_its_share_of_what_is_left(redis_server, shared, burst):
    clock = Rig().clock
    options = {"burst": 100 if burst else None, "clock": clock, "recheck_after": math.inf}
    busy, quiet = shared(100, **options), shared(100, **options)
    for _ in range(10):
        assert passing(busy, 3) + passing(quiet, 1) == 4
    redis_server.stop()
    assert [passing(busy, 99), passing(quiet, 99)] == [46, 15]  # 61 * 30 / 39, and 60 * 10 / 40
    clock.advance_sync("2h")
    assert [passing(busy, 99), passing(quiet, 99)] == [76, 25]


def test_the_fallback_uses_the_same_cost(redis_server, shared):
    redis_server.stop()
    pipeline = shared(1000, cost=int, fallback=resilience.RateLimit(250, per="1h"))
    assert [pipeline.settle_sync(int, 100) for _ in range(250)].count(Success(100)) == 2


@either_meter
def test_a_lost_key_is_restored_with_what_an_outage_spent(redis_server, client, shared, burst):
    options = {"burst": 10 if burst else None, "recheck_after": 0}
    pipeline = shared(10, **options)
    assert passing(pipeline, 4) == 4
    client.flushall()
    assert passing(pipeline, 1) == 1
    redis_server.stop()
    assert passing(pipeline, 2) == 2
    redis_server.start()
    assert passing(pipeline, 1) == 1
    assert passing(shared(10, **options), 9) == 2


@pytest.mark.parametrize("setting", [("min-replicas-to-write", 1), ("maxmemory", 1)])
def test_a_redis_that_refuses_writes_is_an_outage(client, setting):
    client.config_set(*setting)
    rig = Rig()
    assert rig.pipeline(RateLimit(client, "api", 9)).execute_sync(int) == 0
    assert rig.kinds() == ["quota_local"]


@pytest.mark.parametrize("kind", ["redis"])
async def test_a_cluster_that_is_down_is_an_outage(kind):
    rig, quick = Rig(), {"retry": RedisRetry(NoBackoff(), 0)}
    options = "--cluster-enabled yes --cluster-announce-ip 127.0.0.1 --cluster-port"
    with servers.redis(*options.split(), str(free_port())) as server:
        with connect(server.url) as node:
            node.execute_command("CLUSTER ADDSLOTS", *range(16384))
        client = redis.RedisCluster.from_url(server.url, **quick)
    assert rig.pipeline(RateLimit(client, "api", 9)).execute_sync(int) == 0
    awaiting = redis.asyncio.RedisCluster.from_url(server.url)
    assert await rig.pipeline(RateLimit(awaiting, "api", 9)).execute(int) == 0
    await (getattr(awaiting, "aclose", None) or awaiting.close)()
    assert rig.kinds() == ["quota_local"] * 2


@either_meter
def test_permits_come_back_from_a_rejection_and_a_smaller_cost(shared, burst):
    options = {"burst": 10 if burst else None, "cost": lambda *_: 4}
    spent = resilience.RateLimit(1, per="1d")
    assert passing(shared(10, spent, **options), 9) == 1
    assert shared(10, actual_cost=lambda _: 1, **options).execute_sync(int) == 0
    assert shared(10, actual_cost=lambda _: 2, **options).execute_sync(int) == 0
    assert passing(shared(10, burst=options["burst"]), 9) == 3


async def test_a_call_that_is_cancelled_at_any_moment_spends_nothing(redis_server, client):
    async with redis.asyncio.Redis.from_url(redis_server.url) as awaiting:
        limit, ran = RateLimit(awaiting, "api", 99, per="1h", max_wait=math.inf, cost=int), []
        pipeline = Pipeline(limit)
        await pipeline.execute(ran.append, 1)
        for cost, turns in ((cost, turns) for cost in (1, 99) for turns in range(25)):
            task = asyncio.create_task(pipeline.execute(ran.append, cost))
            for _ in range(turns):
                await asyncio.sleep(0)
            task.cancel()
            await asyncio.wait([task])
        while limit._asking:
            await asyncio.wait(limit._asking)
    assert passing(Pipeline(RateLimit(client, "api", 99, per="1h")), 99) == 99 - len(ran)


async def test_waiters_keep_their_place_and_wake_when_permits_come_back(client, shared):
    options, go_on = {"cost": int, "max_wait": "90m"}, asyncio.Event()

    async def slowly(_):
        await go_on.wait()

    async def until(condition):
        await asyncio.to_thread(wait_until, condition, "Redis")

    def stored():
        return client.hget("carpool:rate:api", "state") or b""

    first = asyncio.create_task(shared(10, actual_cost=lambda _: 0, **options).execute(slowly, 6))
    await until(stored)
    waiting = shared(10, **options)
    large = asyncio.create_task(waiting.execute(int, 10))
    await until(lambda: b'"line":[' in stored())
    assert isinstance((await shared(10).settle(int)).error, RateLimitRejectedError)
    assert (await waiting.settle(int, 5)).error.retry_after > 5400
    go_on.set()
    assert [await first, await large] == [None, 10]


@pytest.mark.parametrize("blocking", [False, True])
def test_a_retry_after_holds_every_worker(shared, blocking):
    error = OSError()
    error.retry_after = 600
    rig = Rig(blocking)
    pipeline = shared(99, Retry(max_retries=0))
    if blocking:
        pipeline.settle_sync(rig.script(error).blocking)
    else:
        asyncio.run(pipeline.settle(rig.script(error).awaiting))
    assert 300 < shared(99).settle_sync(int).error.retry_after <= 600


def fail(breaker, times):
    for _ in range(times):
        Pipeline(breaker).settle_sync(lambda: 1 / 0)


def all_become(state, *breakers):
    wait_until(lambda: all(each.state == state for each in breakers), f"all to be {state}")


def test_workers_open_close_and_isolate_one_circuit(client):
    events = []
    first, second, idle = (CircuitBreaker(client, "pay", break_for="1h") for _ in range(3))
    watched = Pipeline(idle, on_event=events.append)
    fail(first, 5)
    fail(second, 5)
    all_become("open", first, second, idle, CircuitBreaker(client, "pay"))
    error = watched.settle_sync(int).error
    assert (type(error), error.name, error.retry_after > 3000) == (CircuitOpenError, "pay", True)
    assert "ZeroDivisionError" in str(error.__cause__)
    for order, state in (
        (second.reset, "closed"),
        (first.isolate, "isolated"),
        (idle.reset, "closed"),
    ):
        order()
        all_become(state, first, second, idle)
    wait_until(lambda: len(events) == 5, "the events")
    assert [event.state for event in events if event.state] == [
        "open",
        "closed",
        "isolated",
        "closed",
    ]


def test_the_ratio_is_that_of_all_workers_and_one_probe_closes_it_for_all(client):
    options = {"min_calls": 8, "failure_ratio": 0.5, "break_for": 0, "window": "1h"}
    well, unwell = (CircuitBreaker(client, "pay", **options) for _ in range(2))
    assert passing(Pipeline(well), 4) == 4
    fail(unwell, 4)
    all_become("half_open", well, unwell)
    wait_until(lambda: not (well._link.has_news() or unwell._link.has_news()), "agreement")
    assert passing(Pipeline(well), 1) == 1
    all_become("closed", well, unwell)


@pytest.mark.posix
def test_no_call_waits_for_redis_and_without_it_the_breaker_is_local(redis_server):
    with connect(redis_server.url, socket_timeout=None) as patient:
        redis_server.process.send_signal(signal.SIGSTOP)
        breaker = CircuitBreaker(patient, "pay", break_for="1h")
        assert passing(Pipeline(breaker), 50) == 50
        fail(breaker, 10)
        assert isinstance(Pipeline(breaker).settle_sync(int).error.__cause__, ZeroDivisionError)
        redis_server.process.send_signal(signal.SIGCONT)
        all_become("open", CircuitBreaker(patient, "pay"))
        patient.flushall()
        all_become("open", CircuitBreaker(patient, "pay"))


def fail_and_exit(url, is_async):
    async def main():
        pipeline = Pipeline(
            CircuitBreaker(redis.asyncio.Redis.from_url(url), "pay", break_for="1h")
        )
        for _ in range(5):
            await pipeline.settle(lambda: 1 / 0)

    asyncio.run(main()) if is_async else fail(
        CircuitBreaker(connect(url), "pay", break_for="1h"), 5
    )


def test_a_worker_that_exits_at_once_is_still_counted(redis_server, client):
    spawn = multiprocessing.get_context("spawn")
    workers = [
        spawn.Process(target=fail_and_exit, args=[redis_server.url, each]) for each in (False, True)
    ]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    all_become("open", CircuitBreaker(client, "pay", break_for="1h"))


def test_breakers_share_a_thread_that_ends_with_them(client):
    before = set(threading.enumerate())
    breakers = [CircuitBreaker(client, f"host {n}") for n in range(20)]
    [thread] = set(threading.enumerate()) - before
    del breakers
    wait_until(lambda: gc.collect() < 0 or not thread.is_alive(), "the thread to end")


def test_an_async_client_needs_a_loop(redis_server):
    breaker = CircuitBreaker(redis.asyncio.Redis.from_url(redis_server.url), "pay")
    with pytest.raises(TypeError, match=r"redis\.Redis"):
        Pipeline(breaker).execute_sync(int)


@pytest.mark.parametrize(
    ("name", "value"),
    [("client", "redis://"), ("name", ""), ("permits", 0), ("fallback", 3), ("recheck_after", "1")],
)
def test_a_bad_option_is_named(client, name, value):
    with pytest.raises((TypeError, ValueError), match=name):
        RateLimit(**{"client": client, "name": "api", "permits": 1, name: value})
