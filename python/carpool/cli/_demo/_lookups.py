"""The demo's first half: concurrent lookups, with and without a Batcher."""

import asyncio
import random
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from rich.table import Column, Table

from carpool import Batcher, identity
from carpool.cli._demo._library import WrongResultError, connect
from carpool.cli._terminal import Terminal

_REQUESTS = 10_000
_FULL_NAMES = """
SELECT definitions.id, path || ':' || name
FROM definitions JOIN modules ON modules.id = module_id"""


async def compare(path: Path, terminal: Terminal) -> None:
    terminal.say(f"\n1. {_REQUESTS:,} concurrent requests each look up one definition", "bold")
    results = Table("", *numbers("queries", "time"), box=None)
    with connect(path) as database, ThreadPoolExecutor(1) as thread:
        expected = dict(database.execute(_FULL_NAMES))
        wanted = random.Random(0).choices(list(expected), k=_REQUESTS)
        queries: list[str] = []
        database.set_trace_callback(queries.append)

        async def names_by_id(ids: list[int]) -> dict[int, str]:
            sql = f"{_FULL_NAMES} WHERE definitions.id IN ({', '.join('?' * len(ids))})"
            loop = asyncio.get_running_loop()
            return await loop.run_in_executor(thread, lambda: dict(database.execute(sql, ids)))

        async def query(definition: int) -> str:
            return (await names_by_id([definition]))[definition]

        async def serve(label: str, look_up: Callable[[int], Awaitable[Any]]) -> None:
            async def request(definition: int) -> Any:
                return await look_up(definition)

            queries.clear()
            started = time.perf_counter()
            answers = await asyncio.gather(*map(request, wanted))
            seconds = time.perf_counter() - started
            if answers != [expected[definition] for definition in wanted]:
                raise WrongResultError(f"{label} gave a wrong answer")
            results.add_row(label, f"{len(queries):,}", f"{seconds * 1000:,.0f} ms")

        await serve("a query each", query)
        async with Batcher(names_by_id, max_size=500, max_wait=0, key=identity) as batcher:
            await serve("Batcher", batcher.load)
    terminal.out.print(results)
    terminal.say(" Checked: every request got the right answer.", "green")


def numbers(*headings: str) -> list[Column]:
    return [Column(heading, justify="right") for heading in headings]
