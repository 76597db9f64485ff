"""`BatchSizer`: names, checks and snapshots around the native estimator."""

import math
import numbers
import reprlib
from collections.abc import Mapping
from datetime import timedelta
from decimal import Decimal
from types import MappingProxyType
from typing import Any, Literal, Self

from carpool._core.durations import Duration, to_seconds
from carpool._core.options import positive_number, whole_number, wrong_type
from carpool._native import Sizer
from carpool.batching._errors import BatchSizeExhaustedError

_FORMAT = 1
_LARGEST = 2**53  # The estimator's largest size.
_MOST_METRICS = 1000


class BatchSizer:
    """Learns how many items a batch may hold, from what earlier batches used.

    One sizer may be shared between threads.

    Args:
        limits: For each metric, by any name, what one batch must not exceed. The limit on `"time"`
            may be any duration.
        initial: The first size.
        target: The share of its limit to aim the tightest metric at. `"auto"` goes from 0.5 up to
            0.9 while batches are steady: fewer batches, for a few more failures.
        max_size: A ceiling on the size.
    """

    def __init__(
        self,
        limits: Mapping[str, Duration],
        *,
        initial: int = 100,
        target: float | Literal["auto"] = 0.5,
        max_size: int | None = None,
    ) -> None:
        self._limits = _checked_limits(limits)
        self._positions = {name: position for position, name in enumerate(self._limits)}
        self._target = _checked_target(target)
        self._max_size = None if max_size is None else _count(max_size, "max_size")
        self._estimator = Sizer(
            len(self._limits),
            _count(initial, "initial"),
            None if self._target == "auto" else self._target,
            self._max_size or _LARGEST,
        )

    @property
    def limits(self) -> Mapping[str, float]:
        """The limit on each metric, read-only."""
        return MappingProxyType(self._limits)

    @property
    def size(self) -> int:
        """How many items the next batch should hold: at least 1."""
        return self._estimator.size

    @property
    def limiting(self) -> str | None:
        """The metric that the last batch brought nearest its limit, or failed on."""
        return self._name(self._estimator.limiting)

    def record(self, count: int, usage: Mapping[str, float]) -> int:
        """Learn from a batch of `count` items that finished, and return the next size.

        `usage` may leave metrics out, and values that are not finite are ignored. A batch shorter
        than `size` never grows it, and shrinks it only when it went over the target.
        """
        count = _count(count, "count", least=0)
        if not isinstance(usage, Mapping):
            raise wrong_type("usage", "a mapping of metric names to amounts", usage)
        shares: list[float | None] = [None] * len(self._limits)
        for name, used in usage.items():
            position = self._position(name)
            shares[position] = _amount(used, name) / self._limits[name]
        return self._estimator.record(count, shares)

    def record_failure(self, count: int, metric: str | None = None) -> int:
        """Learn that a batch of `count` items was too much, and return the next size: half of it.

        The size stays that low until `count` items have gone through. A batch of one item cannot
        be halved, and raises `BatchSizeExhaustedError`.
        """
        position = None if metric is None else self._position(metric)
        size = self._estimator.record_failure(_count(count, "count"), position)
        if size is None:
            raise BatchSizeExhaustedError(metric)
        return size

    def snapshot(self) -> dict[str, Any]:
        """The options and all that was learned, ready for `json.dumps`."""
        size, limiting, singles, suspects, metrics = self._estimator.dump()
        return {
            "version": _FORMAT,
            "target": self._target,
            "max_size": self._max_size,
            "size": size,
            "limiting": self._name(limiting),
            "singles": singles,
            "suspects": [list(pair) for pair in suspects],
            # A list, since stores such as jsonb reorder an object's keys.
            "metrics": [
                {
                    "name": name,
                    "limit": limit,
                    "overhead": overhead,
                    "caution": caution,
                    "history": [list(sample) for sample in history],
                }
                for (name, limit), (overhead, caution, history) in zip(
                    self._limits.items(), metrics, strict=True
                )
            ],
        }

    @classmethod
    def restore(cls, state: Mapping[str, Any]) -> Self:
        """A sizer that goes on exactly where the one that gave this `snapshot()` was."""
        if not isinstance(state, Mapping):
            raise wrong_type("state", "a mapping from BatchSizer.snapshot()", state)
        try:
            version = whole_number(state["version"], "version")
            if version <= _FORMAT:
                return cls._from_state(state)
        except (KeyError, TypeError, ValueError) as error:
            why = f"{error} is missing" if isinstance(error, KeyError) else error
            raise ValueError(f"state is not a BatchSizer snapshot: {why}") from None
        raise ValueError(
            f"the snapshot has format version {version}, which is newer than the {_FORMAT} that "
            "this release reads. Upgrade carpool to restore it."
        )

    @classmethod
    def _from_state(cls, state: Mapping[str, Any]) -> Self:
        metrics, limiting = state["metrics"], state["limiting"]
        sizer = cls(
            {metric["name"]: metric["limit"] for metric in metrics},
            initial=_count(state["size"], "size"),
            target=state["target"],
            max_size=state["max_size"],
        )
        if len(metrics) != len(sizer._limits):
            raise ValueError("it has a metric twice")
        learned = [
            (
                _share(metric["overhead"], "overhead"),
                _share(metric["caution"], "caution"),
                [
                    (_count(n, "a count"), _share(share, "a share"))
                    for n, share in metric["history"]
                ],
            )
            for metric in metrics
        ]
        sizer._estimator.load(
            (
                sizer.size,
                None if limiting is None else sizer._position(limiting),
                _count(state["singles"], "singles", least=0),
                [(_count(n, "suspects"), _count(cap, "suspects")) for n, cap in state["suspects"]],
                learned,
            )
        )
        return sizer

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self).restore, (self.snapshot(),)

    def __repr__(self) -> str:
        return f"<BatchSizer size={self.size} target={self._target!r} limits={self._limits}>"

    def _position(self, metric: str) -> int:
        if metric not in self._positions:
            raise unknown_metric(metric, self._limits)
        return self._positions[metric]

    def _name(self, position: int | None) -> str | None:
        return None if position is None else list(self._limits)[position]


def unknown_metric(name: object, limits: Mapping[str, float]) -> ValueError:
    return ValueError(f"unknown metric {reprlib.repr(name)}: the limits are on {list(limits)}")


def _checked_limits(limits: object) -> dict[str, float]:
    if not isinstance(limits, Mapping):
        raise wrong_type("limits", "a mapping of metric names to limits", limits)
    if len(limits) > _MOST_METRICS:
        raise ValueError(f"limits may have at most {_MOST_METRICS} metrics, not {len(limits)}")
    checked = {}
    for name, limit in limits.items():
        if not isinstance(name, str):
            raise wrong_type("a metric's name in limits", "text", name)
        argument = f"limits[{name!r}]"
        if isinstance(limit, timedelta) or (name == "time" and isinstance(limit, str)):
            limit = to_seconds(limit, argument)
        checked[name] = positive_number(limit, argument)
    return checked


def _checked_target(target: object) -> float | Literal["auto"]:
    if isinstance(target, str):
        if target == "auto":
            return "auto"
    elif (share := positive_number(target, "target")) <= 1:
        return share
    raise ValueError(f"target must be 'auto', or above 0 and at most 1, not {reprlib.repr(target)}")


def _count(value: object, name: str, *, least: int = 1) -> int:
    return min(whole_number(value, name, least=least), _LARGEST)


def _share(value: object, name: str) -> float:
    return 0.0 if value == 0 else positive_number(value, name)


def _amount(used: object, metric: str) -> float:
    """What a batch used of `metric`, or NaN if that is not finite."""
    if not isinstance(used, float | int | numbers.Real | Decimal):
        raise wrong_type(f"usage[{metric!r}]", "a number", used)
    try:
        amount = float(used)
    except OverflowError:
        amount = 1e308 if used > 0 else -1e308  # type: ignore[operator]
    if not math.isfinite(amount):
        return math.nan
    if amount < 0:
        raise ValueError(f"usage[{metric!r}] must not be negative, but is {amount:g}")
    return amount
