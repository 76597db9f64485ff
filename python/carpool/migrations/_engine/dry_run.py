"""Batches that are rolled back, to show what a run would do."""

import logging
from collections.abc import Sequence
from dataclasses import replace

from carpool.migrations._engine.loop import Advance, BatchLoop, FirstRowFails
from carpool.migrations._engine.run import Run
from carpool.migrations._engine.throttle import Throttle
from carpool.migrations._kinds.protocol import RemoteKind, Result, Skip, TableKind
from carpool.migrations._model.checkpoint import Checkpoint
from carpool.migrations._model.status import Change, SkippedRow, Status
from carpool.migrations._model.values import size_of_all

# What a dry run of every batch keeps, so that its memory does not grow with the table.
_MOST_CHANGES = 1000
_MOST_PREVIEW_BYTES = 16 * 2**20
_MOST_FAILURES = 1000

_log = logging.getLogger("carpool")


class DryRun:
    """`run.stored` is the state that a real run would start from."""

    def __init__(self, run: Run, throttle: Throttle, before: Status) -> None:
        self._run, self._before = run, before
        self._whole = run.options.dry_run == "all" and isinstance(run.kind, TableKind)
        self._loop = BatchLoop(run, throttle)
        self._preview: list[Change] = []
        self._failures: list[SkippedRow] = []
        self._processed = self._changed = self._failed = self._batches = self._preview_bytes = 0
        self._last: Checkpoint | None = None

    async def status(self, revisit: list[Skip]) -> Status:
        """Try the skipped rows in `revisit`, and then the scan."""
        run = self._run
        if not run.kind.can_dry_run:
            note = f"the dry run skipped {run.name}: a step cannot be rolled back"
            _log.warning("%s", note)
            return replace(self._before, preview=[], note=note)
        if run.rows_left == 0:
            note = f"the dry run reached max_rows before {run.name}"
            return replace(self._counts(), preview=[], note=note)
        if self._whole:
            self._before = replace(self._before, total=await run.total())
        while revisit and self._goes_on():
            _, result = await self._advance(run.stored.checkpoints[0], revisit)
            del revisit[: result.scanned]
        for checkpoint in run.stored.checkpoints:
            while not (checkpoint.done or checkpoint.verifying) and self._goes_on():
                checkpoint, _ = await self._advance(checkpoint)
        failures = self._failures if self._whole or self._failures else None
        return replace(self._counts(), preview=self._preview, failures=failures, note=self._note())

    def _note(self) -> str:
        run = self._run
        note = f"the dry run rolled back {'every' if self._whole else 'one'} batch of {run.name}"
        if run.rows_left == 0:
            note += " up to max_rows"
        if run.options.undone:
            note += f", which ran without the changes of {', '.join(run.options.undone)}"
        if self._whole and run.plan.verify is not None:
            note += " (verify was not checked)"
        return note

    def _counts(self) -> Status:
        """The status before, with the counts of this dry run in place of the stored ones."""
        sized = self._last or self._before
        return replace(
            self._before,
            stopped_by="max_rows" if self._run.rows_left == 0 else None,
            processed=self._processed,
            changed=None if isinstance(self._run.kind, RemoteKind) else self._changed,
            skipped=self._failed,
            batches=self._batches if self._whole else self._before.batches,
            batch_size=sized.batch_size,
            limiting=sized.limiting,
        )

    def _goes_on(self) -> bool:
        return (self._whole or self._last is None) and self._run.rows_left != 0

    def _has_room(self) -> bool:
        too_many = self._whole and len(self._preview) >= _MOST_CHANGES
        return not too_many and self._preview_bytes < _MOST_PREVIEW_BYTES

    async def _advance(self, checkpoint: Checkpoint, revisit: Sequence[Skip] = ()) -> Advance:
        try:
            advance = await self._loop.advance(
                checkpoint, revisit=revisit, preview=self._has_room()
            )
        except FirstRowFails as error:
            if not self._whole:
                raise
            advance = await self._step_over(checkpoint, revisit, error)
        self._last, result = advance
        self._processed += result.scanned - result.repeats
        self._changed += result.changed
        self._failed += len(result.skipped)
        self._batches += result.scanned > 0
        for change in result.preview:
            if not self._has_room():
                break
            self._preview.append(change)
            self._preview_bytes += size_of_all([change.values, change.before])
        room = _MOST_FAILURES - len(self._failures)
        self._failures += [SkippedRow(skip.key, skip.error) for skip in result.skipped[:room]]
        if self._whole:
            await self._run.call_on_batch(self._counts)
        return advance

    async def _step_over(
        self, checkpoint: Checkpoint, revisit: Sequence[Skip], error: FirstRowFails
    ) -> Advance:
        """Count the next row as one that would fail, since even alone it does not go through."""
        run, kind, at = self._run, self._run.kind, checkpoint
        assert isinstance(kind, TableKind)
        if not revisit:
            window = await run.read(lambda: kind.window(at.range_index, at.position, at.upper, 1))
            checkpoint = replace(at, position=window.end, done=window.end == at.upper)
        if run.rows_left:
            run.rows_left -= 1
        skip = Skip("", at.range_index, error.key, error.reason)
        return Advance(checkpoint, Result(position=None, done=False, scanned=1, skipped=[skip]))
