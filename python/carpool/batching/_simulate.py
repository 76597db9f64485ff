"""Replays a sizer over known costs."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

from carpool._core.durations import Duration, to_seconds
from carpool._core.options import positive_number, wrong_type
from carpool.batching._errors import BatchSizeExhaustedError
from carpool.batching._sizer import BatchSizer, unknown_metric

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import ArrayLike, NDArray


class Simulation(NamedTuple):
    """What `simulate` found. `attempts` and `sizes` include the batches that failed."""

    attempts: int
    failures: int
    sizes: NDArray[np.int64]


def simulate(
    sizer: BatchSizer,
    costs: Mapping[str, ArrayLike],
    *,
    overhead: Mapping[str, Duration] | None = None,
) -> Simulation:
    """Take `sizer` through items whose costs are known, in order. The sizer learns as it goes.

    `costs` has an array for each metric, with an entry for each item. A batch uses the sum of its
    items' costs plus that metric's `overhead`. One that exceeds a limit fails and is tried again
    at the next size; an item that exceeds one alone raises `BatchSizeExhaustedError`.
    """
    import numpy as np

    if not isinstance(sizer, BatchSizer):
        raise wrong_type("sizer", "a BatchSizer", sizer)
    limits = sizer.limits
    columns = _columns(costs, limits)
    fixed = dict.fromkeys(columns, 0.0) | _overheads(overhead, limits)
    total = len(next(iter(columns.values())))

    sizes: list[int] = []
    done = failures = 0
    while done < total:
        count = min(sizer.size, total - done)
        sizes.append(count)
        usage = fixed.copy()
        for name, column in columns.items():
            usage[name] += float(column[done : done + count].sum())
        crossed = [name for name, used in usage.items() if used > limits[name]]
        if not crossed:
            sizer.record(count, usage)
            done += count
            continue
        failures += 1
        try:
            sizer.record_failure(count, max(crossed, key=lambda name: usage[name] / limits[name]))
        except BatchSizeExhaustedError as error:
            error.add_note(f"The item at index {done} uses {usage}.")
            raise
    return Simulation(len(sizes), failures, np.array(sizes, dtype=np.int64))


def _columns(costs: object, limits: Mapping[str, float]) -> dict[str, NDArray[np.float64]]:
    import numpy as np

    if not isinstance(costs, Mapping):
        raise wrong_type("costs", "a mapping of metric names to arrays", costs)
    columns = {}
    for name, values in costs.items():
        if name not in limits:
            raise unknown_metric(name, limits)
        try:
            column = columns[name] = np.asarray(values, dtype=np.float64)
        except (TypeError, ValueError, OverflowError):
            raise wrong_type(f"costs[{name!r}]", "an array of numbers", values) from None
        if column.ndim != 1:
            raise ValueError(f"costs[{name!r}] must have one dimension, not {column.ndim}")
        if not (np.isfinite(column) & (column >= 0)).all():
            raise ValueError(f"costs[{name!r}] must be finite and not negative")
    lengths = {name: len(column) for name, column in columns.items()}
    if len(set(lengths.values())) != 1:
        raise ValueError(f"costs must have one or more arrays of the same length, not {lengths}")
    return columns


def _overheads(overhead: object, limits: Mapping[str, float]) -> dict[str, float]:
    if overhead is None:
        return {}
    if not isinstance(overhead, Mapping):
        raise wrong_type("overhead", "a mapping of metric names to amounts", overhead)
    amounts = {}
    for name, amount in overhead.items():
        if name not in limits:
            raise unknown_metric(name, limits)
        argument = f"overhead[{name!r}]"
        if name == "time":
            amount = to_seconds(amount, argument)
        amounts[name] = 0.0 if amount == 0 else positive_number(amount, argument)
    return amounts
