"""Where a run starts, and what it refuses to take for granted."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace

from carpool.migrations._engine.opened import Opened, look_up
from carpool.migrations._engine.options import RunOptions
from carpool.migrations._engine.recipe import Recipe
from carpool.migrations._engine.session import Session
from carpool.migrations._engine.upgrades import upgraded
from carpool.migrations._model.checkpoint import Checkpoint
from carpool.migrations._model.cursor import Cursor
from carpool.migrations._model.errors import SetupError, UnknownNameError, UnreachableError, shown
from carpool.migrations._model.plan import Plan
from carpool.migrations._model.state import Record
from carpool.migrations._model.stored import Stored
from carpool.migrations.stores._protocol import StateStore

_RESET = "reset it to start over (reset=True, or --reset)"

_log = logging.getLogger("carpool")


@dataclass(frozen=True, kw_only=True)
class Start:
    """What to keep of the stored state, and the checkpoints to add to that."""

    resumed: Record | None = None  # the migration's record, upgraded, if its scan goes on
    keeps_skipped: bool = False
    keeps_verification: bool = False
    added: Sequence[Checkpoint] = ()

    def checkpoints(self, stored: Stored) -> tuple[Checkpoint, ...]:
        kept = [each for each in stored.checkpoints if self._keeps(each)]
        return *kept, *self.added

    async def clear(self, store: StateStore, stored: Stored) -> None:
        """Remove the rest, in the transaction that takes the lease."""
        name = stored.name
        dropped: list[Record] = [{}]
        if self.resumed is not None:
            dropped = [{"part": each.part} for each in stored.checkpoints if not self._keeps(each)]
        for equal in dropped:
            await store.remove("checkpoints", name=name, **equal)
            await store.remove("history", name=name, **equal)
        if not self.keeps_skipped:
            await store.remove("skipped", name=name)
        elif not self.keeps_verification:
            # The new pass finds these again. It would not find those that have left the selection.
            await store.remove("skipped", name=name, unverified=1)
        await store.remove("runs", name=name)

    def _keeps(self, checkpoint: Checkpoint) -> bool:
        return self.keeps_verification if checkpoint.verifying else self.resumed is not None


async def choose_start(opened: Opened, stored: Stored, options: RunOptions) -> Start:
    """Raises `SetupError` if the stored checkpoints are not this definition's."""
    plan = opened.plan
    record = upgraded(stored.record, plan) if stored.record and stored.checkpoints else None
    before = record and Plan.loads(record["plan"])
    verification = [Checkpoint.for_verifying(index) for index in range(len(plan.order))]
    if plan.verify is None:
        verification = []
    if before and not options.restart:
        if replace(before, verify=plan.verify) == plan and not plan.replaces_table_of(before):
            same = before.verify == plan.verify
            added = [] if same else verification
            return Start(resumed=record, keeps_skipped=True, keeps_verification=same, added=added)
        if stored.moved:
            await refuse_another_table(opened.session, stored, plan.table)
            raise _edited(stored, before, plan)
    scan = await fresh_checkpoints(opened)
    if options.cursor is None:
        return Start(added=scan + verification)
    # The rows that were skipped lie behind the cursor, and nothing else would come back to them.
    same_scan = bool(before and before.scan_digest == plan.scan_digest)
    scan = _from_cursor(scan, Cursor.loads(options.cursor, plan))
    # A purge works on intervals alone, so it has no way to try a single row.
    keeps_skipped = same_scan and not options.reset and plan.action != "delete"
    return Start(keeps_skipped=keeps_skipped, added=scan + verification)


async def fresh_checkpoints(opened: Opened) -> list[Checkpoint]:
    return [
        Checkpoint(part=index, range_index=index, upper=upper, done=upper is None)
        for index, upper in enumerate(await opened.uppers())
    ] or [Checkpoint(part=0, range_index=0, upper=None)]


def _from_cursor(fresh: list[Checkpoint], cursor: Cursor) -> list[Checkpoint]:
    index = cursor.range_index
    whole = fresh[index]
    rest = [
        replace(whole, part=number, position=after, upper=upper or whole.upper)
        for number, (after, upper) in enumerate(cursor.intervals, len(fresh))
    ]
    if rest[-1].upper != whole.upper:
        # Shards that had finished: the range is still cut, and still ends where it did.
        rest.append(replace(whole, part=rest[-1].part + 1, position=rest[-1].upper, done=True))
    return [replace(each, done=True) for each in fresh[:index]] + rest + fresh[index + 1 :]


def _edited(stored: Stored, before: Plan, plan: Plan) -> SetupError:
    name = stored.name
    if before.scan_digest != plan.scan_digest:
        return SetupError(
            f"the table or ranges of {name} have changed since it started, so its checkpoint does "
            f"not apply. Restore them, or {_RESET}."
        )
    edit = f"was a call of {before.action}() when it started, and is now one of {plan.action}()"
    if plan.replaces_table_of(before):
        edit = f"started on a table {plan.table!r} that another of that name has since replaced"
    elif before.action == plan.action:
        field = "where" if before.where != plan.where else "set"
        old, new = shown(getattr(before, field)), shown(getattr(plan, field))
        edit = f"started with {field}={old}, and now has {field}={new}"
    return SetupError(
        f"{name} {edit}, so the rows behind its checkpoint may not be as it would leave them. "
        f"Restore it; or {_RESET}; or, if those rows are right, carry on with "
        f"cursor={stored.status().cursor!r} (--cursor)."
    )


async def is_still_done(session: Session, recipe: Recipe, stored: Stored) -> bool:
    """For a migration that is done: False if it has since been given a `verify` to check.

    Raises `SetupError` if it is done, but not for the table that its definition now means.
    """
    if (stored.table is None) != (recipe.definition.table is None) or stored.is_remote:
        ran = "outside this database" if stored.table is None else f"on the table {stored.table!r}"
        raise SetupError(
            f"{stored.name} is the name of another migration, which ran {ran}. "
            f"Give this one a name of its own, or {_RESET}."
        )
    edited = _warn_of_edits(recipe, stored)
    try:
        name = recipe.table()
    except LookupError:
        return True  # a finished migration no longer needs its table
    if name is None:
        return True
    try:
        table = await look_up(session, lambda: session.store.table(name))
    except UnreachableError:
        raise
    except UnknownNameError:
        await _refuse_hidden_table(session, stored, name)
        return True
    except SetupError:
        return True
    await refuse_another_table(session, stored, table.name)
    verify = recipe.settings.verify
    return edited or table.name != stored.table or verify in (None, stored.plan.get("verify"))


def _warn_of_edits(recipe: Recipe, stored: Stored) -> bool:
    """Only a warning: a finished migration's text may hold a date, or follow a renamed column."""
    ran, now = stored.plan, recipe.settings.clauses
    edits = [f"{key}={shown(ran[key])}" for key in now if ran.get(key, now[key]) != now[key]]
    if edits:
        message = "%s is done, but it ran with %s. To run it as it is now, %s."
        _log.warning(message, stored.name, " and ".join(edits), _RESET)
    return bool(edits)


async def _refuse_hidden_table(session: Session, stored: Stored, name: str) -> None:
    """A table that is still there, though its name finds nothing, is another tenant's."""
    recorded = stored.table or ""
    alike = name in (recorded, recorded.partition(".")[2])
    if alike and await session.read(lambda: session.store.has_table(recorded)):
        raise SetupError(
            f"{stored.name} ran on the table {recorded!r}, which this connection does not find as "
            f"{name!r}. Check its search_path, and give each tenant a state_schema of its own."
        )


async def refuse_another_table(session: Session, stored: Stored, table: str | None) -> None:
    """One whose table is gone has only been renamed, for all we know."""
    recorded = stored.table
    if recorded is None or table in (None, recorded):
        return
    if await session.read(lambda: session.store.has_table(recorded)):
        raise SetupError(
            f"{stored.name} ran on the table {recorded!r}, and would now run on {table!r}. The "
            "database remembers one table for each name. Give each tenant a state_schema of its "
            "own (--state-schema), or give this migration another name. If it is only ever meant "
            f"for {table!r}, {_RESET}."
        )
