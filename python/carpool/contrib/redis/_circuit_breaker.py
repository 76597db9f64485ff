"""A circuit breaker that many processes share."""

from __future__ import annotations

import logging
import math
import os
import time
from collections import deque
from dataclasses import dataclass, field
from typing import Any, Literal

from carpool import CarpoolError, Duration, resilience, to_seconds
from carpool.contrib.redis._courier import Courier, courier_for
from carpool.contrib.redis._script import TICKS, Client, Script

_log = logging.getLogger("carpool.resilience")

# `since` is the time of the last change of state, so the later of two states is the true one.
# `streak` has the times of the failures since the last success, as news may come out of order.
# `ids` has the latest requests, as one may be sent again.
_SCRIPT = """
local stored = redis.call('GET', KEYS[1])
local shared = stored and cjson.decode(stored) or
  {since = 0, state = 'closed', ends = 0, counts = {}, streak = {}, success = 0, ids = {}}
local is_changed = false

local function begin(since)
  is_changed = true
  shared = {since = since, state = request.state, ends = now + request.left, cause = request.cause,
            counts = {}, streak = {}, success = 0, ids = {}}
end

local is_current = request.since >= shared.since
local opens = request.state == 'open' and shared.state == 'closed'
local is_taken = request.is_order or (request.is_change and (is_current or opens))
if is_taken then
  begin(math.max(now, shared.since + 1, request.since + 1))
elseif request.since > shared.since then
  begin(request.since)  -- Redis has lost the key
end

local counts, calls, failures = {}, 0, 0
local is_repeat = false
for _, id in ipairs(shared.ids) do is_repeat = is_repeat or id == request.id end
if shared.state == 'closed' and request.calls > 0 and not is_repeat then
  is_changed = true
  table.insert(shared.ids, 1, request.id)
  shared.ids[33] = nil
  local last = shared.counts[#shared.counts]
  if not last or now - last[1] >= request.window / 20 then
    last = {now, 0, 0}
    shared.counts[#shared.counts + 1] = last
  end
  last[2], last[3] = last[2] + request.calls, last[3] + request.failures
  if request.success then shared.success = math.max(shared.success, now - request.success) end
  local streak = {}
  for _, ago in ipairs(request.streak) do streak[#streak + 1] = math.max(now - ago, 0) end
  for _, at in ipairs(shared.streak) do streak[#streak + 1] = at end
  shared.streak = {}
  for _, at in ipairs(streak) do
    if at >= shared.success and #shared.streak < request.longest then
      shared.streak[#shared.streak + 1] = at
    end
  end
end
for _, each in ipairs(shared.counts) do
  if each[1] + request.window > now then
    counts[#counts + 1], calls, failures = each, calls + each[2], failures + each[3]
  end
end
shared.counts = counts

if is_changed then redis.call('SET', KEYS[1], cjson.encode(shared)) end
if shared.state ~= 'isolated' then
  local life = math.max(shared.ends - now, request.window) / 10 + 86400000
  redis.call('PEXPIRE', KEYS[1], string.format('%.0f', life))
end
return cjson.encode({
  since = shared.since, state = shared.state, left = math.max(shared.ends - now, 0),
  cause = shared.cause, is_taken = is_taken, counts = {#shared.streak, calls, failures}})
"""
_FOR_EVER = 1e9  # seconds, of which JSON has no infinity
_TRUSTED = 2.0  # for this many seconds past their refresh, the shared counts decide
_RECHECK = 1.0


@dataclass
class _Unsent:
    calls: int = 0
    failures: int = 0
    last_success: float | None = None
    streak: deque[float] = field(default_factory=deque)  # when each failure since then came

    def on_top_of(self, counts: tuple[int, int, int]) -> tuple[int, int, int]:
        streak, calls, failures = counts
        streak = len(self.streak) + (streak if self.last_success is None else 0)
        return streak, calls + self.calls, failures + self.failures


@dataclass(eq=False)
class _Standing:
    """A state, as Redis is told it."""

    state: Literal["closed", "open", "isolated"] = "closed"
    ends: float = 0.0
    cause: str | None = None
    is_change: bool = False  # Redis has yet to hear of it
    is_order: bool = False


class CircuitBreaker(resilience.CircuitBreaker):
    """A `carpool.resilience.CircuitBreaker` whose state is shared by all who use the same `name`.

    The calls of all workers count together, and it opens, closes, and is isolated or reset for all
    of them. After a break each worker may send a probe, and the first verdict holds for all.

    No call waits for Redis: a thread, or for an async client a task, sends each failure at once
    and fetches the news. While Redis is out of reach it is a local breaker. Workers share only the
    type of the error that opened it, so in the others that error's stand-in is the `__cause__`.

    Args:
        client: A `redis.Redis`, or for async calls only, a `redis.asyncio.Redis`; or a cluster's.
        name: Names the circuit. Its key is `carpool:breaker:` and the name.
        sync_every: How often to fetch the news. One with no calls does so less and less often.
        options: Those of `carpool.resilience.CircuitBreaker`. Give every worker the same.
    """

    def __init__(
        self, client: Client, name: str, *, sync_every: Duration = "100ms", **options: Any
    ) -> None:
        self._script, self._client = Script(client, "breaker", name, _SCRIPT), client
        self._sync_every = to_seconds(sync_every, "sync_every")
        if not 0 < self._sync_every < math.inf:
            raise ValueError(f"sync_every must be finite and longer than zero, not {sync_every!r}")
        super().__init__(name=name, **options)
        self._joined()

    def _new_state(self) -> Any:
        self._link = _Link(self)
        self._courier: Courier | None = None
        return super()._new_state()

    def _joined(self) -> Courier:
        if self._courier is None:
            self._courier = courier_for(self._client, self._script.is_async)
            self._courier.add(self._link)
        return self._courier

    def _closed_period(self) -> Any:
        """Every call begins here."""
        if not self._joined().is_running():
            raise resilience.NeedsLoopError(
                "a redis.asyncio client needs a running loop: give CircuitBreaker a redis.Redis"
            )
        link, now = self._link, time.monotonic()
        was_idle, link.used_at = now - link.used_at > 100 * self._sync_every, now
        if was_idle:
            self._joined().wake()
        return super()._closed_period()

    def _count(self, period: Any, now: float, failed: bool, cause: Exception | None) -> bool:
        is_failing_here = super()._count(period, now, failed, cause)
        period.calm_until = -math.inf  # every call is to be counted here
        counts = self._link.count(failed)
        if failed:
            self._link.last_error = cause
            self._joined().wake(self._link)
        return is_failing_here if counts is None else self._is_failing(*counts)

    def _changed(self, state: Any, cause: Exception | None, is_order: bool) -> None:
        self._link.change(state, cause, is_order)
        self._joined().wake(self._link)


class _Link:
    """One breaker's side of the exchanges. The breaker's lock guards it."""

    # ruff: noqa: SLF001 - it is a part of the breaker

    def __init__(self, breaker: CircuitBreaker) -> None:
        self._breaker = breaker
        self.used_at = time.monotonic()
        self.last_error: Exception | None = (
            None  # until Redis has said whether it was the last straw
        )
        self._standing, self._since = _Standing(), 0
        self._unsent = _Unsent()
        self._counts = 0, 0, 0
        self._tried_at = self._heard_at = -math.inf
        self._is_out = self._is_sending = False
        self._unanswered: tuple[_Standing, dict[str, Any]] | None = None  # if it was cancelled

    def count(self, failed: bool) -> tuple[int, int, int] | None:
        """Returns the streak, calls and failures of all workers, if those are known."""
        unsent, now = self._unsent, time.monotonic()
        unsent.calls += 1
        unsent.failures += failed
        if not failed:
            unsent.last_success = now
            unsent.streak.clear()
        elif len(unsent.streak) < self._longest():
            unsent.streak.append(now)
        is_known = now - self._heard_at < self._breaker._sync_every + _TRUSTED and not self._is_out
        return unsent.on_top_of(self._counts) if is_known else None

    def _longest(self) -> float:
        longest = self._breaker._longest_streak
        return longest if longest < math.inf else 0

    def change(self, state: Any, cause: Exception | None, is_order: bool) -> None:
        ends = time.monotonic() + self._breaker._break_for if state == "open" else 0.0
        kind = None if cause is None else type(cause).__qualname__
        is_order = is_order or self._standing.is_order
        self._standing = _Standing(state, ends, kind, True, is_order)
        self._unsent, self._counts = _Unsent(), (0, 0, 0)

    def has_news(self) -> bool:
        is_urgent = self._standing.is_change or self._unsent.failures or self._is_sending
        return bool(is_urgent) and not self._is_out

    def due_in(self) -> float:
        if self.has_news():
            return 0.0
        now = time.monotonic()
        every = _RECHECK if self._is_out else self._breaker._sync_every
        return self._tried_at + max(every, (now - self.used_at) / 100) - now

    async def exchange(self) -> None:
        breaker = self._breaker
        with breaker._state.lock:
            standing, request = self._unanswered or (self._standing, self._request())
            self._unanswered = standing, request
        try:
            reply = await breaker._script.run(request, not breaker._script.is_async)
        except Exception as error:
            if not self._is_out:
                key = breaker._script.key
                _log.warning("Redis is out of reach, so %s is local: %s", key, error)
            reply = None
        self._tried_at, self._is_out = time.monotonic(), reply is None
        self._unanswered, self._is_sending = None, False
        if reply is None:
            return
        with breaker._state.lock:
            # What has happened here since the request is the later news.
            state = self._adopt(reply) if standing is self._standing else None
            if reply.get("is_taken"):
                self._since = reply["since"]
        if state is not None:
            breaker._announce(state)

    def _request(self) -> dict[str, Any]:
        now, standing, unsent = time.monotonic(), self._standing, self._unsent
        self._is_sending = self.has_news()
        self._unsent, self._counts = _Unsent(), unsent.on_top_of(self._counts)
        success = unsent.last_success
        return {
            "id": os.urandom(6).hex(),
            "since": self._since,
            "state": standing.state,
            "left": round(min(max(standing.ends - now, 0), _FOR_EVER) * TICKS),
            "cause": standing.cause,
            "is_change": standing.is_change,
            "is_order": standing.is_order,
            "window": min(self._breaker._window, _FOR_EVER) * TICKS,
            "longest": self._longest(),
            "calls": unsent.calls,
            "failures": unsent.failures,
            "success": None if success is None else round((now - success) * TICKS),
            "streak": [round((now - each) * TICKS) for each in unsent.streak],
        }

    def _adopt(self, reply: dict[str, Any]) -> Any:
        """Take the shared state on. Returns the breaker's new state, if it has one."""
        breaker, now = self._breaker, time.monotonic()
        before, left = breaker.state, reply["left"] / TICKS
        if reply["since"] != self._since and not reply.get("is_taken"):
            cause = (
                CarpoolError(f"another worker opened the circuit, on {reply['cause']}")
                if "cause" in reply
                else None
            )
            if before != "closed" or reply["state"] != "closed":
                breaker._begin(reply["state"], time.monotonic, left, cause)
                self._unsent = _Unsent()
        self._standing = _Standing(reply["state"], now + left, reply.get("cause"))
        self._since, self._counts, self._heard_at = reply["since"], tuple(reply["counts"]), now
        # Workers that failed at the same moment may each have seen too few.
        if breaker.state == "closed" and breaker._is_failing(*self._unsent.on_top_of(self._counts)):
            breaker._begin("open", time.monotonic, breaker._break_for, self.last_error)
            self.change("open", self.last_error, False)
        if not self._unsent.failures:
            self.last_error = None
        return None if breaker.state == before else breaker.state
