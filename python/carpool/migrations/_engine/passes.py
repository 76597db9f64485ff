"""The passes of a run, in order: the rows that earlier runs skipped, the scan, the verification."""

from dataclasses import replace

from carpool.migrations._engine.gate import Gate
from carpool.migrations._engine.ledger import Ledger, Superseded
from carpool.migrations._engine.loop import BatchLoop, Scope
from carpool.migrations._engine.opened import Opened
from carpool.migrations._engine.progress import Tracker
from carpool.migrations._engine.skipped import load_skipped
from carpool.migrations._kinds.protocol import Skip
from carpool.migrations._model.checkpoint import Checkpoint


class Passes:
    """Each method returns once its pass is over, and resumes one that an earlier run began."""

    def __init__(
        self, opened: Opened, gate: Gate, ledger: Ledger, tracker: Tracker, fixed: int | None
    ) -> None:
        self._opened, self._session = opened, opened.session
        self._ledger, self._tracker = ledger, tracker
        self._loop = BatchLoop(opened, gate, ledger, tracker.stored.batch_size, fixed)

    async def revisit(self) -> None:
        """It needs no position of its own: a row leaves the list in the commit that mends it."""
        left = await self._skipped()
        while left:
            stored = self._tracker.stored
            scope = Scope(uppers=stored.uppers(), revisit=left)
            checkpoint, result = await self._loop.advance(stored.checkpoints[0], scope)
            if result is not None:
                left = left[result.scanned :]
            else:
                untried = {skip.row_id for skip in left}
                left = [skip for skip in await self._skipped() if skip.row_id in untried]
            await self._tracker.saved(checkpoint, skips_changed=True)

    async def scan(self) -> None:
        scope = Scope(uppers=self._tracker.stored.uppers())
        while current := self._tracker.stored.to_scan():
            await self._finish(current[0], scope)

    async def verify(self) -> None:
        while current := self._tracker.stored.current():
            if current[0].upper is None:
                await self._set_upper(current[0])
            else:
                skipped = {skip.row_id for skip in await self._skipped()}
                scope = Scope(uppers=self._tracker.stored.uppers(), skipped=skipped)
                await self._finish(current[0], scope)

    async def _finish(self, checkpoint: Checkpoint, scope: Scope) -> None:
        while not checkpoint.done:
            checkpoint, result = await self._loop.advance(checkpoint, scope)
            unsure = result is None or bool(result.skipped)
            await self._tracker.saved(checkpoint, skips_changed=unsure)

    async def _set_upper(self, checkpoint: Checkpoint) -> None:
        upper = (await self._opened.uppers())[checkpoint.range_index]
        bounded = replace(checkpoint, upper=upper, done=upper is None)
        try:
            checkpoint = await self._session.write(lambda: self._ledger.save(bounded))
        except Superseded:
            checkpoint = await self._session.retrying(lambda: self._ledger.reload(bounded))
        await self._tracker.saved(checkpoint)

    async def _skipped(self) -> list[Skip]:
        stored, store = self._tracker.stored, self._session.store
        if not stored.skipped:
            return []
        return await self._session.retrying(lambda: load_skipped(store, stored.name))
