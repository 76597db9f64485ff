"""One batch is one mutation, in which the component also commits its cursor."""

import functools
import logging
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import replace
from time import perf_counter
from typing import Any

from carpool.migrations._kinds.convex.address import Address
from carpool.migrations._kinds.convex.answers import FunctionError, Redacted, Unavailable, named
from carpool.migrations._kinds.convex.client import Client
from carpool.migrations._kinds.convex.pacer import Pacer
from carpool.migrations._kinds.convex.status import corrected
from carpool.migrations._kinds.protocol import Batch, Conflict, RemoteKind, Request, Result
from carpool.migrations._model.errors import (
    FatalError,
    LimitExceededError,
    RunningElsewhere,
    SetupError,
)
from carpool.migrations._model.status import Status
from carpool.migrations.stores._protocol import ErrorClass, Store

# Convex allows about 15 s of database time and 1 s of JavaScript, and reports neither.
_ROUND_TRIP_SECONDS = 10.0
_SOONEST_TIMEOUT = 1.0

_log = logging.getLogger("carpool")


class _Mutation(Batch):
    def __init__(self, send: Callable[[dict[str, float]], Awaitable[Result]]) -> None:
        self._send = send
        self._usage: dict[str, float] = {}

    async def prepare(self) -> None:
        self._result = await self._send(self._usage)

    async def apply(self) -> Result:
        return self._result

    def usage(self) -> dict[str, float]:
        return self._usage


class ConvexKind(RemoteKind):
    """`overrides` replace the deployment's limits, and None among them lifts one."""

    def __init__(self, name: str, address: Address, overrides: Mapping[str, float | None]) -> None:
        self._name, self._address, self._overrides = name, address, overrides
        self._client: Client | None = None
        self._limits = {"time": _ROUND_TRIP_SECONDS}
        self._is_open = False
        self._pacer: Pacer | None = None
        self._rewind: dict[str, Any] | None = None

    def _connection(self) -> Client:
        if self._client is None:
            self._client = Client(self._address)
        return self._client

    async def open(self, store: Store) -> None:
        if self._is_open:
            return
        client = self._connection()
        self._limits = await client.limits() | self._limits
        if rate := self.limits.get("write_rate"):
            self._pacer = Pacer(client.url, rate)
        self._is_open = True
        _log.info("%s: the deployment is %s", self._name, client.url)

    async def close(self) -> None:
        if self._client is not None:
            await self._client.close()

    @property
    def limits(self) -> Mapping[str, float]:
        chosen = {**self._limits, **self._overrides}
        return {metric: limit for metric, limit in chosen.items() if limit}

    async def status(self, stored: Status) -> Status:
        remote = await self._record()
        if self._rewind is not None and self._rewind["latestStart"] == remote["latestStart"]:
            # It has yet to start over, so having been done before does not count.
            remote |= {"isDone": False}
        return corrected(replace(stored, limits=self.limits) if self._is_open else stored, remote)

    async def rewind(self, cursor: str | None) -> None:
        remote = await self._record()
        # Given the cursor that it has, the component keeps `latestStart`, and a resent request
        # could not be told from the first.
        if remote["isDone"] or remote.get("cursor") != cursor:
            self._rewind = {"cursor": cursor, "latestStart": remote["latestStart"]}

    async def _record(self) -> dict[str, Any]:
        return await self._connection().status(self._name)

    def batch(self, request: Request) -> Batch:
        return _Mutation(functools.partial(self._send, request))

    async def _send(self, request: Request, usage: dict[str, float]) -> Result:
        args = {"name": self._name, "batchSize": request.size, "dryRun": request.dry_run}
        if self._rewind is not None:
            args["rewind"] = self._rewind
        try:
            outcome = await self._paced(args, usage)
            if outcome.get("refused"):
                raise RunningElsewhere(
                    "The deployment is running it. Wait for that, or stop it with: "
                    f"""npx convex run carpool:cancel '{{"name": "{self._name}"}}'"""
                )
            if request.dry_run and outcome["scanned"]:
                for line in await self._connection().preview(args):
                    _log.warning("%s", line)
        except FunctionError as error:
            advice = "Mend it, deploy, and run again to resume."
            raise self._fatal(str(error), advice, error) from None
        self._rewind = None
        return Result(
            position=None,
            done=outcome["isDone"],
            scanned=int(outcome["scanned"]),
            total=None if request.dry_run else int(outcome["processed"]),
        )

    async def _paced(self, args: dict[str, Any], usage: dict[str, float]) -> dict[str, Any]:
        """Send the batch once there is room for its writes. It rolls back if it needs more."""
        if self._pacer is None:
            return await self._timed(args, usage)
        room = await self._pacer.room(args["batchSize"])
        outcome = await self._timed(args | {"room": room}, usage)
        if outcome["scanned"]:
            self._pacer.wrote(usage["write_rate"], outcome["scanned"])
        return outcome

    async def _timed(self, args: dict[str, Any], usage: dict[str, float]) -> dict[str, Any]:
        started = perf_counter()
        try:
            try:
                outcome = await self._connection().batch(args)
            finally:
                usage["time"] = perf_counter() - started
        except LimitExceededError as error:
            # No function can catch a timeout, so in production it is always redacted.
            hidden = isinstance(error, Redacted) and usage["time"] >= _SOONEST_TIMEOUT
            if error.metric == "time" or hidden:
                seconds = max(usage["time"], _SOONEST_TIMEOUT)
                self._limits["time"] = min(self._limits["time"], seconds)
            raise
        usage |= {name: pair["used"] for name, pair in named(outcome["metrics"]).items()}
        return outcome

    def classify(self, error: BaseException) -> ErrorClass | None:
        if isinstance(error, Unavailable):
            return ErrorClass.RECONNECT
        # Left to the store, a refused key would pass for its own connection's failure.
        return ErrorClass.FATAL if isinstance(error, SetupError) else super().classify(error)

    def too_much(self, error: Exception) -> FatalError:
        detail = str(error).partition("\n")[0].rstrip(".")
        if isinstance(error, Conflict):
            reason = f"a batch of one document kept conflicting with other mutations ({detail})."
            return self._fatal(reason, "Run again to resume once that is over.", error)
        if isinstance(error, Redacted):
            advice = "Look that request up in the deployment's logs, and run again to resume."
            return self._fatal(f"a batch of one document failed. {detail}.", advice, error)
        assert isinstance(error, LimitExceededError)
        limit = f"the {error.metric} limit" if error.metric else "a limit"
        advice = "Have migrateOne do less, deploy, and run again to resume."
        return self._fatal(f"one document alone is over {limit}: {detail}.", advice, error)

    def _fatal(self, reason: str, advice: str, error: Exception) -> FatalError:
        if log_lines := getattr(error, "__notes__", None):
            reason = "\n  ".join([f"{reason.rstrip()}\nThe batch logged:", *log_lines])
        if self._rewind is not None:
            advice += " A reset or cursor counts only once a batch commits, so give it again."
        return FatalError(reason, advice=advice)
