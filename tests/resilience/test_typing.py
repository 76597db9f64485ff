from mypy import api

# Strict mypy reports an ignore that is not needed, so each one below asserts an error.
PROGRAM = """
from typing import Any, assert_type
from carpool.resilience import *

pipeline = PipelineBuilder().add_retry(max_retries=2).add_timeout("1s").build()
assert_type(pipeline, Pipeline)
PipelineBuilder().add_retry(max_retrys=2)  # type: ignore[call-arg]
PipelineBuilder().add_concurrency_limit("many")  # type: ignore[arg-type]

@pipeline
async def fetch(key: int, *, fresh: bool = False) -> str:
    return ""

class Client:
    @pipeline
    def read(self, key: int) -> bytes:
        return b""

    @pipeline
    async def fetch(self, key: int) -> str:
        return ""

class Own:
    async def run(self, call: Call, context: StrategyContext) -> Any:
        return await call(context)

Pipeline(Own(), Retry(on=(OSError, KeyError)), Hedging(), Fallback(value=None))
Pipeline(object())  # type: ignore[arg-type]

async def main() -> None:
    assert_type(await fetch(1, fresh=True), str)
    assert_type(await Client().fetch(1), str)
    assert_type(Client().read(1), bytes)
    await fetch("1")  # type: ignore[arg-type]
    Client().read()  # type: ignore[call-arg]
    assert_type(await pipeline.execute(fetch, 1), str)
    await pipeline.execute(fetch, "1")  # type: ignore[call-overload]
    assert_type(pipeline.execute_sync(Client().read, 1), bytes)
    match await pipeline.settle(fetch, 1):
        case Success(value):
            assert_type(value, str)
        case Failure(error):
            assert_type(error, Exception)
"""


def test_calls_and_decorated_functions_keep_their_types(tmp_path):
    (program := tmp_path / "program.py").write_text(PROGRAM)
    report, errors, status = api.run(["--strict", "--follow-imports=silent", str(program)])
    assert status == 0, report + errors
