"""A shard's side: what is sent to a worker, what it runs there, and what it sends back."""

import contextlib
import functools
import importlib
import os
import pickle
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection
from types import ModuleType
from typing import Self

import cloudpickle  # type: ignore[import-untyped]

from carpool.migrations._engine.blocking import block_on
from carpool.migrations._engine.database import Database
from carpool.migrations._engine.lease import Lease, LeaseLost
from carpool.migrations._engine.loop import BatchLoop
from carpool.migrations._engine.options import RunOptions
from carpool.migrations._engine.recipe import Recipe
from carpool.migrations._engine.run import Run, require_same_scan
from carpool.migrations._engine.stopping import within_grace
from carpool.migrations._engine.throttle import Throttle
from carpool.migrations._model.errors import FatalError, RunCancelled, SetupError
from carpool.migrations._model.plan import Plan
from carpool.migrations.stores._registry import Address
from carpool.resilience import Retry

_PICKLING = threading.Lock()


@dataclass(frozen=True, kw_only=True)
class Job:
    recipe: Recipe
    plan: Plan
    address: Address
    reconnect: Retry
    token: str
    options: RunOptions

    @classmethod
    def of(cls, run: Run) -> Self:
        given = run.options
        return cls(
            recipe=run.recipe,
            plan=run.plan,
            address=run.database.address,
            reconnect=run.database.reconnect,
            token=run.lease.token,
            options=RunOptions(
                fixed_batch_size=given.fixed_batch_size, pause=given.pause, timings=given.timings
            ),
        )

    def pack(self) -> bytes:
        """Pickle it with the code of the function's module, which a worker may not have."""
        original = self.recipe.definition
        module = _home_of(original.function)
        name = getattr(original.function, "__qualname__", "")

        def dumps(definition: object) -> bytes:
            recipe = self.recipe.portable(definition)
            return bytes(cloudpickle.dumps(replace(self, recipe=recipe)))  # type: ignore[arg-type]

        try:
            try:
                with _PICKLING, contextlib.ExitStack() as undo:
                    by_value = cloudpickle.list_registry_pickle_by_value()
                    if module and module.__name__ not in by_value:
                        cloudpickle.register_pickle_by_value(module)
                        undo.callback(cloudpickle.unregister_pickle_by_value, module)
                    return dumps(replace(original, table=None))
            except Exception:
                # It uses something that cannot travel, such as a lock. Workers then make their own.
                if not (module and module.__spec__ and getattr(module, name, None) is original):
                    raise
                return dumps(_Call(_imported, module.__name__, name))
        except Exception as error:
            raise SetupError(
                f"{original.name} cannot be sent to the shards' workers: {error}. Create such "
                "objects inside the function, or define it in a module that workers can import."
            ) from error


def _home_of(function: object) -> ModuleType | None:
    """The module with its code, unless that is one of Python's own, which every worker has."""
    while isinstance(function, functools.partial):
        function = function.func
    name = getattr(function, "__module__", None) or ""
    return None if name.partition(".")[0] in sys.stdlib_module_names else sys.modules.get(name)


class _Call:
    """Unpickles as the result of a call."""

    def __init__(self, function: Callable[..., object], *arguments: object) -> None:
        self._reduced = function, arguments

    def __reduce__(self) -> tuple[Callable[..., object], tuple[object, ...]]:
        return self._reduced


def _imported(module: str, name: str) -> object:
    return getattr(importlib.import_module(module), name)


def become_worker(lifeline: Connection) -> None:
    """Leave Ctrl-C to the parent, and end as soon as that closes the pipe, or dies."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)

    def follow_parent() -> None:
        with contextlib.suppress(OSError):
            lifeline.poll(None)
        os._exit(1)

    threading.Thread(target=follow_parent, daemon=True).start()


def work_on(packed: bytes, part: int) -> bytes | None:
    """Run one shard, in a worker. Returns its failure, if it had one."""
    job: Job = pickle.loads(packed)
    try:
        block_on(_run_shard(job, part))
    except RunCancelled:
        return None
    except (Exception, SystemExit) as error:
        failure = FatalError.of(error)
        if not isinstance(error, FatalError):
            failure = FatalError.of(RuntimeError(job.address.mask(failure.reason)))
        return _pack_failure(failure)
    return None


async def _run_shard(job: Job, part: int) -> None:
    store, name, timings = job.address.store(), job.recipe.name, job.options.timings
    lease = Lease(name, timings, borrowed=job.token)
    run = Run(Database(store, job.address, job.reconnect), job.recipe, job.options, lease)
    stop = run.database.stop

    async def requests() -> str | None:
        record = await lease.check(store)
        if await lease.has_ended(store, record):
            raise RunCancelled
        return "the runner" if record["throttled"] or record["state"] == "paused" else None

    async with contextlib.AsyncExitStack() as stack:
        stack.push_async_callback(store.close)
        stack.push_async_callback(run.close)
        await run.open()
        require_same_scan(job.plan, run.plan)
        if not run.ends_in_time:
            # It costs a connection, which a batch that ends by itself does not need.
            await stack.enter_async_context(lease.watched(job.address, stop))
            await stack.enter_async_context(within_grace(stop, timings.grace))
        await run.load()
        checkpoint = next((each for each in run.stored.checkpoints if each.part == part), None)
        if checkpoint is None or not lease.owns(checkpoint.token):
            raise LeaseLost
        loop = BatchLoop(run, Throttle(run, requests), checkpoint.batch_size)
        while not checkpoint.done:
            checkpoint, _ = await loop.advance(checkpoint)


def _pack_failure(failure: FatalError) -> bytes:
    cause = failure.__cause__
    trace = "".join(traceback.format_exception(cause or failure))
    try:
        pickle.loads(cloudpickle.dumps(cause))
    except Exception:
        cause = None
    return bytes(cloudpickle.dumps((failure, cause, trace)))


def unpack_failure(packed: bytes) -> FatalError:
    unpacked: tuple[FatalError, BaseException | None, str] = pickle.loads(packed)
    failure, cause, trace = unpacked
    failure.__cause__ = cause or RuntimeError(failure.reason)
    failure.__cause__.add_note(f"In the shard's worker:\n{trace}")
    return failure
