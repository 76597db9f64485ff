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
        self._sizer = BatchSizer(
            limits, initial=fixed or initial, target=target, max_size=fixed or _LARGEST
        )
        self._fixed = fixed
        # Above whatever the sizer aims at, so that only a surprise stops a batch early.
        aim = 0.9 if target == "auto" else target
        self.stop_share = None if fixed else max(0.9, (1 + aim) / 2)

    @property
    def size(self) -> int:
        return self._sizer.size

    @property
    def limiting(self) -> str | None:
        return self._sizer.limiting

    def succeeded(self, count: int, usage: Mapping[str, float]) -> None:
        # Told of no usage, the sizer returns to its maximum once a failure's rows are passed.
        heeded = () if self._fixed else self._sizer.limits
        self._sizer.record(count, {metric: usage[metric] for metric in heeded if metric in usage})

    def failed(self, count: int, metric: str | None) -> None:
        """Halve `count`, which is at least 2."""
        self._sizer.record_failure(count, metric if metric in self._sizer.limits else None)
