"""Batches that are rolled back, to show what a run would do."""

import logging
from collections.abc import Sequence
from dataclasses import replace

from carpool.migrations._engine.gate import Gate
from carpool.migrations._engine.loop import Advance, BatchLoop, Scope
from carpool.migrations._engine.opened import Opened
from carpool.migrations._engine.options import RunOptions
from carpool.migrations._engine.progress import call_on_batch
from carpool.migrations._engine.verdicts import FirstRowFails
from carpool.migrations._kinds.protocol import RemoteKind, Result, Skip, TableKind
from carpool.migrations._model.checkpoint import Checkpoint
from carpool.migrations._model.status import Change, SkippedRow, Status
from carpool.migrations._model.stored import Stored

# What a dry run of every batch keeps, so that its memory does not grow with the table.
_MOST_CHANGES = 1000
_MOST_FAILURES = 1000

_log = logging.getLogger("carpool")


class DryRun:
    """`stored` is the state that a real run would start from, and `revisit` what it would retry."""

    def __init__(
        self,
        opened: Opened,
        gate: Gate,
        options: RunOptions,
        stored: Stored,
        revisit: Sequence[Skip],
        before: Status,
    ) -> None:
        self._options, self._before = options, before
        self._opened, self._stored, self._revisit = opened, stored, list(revisit)
        self._whole = options.dry_run == "all" and isinstance(opened.kind, TableKind)
        self._loop = BatchLoop(opened, gate, None, stored.batch_size, options.fixed_batch_size)
        self._preview: list[Change] = []
        self._failures: list[SkippedRow] = []
        self._processed = self._changed = self._failed = self._batches = 0
        self._last: Checkpoint | None = None

    async def run(self) -> Status:
        name = self._stored.name
        if not self._opened.kind.can_dry_run:
            note = f"the dry run skipped {name}: a step cannot be rolled back"
            _log.warning("%s", note)
            return replace(self._before, preview=[], note=note)
        if self._whole:
            self._before = replace(self._before, total=await self._opened.total())
        while self._revisit and self._goes_on():
            _, result = await self._advance(self._stored.checkpoints[0], self._revisit)
            del self._revisit[: result.scanned]
        for checkpoint in self._stored.checkpoints:
            while not (checkpoint.done or checkpoint.verifying) and self._goes_on():
                checkpoint, _ = await self._advance(checkpoint)
        note = f"the dry run rolled back {'every' if self._whole else 'one'} batch of {name}"
        if self._options.undone:
            note += f", which ran without the changes of {', '.join(self._options.undone)}"
        if self._whole and self._opened.plan.verify is not None:
            note += " (verify was not checked)"
        failures = self._failures if self._whole or self._failures else None
        return replace(self._counts(), preview=self._preview, failures=failures, note=note)

    def _counts(self) -> Status:
        """The status before, with the counts of this dry run in place of the stored ones."""
        sized = self._last or self._before
        return replace(
            self._before,
            processed=self._processed,
            changed=None if isinstance(self._opened.kind, RemoteKind) else self._changed,
            skipped=self._failed,
            batches=self._batches if self._whole else self._before.batches,
            batch_size=sized.batch_size,
            limiting=sized.limiting,
        )

    def _goes_on(self) -> bool:
        return self._whole or self._last is None

    async def _advance(
        self, checkpoint: Checkpoint, revisit: Sequence[Skip] = ()
    ) -> tuple[Checkpoint, Result]:
        scope = Scope(
            uppers=self._stored.uppers(),
            revisit=revisit,
            skip_any=self._whole,
            preview=len(self._preview) < _MOST_CHANGES,
        )
        try:
            self._last, result = await self._loop.advance(checkpoint, scope)
        except FirstRowFails as error:
            if not self._whole:
                raise
            self._last, result = await self._step_over(checkpoint, revisit, error)
        assert result is not None  # only a commit can be in doubt
        self._processed += result.scanned - result.repeats
        self._changed += result.changed
        self._failed += len(result.skipped)
        self._batches += result.scanned > 0
        self._preview += result.preview
        room = _MOST_FAILURES - len(self._failures)
        self._failures += [SkippedRow(skip.key, skip.error) for skip in result.skipped[:room]]
        if self._whole:
            del self._preview[_MOST_CHANGES:]
            if self._options.on_batch is not None:
                await call_on_batch(self._options.on_batch, self._counts())
        return self._last, result

    async def _step_over(
        self, checkpoint: Checkpoint, revisit: Sequence[Skip], error: FirstRowFails
    ) -> Advance:
        """Count the next row as one that would fail, since even alone it does not go through."""
        kind, at = self._opened.kind, checkpoint
        assert isinstance(kind, TableKind)
        if not revisit:
            window = await self._opened.read(
                lambda: kind.window(at.range_index, at.position, at.upper, 1)
            )
            checkpoint = replace(at, position=window.end, done=window.end == at.upper)
        skip = Skip("", at.range_index, error.key, error.reason)
        return Advance(checkpoint, Result(position=None, done=False, scanned=1, skipped=[skip]))
