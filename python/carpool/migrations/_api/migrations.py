"""`Migrations`: running migrations, steering them, and asking after them."""

import contextlib
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Sequence
from concurrent.futures import Executor
from contextvars import ContextVar
from dataclasses import replace
from typing import Literal

import numpy as np
import numpy.typing as npt

from carpool._core.durations import Duration, to_seconds
from carpool._core.options import flag, function, whole_number, wrong_type
from carpool._core.signal import Signal
from carpool.migrations._api import checks
from carpool.migrations._api.setup import Setup
from carpool.migrations._engine import control
from carpool.migrations._engine import undo as undoing
from carpool.migrations._engine.blocking import blocking, stopping_gently
from carpool.migrations._engine.database import Database, connected
from carpool.migrations._engine.options import RunOptions, Timings
from carpool.migrations._engine.recipe import Recipe
from carpool.migrations._engine.series import run_series
from carpool.migrations._engine.state import load_history, load_names, load_skipped
from carpool.migrations._model.definition import Definition
from carpool.migrations._model.errors import (
    MigrationFailedError,
    MigrationIncompleteError,
    SetupError,
    unknown,
)
from carpool.migrations._model.status import Change, ChangeCount, SkippedRow, Status
from carpool.migrations.stores._registry import Address, DatabaseUrl

_MOST_SHARDS = 1024

_DEFINING_ONLY = ContextVar("carpool_defining_only", default=False)


@contextlib.contextmanager
def defining_only() -> Iterator[None]:
    """Within the block, `Migrations.run` raises `SetupError`.

    It is for a tool that imports a user's file to find the migrations in it. A run that started
    during the import would ignore the tool's options, such as a dry run or another database.
    """
    token = _DEFINING_ONLY.set(True)
    try:
        yield
    finally:
        _DEFINING_ONLY.reset(token)


class Migrations(Setup):
    """The migrations of one database, in the order that they were defined.

    Every async method has a twin for code that is not async, such as `run_sync`. Each takes a
    migration as its definition or its name, and a `url` in place of the one given here.
    """

    timings = Timings()

    async def run(
        self,
        *migrations: Definition | str,
        url: DatabaseUrl | None = None,
        fixed_batch_size: int | None = None,
        dry_run: bool | Literal["all"] = False,
        reset: bool = False,
        cursor: str | None = None,
        accept_skipped: bool = False,
        accept_edit: bool = False,
        pause: Duration | None = None,
        throttle: Callable[[], object] | None = None,
        max_time: Duration | None = None,
        max_rows: int | None = None,
        max_lag: Duration | None = None,
        replicas: Iterable[DatabaseUrl] | None = None,
        signal: Signal | None = None,
        check: bool = True,
        shards: int = 1,
        executor: Executor | None = None,
        on_batch: Callable[[Status], object] | None = None,
    ) -> list[Status]:
        """Run these migrations in order, or all of them, and return a status for each.

        What is done is skipped, and what was stopped resumes. The series ends at the first one
        that does not become `done`.

        Args:
            migrations: Definitions, or their names.
            url: Another database.
            fixed_batch_size: Do not adapt the size or end a batch early. A failure still halves it.
            dry_run: True runs one batch of each migration and rolls it back, and `Status.preview`
                lists its changes. `"all"` does so with every batch, and `Status.failures` lists
                the rows that would fail. Sequences still advance, and outside calls are made.
            reset: Start the named migrations over. It does not affect a live runner.
            cursor: Start one migration from a `Status.cursor`, even though its `where` or `set`
                has been edited. The counts start from zero, and skipped rows stay listed.
            accept_skipped: Do without the rows that `skipped` lists before this run, and never try
                them again. Rows that this run skips leave it `partial`.
            accept_edit: Record the named migrations' new `where`, `set` or `verify`, and take the
                rows that they have passed as right. One that is done stays so, whatever its ranges.
            pause: Rest this long between batches.
            throttle: Wait between batches while this returns true, or raises. It may be async.
            max_time: Stop the series after this long, as `signal` would.
            max_rows: Stop the series once exactly this many selected rows have been handled in this
                call, as a canary. It bounds a dry run too. Not with shards or Convex.
            max_lag: Wait between batches while a replica is further behind than this.
            replicas: The URLs of the replicas to ask for `max_lag`, which MySQL needs. By default
                the database itself is asked. A replica that goes down counts as behind.
            signal: Stops the run as `cancelled`, as Ctrl-C and `cancel` do. The batch under way has
                3 seconds to commit, and is then rolled back.
            check: False returns the statuses in place of raising the two errors below.
            shards: Cut each range into this many intervals of equally many rows, and run them at
                once in local processes. The rows must be independent. Not on SQLite.
            executor: Runs the shards in place of local processes, as on a Dask cluster.
            on_batch: Is called with the status after each commit, and with the counts so far
                after each batch of `dry_run="all"`. It may be async.

        Raises:
            MigrationFailedError: A migration stopped on an error.
            MigrationIncompleteError: One was cancelled, is running elsewhere, or is `partial`.
            SetupError: One cannot start as it is set up. It has changed nothing.
        """
        chosen = [self._definition(each) for each in migrations] or self._definitions.values()
        definitions = list({each.name: each for each in chosen}.values())
        options = replace(
            self._pacing(
                fixed_batch_size, pause, throttle, max_time, max_rows, max_lag, replicas, on_batch
            ),
            dry_run=checks.dry_run(dry_run),
            reset=flag(reset, "reset"),
            cursor=None if cursor is None else checks.instance(cursor, str, "cursor"),
            accept_skipped=flag(accept_skipped, "accept_skipped"),
            accept_edit=flag(accept_edit, "accept_edit"),
            shards=whole_number(shards, "shards"),
            executor=None if executor is None else checks.instance(executor, Executor, "executor"),
        )
        if reset and not migrations:
            raise SetupError("reset needs the names of the migrations to start over")
        if accept_edit and not migrations:
            raise SetupError("accept_edit needs the names of the migrations whose edits are right")
        if max_rows is not None and (shards > 1 or executor is not None):
            raise SetupError("max_rows counts rows in one process, so run it without shards")
        if cursor is not None and len(definitions) != 1:
            raise SetupError("cursor belongs to one migration, so name exactly one")
        if shards > _MOST_SHARDS:
            raise SetupError(f"shards must be at most {_MOST_SHARDS}, not {shards}")
        outer = None if signal is None else checks.instance(signal, Signal, "signal")
        return await self._run(definitions, url, options, outer, check=flag(check, "check"))

    def _pacing(
        self,
        fixed_batch_size: object,
        pause: Duration | None,
        throttle: object,
        max_time: Duration | None,
        max_rows: object,
        max_lag: Duration | None,
        replicas: Iterable[DatabaseUrl] | None,
        on_batch: object,
    ) -> RunOptions:
        """The options that `run` and `undo` share."""
        options = RunOptions(
            timings=self.timings,
            fixed_batch_size=checks.optional(whole_number, fixed_batch_size, "fixed_batch_size"),
            pause=checks.optional(to_seconds, pause, "pause") or 0,
            throttle=checks.optional(function, throttle, "throttle"),
            max_time=checks.optional(to_seconds, max_time, "max_time"),
            max_rows=checks.optional(whole_number, max_rows, "max_rows"),
            max_lag=checks.optional(to_seconds, max_lag, "max_lag"),
            replicas=() if replicas is None else checks.replicas(replicas),
            on_batch=checks.optional(function, on_batch, "on_batch"),
        )
        if options.replicas and max_lag is None:
            raise SetupError("replicas are asked only for max_lag, so give that too")
        return options

    async def undo(
        self,
        name: Definition | str,
        *,
        url: DatabaseUrl | None = None,
        accept_skipped: bool = False,
        fixed_batch_size: int | None = None,
        pause: Duration | None = None,
        throttle: Callable[[], object] | None = None,
        max_time: Duration | None = None,
        max_rows: int | None = None,
        max_lag: Duration | None = None,
        replicas: Iterable[DatabaseUrl] | None = None,
        signal: Signal | None = None,
        check: bool = True,
        on_batch: Callable[[Status], object] | None = None,
    ) -> Status:
        """Take back what a reversible migration has changed, newest first, and return its status.

        It needs no definition, and resumes where it was stopped. A row is restored only if it still
        holds what the migration wrote. The others are left, and `skipped` lists them. The state is
        `undoing` until none is left, and then `not_started`. The other options are `run`'s.

        Args:
            accept_skipped: Leave the rows that `skipped` lists before this call as they are, and
                drop their old values.

        Raises:
            MigrationFailedError: It stopped on an error.
            MigrationIncompleteError: It was stopped, is running elsewhere, or has left rows.
            SetupError: The migration keeps no old values.
        """
        options = replace(
            self._pacing(
                fixed_batch_size, pause, throttle, max_time, max_rows, max_lag, replicas, on_batch
            ),
            accept_skipped=flag(accept_skipped, "accept_skipped"),
            undo=True,
        )
        outer, check = (
            None if signal is None else checks.instance(signal, Signal, "signal"),
            flag(check, "check"),
        )
        async with self._database(url, name) as (database, _):
            stored = await database.load(_name_of(name))
        defined = name if isinstance(name, Definition) else self._definitions.get(name)
        limits = defined.settings.limits if defined else stored.limits
        definition = undoing.undo_definition(stored, limits, self._initial_batch_size, self._target)
        return (await self._run([definition], url, options, outer, check=check))[0]

    async def diff(
        self,
        name: Definition | str,
        *,
        limit: int = 100,
        offset: int = 0,
        url: DatabaseUrl | None = None,
    ) -> list[Change]:
        """The changes whose old values a migration keeps, oldest first: `limit`, from `offset`.

        A patch has only the columns that it changed, in `before` and `values`.
        """
        limit, offset = whole_number(limit, "limit"), whole_number(offset, "offset", least=0)
        async with self._database(url, name) as (database, _):
            return await undoing.diff(database, _name_of(name), offset, limit)

    async def diff_counts(
        self, name: Definition | str, *, url: DatabaseUrl | None = None
    ) -> list[ChangeCount]:
        """How many of those changes there are, for each table, action and patched column."""
        async with self._database(url, name) as (database, _):
            return await undoing.diff_counts(database, _name_of(name))

    async def finalize(self, name: Definition | str, *, url: DatabaseUrl | None = None) -> Status:
        """Delete the old values that a migration keeps, in batches, and return its new status.

        It can then no longer be undone. If it keeps none, nothing happens.

        Raises:
            SetupError: It is running.
        """
        async with self._database(url, name) as (database, _):
            await undoing.finalize(database, _name_of(name))
            return await control.status_of(database, _name_of(name), None)

    async def mark_done_if_empty(
        self, name: Definition | str, *, url: DatabaseUrl | None = None
    ) -> Status:
        """Record a migration as done if it has no row to scan, as in a database that is new.

        Otherwise nothing happens. Returns its status.
        """
        options = RunOptions(timings=self.timings, only_if_empty=True)
        return (await self._run([self._definition(name)], url, options, None, check=True))[0]

    async def _run(
        self,
        definitions: Sequence[Definition],
        url: DatabaseUrl | None,
        options: RunOptions,
        signal: Signal | None,
        *,
        check: bool,
    ) -> list[Status]:
        if _DEFINING_ONLY.get():
            raise SetupError(
                "importing the file runs its migrations. "
                'Put that call under `if __name__ == "__main__":`.'
            )
        address, stop = self._address(url), Signal()
        recipes = [self._recipe(definition, address) for definition in definitions]
        with contextlib.ExitStack() as cleanup:
            if signal is not None:
                cleanup.callback(signal.add_callback(lambda: stop.abort()))
            try:
                series = run_series(address, self._reconnect, stop, recipes, options)
                return await stopping_gently(series, stop, options.timings.grace)
            except (MigrationFailedError, MigrationIncompleteError) as error:
                if check:
                    raise
                return error.statuses

    async def status(
        self, *names: Definition | str, limit: int | None = None, url: DatabaseUrl | None = None
    ) -> list[Status]:
        """The status of each of these, or of every migration that is stored or defined.

        Those come oldest first, then the ones not started. `limit` keeps the latest to start.
        """
        most = checks.optional(whole_number, limit, "limit")
        async with self._database(url, *names) as (database, started):
            wanted = names or self._with_unstarted(started[-most:] if most else started, started)
            return [
                await control.status_of(database, *self._named(n, database.address))
                for n in wanted[:most]
            ]

    async def require_done(
        self, *names: Definition | str, url: DatabaseUrl | None = None
    ) -> list[Status]:
        """Raise unless these migrations are done, or every one that does not recur.

        It runs and writes nothing. Call it before a step that relies on the data, such as dropping
        the old column. Returns the statuses.

        Raises:
            MigrationIncompleteError: One is not `done`, has a `verify` that no run has checked, or
                there is none at all.
            SetupError: One is done, but not for the table or the rows that are now meant.
        """
        async with self._database(url) as (database, started):
            wanted: Sequence[Definition | str]
            wanted = known = names or self._with_unstarted(started, started)
            if not names:
                recurring = await control.recurring_names(database) - self._definitions.keys()
                recurring |= {n for n, d in self._definitions.items() if d.settings.recurring}
                wanted = [name for name in known if name not in recurring]
            statuses = [
                await control.trusted_status(database, *self._named(n, database.address))
                for n in wanted
            ]
        if not known:
            raise MigrationIncompleteError(f"{database.address} knows of no migration", [])
        if left := [status for status in statuses if status.state != "done"]:
            states = "; ".join(f"{each.name} is {each.state.replace('_', ' ')}" for each in left)
            raise MigrationIncompleteError(f"not every migration is done: {states}.", statuses)
        return statuses

    async def cancel(self, name: Definition | str, *, url: DatabaseUrl | None = None) -> Status:
        """Ask the run of this moment, wherever it is, to stop after its batch.

        The rest of its series is not begun. Returns the status at the time of asking. If nothing
        is running, nothing happens.
        """
        async with self._database(url, name) as (database, _):
            return await control.cancel(database, _name_of(name))

    async def pause(self, name: Definition | str, *, url: DatabaseUrl | None = None) -> Status:
        """Have a migration wait after its batch until `resume`, and return the new status.

        A pause lasts across restarts, and also holds a run that starts later. A run that waits
        keeps its lease and holds no lock. If the migration is done and does not recur, nothing
        happens.
        """
        async with self._database(url, name) as (database, _):
            await control.pause(database, *self._named(name, database.address))
            return await control.status_of(database, _name_of(name), None)

    async def resume(self, name: Definition | str, *, url: DatabaseUrl | None = None) -> Status:
        """End a pause, and return the new status. It starts no run."""
        async with self._database(url, name) as (database, _):
            await control.resume(database, _name_of(name))
            return await control.status_of(database, _name_of(name), None)

    async def forget(self, name: Definition | str, *, url: DatabaseUrl | None = None) -> Status:
        """Remove all that the database remembers of a migration, so that it is not started.

        No row of yours is touched. Returns the status that it had.

        Raises:
            SetupError: It is running, or keeps old values.
        """
        async with self._database(url, name) as (database, _):
            status = await control.status_of(database, _name_of(name), None)
            await control.forget(database, status.name)
            return status

    async def skipped(
        self, name: Definition | str, *, url: DatabaseUrl | None = None
    ) -> list[SkippedRow]:
        """The rows that a migration left out or that failed `verify`, in the order it met them."""
        async with self._database(url, name) as (database, _):
            skips = await database.retrying(lambda: load_skipped(database.store, _name_of(name)))
        return [SkippedRow(skip.key, skip.error) for skip in skips]

    async def history(
        self, name: Definition | str, *, url: DatabaseUrl | None = None
    ) -> npt.NDArray[np.void]:
        """The last 1,000 attempts at a batch, oldest first, as a structured array.

        Its fields are `size`, `rows`, each metric, and `outcome`: `committed`, `limit`, `timeout`,
        `conflict`, `reconnect`, `replayed` or `error`. A step's metric that has one of the other
        three names is given as `usage_size` and so on.
        """
        async with self._database(url, name) as (database, _):
            stored = await database.load(_name_of(name))
            length = self.timings.history_length
            return await database.retrying(lambda: load_history(database.store, stored, length))

    run_sync = blocking(run)
    undo_sync = blocking(undo)
    diff_sync = blocking(diff)
    diff_counts_sync = blocking(diff_counts)
    finalize_sync = blocking(finalize)
    mark_done_if_empty_sync = blocking(mark_done_if_empty)
    status_sync = blocking(status)
    require_done_sync = blocking(require_done)
    cancel_sync = blocking(cancel)
    pause_sync = blocking(pause)
    resume_sync = blocking(resume)
    forget_sync = blocking(forget)
    skipped_sync = blocking(skipped)
    history_sync = blocking(history)

    @contextlib.asynccontextmanager
    async def _database(
        self, url: DatabaseUrl | None, *known: Definition | str
    ) -> AsyncIterator[tuple[Database, list[str]]]:
        """A database and the stored migrations' names, once those in `known` are seen to exist."""
        named = [_name_of(each) for each in known if not isinstance(each, Definition)]
        async with connected(address := self._address(url)) as store:
            database = Database(store, address, self._reconnect)
            with database.explained():
                started = await database.retrying(lambda: load_names(store))
                names = {*started, *self._definitions}
                for name in named:
                    if name not in names and not (await database.load(name)).controls:
                        raise unknown("migration", self.mask(name), [*started, *self._definitions])
                yield database, started

    def _with_unstarted(self, names: list[str], started: list[str]) -> list[str]:
        stored = set(started)
        return names + [name for name in self._definitions if name not in stored]

    def _named(self, which: Definition | str, address: Address) -> tuple[str, Recipe | None]:
        name = _name_of(which)
        definition = which if isinstance(which, Definition) else self._definitions.get(name)
        return name, None if definition is None else self._recipe(definition, address)

    def _definition(self, which: Definition | str) -> Definition:
        if isinstance(which, Definition):
            return which
        if _name_of(which) not in self._definitions:
            raise unknown("migration", self.mask(which), self._definitions)
        return self._definitions[which]


def _name_of(which: object) -> str:
    if isinstance(which, Definition):
        return which.name
    if not isinstance(which, str):
        raise wrong_type("each migration", "a definition or its name", which)
    return which
