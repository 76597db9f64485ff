"""`Migrations`: defining migrations, running them, and asking after them."""

import contextlib
import functools
import os
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from concurrent.futures import Executor
from contextvars import ContextVar
from typing import Any, ParamSpec, TypeAlias, TypeVar

import numpy as np
import numpy.typing as npt

from carpool._core.durations import Duration, to_seconds
from carpool._core.options import flag, function, whole_number, wrong_type
from carpool._core.signal import Signal
from carpool.batching import BatchSizer
from carpool.migrations._api import checks as _checks
from carpool.migrations._engine.blocking import blocking, stopping_gently
from carpool.migrations._engine.run import Options, Run
from carpool.migrations._engine.session import Session, connected, explained
from carpool.migrations._engine.sizing import Target
from carpool.migrations._engine.state import Stored, load_history
from carpool.migrations._kinds.protocol import Work
from carpool.migrations._kinds.rows.batch import RowWork
from carpool.migrations._kinds.step import StepWork
from carpool.migrations._kinds.update import UpdateWork
from carpool.migrations._model.definition import Definition, FunctionDefinition, Recipe
from carpool.migrations._model.errors import (
    MigrationFailedError,
    MigrationIncompleteError,
    SetupError,
    Stopped,
    unknown,
)
from carpool.migrations._model.specs import Limits, Range, checked_name, limits_in_force
from carpool.migrations._model.status import Status
from carpool.migrations.stores._protocol import Selection
from carpool.migrations.stores._urls import Address, checked_url
from carpool.resilience import Retry

_P = ParamSpec("_P")
_R = TypeVar("_R")
_Url: TypeAlias = str | os.PathLike[str]

_DEFAULT_LIMITS = Limits()
_DEFAULT_RECONNECT = Retry(max_retries=1000, delay="50ms", max_delay="2s", max_elapsed="1m")
_MOST_SHARDS = 1024

# Set while `carpool run` imports a file. A run started then would ignore --dry-run and --db.
IMPORTING = ContextVar("carpool_importing", default=False)


class Migrations:
    """The migrations of one database, in the order that they were defined.

    `url` is `sqlite:///path` or a path, `postgresql://...` or `mongodb://...`; without one,
    `CARPOOL_DATABASE_URL` is read at each call. Batches start at `initial_batch_size` rows and
    are then sized to use `target` of the tightest of `limits`. `reconnect` retries a lost
    connection. In PostgreSQL, progress is stored in `state_schema`, by default `public`.
    """

    def __init__(
        self,
        url: _Url | None = None,
        *,
        initial_batch_size: int = 100,
        limits: Limits = _DEFAULT_LIMITS,
        target: Target = 0.5,
        reconnect: Retry = _DEFAULT_RECONNECT,
        state_schema: str | None = None,
    ) -> None:
        self._url = None if url is None else checked_url(url)
        self._initial_batch_size = whole_number(initial_batch_size, "initial_batch_size")
        self._limits = _checks.instance(limits, Limits, "limits")
        BatchSizer({}, target=target)  # checks the target
        self._target = target
        self._reconnect = _checks.instance(reconnect, Retry, "reconnect")
        self._state_schema = _checks.optional(checked_name, state_schema, "state_schema")
        self._definitions: dict[str, Definition] = {}

    def define(
        self,
        name: str,
        table: str,
        *,
        ranges: Range | Iterable[Range] | None = None,
        where: str | Mapping[str, Any] | None = None,
        columns: Iterable[str] | None = None,
        initial_batch_size: int | None = None,
        limits: Limits | None = None,
        parallelize: bool = False,
        idempotent: bool = False,
    ) -> Callable[[Callable[_P, _R]], FunctionDefinition[_P, _R]]:
        """Decorate `fn(ctx, row)`, which returns a patch, None for no change, or `DELETE`.

        It is called for each row of `table`, or of `ranges`, that `where` selects. A batch that
        is rolled back calls it again. With `parallelize` the calls run at once and their lookups
        are batched. Only with `idempotent` may a write put a row in front of the scan.
        """
        recipe = self._recipe(name, initial_batch_size, self._table_limits(limits))
        selection = _checks.selection(table, ranges, where, columns)
        flag(parallelize, "parallelize")
        flag(idempotent, "idempotent")

        def decorate(fn: Callable[_P, _R]) -> FunctionDefinition[_P, _R]:
            _checks.takes(fn, "ctx", "row")
            work = functools.partial(
                RowWork, selection, fn=fn, parallelize=parallelize, idempotent=idempotent
            )
            return self._add(FunctionDefinition(recipe(work), fn))

        return decorate

    def update(
        self,
        name: str,
        table: str,
        *,
        set: str | Mapping[str, Any] | list[Any],
        where: str | Mapping[str, Any] | None = None,
        ranges: Range | Iterable[Range] | None = None,
        initial_batch_size: int | None = None,
        limits: Limits | None = None,
        idempotent: bool = False,
    ) -> Definition:
        """Define a migration in which the database applies `set`, with no Python per row."""
        in_force = self._table_limits(limits)
        in_force = {metric: in_force[metric] for metric in UpdateWork.metrics if metric in in_force}
        recipe = self._recipe(name, initial_batch_size, in_force)
        selection: Selection = _checks.selection(table, ranges, where, None, _checks.set_(set))
        if not flag(idempotent, "idempotent") and selection.ranges:
            raise ValueError(
                "update with ranges needs idempotent=True: "
                "carpool cannot tell whether set moves a row in front of the scan"
            )
        return self._add(Definition(recipe(functools.partial(UpdateWork, selection))))

    def step(
        self,
        name: str,
        *,
        limits: Mapping[str, Duration | None] | Limits | None = None,
        initial_batch_size: int | None = None,
    ) -> Callable[[Callable[_P, _R]], FunctionDefinition[_P, _R]]:
        """Decorate `async fn(cursor, size)`, which does one batch elsewhere and returns `Progress`.

        Raising `LimitExceededError` halves the size. A step can be repeated after a crash.
        """
        in_force = _checks.step_limits({"time": self._limits.time} if limits is None else limits)
        recipe = self._recipe(name, initial_batch_size, in_force)

        def decorate(fn: Callable[_P, _R]) -> FunctionDefinition[_P, _R]:
            _checks.takes(fn, "cursor", "size")
            return self._add(FunctionDefinition(recipe(functools.partial(StepWork, fn)), fn))

        return decorate

    def _table_limits(self, limits: Limits | None) -> dict[str, float]:
        chosen = self._limits if limits is None else _checks.instance(limits, Limits, "limits")
        return limits_in_force(chosen)

    def _recipe(
        self, name: str, initial_batch_size: int | None, limits: Mapping[str, float]
    ) -> Callable[[Callable[[], Work]], Recipe]:
        self._refuse_duplicate(checked_name(name, "name"))
        size = _checks.optional(whole_number, initial_batch_size, "initial_batch_size")
        return lambda work: Recipe(
            name, work, limits, size or self._initial_batch_size, self._target
        )

    def _refuse_duplicate(self, name: str) -> None:
        if name in self._definitions:
            raise ValueError(f"a migration with the name {name!r} is already defined")

    def _add(self, definition: _checks.AnyDefinition) -> _checks.AnyDefinition:
        self._refuse_duplicate(definition.name)
        self._definitions[definition.name] = definition
        return definition

    async def run(
        self,
        *migrations: Definition | str,
        url: _Url | None = None,
        fixed_batch_size: int | None = None,
        dry_run: bool = False,
        reset: bool = False,
        cursor: str | None = None,
        pause: Duration | None = None,
        throttle: Callable[[], object] | None = None,
        signal: Signal | None = None,
        check: bool = True,
        shards: int = 1,
        executor: Executor | None = None,
        on_batch: Callable[[Status], object] | None = None,
    ) -> list[Status]:
        """Run these migrations in order, or all of them, and return a status for each.

        What is done is skipped, and what is partly done resumes. The series ends at a failure
        with `MigrationFailedError`, and at a migration that is cancelled or running elsewhere
        with `MigrationIncompleteError`. With `check=False` it ends there without raising.
        """
        if IMPORTING.get():
            raise SetupError(
                "importing the file runs its migrations. "
                'Put that call under `if __name__ == "__main__":`.'
            )
        chosen = [self._definition(each) for each in migrations] or self._definitions.values()
        recipes = list({each.name: each._recipe for each in chosen}.values())
        options = Options(
            fixed_batch_size=_checks.optional(whole_number, fixed_batch_size, "fixed_batch_size"),
            dry_run=flag(dry_run, "dry_run"),
            reset=flag(reset, "reset"),
            cursor=None if cursor is None else _checks.instance(cursor, str, "cursor"),
            pause=0 if pause is None else to_seconds(pause, "pause"),
            throttle=_checks.optional(function, throttle, "throttle"),
            shards=whole_number(shards, "shards"),
            executor=None if executor is None else _checks.instance(executor, Executor, "executor"),
            on_batch=_checks.optional(function, on_batch, "on_batch"),
        )
        if reset and not migrations:
            raise SetupError("reset needs the names of the migrations to start over")
        if cursor is not None and len(recipes) != 1:
            raise SetupError("cursor belongs to one migration, so name exactly one")
        if shards > _MOST_SHARDS:
            raise SetupError(f"shards must be at most {_MOST_SHARDS}, not {shards}")
        stop = Signal()
        series = functools.partial(
            self._series, recipes, self._address(url), options, stop, check=flag(check, "check")
        )
        with contextlib.ExitStack() as cleanup:
            if signal is not None:
                outer = _checks.instance(signal, Signal, "signal")
                cleanup.callback(outer.add_callback(lambda: stop.abort()))
            return await stopping_gently(series(), stop)

    async def _series(
        self, recipes: list[Recipe], address: Address, options: Options, stop: Signal, check: bool
    ) -> list[Status]:
        statuses: list[Status] = []
        incomplete = None
        async with connected(address) as store:
            if options.shards > 1 and store.single_writer:
                raise SetupError("shards do not work on SQLite, which has one writer at a time")
            session = Session(store, self._reconnect, stop)
            # A stop only ends the wait for a connection, and is then seen by the first run.
            with explained(store, address), contextlib.suppress(Stopped):
                await session.stored_names()
            for recipe in recipes:
                run = Run(session, address, recipe, options)
                try:
                    statuses.append(await run.run())
                except MigrationFailedError as error:
                    if check:
                        raise
                    statuses.append(error.status)
                    break
                if run.incomplete:
                    incomplete = f"{recipe.name} is not finished: it {run.incomplete}"
                    break
            for recipe in recipes[len(statuses) :]:
                statuses.append(Status(name=recipe.name))
                with contextlib.suppress(Exception):
                    statuses[-1] = (await Stored.load(store, recipe.name)).status()
        if incomplete and check:
            raise MigrationIncompleteError(f"{incomplete}. Run again to go on.", statuses)
        return statuses

    async def status(
        self, *names: Definition | str, limit: int | None = None, url: _Url | None = None
    ) -> list[Status]:
        """The status of each of these, or of every migration that is stored or defined.

        Those come oldest first, then the ones not started. `limit` keeps the latest to start.
        """
        wanted = list(map(_name_of, names))
        most = _checks.optional(whole_number, limit, "limit")
        async with self._session(url, *wanted) as (session, started):
            if not wanted:
                recent = started[-most:] if most else started
                wanted = recent + [name for name in self._definitions if name not in started]
            return [(await _load(session, name)).status() for name in wanted[:most]]

    async def cancel(self, name: Definition | str, *, url: _Url | None = None) -> Status:
        """Ask the run of this moment, wherever it is, to stop after its batch.

        Returns the status at the time of asking. If nothing is running, nothing happens.
        """
        name = _name_of(name)
        async with self._session(url, name) as (session, _):
            stored = await _load(session, name)
            if stored.record is not None and (token := stored.record["token"]):
                change = session.store.change
                await session.write(
                    lambda: change("migrations", {"cancelled": 1}, name=name, token=token)
                )
            return stored.status()

    async def history(
        self, name: Definition | str, *, url: _Url | None = None
    ) -> npt.NDArray[np.void]:
        """The last 1,000 attempts, oldest first: `size`, `rows`, each metric, and `outcome`."""
        name = _name_of(name)
        async with self._session(url, name) as (session, _):
            stored = await _load(session, name)
            return await session.retrying(lambda: load_history(session.store, stored))

    run_sync = blocking(run)
    status_sync = blocking(status)
    cancel_sync = blocking(cancel)
    history_sync = blocking(history)

    async def _stored_limits(self, name: str) -> dict[str, float]:
        """The limits that a migration last ran under. Those that were lifted are left out."""
        async with self._session(None, name) as (session, _):
            return (await _load(session, name)).limits

    async def _estimate(self, name: Definition | str) -> int | None:
        """About how many rows are in a migration's ranges now, over all shards. None for a step."""
        work = self._definition(name)._recipe.work()
        async with self._session(None) as (session, _):
            await session.read(lambda: work.open(session.store))
            return await session.read(work.estimate)

    def _address(self, url: _Url | None) -> Address:
        return Address.of(self._url if url is None else url, self._state_schema)

    @contextlib.asynccontextmanager
    async def _session(
        self, url: _Url | None, *names: str
    ) -> AsyncIterator[tuple[Session, list[str]]]:
        """A session and the stored migrations' names, once `names` are known to exist."""
        async with connected(address := self._address(url)) as store:
            session = Session(store, self._reconnect, Signal())
            with explained(store, address):
                started = await session.stored_names()
                for name in names:
                    if name not in started and name not in self._definitions:
                        raise unknown("migration", name, [*started, *self._definitions])
                yield session, started

    def _definition(self, which: Definition | str) -> Definition:
        if isinstance(which, Definition):
            return which
        if _name_of(which) not in self._definitions:
            raise unknown("migration", which, self._definitions)
        return self._definitions[which]


def _name_of(which: object) -> str:
    if isinstance(which, Definition):
        return which.name
    if not isinstance(which, str):
        raise wrong_type("each migration", "a definition or its name", which)
    return which


async def _load(session: Session, name: str) -> Stored:
    return await session.retrying(lambda: Stored.load(session.store, name))
