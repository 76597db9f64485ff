"""The size of the next batch."""

from collections.abc import Mapping

from carpool.batching import BatchSizer
from carpool.migrations._model.definition import Target
from carpool.migrations._model.specs import CALLS

_LARGEST = 1_000_000
# A conflict shows that somebody wants these rows, so for some batches their locks count for more.
_CONTESTED_BATCHES, _CONTESTED_WEIGHT = 200, 3


class Sizing:
    """A `BatchSizer` or, with `fixed`, one size that only failures depart from."""

    def __init__(
        self,
        limits: Mapping[str, float],
        initial: int,
        target: Target,
        fixed: int | None,
        width: int,
    ) -> None:
        self._target, self._fixed, self._width = target, fixed, width
        self._contested_for = 0
        self._start(limits, fixed or initial)
        # Above whatever the sizer aims at, so that only a surprise stops a batch early.
        aim = 0.9 if target == "auto" else target
        self.stop_share = None if fixed else max(0.9, (1 + aim) / 2)

    def _start(self, limits: Mapping[str, float], size: int) -> None:
        self.limits = dict(limits)
        self._sizer = BatchSizer(
            limits, initial=size, target=self._target, max_size=self._fixed or _LARGEST
        )

    @property
    def size(self) -> int:
        return max(self._sizer.size, self._width if self.limiting in ("lock_time", CALLS) else 1)

    @property
    def limiting(self) -> str | None:
        return self._sizer.limiting

    def follow(self, limits: Mapping[str, float]) -> None:
        """Size by these limits from now on."""
        if limits != self.limits:
            self._start(limits, self.size)

    def succeeded(self, count: int, usage: Mapping[str, float]) -> None:
        # Told of no usage, the sizer returns to its maximum once a failure's rows are passed.
        heeded = () if self._fixed else self.limits
        counted = {metric: usage[metric] for metric in heeded if metric in usage}
        if self._contested_for and "lock_time" in counted:
            counted["lock_time"] *= _CONTESTED_WEIGHT
            self._contested_for -= 1
        self._sizer.record(count, counted)

    def conflicted(self) -> None:
        self._contested_for = _CONTESTED_BATCHES

    def failed(self, count: int, metric: str | None) -> None:
        """Halve `count`, which is at least 2."""
        self._sizer.record_failure(count, metric if metric in self.limits else None)
