"""A shared quota's state: the script that keeps it in Redis, and its twin for this process.

The twin tells how long a call must wait, and goes on from the last reply while Redis is away.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

# A window's calls share entries, which each span this share of it and expire with their last call.
SLOTS = 100

# It takes permits only for a call that starts now, so nothing is reserved and a worker that dies
# holds nothing. `line` has each worker's first waiter, for a second after it last asked: those
# behind leave room for it, so that workers take turns and small calls cannot starve a large one.
SCRIPT = (
    f"local slots = {SLOTS}"
    + """
local size, span, bucket = request.size, request.span, request.is_bucket
local stored = redis.call('HGET', KEYS[1], 'state')
local state = stored and cjson.decode(stored) or
  {epoch = now, serial = 0, at = now, permits = size, hold = 0, recent = 0, log = {}, line = {}}
if request.epoch and request.epoch ~= state.epoch and not request.seed then return 'null' end
now = math.max(now, state.at)

local function advance(it)
  local elapsed, log = math.max(now - it.at, 0), {}
  it.permits = it.permits + elapsed * size / span
  -- A waiter comes a little late. What was gained in 5 ms is kept, or the rate would fall short.
  if #it.line == 0 or it.permits > size + 50 * size / span then
    it.permits = math.min(it.permits, size)
  end
  it.recent = it.recent * math.exp(-elapsed / span)
  for _, entry in ipairs(it.log) do
    if entry[1] + span > now and entry[2] > 0 then log[#log + 1] = entry end
  end
  it.log, it.at = log, now
end

local function entry_for(at)
  local log, slot = state.log, math.floor(at * slots / span)
  local place = #log
  while place > 0 and math.floor(log[place][1] * slots / span) > slot do place = place - 1 end
  if place == 0 or math.floor(log[place][1] * slots / span) < slot then
    place = place + 1
    table.insert(log, place, {at, 0})
  end
  log[place][1] = math.max(log[place][1], at)
  return log[place]
end

local function change(at, cost)
  if bucket then
    if cost > 0 then cost = math.max(cost - (now - at) * size / span, 0) end
    state.permits = math.min(size, state.permits - cost)
  elseif at + span > now then
    local entry = entry_for(at)
    entry[2] = math.max(entry[2] + cost, 0)
  end
end

advance(state)
local seed = request.seed
if seed then
  advance(seed)
  state.permits = math.min(state.permits, seed.permits)
  state.recent = math.max(state.recent, seed.recent)
  state.hold = math.max(state.hold, seed.hold)
  for _, known in ipairs(seed.log) do
    local entry = entry_for(known[1])
    entry[2] = math.max(entry[2], known[2])
  end
end
for _, each in ipairs(request.changes) do
  -- A worker errs toward the future when it guesses the time here.
  change(math.min(each[1], bucket and now or now + 1000), each[2])
end
if request.hold then state.hold = math.max(state.hold, now + request.hold) end

local line, own, ahead = {}, nil, 0
for _, waiter in ipairs(state.line) do
  if waiter[3] > now and (waiter[1] ~= request.worker or request.has_waiters) then
    line[#line + 1] = waiter
    if waiter[1] == request.worker then own = #line
    elseif not (own and request.is_first) then ahead = ahead + waiter[2] end
  end
end

local free = bucket and state.permits or size
for _, entry in ipairs(state.log) do free = free - entry[2] end
local cost, is_granted = request.cost, false
if cost then
  local needed = cost > 0 and ahead + request.ahead + cost or 0
  is_granted = state.hold <= now and needed <= free + size * 1e-12
  if is_granted then
    change(now, cost)
    state.recent = state.recent + cost
    if own and request.is_first then table.remove(line, own) end
  elseif request.is_first then
    line[own or #line + 1] = {request.worker, cost, now + 10000}
  end
end
state.line, state.serial = line, state.serial + 1

local text = cjson.encode(state)
local life = math.max(span * math.max(1 - state.permits / size, 1), state.hold - now)
redis.call('HSET', KEYS[1], 'state', text)
redis.call('PEXPIRE', KEYS[1], string.format('%.0f', math.min(life / 10 + 1, 2 ^ 50)))
return string.format('[%s, %.17g, %s]', tostring(is_granted), ahead, text)
"""
)


@dataclass(frozen=True)
class Rules:
    size: float  # the most permits there can be
    span: float  # the ticks in which all of them come back
    is_bucket: bool

    def slot(self, at: float) -> int:
        return math.floor(at * SLOTS / self.span)


class Ledger:
    def __init__(self, rules: Rules, state: dict[str, Any]) -> None:
        self._rules = rules
        self._at: float = state["at"]
        self.permits: float = state.get("permits", rules.size)
        self.hold: float = state.get("hold", 0)
        self._log: list[list[float]] = [list(entry) for entry in state.get("log", ())]

    def advance(self, now: float) -> None:
        size, span = self._rules.size, self._rules.span
        self.permits = min(size, self.permits + max(now - self._at, 0) * size / span)
        self._at = max(now, self._at)
        while self._log and self._log[0][0] + span <= self._at:
            del self._log[0]

    def change(self, at: float, cost: float) -> None:
        """Take `cost` as of that time, or give it back if it is negative."""
        rules = self._rules
        if rules.is_bucket:
            self.permits = min(rules.size, self.permits - cost)
            return
        slot = rules.slot(at)
        entry = next((each for each in self._log if rules.slot(each[0]) == slot), None)
        if entry is not None:
            entry[:] = max(entry[0], at), max(entry[1] + cost, 0)
        elif cost > 0 and at + rules.span > self._at:
            self._log = sorted([*self._log, [at, cost]])

    def time_for(self, cost: float) -> float:
        """The fewest ticks in which that many permits can have been taken."""
        return max(self._time_for(cost), self.hold - self._at, 0)

    def _time_for(self, cost: float) -> float:
        size, span = self._rules.size, self._rules.span
        if self._rules.is_bucket:
            return (cost - self.permits - size * 1e-12) * span / size
        rounds = max(math.ceil(cost / size - 1e-12) - 1, 0)
        excess = sum(used for _, used in self._log) + cost - (rounds + 1 + 1e-12) * size
        wait = 0.0
        for at, used in self._log:
            if excess > 0:
                wait, excess = min(at - self._at, 0) + span, excess - used
        return max(wait, self.hold - self._at) + rounds * span
