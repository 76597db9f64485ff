import asyncio
import math
import multiprocessing
import signal
import time

import pytest
import redis
import redis.asyncio
from redis.backoff import NoBackoff
from redis.retry import Retry as RedisRetry

from carpool import RateLimitRejectedError, TimeoutRejectedError, resilience
from carpool.contrib.redis import RateLimit
from carpool.resilience import Pipeline, Success, Timeout
from tests.resilience.helpers import Rig
from tests.servers import redis as servers
from tests.servers import wait_until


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


def test_processes_keep_one_quota_and_go_on_when_redis_stops(redis_server):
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
    assert [results.get(timeout=120) for _ in workers] == [(5, 1)] * 3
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
    assert pipeline.settle_sync(str, 5.5).error.retry_after == pytest.approx(7200, abs=300)
    assert pipeline.settle_sync(str, 25).error.retry_after == math.inf
    assert [pipeline.execute_sync(str, cost) for cost in (3.5, 0)] == ["3.5", "0"]


def test_a_turn_past_the_deadline_is_not_reserved(client):
    pipeline = Pipeline(Timeout("1m"), RateLimit(client, "api", 1, per="1h", max_wait=math.inf))
    pipeline.execute_sync(int)
    for _ in range(2):
        with pytest.raises(RateLimitRejectedError) as raised:
            pipeline.execute_sync(int)
        assert raised.value.retry_after <= 3600


def test_keys_expire_when_the_bucket_is_full_again(client):
    Pipeline(RateLimit(client, "slow", 24, per="1d")).execute_sync(int)
    Pipeline(RateLimit(client, "quick", 1000)).execute_sync(int)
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


@pytest.mark.parametrize(
    ("name", "value"),
    [("client", "redis://"), ("name", ""), ("permits", 0), ("fallback", 3), ("recheck_after", "1")],
)
def test_a_bad_option_is_named(client, name, value):
    with pytest.raises((TypeError, ValueError), match=name):
        RateLimit(**{"client": client, "name": "api", "permits": 1, name: value})
