from mypy import api

PROGRAM = """
import asyncio
from typing import assert_type
from carpool import Batcher, ThreadBatcher, batched, identity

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

async def main() -> None:
    names = Batcher(by_key, max_size=9, max_wait=0, key=identity)
    assert_type(names, Batcher[int, str])
    assert_type(await names.load(1), str)
    assert_type(await names.load_many([1]), list[str])
    assert_type(await names.load_many([1], return_exceptions=True), list[str | BaseException])
    await asyncio.wait([names.load(1)])
    assert_type(ThreadBatcher(by_position, max_size=9, max_wait=0).load(1), bytes)
    assert_type(await name(1), str)
    assert_type(await Shop().price("a"), float)
    # Strict mypy reports an ignore that is not needed, so each of these asserts an error.
    names.load("1")  # type: ignore[arg-type]
    Batcher(by_key, max_size=9, max_wait=0, max_pendin=1)  # type: ignore[call-arg]
"""


def test_batchers_keep_their_item_and_result_types(tmp_path):
    (program := tmp_path / "program.py").write_text(PROGRAM)
    report, errors, status = api.run(["--strict", "--follow-imports=silent", str(program)])
    assert status == 0, report + errors
