"""Where a run starts, and what it refuses to take for granted."""

import contextlib
import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from carpool.migrations._engine.database import Database
from carpool.migrations._engine.recipe import Recipe
from carpool.migrations._engine.run import Run, look_up
from carpool.migrations._model import format_1
from carpool.migrations._model.checkpoint import Checkpoint
from carpool.migrations._model.cursor import Cursor
from carpool.migrations._model.edits import differs, edits
from carpool.migrations._model.errors import SetupError, UnknownNameError, UnreachableError
from carpool.migrations._model.plan import Plan
from carpool.migrations._model.state import ACCEPTED, DROPPING, UNVERIFIED, Record
from carpool.migrations._model.stored import Stored
from carpool.migrations.stores._protocol import StateStore

_RESET = "reset it to start over (reset=True, or --reset)"


@dataclass(frozen=True, kw_only=True)
class Start:
    """What to keep of the stored state, and the checkpoints to add to that."""

    keeps_scan: bool = False
    keeps_verification: bool = False
    keeps_skipped: bool = False
    accepts_skipped: bool = False
    added: Sequence[Checkpoint] = ()

    def checkpoints(self, stored: Stored) -> tuple[Checkpoint, ...]:
        kept = [each for each in stored.checkpoints if self._keeps(each)]
        return *kept, *self.added

    async def clear(self, store: StateStore, stored: Stored) -> None:
        """Remove the rest, in the transaction that takes the lease."""
        name = stored.name
        dropped: list[Record] = [{}]
        if self.keeps_scan:
            dropped = [{"part": each.part} for each in stored.checkpoints if not self._keeps(each)]
        for equal in dropped:
            await store.remove("checkpoints", name=name, **equal)
            await store.remove("history", name=name, **equal)
        if not self.keeps_skipped:
            await store.remove("skipped", name=name)
        elif self.accepts_skipped:
            await store.change("skipped", {"unverified": ACCEPTED}, name=name)
        elif not self.keeps_verification:
            # The new pass finds these again. It would not find those that have left the selection.
            await store.remove("skipped", name=name, unverified=UNVERIFIED)
        await store.remove("runs", name=name)

    def _keeps(self, checkpoint: Checkpoint) -> bool:
        return self.keeps_verification if checkpoint.verifying else self.keeps_scan


async def choose_start(run: Run) -> Start:
    """Raises `SetupError` if the stored checkpoints are not this definition's."""
    plan, stored, options = run.plan, run.stored, run.options
    refuse_undoing(run)
    if not options.dry_run:
        _check_old_values(run)
    before = _plan_of(stored, plan)
    verification = [Checkpoint.for_verifying(index) for index in range(len(plan.order))]
    if plan.verify is None:
        verification = []
    # A purge works on intervals alone, so it has no way to try a single row.
    keeping = Start(
        keeps_skipped=plan.action != "delete",
        accepts_skipped=options.accept_skipped or stored.done,
    )
    if before and not options.restart:
        edited = _edits(run.recipe, stored, _clauses_of(plan))
        same_scan = before.scan_digest == plan.scan_digest and not plan.replaces_table_of(before)
        accepted = not edited or options.accept_edit
        if accepted and same_scan:
            same = not edited and not differs(stored.verify, plan.verify)
            added = [] if same else verification
            return replace(keeping, keeps_scan=True, keeps_verification=same, added=added)
        if accepted and stored.done:
            return replace(keeping, added=await _scanned_already(run) + verification)
        if stored.moved or stored.done:
            await _refuse_another_table(run.database, stored, plan.table)
            if not run.recipe.settings.recurring:
                raise _edit_refused(stored, edited) if same_scan else _scan_refused(run, before)
    scan = await _fresh_checkpoints(run)
    if options.cursor is None:
        return Start(added=scan + verification)
    if before and _is_renumbered(run, before):
        raise _scan_refused(run, before)
    scan = _from_cursor(scan, Cursor.loads(options.cursor, plan))
    # The rows that were skipped lie behind the cursor, and nothing else would come back to them.
    if before and before.scan_digest == plan.scan_digest and not options.reset:
        return replace(keeping, added=scan + verification)
    return Start(added=scan + verification)


def refuse_undoing(run: Run) -> None:
    name, stored = run.name, run.stored
    if stored.undoing and stored.keeps:
        raise SetupError(
            f"{name} is being undone, so it cannot run. Finish that first, with undo() or "
            "`carpool undo`."
        )
    if stored.undoing and not run.options.reset:
        raise SetupError(
            f"the undo of {name} was given up half-way, so only some of its changes are still "
            f"there. If it is safe to repeat, {_RESET}."
        )


def refuse_losing_old_values(stored: Stored, verb: str) -> None:
    if stored.undoable or stored.controls.get("reversible") == DROPPING:
        raise SetupError(
            f"{stored.name} keeps the old values of what it has changed, so it cannot be {verb}. "
            "Take it back with undo, or let them go with finalize."
        )


def _check_old_values(run: Run) -> None:
    """An undo ends in `not_started`, which is true only if every change was kept."""
    stored, options, is_reversible = run.stored, run.options, run.recipe.settings.reversible
    if options.reset:
        return refuse_losing_old_values(stored, "started over")
    if stored.controls.get("reversible") == DROPPING:
        raise SetupError(f"the finalize of {run.name} has not ended. Run that again first.")
    if stored.undoable and not is_reversible:
        raise SetupError(
            f"{run.name} started with reversible=True, and keeps old values. Give it that again, "
            "or let them go with finalize."
        )
    if is_reversible and not stored.keeps and stored.moved:
        raise SetupError(
            f"{run.name} has changed rows whose old values are not kept, since it ran without "
            "reversible=True or has been finalized. So an undo could not take it all back. Go on "
            f"without reversible=True, or {_RESET}."
        )


def _plan_of(stored: Stored, current: Plan) -> Plan | None:
    """The stored plan, whatever its format. Only format 1's needs an upgrade."""
    if stored.record is None or not stored.checkpoints:
        return None
    if stored.record["format_version"] == 1:
        return format_1.read_plan(stored.record["plan"], current)
    return Plan.loads(stored.record["plan"])


async def _fresh_checkpoints(run: Run) -> list[Checkpoint]:
    return [
        Checkpoint(part=index, range_index=index, upper=upper, done=upper is None)
        for index, upper in enumerate(await run.uppers())
    ] or [Checkpoint(part=0, range_index=0, upper=None)]


async def _scanned_already(run: Run) -> list[Checkpoint]:
    """A finished scan in terms of the table as it is now, so that `verify` can follow it."""
    first, *rest = [replace(each, done=True) for each in await _fresh_checkpoints(run)]
    counts: dict[str, Any] = {
        count: sum(getattr(each, count) for each in run.stored.checkpoints)
        for count in ("processed", "changed", "batches", "retries")
    }
    return [replace(first, **counts), *rest]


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


def _clauses_of(plan: Plan) -> dict[str, Any]:
    return {"action": plan.action, "where": plan.where, "set": plan.set, "ranges": plan.ranges}


def defined_clauses(recipe: Recipe) -> dict[str, Any]:
    """What a plan would hold, found without the table. Nothing, for one that walks none."""
    with contextlib.suppress(LookupError):  # a finished migration no longer needs its model
        if clauses := dict(recipe.clauses()):
            action = "delete" if clauses["set"] is None else "update"
            return {"action": action if recipe.definition.function is None else "define"} | clauses
    return {}


def _has_new_verify(recipe: Recipe, stored: Stored) -> bool:
    verify = recipe.settings.verify
    return verify is not None and differs(stored.verify, verify)


def _edits(recipe: Recipe, stored: Stored, clauses: dict[str, Any]) -> list[str]:
    """What makes the rows that were handled differ from what the definition would now leave."""
    # A row that its write took out of the selection is checked by `verify` then, or never.
    rows_can_leave = clauses.get("where") is not None or (
        clauses.get("ranges") and recipe.definition.idempotent
    )
    if rows_can_leave and _has_new_verify(recipe, stored):
        clauses = clauses | {"verify": recipe.settings.verify}
    return edits(stored.plan | {"verify": stored.verify}, clauses)


def _edit_refused(stored: Stored, edited: Sequence[str]) -> SetupError:
    rows = "the rows" if stored.done else "the rows behind its checkpoint"
    cursor = "" if stored.done else f" or cursor={stored.status().cursor!r}"
    unchecked = ""
    if edited[-1].startswith("ran with verify="):
        unchecked = " verify cannot find the rows that their write took out of the selection."
    computed = ""
    if any(each.startswith("ran with") for each in edited):
        computed = (
            "\nIf it holds a value that is computed at each start, such as the time of day, make "
            "that a constant. A job that is meant to be repeated takes recurring=True."
        )
    return SetupError(
        f"{stored.name} {'; it '.join(edited)}. So {rows} may not be as it would now leave them."
        f"{unchecked}\nRestore it; or {_RESET}; or, if those rows are right, run it by name with "
        f"accept_edit=True (--accept-edit){cursor}.{computed}"
    )


def _is_renumbered(run: Run, before: Plan) -> bool:
    """SQLite gives an id only to a table whose key is its rowid, and a VACUUM changes both."""
    return run.store.single_writer and run.plan.replaces_table_of(before)


def _scan_refused(run: Run, before: Plan) -> SetupError:
    name, table = run.name, run.plan.table
    if before.scan_digest != run.plan.scan_digest:
        return SetupError(
            f"the table or ranges of {name} have changed since it started, so its checkpoint does "
            f"not apply. Restore them, or {_RESET}."
        )
    if _is_renumbered(run, before):
        return SetupError(
            f"{table!r} has no key but its rowid, and a VACUUM or a new copy of the table has "
            f"renumbered its rows since {name} started, so the checkpoint does not apply. Give it "
            f"a where that leaves out the rows that are done, and {_RESET}."
        )
    return SetupError(
        f"{name} started on a table {table!r} that another of that name has since replaced, so the "
        f"rows behind its checkpoint may not be as it would leave them. Restore it; or {_RESET}; "
        f"or, if those rows are right, carry on with cursor={run.stored.status().cursor!r} "
        "(--cursor)."
    )


class Finished(NamedTuple):
    """How a migration that is stored as done stands to its definition."""

    edits: list[str]
    unverified: bool  # it has since been given a `verify` to check


async def compare_finished(
    database: Database, recipe: Recipe, stored: Stored, *, accept_edit: bool = False
) -> Finished:
    """Raises `SetupError` if it is done, but not for the table or the rows that are now meant."""
    if (stored.table is None) != (recipe.definition.table is None) or stored.is_remote:
        ran = "outside this database" if stored.table is None else f"on the table {stored.table!r}"
        raise SetupError(
            f"{stored.name} is the name of another migration, which ran {ran}. "
            f"Give this one a name of its own, or {_RESET}."
        )
    has_table = await _check_table(database, recipe, stored)
    clauses = defined_clauses(recipe)
    edited = _edits(recipe, stored, clauses) if has_table else edits(stored.plan, clauses)
    if edited and not (accept_edit or recipe.settings.recurring):
        raise _edit_refused(stored, edited)
    return Finished(edited, has_table and _has_new_verify(recipe, stored))


def edited_plan(recipe: Recipe, stored: Stored) -> str:
    """The stored plan of a finished migration, with the edits of its definition."""
    plan = stored.plan
    return json.dumps(plan | {k: v for k, v in defined_clauses(recipe).items() if k in plan})


async def _check_table(database: Database, recipe: Recipe, stored: Stored) -> bool:
    """Whether its table is there. A finished migration no longer needs it."""
    try:
        name = recipe.table()
    except LookupError:
        return False
    if name is None:
        return False
    try:
        table = await look_up(database, lambda: database.store.table(name))
    except UnreachableError:
        raise
    except UnknownNameError:
        await _refuse_hidden_table(database, stored, name)
        return False
    except SetupError:
        return False
    await _refuse_another_table(database, stored, table.name)
    return True


async def _refuse_hidden_table(database: Database, stored: Stored, name: str) -> None:
    """A table that is still there, though its name finds nothing, is another tenant's."""
    recorded = stored.table or ""
    alike = name in (recorded, recorded.partition(".")[2])
    if alike and await database.read(lambda: database.store.has_table(recorded)):
        raise SetupError(
            f"{stored.name} ran on the table {recorded!r}, which this connection does not find as "
            f"{name!r}. Check its search_path, and give each tenant a state_schema of its own."
        )


async def _refuse_another_table(database: Database, stored: Stored, table: str | None) -> None:
    """One whose table is gone has only been renamed, for all we know."""
    recorded = stored.table
    if recorded is None or table in (None, recorded):
        return
    if await database.read(lambda: database.store.has_table(recorded)):
        raise SetupError(
            f"{stored.name} ran on the table {recorded!r}, and would now run on {table!r}. The "
            "database remembers one table for each name. Give each tenant a state_schema of its "
            "own (--state-schema), or give this migration another name. If it is only ever meant "
            f"for {table!r}, {_RESET}."
        )
