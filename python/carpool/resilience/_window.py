"""Counts over the recent past."""

import math
from collections import deque
from dataclasses import dataclass

# The window slides by this many steps, so its memory does not depend on the traffic.
_STEPS = 100


@dataclass(slots=True)
class _Step:
    expires: float
    calls: int = 0
    marks: int = 0


class Window:
    """The `calls` of the last `seconds`, and beside them `marks`, such as failures or retries.

    Its owner holds a lock, and slides it to the present before reading or adding.
    """

    def __init__(self, seconds: float) -> None:
        self.calls = self.marks = 0
        self.next_step = -math.inf  # until then, sliding changes nothing
        self._seconds = seconds
        self._steps = deque([_Step(-math.inf)])

    def add(self, calls: int, marks: int) -> None:
        self.calls += calls
        self.marks += marks
        self._steps[-1].calls += calls
        self._steps[-1].marks += marks

    def slide(self, now: float) -> None:
        if now < self.next_step:
            return
        steps = self._steps
        steps.append(_Step(now + self._seconds))
        while len(steps) > 1 and steps[0].expires <= now:
            self.calls -= steps[0].calls
            self.marks -= steps[0].marks
            del steps[0]
        self.next_step = min(now + self._seconds / _STEPS, steps[0].expires)
