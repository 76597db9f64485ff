"""A migration's stored state at one moment, and the status that follows from it."""

import json
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime, timedelta
from typing import Any, Self

from carpool.migrations._model.checkpoint import Checkpoint, Position
from carpool.migrations._model.cursor import Cursor
from carpool.migrations._model.plan import Plan, digest
from carpool.migrations._model.state import KEEPING, Record
from carpool.migrations._model.status import State, Status

_LIVE = "running", "paused"


@dataclass(frozen=True)
class Stored:
    name: str
    record: Record | None = None  # in `migrations`
    checkpoints: tuple[Checkpoint, ...] = ()  # in the order of their turns
    skipped: int = 0
    accepted: int = 0  # of those that are skipped
    run: Record | None = None  # in `runs`
    controls: Record = field(default_factory=dict)
    now: int = 0  # by the database's clock
    leased: bool = False
    undoable: int = 0

    @property
    def scanned(self) -> bool:
        """The last checkpoint is what ends the scan, whatever became of its runner."""
        return bool(self.checkpoints) and all(each.done for each in self.checkpoints)

    @property
    def done(self) -> bool:
        return self.scanned and self.skipped == self.accepted and not self.undoing

    @property
    def keeps(self) -> bool:
        """Whether the old values of all that it has changed are kept."""
        return self.controls.get("reversible") == KEEPING

    @property
    def undoing(self) -> bool:
        """Its checkpoint and its skipped rows are then those of the undo."""
        return bool(self.controls.get("undoing"))

    @property
    def paused(self) -> bool:
        return bool(self.controls.get("paused"))

    @property
    def verify(self) -> Any:
        """The `verify` that its checkpoints check. Format 1 had none, whatever its plan says."""
        checks = any(each.verifying for each in self.checkpoints)
        return self.plan.get("verify") if checks else None

    @property
    def moved(self) -> bool:
        return any(each.position is not None for each in self.checkpoints)

    @property
    def processed(self) -> int:
        return sum(each.processed for each in self.checkpoints)

    @property
    def batches(self) -> int:
        return sum(each.batches for each in self.checkpoints)

    @property
    def limits(self) -> dict[str, float]:
        return dict(json.loads(self.record["limits"])) if self.record else {}

    @property
    def plan(self) -> dict[str, Any]:
        """The fields of its plan, of which format 1 has fewer."""
        return dict(json.loads(self.record["plan"])) if self.record else {}

    @property
    def table(self) -> str | None:
        """The table that it ran on, which every format keeps in the same place."""
        return self.plan.get("table")

    @property
    def is_remote(self) -> bool:
        return self.plan.get("action") == "remote"

    @property
    def batch_size(self) -> int | None:
        latest = self._latest()
        return None if latest is None else latest.batch_size

    def current(self) -> list[Checkpoint]:
        """The unfinished checkpoints whose turn it is."""
        left = [each for each in self.checkpoints if not each.done]
        return [each for each in left if each.turn == left[0].turn]

    def to_scan(self) -> list[Checkpoint]:
        """The same, but none once only the verification is left."""
        return [each for each in self.current() if not each.verifying]

    def is_cut(self, checkpoint: Checkpoint) -> bool:
        """Whether this checkpoint's range is cut into shards."""
        return sum(each.turn == checkpoint.turn for each in self.checkpoints) > 1

    def uppers(self) -> list[Position | None]:
        """Each range's upper end, which is that of its last shard."""
        return list({each.range_index: each.upper for each in self._first_pass()}.values())

    def after(self, new: Checkpoint) -> Self:
        """The state once `new` is saved."""
        checkpoints = tuple(new if each.part == new.part else each for each in self.checkpoints)
        return replace(self, checkpoints=checkpoints, now=new.updated_at)

    def status(self) -> Status:
        record, checkpoints = self.record, self.checkpoints
        if record is None or not checkpoints:
            return Status(name=self.name, state="paused" if self.paused else "not_started")
        state, latest = self._state(record["state"]), self._latest()
        # Skipped rows are accepted some time after the last checkpoint.
        ended = (self.skipped and record["ended_at"]) or self._updated_at()
        status = Status(
            name=self.name,
            state=state,
            stopped_by=None if state == "done" else self.controls.get("stopped_by"),
            processed=self.processed,
            changed=None if self.is_remote else sum(each.changed for each in checkpoints),
            skipped=self.skipped,
            undoable=self.undoable,
            batches=self.batches,
            retries=sum(each.retries for each in checkpoints),
            batch_size=self.batch_size,
            limiting=None if latest is None else latest.limiting,
            limits=self.limits,
            range_index=self._left_to_scan()[0].range_index,
            cursor=self._cursor(record) if self.moved and not self.undoing else None,
            error=record["error"],
            started_at=_moment(record["started_at"]),
            finished_at=_moment(ended) if state == "done" else None,
            total=self.run["total"] if self.run else None,
        )
        if state == "done":
            return replace(status, waiting_for="resume") if self.paused else status
        if self.undoing and self.paused:
            status = replace(status, waiting_for="resume")
        live = self.leased and state in (*_LIVE, "undoing")
        return self._with_runner(status, self.run) if self.run and live else status

    def _state(self, written: State) -> State:
        if self.undoing:
            return "undoing"
        if self.done:
            return "done"
        if self.paused:
            return "paused"
        if written in _LIVE and not self.leased:
            return "partial" if self.scanned else "interrupted"
        return written

    def _with_runner(self, status: Status, run: Record) -> Status:
        status = replace(status, runner=run["runner"], waiting_for=run["waiting_for"])
        if self.paused or status.state == "paused":
            return status
        # A function that blocks keeps its runner from saying so, and the reader has to tell.
        silence = self.now - max(self._updated_at(), run["busy_since"])
        if silence > run["stuck_after"] and not status.waiting_for:
            stuck = f"a batch that is stuck: none has ended for {silence / 1000:,.0f} s"
            return replace(status, waiting_for=stuck)
        rows, elapsed = status.processed - run["mark_processed"], self.now - run["mark_at"]
        if rows <= 0:
            return status
        rate = 1000 * rows / max(elapsed, 1)
        if status.total is None:
            return replace(status, rate=rate)
        eta = timedelta(seconds=max(status.total - status.processed, 0) / rate)
        return replace(status, rate=rate, eta=eta)

    def _updated_at(self) -> int:
        return max(each.updated_at for each in self.checkpoints)

    def _latest(self) -> Checkpoint | None:
        """The checkpoint whose batch size is the most recent."""
        sized = (each for each in self.checkpoints if each.batch_size is not None)
        return max(sized, key=lambda each: (each.updated_at, each.part), default=None)

    def _first_pass(self) -> list[Checkpoint]:
        return [each for each in self.checkpoints if not each.verifying]

    def _left_to_scan(self) -> list[Checkpoint]:
        return self.to_scan() or self._first_pass()[-1:]

    def _cursor(self, record: Record) -> str:
        left, version, plan = self._left_to_scan(), record["format_version"], record["plan"]
        # Where a range is cut into shards, the rows between these intervals are done.
        cut = self.is_cut(left[0])
        intervals = [[each.position, each.upper if cut else None] for each in left]
        scan_digest = digest(plan) if version == 1 else Plan.loads(plan).scan_digest
        return Cursor(version, scan_digest, left[0].range_index, intervals).dumps()


def _moment(milliseconds: int | None) -> datetime | None:
    return None if milliseconds is None else datetime.fromtimestamp(milliseconds / 1000, UTC)
