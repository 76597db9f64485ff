"""One batch is one mutation, in which the component also commits its cursor."""

import functools
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import replace
from time import perf_counter
from typing import Any

from carpool.migrations._kinds.convex.address import Address
from carpool.migrations._kinds.convex.answers import (
    METRICS,
    FunctionError,
    Redacted,
    Unavailable,
    WritingTooFast,
)
from carpool.migrations._kinds.convex.client import Client
from carpool.migrations._kinds.convex.status import corrected
from carpool.migrations._kinds.protocol import Batch, Conflict, RemoteKind, Request, Result
from carpool.migrations._model.errors import (
    FatalError,
    LimitExceededError,
    RunningElsewhere,
    SetupError,
    UnknownNameError,
)
from carpool.migrations._model.status import Status
from carpool.migrations.stores._protocol import ErrorClass, Store

# Convex allows about 15 s of database time and 1 s of JavaScript, and reports neither.
_ROUND_TRIP_SECONDS = 10.0
_SOONEST_TIMEOUT = 1.0
# What the smallest deployments may write in a second, the application's writes included.
_BYTES_PER_SECOND = 4 * 2**20
_OUR_SHARE = 0.5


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
        self._is_open = self._paced = False
        self._rewind: dict[str, Any] | None = None

    def _connection(self) -> Client:
        if self._client is None:
            self._client = Client(self._address)
        return self._client

    async def open(self, store: Store) -> None:
        self._limits = await self._connection().limits() | self._limits
        self._is_open = True

    async def close(self) -> None:
        if self._client is not None:
            await self._client.close()

    @property
    def limits(self) -> Mapping[str, float]:
        chosen = {**self._limits, **self._overrides}
        return {metric: limit for metric, limit in chosen.items() if limit is not None}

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
        client = self._connection()
        remote = await client.status(self._name)
        if not remote["deployed"] and not remote["latestStart"]:
            raise UnknownNameError(
                f"there is no function {self._name} on {client.url}. Deploy it, or check the "
                "name: migrations:addPriority is the export addPriority of convex/migrations.ts."
            )
        return remote

    def batch(self, request: Request) -> Batch:
        return _Mutation(functools.partial(self._send, request))

    async def _send(self, request: Request, usage: dict[str, float]) -> Result:
        answer = await self._mutate(request, usage)
        status, scanned = answer["status"], int(answer["processed"])
        if status["state"] == "inProgress":
            raise RunningElsewhere(
                "The component has scheduled it. Wait for that, or stop it with: npx convex run "
                f"""--component migrations lib:cancel '{{"name": "{self._name}"}}'"""
            )
        self._rewind = None
        usage |= {name: answer["metrics"][metric.field]["used"] for name, metric in METRICS.items()}
        spread = usage["bytes_written"] / (_OUR_SHARE * _BYTES_PER_SECOND) if self._paced else 0
        return Result(
            position=None,
            done=status["isDone"],
            scanned=scanned,
            changed=min(int(answer["written"]), scanned),
            total=None if request.dry_run else int(status["processed"]),
            rest=spread,
        )

    async def _mutate(self, request: Request, usage: dict[str, float]) -> dict[str, Any]:
        """Send the batch, time it, and learn from how it fails."""
        args = {"name": self._name, "batchSize": request.size, "dryRun": request.dry_run}
        if self._rewind is not None:
            args["rewind"] = self._rewind
        started = perf_counter()
        try:
            try:
                return await self._connection().batch(args)
            finally:
                usage["time"] = perf_counter() - started
        except LimitExceededError as error:
            # No function can catch a timeout, so in production it is always redacted.
            hidden = isinstance(error, Redacted) and usage["time"] >= _SOONEST_TIMEOUT
            if error.metric == "time" or hidden:
                self._lower("time", max(usage["time"], _SOONEST_TIMEOUT))
            raise
        except WritingTooFast:
            self._paced = True
            self._lower("bytes_written", _BYTES_PER_SECOND)
            raise
        except FunctionError as error:
            raise self._fatal(str(error), "Mend it, deploy, and run again to resume.") from None

    def _lower(self, metric: str, limit: float) -> None:
        self._limits[metric] = min(self._limits[metric], limit)

    def classify(self, error: BaseException) -> ErrorClass | None:
        if isinstance(error, Unavailable):
            return ErrorClass.RECONNECT
        # Left to the store, a refused key would pass for its own connection's failure.
        return ErrorClass.FATAL if isinstance(error, SetupError) else super().classify(error)

    def too_much(self, error: Exception) -> FatalError:
        detail = str(error).partition("\n")[0].rstrip(".")
        if isinstance(error, Conflict):
            reason = f"a batch of one document kept conflicting with other mutations ({detail})."
            return self._fatal(reason, "Run again to resume once that is over.")
        if isinstance(error, Redacted):
            advice = "Look that request up in the deployment's logs, and run again to resume."
            return self._fatal(f"a batch of one document failed. {detail}.", advice)
        assert isinstance(error, LimitExceededError)
        reason = f"one document alone is over the {error.metric} limit: {detail}."
        return self._fatal(reason, "Have migrateOne do less, deploy, and run again to resume.")

    def _fatal(self, reason: str, advice: str) -> FatalError:
        if self._rewind is not None:
            advice += " A reset or cursor counts only once a batch commits, so give it again."
        return FatalError(reason, advice=advice)
