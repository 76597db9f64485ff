"""Checking rows against `verify` in the transaction that has just handled them.

The second pass sees only the rows that are selected by then. A migration's own write often takes a
row out of `where`, or out of its range, so such a row has to be checked before it is lost to sight.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from carpool.migrations._kinds.protocol import Request, Skip
from carpool.migrations._kinds.scan.faults import skip_of
from carpool.migrations.stores._protocol import Ref, Scan


@dataclass(frozen=True)
class Verification:
    selected: Scan  # the misses that `where` selects
    every: Scan  # the misses, whatever `where` says
    complaint: str
    may_leave_range: bool

    async def failing(self, row_ids: Sequence[str], request: Request) -> list[Skip]:
        """The rows to store. The first pass leaves to the second those that it will come across."""
        refs = (await self.every.fetch(row_ids)).refs if row_ids else ()
        if not refs:
            return []
        selected = set((await self.selected.fetch(list(map(self.every.row_id, refs)))).places)
        skips = []
        for place, ref in enumerate(refs):
            departed = place not in selected or await self._left_range(ref, request)
            if departed or request.verifying or request.revisit:
                skip = skip_of(self.every, request.range_index, ref, self.complaint)
                skips.append(skip._replace(unverified=True, departed=departed))
        return skips

    async def _left_range(self, ref: Ref, request: Request) -> bool:
        if not self.may_leave_range or request.verifying or request.revisit:
            return False
        key, upper = self.every.key(ref), request.uppers[request.range_index]
        return not (key and await self.every.holds(key, upper))
