"""The half of `Migrations` that defines migrations. Nothing here touches a database."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from types import MappingProxyType
from typing import Any, ParamSpec, TypeAlias, TypeVar

from carpool._core.durations import Duration
from carpool._core.options import ErrorFilter, error_filter, flag, whole_number, wrong_type
from carpool.batching import BatchSizer
from carpool.migrations._api import checks, convex
from carpool.migrations._kinds.frames.kind import FrameKind
from carpool.migrations._kinds.frames.libraries import FrameName, checked_frame
from carpool.migrations._kinds.protocol import Kind
from carpool.migrations._kinds.rows.kind import FunctionKind
from carpool.migrations._kinds.statements import DeleteKind, UpdateKind
from carpool.migrations._kinds.step import StepKind
from carpool.migrations._model.definition import Definition, FunctionDefinition, Settings, Target
from carpool.migrations._model.plan import stored_clause, stored_ranges
from carpool.migrations._model.specs import (
    CALLS,
    Limits,
    Range,
    checked_name,
    laid_over,
    limits_in_force,
    named_limits,
)
from carpool.migrations.stores._protocol import Selection

_P = ParamSpec("_P")
_R = TypeVar("_R")
_D = TypeVar("_D", bound=Definition)
_Condition: TypeAlias = str | Mapping[str, Any]
_Ranges: TypeAlias = Range | Iterable[Range]

_MAX_SKIPPED = 1000
# Batches aim at half of this many seconds of outside calls, which is what a crash repeats.
_CALL_SECONDS = 6.0


class Definitions:
    def __init__(self, initial_batch_size: int, limits: Limits, target: Target) -> None:
        self._initial_batch_size = whole_number(initial_batch_size, "initial_batch_size")
        self._limits = checks.instance(limits, Limits, "limits")
        BatchSizer({}, target=target)  # checks the target
        self._target = target
        self._definitions: dict[str, Definition] = {}

    @property
    def definitions(self) -> Mapping[str, Definition]:
        """The migrations by name, in the order that they were defined. It is read-only."""
        return MappingProxyType(self._definitions)

    def define(
        self,
        name: str,
        table: object,
        *,
        ranges: _Ranges | None = None,
        where: _Condition | None = None,
        columns: Iterable[str] | None = None,
        initial_batch_size: int | None = None,
        limits: Limits | None = None,
        instances: bool = False,
        parallelize: bool | int = False,
        idempotent: bool = False,
        external: bool = False,
        skip_on: ErrorFilter | None = None,
        max_skipped: int = _MAX_SKIPPED,
        verify: _Condition | None = None,
        allow_row_security: bool = False,
        reversible: bool = False,
        recurring: bool = False,
    ) -> Callable[[Callable[_P, _R]], FunctionDefinition[_P, _R]]:
        """Decorate `fn(ctx, row)`, which returns a patch, None for no change, or `DELETE`.

        A patch is a dict of the columns to write, and may not change the key. `fn` may be async,
        and must be if it uses `ctx`, a `MigrationContext`. A batch that is rolled back calls it
        again, so keep other side effects out of it.

        Args:
            name: What the database remembers the migration by.
            table: A name, which may be `schema.table`. Or an ORM's model or query, whose rows and
                values are then the ORM's. It needs a primary key or a unique NOT NULL index.
            ranges: Parts of an index to walk in place of the whole table, at most 500. They are
                finished in order, and a row that is in two of them is handled once.
            where: Which rows `fn` is called for, as SQL or a MongoDB filter. Every row is still
                scanned, so a rare match never makes one batch long.
            columns: Read only these and the key.
            instances: `fn` gets an instance of the model, changes it and returns it. Only the
                fields that it changed are written, and no `save()` runs.
            initial_batch_size: In place of that of `Migrations`.
            limits: Changes those of the limits of `Migrations` that it names.
            parallelize: The most calls of `fn` that run at once. True is 500. Their lookups and
                writes through `ctx` then share queries, so the rows must be independent. Without
                it, each row sees the writes of those before it.
            idempotent: Says that handling a row twice does no harm. Without it, carpool refuses a
                write that could make the scan meet a row again, such as one to a column that the
                scan is sorted by, and it does not handle the rows that fail `verify`.
            external: Says that `fn` calls an outside service. No transaction or lock is then open
                while it runs, and `Limits.time` does not bound it. Its result is written only if
                the columns that it was given, and those that it patches, are unchanged, so name
                `columns` to ignore a busy counter. A row that has changed is called for again.
                `ctx` can only read. With `parallelize`, a plain function runs on threads.
            skip_on: Exception types, or a predicate on the exception. If `fn` raises such an error,
                or the database refuses the row's write with one, the row and its `ctx` writes are
                left out and the run goes on. It then ends as `partial`.
            max_skipped: How many rows may be skipped or fail `verify`. One more fails the run.
            verify: What every selected row must meet at the end, as SQL or a MongoDB filter. NULL
                does not meet it. A second pass checks this, up to the row that is last by then.
                A row that its own write takes out of `where` is checked in its batch. Rows that
                still fail are stored as skipped, and the run ends as `partial`.
            allow_row_security: Says that only the rows that row-level security shows are meant.
                Without it, a table that may hide rows from this role is refused.
            reversible: Keep the old values of what it changes, for `Migrations.diff` and `undo`,
                until `finalize`. What could not be taken back is refused: `ctx.execute`, and a
                delete that cascades.
            recurring: A run that finds it done begins a new round, so it must be safe to repeat.
                An edited definition starts the round again. `require_done` with no names leaves
                it out.
        """
        selection = _selection(ranges, where, verify, allow_row_security, columns)
        kind = _function_kind(parallelize, idempotent, external, skip_on)
        settings = self._settings(
            name,
            kind,
            self._function_limits(limits, external),
            initial_batch_size,
            recurring,
            reversible,
        )
        settings = _for_table(settings, selection, max_skipped)
        settings = replace(settings, instances=flag(instances, "instances"))
        return self._decorator(name, table, idempotent, settings, "row")

    def define_bulk(
        self,
        name: str,
        table: object,
        *,
        frame: FrameName | None = None,
        max_size: int | None = None,
        instances: bool = False,
        ranges: _Ranges | None = None,
        where: _Condition | None = None,
        columns: Iterable[str] | None = None,
        initial_batch_size: int | None = None,
        limits: Limits | None = None,
        parallelize: bool | int = False,
        idempotent: bool = False,
        external: bool = False,
        skip_on: ErrorFilter | None = None,
        max_skipped: int = _MAX_SKIPPED,
        verify: _Condition | None = None,
        allow_row_security: bool = False,
        reversible: bool = False,
        recurring: bool = False,
    ) -> Callable[[Callable[_P, _R]], FunctionDefinition[_P, _R]]:
        """Decorate `fn(ctx, rows)`, which is given a list of rows and returns a result for each.

        The results come in the order of the rows. Each is a patch, None, `DELETE`, or an exception
        that is that row's error. The other arguments are those of `define`. With `skip_on`, a call
        that raises is halved until its row is found.

        Args:
            frame: `fn` is given a data frame of this library, and returns one that has the key's
                columns. Only the values that differ are written, and a row that is left out stays.
                It needs the `frames` extra. See the [guide](../guides/bulk-migrations.md).
            max_size: The most rows in one call.
        """
        selection = _selection(ranges, where, verify, allow_row_security, columns)
        kind = partial(
            _function_kind(parallelize, idempotent, external, skip_on),
            takes_list=True,
            max_size=checks.optional(whole_number, max_size, "max_size"),
        )
        if frame is not None:
            if instances:
                raise ValueError("frame and instances=True cannot be used together")
            for_frames: Callable[..., Kind] = FrameKind
            kind = partial(for_frames, frame=checked_frame(frame), **kind.keywords)
        settings = self._settings(
            name,
            kind,
            self._function_limits(limits, external),
            initial_batch_size,
            recurring,
            reversible,
        )
        settings = _for_table(settings, selection, max_skipped)
        settings = replace(
            settings, bulk=True, frames=frame is not None, instances=flag(instances, "instances")
        )
        return self._decorator(name, table, idempotent, settings, "rows")

    def update(
        self,
        name: str,
        table: object,
        *,
        set: str | Mapping[str, Any] | list[Any],
        where: _Condition | None = None,
        ranges: _Ranges | None = None,
        initial_batch_size: int | None = None,
        limits: Limits | None = None,
        idempotent: bool = False,
        verify: _Condition | None = None,
        max_skipped: int = _MAX_SKIPPED,
        allow_row_security: bool = False,
        reversible: bool = False,
        recurring: bool = False,
    ) -> Definition:
        """Define a migration in which the database applies `set`, with no Python per row.

        The other arguments are those of `define`. With `ranges` it needs `idempotent=True`. No
        value passes through carpool, so only the limits on rows and time apply.

        Args:
            set: What follows SET in SQL, or a MongoDB update document or pipeline.
        """
        selection = _selection(ranges, where, verify, allow_row_security)
        selection = replace(selection, set=checks.set_(set))
        if not flag(idempotent, "idempotent") and selection.ranges:
            raise ValueError(
                "update with ranges needs idempotent=True: "
                "carpool cannot tell whether set moves a row in front of the scan"
            )
        kind = partial(UpdateKind, idempotent=idempotent)
        in_force = self._table_limits(limits, None if reversible else UpdateKind.metrics)
        settings = self._settings(name, kind, in_force, initial_batch_size, recurring, reversible)
        settings = _for_table(settings, selection, max_skipped)
        return self._add(
            Definition(
                name=name, table=self._table(table), idempotent=idempotent, settings=settings
            )
        )

    def delete(
        self,
        name: str,
        table: object,
        *,
        where: _Condition | None = None,
        ranges: _Ranges | None = None,
        initial_batch_size: int | None = None,
        limits: Limits | None = None,
        idempotent: bool = False,
        allow_row_security: bool = False,
        reversible: bool = False,
        recurring: bool = False,
    ) -> Definition:
        """Define a migration in which the database deletes the rows that `where` selects.

        The arguments are those of `define`, but it needs a `where`, unless the table is a query or
        a model's subclass. Only the limits on rows and time apply, and the rows that a cascade
        deletes are not counted.
        """
        if where is None and isinstance(table, str) and not self._has_adapter():
            raise TypeError("delete needs a where, or it would delete every row")
        selection = _selection(ranges, where, None, allow_row_security)
        kind = partial(DeleteKind, idempotent=flag(idempotent, "idempotent"))
        in_force = self._table_limits(limits, None if reversible else DeleteKind.metrics)
        settings = _for_table(
            self._settings(name, kind, in_force, initial_batch_size, recurring, reversible),
            selection,
            0,
        )
        by_row = _function_kind(True, idempotent, False, None)
        settings = replace(settings, make_row_kind=by_row)
        return self._add(
            Definition(name=name, table=self._table(table), idempotent=True, settings=settings)
        )

    def step(
        self,
        name: str,
        *,
        limits: Mapping[str, Duration | None] | Limits | None = None,
        initial_batch_size: int | None = None,
        recurring: bool = False,
    ) -> Callable[[Callable[_P, _R]], FunctionDefinition[_P, _R]]:
        """Decorate `fn(cursor, size)`, which does one batch elsewhere and returns a `Progress`.

        It is for a system that runs its own transactions, such as an HTTP API. `fn` may be async.
        The cursor is None at first, and then what the last call returned. Raising
        `LimitExceededError` halves the size. A call can be repeated after a crash or a stop, so
        make that harmless. A dry run skips a step.

        Args:
            name: What the database remembers the migration by.
            limits: What to size batches by, for each metric of `Progress.usage`. `time` is
                measured for you, and is by default the only one.
            initial_batch_size: In place of that of `Migrations`.
            recurring: As for `define`.
        """
        given = named_limits(limits) if isinstance(limits, Limits) else limits
        if not isinstance(given := {} if given is None else given, Mapping):
            raise wrong_type("limits", "a mapping of metric names to limits", limits)
        in_force = checks.step_limits({"time": self._limits.time, **given, "lock_time": None})
        settings = self._settings(name, StepKind, in_force, initial_batch_size, recurring)

        def decorate(fn: Callable[_P, _R]) -> FunctionDefinition[_P, _R]:
            checks.takes(fn, "cursor", "size")
            return self._add(FunctionDefinition(name=name, function=fn, settings=settings))

        return decorate

    def convex(
        self,
        name: str,
        *,
        url: str | None = None,
        key: str | None = None,
        initial_batch_size: int | None = None,
        limits: Mapping[str, Duration | None] | Limits | None = None,
        recurring: bool = False,
    ) -> Definition:
        """Define a migration that runs a function of Convex's `@convex-dev/migrations` component.

        The deployment keeps its progress, and is asked for every status. This database keeps only
        the lease, the batch size and the history. It needs the `convex` extra, and the file that
        `carpool convex init` writes.

        Args:
            name: The Convex function, such as `"migrations:addPriority"`.
            url: The deployment's URL. By default `CONVEX_URL`, `CONVEX_SELF_HOSTED_URL` or the one
                that the key names. Variables are also read from `.env.local` and `.env`.
            key: Its deploy key or admin key. By default `CONVEX_DEPLOY_KEY` or
                `CONVEX_SELF_HOSTED_ADMIN_KEY`.
            initial_batch_size: The documents in the first batch.
            limits: What to size batches by, in place of the deployment's own limits and a round
                trip of 10 seconds. A mapping overrides only the metrics that it names: those of
                `Limits`, and the others in the [guide](../guides/convex.md). None as a value leaves
                that metric out.
            recurring: As for `define`.
        """
        name, kind = convex.kind(name, url, key, limits)
        settings = self._settings(name, kind, {}, initial_batch_size, recurring)
        return self._add(Definition(name=name, settings=replace(settings, remote=True)))

    def _decorator(
        self, name: str, table: object, idempotent: bool, settings: Settings, argument: str
    ) -> Callable[[Callable[_P, _R]], FunctionDefinition[_P, _R]]:
        fields = {"name": name, "table": self._table(table), "idempotent": idempotent}

        def decorate(fn: Callable[_P, _R]) -> FunctionDefinition[_P, _R]:
            checks.takes(fn, "ctx", argument)
            return self._add(FunctionDefinition(function=fn, settings=settings, **fields))

        return decorate

    def _function_limits(self, limits: Limits | None, external: bool) -> dict[str, float]:
        return self._table_limits(limits) | ({CALLS: _CALL_SECONDS} if external else {})

    def _table(self, table: object) -> object:
        if isinstance(table, str):
            return checked_name(table, "table")
        self._check_table(table)
        return table

    def _check_table(self, table: object) -> None:
        raise NotImplementedError

    def _has_adapter(self) -> bool:
        """Whether text may be a model's label."""
        raise NotImplementedError

    def _table_limits(
        self, limits: Limits | None, metrics: Iterable[str] | None = None
    ) -> dict[str, float]:
        chosen = self._limits
        if limits is not None:
            chosen = laid_over(checks.instance(limits, Limits, "limits"), chosen)
        in_force = limits_in_force(chosen)
        return {metric: in_force[metric] for metric in metrics or in_force if metric in in_force}

    def _settings(
        self,
        name: str,
        make_kind: Callable[..., Kind],
        limits: Mapping[str, float],
        initial_batch_size: int | None,
        recurring: bool,
        reversible: bool = False,
    ) -> Settings:
        if recurring and reversible:
            raise ValueError(
                "a recurring migration cannot be reversible: each round would keep more old values"
            )
        self._refuse_duplicate(checked_name(name, "name"))
        size = checks.optional(whole_number, initial_batch_size, "initial_batch_size")
        return Settings(
            make_kind=make_kind,
            limits=limits,
            initial_batch_size=size or self._initial_batch_size,
            target=self._target,
            reversible=flag(reversible, "reversible"),
            recurring=flag(recurring, "recurring"),
        )

    def _refuse_duplicate(self, name: str) -> None:
        if name in self._definitions:
            raise ValueError(f"a migration with the name {name!r} is already defined")

    def _add(self, definition: _D) -> _D:
        self._refuse_duplicate(definition.name)
        self._definitions[definition.name] = definition
        return definition


def _function_kind(
    parallelize: object, idempotent: object, external: object, skip_on: object
) -> Callable[..., Kind]:
    return partial(
        FunctionKind,
        parallelize=checks.parallelize(parallelize),
        idempotent=flag(idempotent, "idempotent"),
        external=flag(external, "external"),
        skip_on=checks.optional(error_filter, skip_on, "skip_on"),
    )


def _for_table(settings: Settings, selection: Selection, max_skipped: int) -> Settings:
    return replace(
        settings,
        selection=selection,
        max_skipped=whole_number(max_skipped, "max_skipped", least=0),
        clauses={
            "where": stored_clause(selection.where),
            "set": stored_clause(selection.set),
            "ranges": stored_ranges(selection.ranges),
        },
        verify=stored_clause(selection.verify),
    )


def _selection(
    ranges: object, where: object, verify: object, allow_row_security: bool, columns: object = ()
) -> Selection:
    return Selection(
        "",
        checks.ranges(ranges),
        checks.optional(checks.condition, where, "where"),
        checks.optional(checks.columns, columns, "columns"),
        verify=checks.optional(checks.condition, verify, "verify"),
        allow_row_security=flag(allow_row_security, "allow_row_security"),
    )
