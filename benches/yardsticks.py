"""Other ways to size batches, to hold the sizer against. Each takes `simulate`'s inputs."""

import numpy as np


def _totals(costs, limits, overhead):
    """For each metric: the running total of its costs, its overhead and its limit."""
    return [
        (np.concatenate([[0], np.cumsum(column)]), (overhead or {}).get(name, 0), limits[name])
        for name, column in costs.items()
    ]


def plain_rule(costs, limits, overhead=None):
    """The attempts of a sizer that aims at half the limit, halves on failure and has no memory."""
    totals = _totals(costs, limits, overhead)
    end = len(totals[0][0]) - 1
    done, size, attempts = 0, 100, 0
    while done < end:
        count = min(size, end - done)
        share = max((t[done + count] - t[done] + fixed) / limit for t, fixed, limit in totals)
        attempts += 1
        if share > 1:
            assert count > 1, "an item does not fit alone"
            size = count // 2
        else:
            done += count
            size = max(1, int(count * 0.5 / share)) if share else 2 * count
    return attempts


def perfect_foresight(costs, limits, overhead=None):
    """The attempts when every batch is filled to a limit."""
    totals = _totals(costs, limits, overhead)
    done = attempts = 0
    while done < len(totals[0][0]) - 1:
        ends = [t.searchsorted(t[done] + limit - fixed, "right") for t, fixed, limit in totals]
        assert min(ends) - 1 > done, "an item does not fit alone"
        done = min(ends) - 1
        attempts += 1
    return attempts


def is_safe(size, costs, limits, overhead=None):
    """Whether no batch crosses a limit when all have this size."""
    return _fits(size, _totals(costs, limits, overhead))


def best_safe_size(costs, limits, overhead=None):
    """The largest fixed size at which no batch crosses a limit. Only hindsight can find it."""
    totals = _totals(costs, limits, overhead)
    first_batch = min(t.searchsorted(limit - fixed, "right") - 1 for t, fixed, limit in totals)
    return next(size for size in range(first_batch, 0, -1) if _fits(size, totals))


def _fits(size, totals):
    return all(
        np.diff(t[::size], append=t[-1]).max() + fixed <= limit for t, fixed, limit in totals
    )
