"""Taking a migration back, looking at what it has changed, and letting the old values go."""

import contextlib
import functools
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import replace

from carpool.migrations._engine.checkpoints import Superseded
from carpool.migrations._engine.database import Database
from carpool.migrations._engine.lease import LeaseLost, change_if_unchanged
from carpool.migrations._engine.loop import BatchLoop
from carpool.migrations._engine.run import look_up
from carpool.migrations._engine.runner import Ending, Runner
from carpool.migrations._engine.shards import Shards
from carpool.migrations._engine.start import Start
from carpool.migrations._engine.state import set_controls
from carpool.migrations._engine.throttle import Throttle
from carpool.migrations._kinds.scan.faults import public_key
from carpool.migrations._kinds.undo.kind import METRICS, Place, UndoKind, exact_table
from carpool.migrations._kinds.undo.log import UndoLog, deltas_of
from carpool.migrations._model.checkpoint import Checkpoint
from carpool.migrations._model.definition import Definition, Settings, Target
from carpool.migrations._model.deltas import Delta, split
from carpool.migrations._model.errors import SetupError
from carpool.migrations._model.plan import Plan
from carpool.migrations._model.state import DROPPING, KEEPING, STATE_FIELDS, Record
from carpool.migrations._model.status import Change, ChangeCount, Status
from carpool.migrations._model.stored import Stored
from carpool.migrations.stores._protocol import StateStore


def undo_definition(
    stored: Stored, limits: Mapping[str, float], initial_batch_size: int, target: Target
) -> Definition:
    """It has nothing of the user's code."""
    plan = Plan.loads(stored.record["plan"]) if stored.record and stored.keeps else Plan("define")
    settings = Settings(
        make_kind=functools.partial(UndoKind, stored.name, plan),
        limits={metric: limits[metric] for metric in METRICS if metric in limits},
        initial_batch_size=initial_batch_size,
        target=target,
        reversible=True,
    )
    return Definition(name=stored.name, settings=settings)


class UndoRunner(Runner):
    """Its one checkpoint takes the place of the migration's own."""

    async def _is_left_alone(self) -> bool:
        stored = self._run.stored
        if stored.record is not None and not stored.keeps:
            raise SetupError(
                f"{stored.name} cannot be undone, because it keeps no old values: it ran without "
                "reversible=True, or has been finalized."
            )
        return stored.record is None

    async def _is_done(self) -> bool:
        return False

    async def _choose_start(self) -> Start | None:
        run = self._run
        if await self._is_left_alone():
            return None
        stored, accepts = run.stored, run.options.accept_skipped
        if stored.undoing and (accepts or not stored.scanned or stored.skipped == stored.accepted):
            return Start(keeps_scan=True, keeps_skipped=True, accepts_skipped=accepts)
        position = list(Place(None, 0, 0, {}))
        if stored.undoing:
            position = list(Place.of(stored.checkpoints[0].position).again())
        return Start(added=[Checkpoint(part=0, range_index=0, upper=None, position=position)])

    async def _total(self) -> int | None:
        stored = self._run.stored
        return (
            stored.run["total"]
            if stored.undoing and not stored.scanned and stored.run
            else stored.undoable
        )

    def _controls(self) -> Record:
        return {"undoing": 1}

    async def _passes(self, throttle: Throttle, shards: Shards | None) -> None:
        run, log = self._run, UndoLog(self._run.store, self._run.name)
        loop = BatchLoop(run, throttle)
        while True:
            at, listed = (
                run.stored.checkpoints[0],
                {s.row_id for s in await run.skipped(accepted=True)},
            )
            while not at.done:
                at, result = await loop.advance(at, skipped=listed)
                listed.update(skip.row_id for skip in result.skipped)
                run.stored = replace(run.stored, skipped=len(listed))
                await run.saved(at, undoable=-result.changed)
            await run.load()
            if run.stored.skipped == run.stored.accepted:
                break
            # What one change was in the way of may go back now, as a child after its parent.
            if not Place.of(at.position).restored or run.stored.accepted:
                return
            await self._start_again(at)
        await _drop(run.database, log, self._still_leased)

    async def _start_again(self, at: Checkpoint) -> None:
        run = self._run

        async def start() -> None:
            position = list(Place.of(at.position).again())
            await run.checkpoints.save(replace(at, position=position, done=False))
            await run.store.remove("skipped", name=run.name)

        with contextlib.suppress(Superseded):
            await run.database.write(start)
        await run.database.retrying(lambda: run.checkpoints.reload(at))
        await run.load()

    async def _still_leased(self) -> bool:
        run = self._run
        run.database.check_stop()
        if not await run.lease.note(run.store, token=run.lease.token):
            raise LeaseLost
        await run.lease.renew_if_due(run.store)
        return True

    async def _note_end(self, stored: Stored, state: str, error: str | None) -> bool:
        """With nothing left to take back, all that remains of it is its name, and a pause."""
        run, store = self._run, self._run.store
        still_held = await super()._note_end(stored, state, error)
        if not (still_held and state == "partial" and stored.skipped == stored.accepted):
            return still_held
        for table in STATE_FIELDS:
            if table != "controls":
                await store.remove(table, name=run.name)
        # `paused` is left as it now is: a pause or a resume may have come since `stored` was read.
        unset = [field for field in STATE_FIELDS["controls"] if field not in ("name", "paused")]
        await set_controls(store, run.name, **dict.fromkeys(unset))
        return False

    def _ending(self, status: Status) -> Ending | None:
        return Ending(status) if self._run.stored.record is None else None

    def _unfinished(self, rows: str) -> str:
        return f"has {rows} that it could not restore"


async def finalize(database: Database, name: str) -> None:
    """From its first transaction on, no undo starts. So one that is cut short does no harm."""
    store = database.store
    while (stored := await database.load(name)).keeps:
        if stored.leased:
            raise SetupError(
                f"{name} is running, so it cannot be finalized. Wait for it, or cancel it. If its "
                "runner has just died, try again in a few seconds."
            )
        await database.write(functools.partial(_stop_keeping, store, stored))

    async def is_dropping() -> bool:
        return await store.change("controls", {"reversible": DROPPING}, **dropping) > 0

    if stored.controls.get("reversible") == DROPPING:
        dropping = {"name": name, "reversible": DROPPING}
        await _drop(database, UndoLog(store, name), is_dropping)
        await database.write(lambda: store.change("controls", {"reversible": 0}, **dropping))


async def _stop_keeping(store: StateStore, stored: Stored) -> None:
    """It shuts out a rival that is about to take the lease, and a runner that was only frozen."""
    assert stored.record is not None
    moved_on = {"token": None, "lease_expires": stored.record["lease_expires"] - 1}
    if await change_if_unchanged(store, stored.record, moved_on):
        await store.change("checkpoints", {"token": None}, name=stored.name)
        await store.change(
            "controls", {"reversible": DROPPING}, name=stored.name, reversible=KEEPING
        )


async def _drop(database: Database, log: UndoLog, may: Callable[[], Awaitable[bool]]) -> None:
    async def some() -> bool:
        return await may() and await log.drop_some()

    while await database.write(some):
        pass


async def diff(database: Database, name: str, offset: int, limit: int) -> list[Change]:
    changes: list[Change] = []
    if not (await database.load(name)).undoable:
        return changes
    log = UndoLog(database.store, name)
    async with contextlib.aclosing(log.records(range(await log.end()))) as records:
        async for record in records:
            if offset < record["count"]:
                wanted = limit - len(changes)
                for delta in split(split(deltas_of(record), offset)[1], wanted)[0]:
                    changes += await look_up(database, functools.partial(_changes, database, delta))
            offset = max(offset - record["count"], 0)
            if len(changes) >= limit:
                break
    return changes


async def _changes(database: Database, delta: Delta) -> list[Change]:
    keys, old, new = await (await exact_table(database.store, delta.table)).shown(delta)
    return [
        Change(
            delta.action,
            delta.table,
            public_key(key),
            new[at] if new else None,
            old[at] if old else None,
        )
        for at, key in enumerate(keys)
    ]


async def diff_counts(database: Database, name: str) -> list[ChangeCount]:
    if not (await database.load(name)).undoable:
        return []
    counts = await database.retrying(UndoLog(database.store, name).counts)
    labels = sorted(counts, key=lambda label: (*label[:2], label[2] or ""))
    return [ChangeCount(*label, counts[label]) for label in labels]
