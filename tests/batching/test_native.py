"""User code that raises or calls back in, and what gets freed."""

import asyncio
import concurrent.futures
import ctypes
import gc
import os
import threading
import weakref

import pytest

from carpool import Batcher, BatcherClosedError, Load, Signal, _native, identity
from tests.batching.support import Backend, make, outcomes, script, turns


class Key:
    """Collides with every other, and calls a hook from one of its special methods."""

    def __init__(self, number, **hooks):
        self.number, self.hooks = number, hooks

    def _call(self, name):
        self.hooks.pop(name, lambda: None)()

    def __hash__(self):
        self._call("hash")
        return 7

    def __eq__(self, other):
        self._call("eq")
        return self.number == other.number

    def __del__(self):
        self._call("delete")


def numbers(keys):
    return [key.number for key in keys]


def fail():
    raise ArithmeticError


@pytest.mark.parametrize("option", ["key", "weight", "partition"])
async def test_an_options_error_belongs_to_one_load(option):
    batcher = make(Backend(), **{option: lambda item: 1 // item})
    results = await outcomes(batcher.load(1), batcher.load(0), batcher.load_many([2, 0]))
    assert [type(each) for each in results] == [int, ZeroDivisionError, ZeroDivisionError]
    error, value = await batcher.load_many([0, 3], return_exceptions=True)
    assert (type(error), value, batcher.stats().items) == (ZeroDivisionError, 30, 2)


@pytest.mark.parametrize("option", ["key", "partition"])
@pytest.mark.parametrize("many", [False, True])
async def test_an_error_in_hash_or_eq_belongs_to_one_load(option, many):
    batcher = make(numbers, **{option: identity})
    keys = [Key(1, eq=fail), Key(2), Key(3, hash=fail), [], Key(4)]
    loads = (
        batcher.load_many(keys, return_exceptions=True)
        if many
        else outcomes(*map(batcher.load, keys))
    )
    kinds = [type(each) for each in await loads]
    assert kinds == [int, ArithmeticError, ArithmeticError, TypeError, int]
    assert (batcher.stats().failed, batcher.stats().pending) == (3, 0)


async def test_an_interrupt_in_eq_is_raised_and_leaves_nothing_pending():
    def interrupt():
        raise KeyboardInterrupt

    batcher = make(numbers, key=identity)
    with pytest.raises(KeyboardInterrupt):
        batcher.load_many([Key(1, eq=interrupt), Key(2), Key(3)])
    assert batcher.stats().pending == 0


@pytest.mark.parametrize("option", ["key", "partition"])
@pytest.mark.parametrize("hook", ["hash", "eq", "delete"])
@pytest.mark.parametrize("action", ["load", "flush", "cancel", "stats", "collect"])
async def test_a_key_may_call_back_into_the_batcher(option, hook, action):
    batcher, loads, called = make(numbers, max_size=3, **{option: identity}), [], []

    def call_back():
        called.append(action)
        {
            "load": lambda: loads.append((9, batcher.load(Key(9)))),
            "flush": batcher.flush,
            "cancel": lambda: [load.cancel() for _, load in loads],
            "stats": batcher.stats,
            "collect": lambda: gc.collect(0),
        }[action]()

    for number in (1, 2, 1, 3, 2, 4):
        loads.append((number, batcher.load(Key(number, **{hook: call_back}))))
    batcher.load(Key(5, **{hook: call_back})).cancel()
    await turns(50)
    assert called
    assert all(load.cancelled() or load.result() == number for number, load in loads)
    assert batcher.stats().pending == 0


async def test_many_colliding_keys_are_told_apart():
    batcher = make(numbers, key=identity, max_size=1000)
    wanted = [number % 150 for number in range(300)]
    assert await batcher.load_many(map(Key, wanted)) == wanted
    assert batcher.stats().items == 150


async def test_a_running_batch_is_not_collected():
    waits = weakref.WeakSet()

    async def run(items):
        waits.add(wait := asyncio.get_running_loop().create_future())
        await wait

    make(run, results=False).load(1)
    await turns()
    gc.collect()
    (wait,) = waits
    wait.set_result(None)


async def test_cycles_through_every_reference_are_collected():
    class Owner:
        def method(self, items):
            return [self for _ in items]

        def key(self, item):
            return self

    async def use():
        owner = Owner()
        owner.batcher = make(owner.method, key=owner.key, partition=owner.key)
        owner.signal = Signal()
        owner.one = owner.batcher.load(owner, signal=owner.signal)
        owner.one.add_done_callback(owner.key)
        owner.many = owner.batcher.load_many([owner])
        owner.cancelled = owner.batcher.load(owner)
        owner.cancelled.cancel(owner)
        await owner.many
        return weakref.ref(owner)

    reference = await use()
    await turns()
    gc.collect()
    assert reference() is None


@pytest.mark.parametrize("count", [10, 5_000])
async def test_a_load_inherits_nothing_from_a_freed_one(count):
    """Their memory is reused, up to a limit that the larger count is over."""
    loop, errors = asyncio.get_running_loop(), []
    loop.set_exception_handler(lambda _, details: errors.append(str(details["exception"])))
    batcher = make(list, max_size=count)
    for wave in "first", "second":
        for load in [batcher.load(number) for number in range(count)]:
            load.cancel()
        loads = [batcher.load(number) for number in range(count)]
        for load in loads:
            assert not (load.done() or weakref.getweakrefcount(load) or gc.is_finalized(load))
            # A cycle, which only the collector can free, and must log first.
            error = LookupError(wave)
            error.load = load
            load.set_exception(error)
        references = list(map(weakref.ref, loads))
        del load, loads, error
        await turns()
        gc.collect()
        assert not any(reference() for reference in references)
    assert errors == ["first"] * count + ["second"] * count


async def test_an_idle_batcher_keeps_no_items_results_or_partitions():
    class Thing:
        pass

    batcher = make(lambda items: [Thing() for _ in items], key=identity, partition=identity)
    thing = Thing()
    references = [weakref.ref(thing), weakref.ref(await batcher.load(thing))]
    del thing
    await turns()
    gc.collect()
    assert [reference() for reference in references] == [None, None]


@pytest.mark.parametrize("abandoned", ["nothing", "waiting", "running"])
def test_a_batcher_moves_from_loop_to_loop_and_keeps_none_alive(loop_factory, abandoned):
    async def run(items):
        return await asyncio.Event().wait() if 0 in items else items

    batcher, loops = make(run, max_size=2, max_wait="1h"), []

    async def use():
        loops.append(weakref.ref(asyncio.get_running_loop()))
        assert await batcher.load_many([1, 2]) == [1, 2]
        batcher.load_many({"nothing": [], "waiting": [3], "running": [0, 0]}[abandoned])
        await turns()

    for _ in range(3):
        with asyncio.Runner(loop_factory=loop_factory) as runner:
            runner.run(use())
    del runner
    gc.collect()
    assert [loop() for loop in loops] == [None] * 3


def test_loops_in_several_threads_have_their_own_batches(loop_factory):
    def run(items):
        assert set(items) == {threading.get_ident()}
        return items

    batcher = make(run, max_size=7, max_concurrency=2)

    async def use():
        for _ in range(100):
            await asyncio.gather(*(batcher.load(threading.get_ident()) for _ in range(10)))

    def thread(_):
        with asyncio.Runner(loop_factory=loop_factory) as runner:
            runner.run(use())

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        list(pool.map(thread, range(4)))
    assert (batcher.stats().items, batcher.stats().pending) == (4000, 0)


async def test_aclose_sends_and_awaits_another_loops_batches():
    batcher, queued = make(list, max_wait="1h"), threading.Event()

    async def elsewhere():
        load = batcher.load(1)
        queued.set()
        return await load

    other = asyncio.create_task(asyncio.to_thread(asyncio.run, elsewhere()))
    await asyncio.to_thread(queued.wait)
    await batcher.aclose()
    assert (batcher.stats().pending, await other) == (0, 1)
    with pytest.raises(BatcherClosedError):
        batcher.load(2)


@pytest.mark.parametrize("answered", [True, False])
async def test_aclose_returns_when_the_other_loop_stops(answered):
    async def run(items):
        if not answered:
            loop.stop()
            await asyncio.sleep(0)
        return items

    def elsewhere():
        loop.call_soon(lambda: (batcher.load(1).add_done_callback(stop), queued.set()))
        loop.run_forever()

    def stop(_):
        loop.stop()

    batcher, queued, loop = make(run, max_wait="1h"), threading.Event(), asyncio.new_event_loop()
    other = asyncio.create_task(asyncio.to_thread(elsewhere))
    await asyncio.to_thread(queued.wait)
    await asyncio.wait_for(batcher.aclose(), 10)
    await other
    assert batcher.stats().pending == (not answered)
    if not answered:
        await asyncio.to_thread(loop.run_forever)
    loop.close()


async def test_misuse_of_the_native_classes_is_an_ordinary_error():
    timers = _native.Timers(lambda: 0)
    for misuse in [
        lambda: Batcher.__new__(Batcher).load(1),
        lambda: _native.BatcherCore().load_many([1]),
        lambda: _native.Load(),
        lambda: _native.Lane(_native.BatcherCore(), object(), None, timers),
        lambda: timers.start(float("nan"), print, None),
        lambda: timers.stop(2**64),
        lambda: _native.Timers(lambda: -1).start(1, print, None),
        lambda: make(list).load(1).set_exception("not an error"),
    ]:
        with pytest.raises((AttributeError, TypeError, ValueError, OverflowError)):
            misuse()
    assert timers.stop(2**63 - 1) is False


async def test_a_load_has_a_public_type():
    load = make(list).load(1)
    assert (type(load), Load.__module__, await load) == (Load, "carpool", 1)


async def test_native_code_finds_the_attributes_of_a_load_by_name():
    prototype = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object, ctypes.c_char_p)
    attribute = prototype(("PyObject_GetAttrString", ctypes.pythonapi))
    load = make(list).load(1)
    await load
    assert attribute(load, b"result")() == 1
    assert attribute(load, b"get_loop")() is asyncio.get_running_loop()
    with pytest.raises(AttributeError, match="results"):
        attribute(load, b"results")


def test_no_depth_of_loads_overflows_the_stack():
    assert (
        script("""
        import asyncio, threading, carpool
        from carpool.compat.aiodataloader import DataLoader

        class Wrapping(DataLoader):
            async def batch_load_fn(self, keys): ...
            def load(self, key):
                return key

        async def main():
            batcher = carpool.Batcher(list, max_size=10, max_wait="1h")
            for end in ("set_result", "cancel"):
                load = None
                for _ in range(20_000):
                    load, held = batcher.load(0), load
                    getattr(load, end)(held)
                del load, held
            wrap = Wrapping().load_many
            for answered in (True, False):
                first = last = batcher.load(0)
                for _ in range(20_000):
                    last = wrap([last])
                first.set_result(0) if answered else last.cancel()
                print(first.done(), last.done())
                del first, last

        threading.stack_size(512 * 1024)
        thread = threading.Thread(target=asyncio.run, args=[main()])
        thread.start()
        thread.join()
    """)
        == ["True True"] * 2
    )


@pytest.mark.posix
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
async def test_a_forked_child_does_not_see_its_parents_loop():
    batcher = make(list)
    waiting = batcher.load(1)
    if (child := os.fork()) == 0:
        try:
            batcher.load(2)
        except RuntimeError:
            os._exit(0)
        finally:
            os._exit(1)
    assert (os.waitpid(child, 0)[1], await waiting) == (0, 1)
