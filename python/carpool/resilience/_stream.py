"""Generators under a pipeline.

The whole stream is one execution. Its innermost call, the pump, takes items from the generator and
hands each to the consumer, so the strategies around it hold their places until the stream ends.
"""

import asyncio
import contextlib
import contextvars
import dataclasses
import functools
import reprlib
import types
from collections.abc import AsyncGenerator, AsyncIterable, Generator, Iterable
from typing import Any

from carpool.resilience._attempt import call_function
from carpool.resilience._chain import Chain, refuse_to_wait
from carpool.resilience._errands import Errand, see_out
from carpool.resilience._errors import Misuse, MisuseError, name_of
from carpool.resilience._execution import Invocation
from carpool.resilience._frame import Frame
from carpool.resilience._running import whole_runner


@dataclasses.dataclass(slots=True)
class _Item:
    value: Any


async def stream(chain: Chain, call: Invocation) -> AsyncGenerator[Any, None]:
    # The execution has its own task. The generator then stays in one task, whoever consumes it, and
    # neither its context nor a timeout's cancellation reaches the consumer's code.
    items: asyncio.Queue[_Item | None] = asyncio.Queue()
    wanted: asyncio.Queue[bool] = asyncio.Queue()
    pump = functools.partial(_pump, items, wanted)
    execute = whole_runner(None, dataclasses.replace(chain.awaiting, pump=pump), chain.run_whole)
    execution = Errand(functools.partial(execute, *call))
    execution.task.add_done_callback(lambda _: items.put_nowait(None))
    try:
        while (item := await items.get()) is not None:
            yield item.value
            wanted.put_nowait(True)
    except GeneratorExit:
        wanted.put_nowait(False)
        await see_out([execution])
        if isinstance(execution.error, Exception):
            raise execution.error from None  # the generator failed to close
        raise
    except BaseException:
        execution.task.cancel()
        await see_out([execution])
        raise
    replacement = execution.unwrap()
    if isinstance(replacement, AsyncIterable):
        async with _closing(aiter(replacement)) as values:
            async for value in values:
                yield value
    else:
        for value in _replacement(replacement):
            yield value


async def _pump(
    items: asyncio.Queue[_Item | None], wanted: asyncio.Queue[bool], frame: Frame, call: Invocation
) -> None:
    source = await call_function(frame, call)
    if not isinstance(source, AsyncIterable):
        raise _not_a_stream(call, source, "an async iterable", "stream_sync")
    async with _closing(aiter(source)) as values:
        is_first = True
        async for value in values:
            if is_first:
                if frame.committed:
                    raise frame.refusal()  # a hedged attempt got there first
                frame.commit()
                is_first = False
            items.put_nowait(_Item(value))
            if not await wanted.get():
                return


@contextlib.asynccontextmanager
async def _closing(values: Any) -> AsyncGenerator[Any, None]:
    try:
        yield values
    finally:
        if hasattr(values, "aclose"):
            await values.aclose()


def stream_sync(chain: Chain, call: Invocation) -> Generator[Any, None, None]:
    mode = dataclasses.replace(chain.blocking, pump=_pump_sync)
    steps, is_committed = whole_runner(None, mode, chain.run_whole)(*call), False
    # In a context of its own, so that the consumer's code is not inside the execution.
    context = contextvars.copy_context()
    try:
        item = context.run(steps.send, None)
        while isinstance(item, _Item):
            is_committed = True
            try:
                yield item.value
            except GeneratorExit:
                context.run(steps.send, False)
                raise
            item = context.run(steps.send, True)
        context.run(refuse_to_wait, steps)
    except StopIteration as done:
        replacement = done.value
    finally:
        context.run(steps.close)
    if not is_committed:
        yield from _replacement(replacement)


async def _pump_sync(frame: Frame, call: Invocation) -> None:
    source = await call_function(frame, call)
    if not isinstance(source, Iterable):
        raise _not_a_stream(call, source, "an iterable", "stream")
    values = iter(source)
    try:
        for value in values:
            if not frame.committed:
                frame.commit()
            if not await _hand_over(_Item(value)):
                return
    finally:
        if hasattr(values, "close"):
            values.close()


@types.coroutine
def _hand_over(item: _Item) -> Generator[_Item, bool, bool]:
    """Suspend the whole chain, which gives `item` to whoever drives it. True if more is wanted."""
    return (yield item)


def _replacement(result: object) -> Iterable[Any]:
    """The items that a strategy answered with. A pump returns None."""
    if result is None:
        return ()
    if isinstance(result, str | bytes) or not isinstance(result, Iterable):
        raise TypeError(
            f"a stream's fallback must be its items, such as a list, not {reprlib.repr(result)}"
        )
    return result


def _not_a_stream(call: Invocation, source: object, wanted: str, other: str) -> Misuse:
    return Misuse(
        MisuseError(
            f"{name_of(call[0])} must give {wanted}, not {type(source).__name__}. "
            f"Use `{other}` for the other kind of generator, or `execute` for a single result."
        )
    )
