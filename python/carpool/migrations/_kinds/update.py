"""A migration that the database carries out by itself, one window after another."""

import math

from carpool.migrations._kinds.protocol import Attempt, TableWork, blame, public_key
from carpool.migrations._model.errors import Replay
from carpool.migrations._model.status import Change
from carpool.migrations._model.values import UNSET, Row
from carpool.migrations.stores._protocol import Key, Position, Room, Scan, Verdict


class UpdateWork(TableWork):
    metrics = "rows_read", "rows_written", "time"

    def usage(self, attempt: Attempt) -> dict[str, float]:
        usage = attempt.meter.usage()
        return {metric: usage[metric] for metric in self.metrics}

    async def run(self, attempt: Attempt) -> None:
        scan, meter = self.scans[attempt.part.range_index], attempt.meter
        step = 1 if attempt.one_by_one else attempt.size
        while attempt.scanned < attempt.size and not attempt.done:
            window = await scan.window(attempt.position, attempt.part.upper, step)
            if window.scanned < step:
                attempt.available = attempt.scanned + window.scanned
            meter.add(rows_read=window.scanned)
            changed = await self._update(scan, attempt, window.end, window.scanned)
            meter.add(rows_written=changed)
            attempt.scanned += window.scanned
            attempt.repeats += window.repeats
            attempt.changed += changed
            attempt.position = window.end
            attempt.done = window.scanned < step or window.end == attempt.part.upper
            if meter.is_full():
                break

    async def _update(self, scan: Scan, attempt: Attempt, upto: Position, count: int) -> int:
        after = attempt.position
        # Asked first, since a transaction may answer nothing after an error.
        key = await scan.key_after(after, upto) if count == 1 else None
        before = None
        if attempt.preview is not None:
            before = await scan.read(after, upto, max(count, 1), math.inf)
        try:
            changed = await scan.update(after, upto)
            await self.store.check_deferred()
        except Exception as error:
            if self.store.verdict(error) is not Verdict.FATAL or (key is None and count <= 1):
                raise
            raise Replay if key is None else blame(error, scan.table, key) from error
        if attempt.preview is not None and before is not None:
            keys = [scan.key(ref) for ref in before.refs]
            attempt.preview += await _changes(scan, keys, before.rows)
        return changed


async def _changes(scan: Scan, keys: list[Key], before: list[Row]) -> list[Change]:
    table = scan.table
    found = await table.find(table.key, keys, Room(math.inf, math.inf))
    changes = []
    for key, old, rows in zip(keys, before, found.groups, strict=True):
        new = dict.fromkeys(old, UNSET) | rows[0] if rows else old
        values = {name: value for name, value in new.items() if old.get(name, UNSET) != value}
        changes.append(Change("patch", table.name, public_key(key), values))
    return changes
