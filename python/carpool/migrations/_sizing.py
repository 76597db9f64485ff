"""The size of the next batch."""

from collections.abc import Mapping
from typing import Literal, TypeAlias

from carpool.batching import BatchSizer

Target: TypeAlias = float | Literal["auto"]

_LARGEST = 1_000_000


class Sizing:
    """A `BatchSizer` or, with `fixed`, one size that only failures depart from."""

    def __init__(
        self, limits: Mapping[str, float], initial: int, target: Target, fixed: int | None
    ) -> None:
        initial = min(initial, _LARGEST)
        self._sizer = BatchSizer(limits, initial=initial, target=target, max_size=_LARGEST)
        self._fixed = fixed
        self._suspects = 0
        self.size = fixed or initial
        # Above whatever the sizer aims at, so that only a surprise stops a batch early.
        aim = 0.9 if target == "auto" else target
        self.stop_share = None if fixed else max(0.9, (1 + aim) / 2)

    @property
    def limiting(self) -> str | None:
        return self._sizer.limiting

    def succeeded(self, count: int, usage: Mapping[str, float]) -> None:
        limited = {metric: used for metric, used in usage.items() if metric in self._sizer.limits}
        size = self._sizer.record(count, limited)
        if self._fixed is None:
            self.size = size
            return
        self._suspects -= count
        if self._suspects <= 0:
            self.size = min(2 * self.size, self._fixed)

    def failed(self, count: int, metric: str | None) -> None:
        """Halve `count`, which is at least 2, until those rows have been passed."""
        known = metric if metric in self._sizer.limits else None
        self.size = self._sizer.record_failure(count, known)
        self._suspects = count
