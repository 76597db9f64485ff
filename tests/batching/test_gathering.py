"""`asyncio.gather` must not be able to tell loads from its own futures."""

import asyncio

from hypothesis import given
from hypothesis import strategies as st

from tests.batching.support import make, turns

FATES = st.lists(st.sampled_from(["value"] * 5 + ["error", "cancelled", "watched"]), min_size=1)
GATHERS = st.lists(st.tuples(st.lists(st.integers(0, 99), min_size=1), st.booleans()), max_size=4)


def result_of(number, fate):
    return ValueError(number) if fate == "error" else number


def described(future):
    if not future.done():
        return "pending"
    return repr(future.exception() or future.result())


async def observe(futures, fates, gathers, answer):
    """How each gather ends, and how far each had got whenever another callback ran."""
    outers, seen = [], []
    for places, return_exceptions in gathers:
        chosen = [futures[place % len(futures)] for place in places]
        outers.append(asyncio.gather(*chosen, return_exceptions=return_exceptions))
    for future, fate in zip(futures, fates, strict=True):
        if fate == "watched":
            future.add_done_callback(lambda _: seen.append([each.done() for each in outers]))
        elif fate == "cancelled":
            future.cancel()
    answer()
    await turns()
    return list(map(described, outers)), seen, [f.cancelled() or described(f) for f in futures]


@given(FATES, GATHERS, st.integers(1, 20))
def test_loads_are_gathered_as_plain_futures_are(fates, gathers, max_size):
    async def with_loads():
        async def run(numbers):
            return [result_of(number, fates[number]) for number in numbers]

        loads = list(map(make(run, max_size=max_size).load, range(len(fates))))
        return await observe(loads, fates, gathers, lambda: None)

    async def with_futures():
        futures = [asyncio.get_running_loop().create_future() for _ in fates]

        def answer():
            for number, (future, fate) in enumerate(zip(futures, fates, strict=True)):
                if fate == "error":
                    future.set_exception(result_of(number, fate))
                elif fate != "cancelled":
                    future.set_result(number)

        return await observe(futures, fates, gathers, answer)

    assert asyncio.run(with_loads()) == asyncio.run(with_futures())
