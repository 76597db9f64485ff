"""What type checkers infer for the batchers."""

import subprocess
import sys

from mypy import api

PROGRAM = """
import asyncio
from typing import assert_type
import numpy as np
from numpy.typing import NDArray
from carpool import Batcher, BatcherStats, Load, ThreadBatcher, batched, identity
from carpool.compat import aiodataloader, strawberry
from carpool.resilience import Pipeline, Retry

async def by_key(ids: list[int]) -> dict[int, str]:
    return {}

def by_position(ids: list[int]) -> list[bytes | Exception]:
    return []

@batched(max_size=9, max_wait="1ms")
async def name(ids: list[int]) -> list[str]:
    return []

class Shop:
    @batched(max_size=9, max_wait=0, key=identity)
    async def price(self, ids: list[str]) -> dict[str, float]:
        return {}

class Tensor:
    def __len__(self) -> int:
        return 0
    def __getitem__(self, position: int) -> float:
        return 0

def score(texts: list[str]) -> Tensor:
    return Tensor()

def embed(texts: list[str]) -> NDArray[np.float32]:
    return np.zeros((len(texts), 3), np.float32)

def save(rows: list[bytes]) -> None: ...

async def in_order(ids: list[int]) -> list[str]:
    return []

@batched
async def bare(ids: list[int]) -> list[str]:
    return []

async def main() -> None:
    assert_type(await bare(1), str)
    assert_type([each async for each in Batcher(in_order).map([1])], list[str])
    assert_type([*ThreadBatcher(by_position).map([1])], list[bytes])
    await Batcher(in_order, on_error=print, retry_items=Retry()).put(1)
    names = Batcher(by_key, max_size=9, max_wait="2ms", key=identity, pipeline=Pipeline(Retry()))
    assert_type(names, Batcher[int, str])
    assert_type(await names.load(1), str)
    assert_type(await names.load_many([1]), list[str])
    assert_type(await names.load_many([1], return_exceptions=True), list[str | BaseException])
    await asyncio.wait([names.load(1)])
    assert_type(ThreadBatcher(by_position, max_size=9, max_wait=0).load(1), bytes)
    assert_type(await name(1), str)
    assert_type(await Shop().price("a"), float)
    assert_type(names.load(1, timeout="1s"), Load[str])
    assert_type(Batcher(in_order, max_size=9, max_wait=0), Batcher[int, str])
    assert_type(Batcher(score, max_size=9, max_wait=0), Batcher[str, float])
    await Batcher(embed, max_size=9, max_wait=0).load("text")
    writes: Batcher[bytes, None] = Batcher(save, max_size=9, max_wait=0, results=False)
    assert_type(await writes.load(b""), None)
    assert_type(name.stats(), BatcherStats)
    await Shop().price.aclose(cancel=True)
    assert_type(await aiodataloader.DataLoader(in_order, max_wait="1ms").load(1), str)
    assert_type(await strawberry.DataLoader(in_order).load_many([1]), list[str])
    # Both checkers report an ignore that is not needed, so each of these asserts an error.
    names.load("1")  # type: ignore[arg-type]
    Batcher(by_key, max_size=9, max_wait=0, max_pendin=1)  # type: ignore[call-arg]
"""


def test_mypy_infers_item_and_result_types(tmp_path):
    (program := tmp_path / "program.py").write_text(PROGRAM)
    report, errors, status = api.run(["--strict", "--follow-imports=silent", str(program)])
    assert status == 0, report + errors


def test_pyright_infers_item_and_result_types(tmp_path):
    strict = "# pyright: strict, reportUnnecessaryTypeIgnoreComment=true"
    (tmp_path / "program.py").write_text(strict + PROGRAM)
    command = [sys.executable, "-m", "pyright", "--pythonpath", sys.executable, "program.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
