"""A rate limit that many processes share."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import logging
import math
import os
import threading
from collections.abc import Callable, Coroutine
from typing import Any

from carpool import Duration, RateLimitRejectedError, resilience, to_seconds
from carpool.contrib.redis._account import Account, Turn
from carpool.contrib.redis._ledger import SCRIPT, Rules
from carpool.contrib.redis._script import TICKS, Client, Script, finish, is_outage
from carpool.resilience import Call, Event, Failure, StrategyContext, Success

_log = logging.getLogger("carpool.resilience")

_AT_ONCE = 16  # requests to Redis, so that a burst of calls leaves the client's pool to others
_POLL = 0.25  # the first waiter asks this often, as permits may have been given back
_ABSENT = 5.0  # and if it has not asked for this long, as on a stopped loop, it loses its turn
_LATE = 0.1  # a waiter may run this far over `max_wait`, as timers and answers are late
_HUNG = 0.25  # seconds without an answer, by a caller's deadline
_TO_SETTLE = 0.1  # how long a call that has ended waits for Redis to hear of it


class RateLimit:
    """A `carpool.resilience.RateLimit` whose permits are shared by all who use the same `name`.

    A call runs one script, on Redis's clock, and again when it has waited. A `Retry-After` holds
    every worker back. If Redis loses its data, the workers restore what they last saw.

    While Redis is out of reach, each process goes on from what it last saw, with the share of the
    permits that it has lately used. It emits `"rejection"`, and `"quota_local"` and
    `"quota_shared"` as it changes over.

    Args:
        client: A `redis.Redis`, or for async calls only, a `redis.asyncio.Redis`; or a cluster's.
            Give it short socket timeouts and no retries, as a call waits for it to fail.
        name: Names the quota. Its key is `carpool:rate:` and the name, and expires when idle.
        permits: How many all workers together have for each `per`.
        per: The period of the quota. A permit may come back up to a hundredth of this late.
        burst: Makes it a bucket that holds this many, and refills steadily.
        max_wait: A call whose turn is further off than this, or than its deadline, is rejected.
        cost: Gets the call's arguments, and returns how many permits it takes. By default, one.
        actual_cost: Gets the result, and returns what the call really cost, or None.
        fallback: A local limit that sets this process's share during an outage. It uses these
            costs, unless it has its own. Without one, a process that has never reached Redis
            cannot know of the others, and allows the whole quota.
        recheck_after: How long to go on without Redis before one call tries it again.
    """

    def __init__(
        self,
        client: Client,
        name: str,
        permits: float,
        *,
        per: Duration = "1s",
        burst: float | None = None,
        max_wait: Duration = 0,
        cost: Callable[..., float] | None = None,
        actual_cost: Callable[[Any], float | None] | None = None,
        fallback: resilience.RateLimit | None = None,
        recheck_after: Duration = "1s",
    ) -> None:
        self._script = Script(client, "rate", name, SCRIPT)
        if fallback is not None and not isinstance(fallback, resilience.RateLimit):
            raise TypeError(f"fallback must be a carpool.resilience.RateLimit, not {fallback!r}")
        self.name = name
        self._options = options = resilience.RateLimit(
            permits,
            per=per,
            burst=burst,
            max_wait=max_wait,
            cost=cost,
            actual_cost=actual_cost,
            name=name,
        )
        span = round(options.burst / options.rate * TICKS, 6)
        self._rules = Rules(options.burst, span, burst is not None)
        self._fallback, self._share = fallback, None
        if fallback is not None:
            self._share = min(max(fallback.rate / options.rate, fallback.burst / options.burst), 1)
        self._recheck_after = to_seconds(recheck_after, "recheck_after")
        self._at_once = resilience.ConcurrencyLimit(_AT_ONCE, max_queued=None)
        self._accounts: dict[int, Account] = {}  # by process, for a forked child is another worker
        self._local_until: float | None = None
        self._asking: dict[asyncio.Task[Any], float] = {}

    def forgettable_at(self, last_call: float) -> float:
        """For `PerKey`. What is spent is in Redis, unless that is out of reach."""
        return -math.inf if self._local_until is None else last_call + self._rules.span / TICKS

    async def run(self, call: Call, context: StrategyContext, /) -> Any:
        if self._script.is_async and context.blocking:
            raise resilience.NeedsLoopError(
                "a blocking call cannot use a redis.asyncio client: give RateLimit a redis.Redis"
            )
        turn = Turn(self._options.cost_of(context))
        if (account := self._accounts.get(os.getpid())) is None:
            made = Account(self._rules, self._share, context.clock.now)
            account = self._accounts.setdefault(made.pid, made)
        visit = _Visit(self, account, turn, context)
        if context.data.setdefault(self, visit.turn) is turn:
            context.on_retry_after(visit.hold)
        cost: float | None = 0.0
        try:
            await visit.take()
            context.raise_if_aborted()
            cost = None
            if turn.is_local and self._fallback is not None:
                call = functools.partial(self._fallback.run, call, costs_like=self._options)
            with context.track(visit.start) as tracker:
                try:
                    result = await call(context)
                except Exception as error:
                    context.report_retry_after(Failure(error))
                    raise
                finally:
                    cost = 0.0 if tracker.spared else None
            if cost is None:
                context.report_retry_after(Success(result))
                cost = self._options.actual_cost_of(result, context)
            return result
        except GeneratorExit:
            visit.can_wait = False
            raise
        finally:
            await visit.settle(cost)

    def _is_local(self, context: StrategyContext) -> bool:
        """Whether to go on without Redis. When it is time to try again, one call does."""
        if self._local_until is None:
            return False
        if context.now() < self._local_until:
            return True
        self._local_until = context.now() + self._recheck_after
        return False

    def _go_local(self, error: Exception, context: StrategyContext) -> None:
        was_shared = self._local_until is None
        self._local_until = context.now() + self._recheck_after
        if was_shared:
            key = self._script.key
            _log.warning("Redis is out of reach, so %s is limited locally: %s", key, error)
            context.emit(Event("quota_local", self, outcome=Failure(error)))

    async def _exchange(
        self, account: Account, turn: Turn | None, context: StrategyContext
    ) -> bool:
        """Tell Redis what has changed, and ask for the turn's permits. False in an outage."""
        was_local = self._local_until is not None
        with account.lock:
            request = account.request(turn)
        try:
            if (reply := await self._script.run(request, context.blocking)) is None:
                request["seed"] = account.seed()
                reply = await self._script.run(request, context.blocking)
        except BaseException as error:
            with account.lock:
                account.failed(request)
            if not isinstance(error, Exception) or (turn is not None and not is_outage(error)):
                raise
            self._go_local(error, context)
            return False
        with account.lock:
            account.replied(turn, reply, "seed" in request)
        if was_local and self._local_until is not None:
            self._local_until = None
            context.emit(Event("quota_shared", self))
        return True


class _Visit:
    """One call's dealings with the limit."""

    # ruff: noqa: SLF001 - it is a part of the limit

    def __init__(
        self, limit: RateLimit, account: Account, turn: Turn, context: StrategyContext
    ) -> None:
        self._limit, self._account, self.turn, self._context = limit, account, turn, context
        self._thread = threading.get_ident()
        self._tasks: list[asyncio.Task[Any]] = []
        self.can_wait = True

    async def take(self) -> None:
        account, turn, context = self._account, self.turn, self._context
        began = math.inf
        try:
            while True:
                turn.gate, turn.asked_at = context.gate(), context.now()
                is_local = not await self._ask()
                began = min(began, context.now())
                with account.lock:
                    if is_local:
                        account.take_locally(turn)
                    if turn.taken_at is not None:
                        return
                    wait = account.wait_for(turn, is_local)
                    deadline = self._deadline(began, is_local)
                    grace = _LATE if turn in account.line else _LATE / 100
                    is_too_late = context.now() + wait > deadline + grace
                    if not is_too_late and turn not in account.line:
                        account.join(turn)
                        wait = 0.0  # at once, to have its place among the other workers
                if is_too_late:
                    raise self._rejection(wait)
                await context.wait(turn.gate, min(max(wait, 1 / TICKS), _POLL))
                await self._come_first(deadline + _LATE)
        finally:
            with account.lock:
                account.leave(turn)

    def _deadline(self, began: float, is_local: bool) -> float:
        limit, context = self._limit, self._context
        options = (is_local and limit._fallback) or limit._options
        remaining = math.inf if context.remaining is None else context.remaining
        return min(began + options.max_wait, context.now() + remaining)

    async def _come_first(self, deadline: float) -> None:
        account, turn, context = self._account, self.turn, self._context
        while True:
            with account.lock:
                if (first := account.first()) is turn or turn not in account.line:
                    turn.asked_at = context.now()
                    return
                turn.gate = context.gate()
                if first is not None and context.now() - first.asked_at > 2 * _ABSENT:
                    account.leave(first)
                    continue
                wait = account.wait_for(turn, False)
            if (left := deadline - context.now()) <= 0:
                raise self._rejection(wait)
            turn.asked_at = context.now()
            await context.wait(turn.gate, min(left, _ABSENT))

    def _rejection(self, wait: float) -> RateLimitRejectedError:
        message = f"the shared rate limit is spent; this call would fit in {wait:.3g} s"
        return self._context.reject(self._limit, RateLimitRejectedError(message, wait))

    async def _ask(self) -> bool:
        """Ask Redis for the permits. False if it is out of reach."""
        limit, context = self._limit, self._context
        if not context.blocking:
            return bool(await limit._at_once.run(self._ask_in_a_task, context))
        return not limit._is_local(context) and await limit._exchange(
            self._account, self.turn, context
        )

    async def _ask_in_a_task(self, context: StrategyContext) -> bool:
        """Redis may grant the permits after the caller has left, so its answer is always read."""
        limit = self._limit
        if limit._is_local(context):
            return False
        task = self._start(limit._exchange(self._account, self.turn, context))
        try:
            await asyncio.wait([task])
        except asyncio.CancelledError:
            # A Redis that hangs for longer than callers wait would otherwise never be given up.
            asking = limit._asking.copy().items()
            hung = [each for each, since in asking if context.now() - since >= _HUNG]
            if hung and context.remaining == 0:
                limit._go_local(TimeoutError("Redis did not answer before the deadline"), context)
                for each in hung:
                    if each.get_loop() is task.get_loop():
                        each.cancel()
            self._start(self._give_back_after(task))
            raise
        self._tasks.remove(task)
        return not task.cancelled() and task.result()

    async def _give_back_after(self, task: asyncio.Task[Any]) -> None:
        await asyncio.wait([task])
        with self._account.lock:
            self._account.correct(self.turn, 0)
        await self._tell()

    def start(self) -> None:
        with self._account.lock:
            self._account.start(self.turn)

    def hold(self, seconds: float) -> None:
        with self._account.lock:
            self._account.hold(seconds)
        self._tell_soon()

    async def settle(self, cost: float | None) -> None:
        if cost is not None:
            with self._account.lock:
                self._account.correct(self.turn, cost)
        if self.can_wait:
            self._tell_soon()
            if self._tasks:
                await asyncio.wait(self._tasks, timeout=_TO_SETTLE)

    def _tell_soon(self) -> None:
        if self._context.blocking:
            finish(self._tell())
        elif self._account.is_dirty and threading.get_ident() == self._thread:
            self._start(self._tell())

    async def _tell(self) -> None:
        if self._account.is_dirty and self._limit._local_until is None:
            await self._limit._exchange(self._account, None, self._context)

    def _start(self, work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        task, asking = asyncio.create_task(work), self._limit._asking
        asking[task] = self._context.now()
        self._tasks.append(task)

        def forget(task: asyncio.Task[Any]) -> None:
            del asking[task]
            with contextlib.suppress(asyncio.CancelledError):
                task.exception()  # its caller may have left

        task.add_done_callback(forget)
        return task
