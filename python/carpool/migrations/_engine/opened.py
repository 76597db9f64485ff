"""A kind of migration that is open on a store, and stays true to its plan as the schema changes."""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Self, TypeVar

from carpool.migrations._engine.recipe import Recipe
from carpool.migrations._engine.session import Operation, Session
from carpool.migrations._kinds.protocol import Kind, RemoteKind, TableKind
from carpool.migrations._model.checkpoint import Position
from carpool.migrations._model.errors import FatalError, SchemaChanged, SetupError
from carpool.migrations._model.plan import Plan
from carpool.migrations._model.specs import CALLS
from carpool.migrations.stores._protocol import ErrorClass

_T = TypeVar("_T")

# How often in a row the schema may turn out to have changed.
MOST_SCHEMA_CHANGES = 20
# The status does without a total rather than keep the migration waiting.
_COUNTING_SECONDS = 2


@dataclass(frozen=True)
class Opened:
    session: Session
    recipe: Recipe
    kind: Kind
    plan: Plan

    @classmethod
    async def open(cls, session: Session, recipe: Recipe, kind: Kind) -> Self:
        session = replace(session, kind=kind)
        run = partial(look_up, session) if kind.transactional else session.retrying
        await run(lambda: kind.open(session.store))
        opened = cls(session, recipe, kind, kind.plan())
        return replace(opened, plan=await opened.current_plan())

    async def current_plan(self) -> Plan:
        """The kind's plan, with the ids that its table and the stored state have at this moment."""
        plan, store = self.kind.plan(), self.session.store
        if (table := plan.table) is None:
            return plan

        async def identified() -> Plan:
            table_id = await store.table_id(table)
            return replace(plan, table_id=table_id, state_id=await store.state_id())

        return await self.session.read(identified)

    @property
    def limits(self) -> Mapping[str, float]:
        """What to size by."""
        kind = self.kind
        return kind.limits if isinstance(kind, RemoteKind) else self.recipe.settings.limits

    @property
    def time_limit(self) -> float | None:
        """How long a transaction may take. Another system's calls are only sized by their time."""
        return self.limits.get("time") if self.kind.transactional else None

    @property
    def ends_in_time(self) -> bool:
        """Whether the time limit covers all of a batch, with no calls outside its transaction."""
        return self.time_limit is not None and CALLS not in self.limits

    async def reopen(self) -> None:
        """Look the table up again, after `SchemaChanged`."""
        try:
            await look_up(self.session, lambda: self.kind.open(self.session.store))
        except SetupError as error:
            raise FatalError(f"the schema changed during the run: {error}") from error
        require_same_scan(self.plan, await self.current_plan())

    async def read(self, operation: Operation[_T], time_limit: float | None = None) -> _T:
        """Ask the kind something between batches."""
        for _ in range(MOST_SCHEMA_CHANGES):
            try:
                return await self.session.read(operation, time_limit)
            except SchemaChanged:
                await self.reopen()
        return await self.session.read(operation, time_limit)

    async def uppers(self) -> list[Position | None]:
        """Where each range now ends. A kind that walks no table has no ranges."""
        return await self.read(self.kind.uppers) if isinstance(self.kind, TableKind) else []

    async def is_empty(self) -> bool:
        uppers = await self.uppers()
        return bool(uppers) and all(upper is None for upper in uppers)

    async def total(self) -> int | None:
        """About how many rows there are to scan."""
        if not isinstance(self.kind, TableKind):
            return None
        try:
            return await self.read(self.kind.estimate, _COUNTING_SECONDS)
        except Exception as error:
            if self.session.classify(error) not in (ErrorClass.TIMEOUT, ErrorClass.CONFLICT):
                raise
            return None


async def look_up(session: Session, operation: Operation[_T]) -> _T:
    """Describe a table, and start over if it is altered meanwhile."""
    for _ in range(MOST_SCHEMA_CHANGES):
        with contextlib.suppress(SchemaChanged):
            return await session.read(operation)
    raise FatalError("the table's schema keeps changing.")


def require_same_scan(began: Plan, now: Plan) -> None:
    """Raise unless positions in the plan that a run `began` with still mean what they did."""
    if now.scan_digest != began.scan_digest:
        raise FatalError(
            f"the key or index that the scan of {began.table!r} follows was changed during the "
            "run, so its checkpoint no longer applies.",
            advice="Restore it and run again, or reset the migration to start over.",
        )
    if now.table_id != began.table_id:
        raise FatalError(
            f"the table {began.table!r} was replaced by another of that name during the run.",
            advice="Run again to see the ways to go on.",
        )
