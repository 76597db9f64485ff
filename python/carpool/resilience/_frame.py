"""The tree of an execution: a root, and a branch for each part that can be given up alone."""

from __future__ import annotations

import inspect
import logging
import math
from asyncio import CancelledError, Task
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar, cast

from carpool._core.clock import Clock
from carpool._core.context import AmbientContext
from carpool._core.durations import Duration, to_seconds
from carpool._core.errors import AbortedError
from carpool._core.options import flag, function
from carpool._core.signal import SET_ONCE, Ambient, LinkedSignal, Signal
from carpool._native import Timers
from carpool.resilience._deadline import Expiry
from carpool.resilience._errors import (
    MisuseError,
    NotRepeatableError,
    RejectedError,
    name_of,
    needs_a_loop,
    sign,
)
from carpool.resilience._events import report
from carpool.resilience._execution import Invocation, Mode, Notes
from carpool.resilience._gate import LoopGate, ThreadGate
from carpool.resilience._hints import asked_delay, is_about_the_quota
from carpool.resilience._outcome import Failure, Outcome
from carpool.resilience._repeats import has_one_shot_argument
from carpool.resilience._strategy import Discard, Event, Gate, Origin, Strategy, StrategyContext

_E = TypeVar("_E", bound=RejectedError)

# The ways in which a caller stops waiting for a call.
CANCELLATIONS = (CancelledError, KeyboardInterrupt, GeneratorExit)

# One wrong Retry-After must not stop a whole service for good.
_LONGEST_HOLD = 3600.0

_log = logging.getLogger("carpool.resilience")


class Frame(AmbientContext, StrategyContext):
    """One node of the tree. Users and strategies know it only by its two public bases.

    One is made for every call, so it has no `__init__` (`runner` fills a root in) and no signal
    until someone asks. Root and branch are one class, because the interpreter's caches hold one
    type each.
    """

    __slots__ = (
        "call",
        "calls",
        "cancelling",
        "deadline",
        "enclosing",
        "ended",
        "expiry",
        "marks_before",
        "mode",
        "notes",
        "number",
        "on_commit",
        "own_signal",
        "reason",
        "root",
        "task",
        "timer",
        "timers",
        "trackers",
    )

    mode: Mode
    root: Frame | None  # None in the root itself, so that it needs no cycle collector
    number: int | None  # of the attempt that was made in this very frame
    ended: bool
    reason: BaseException | None  # why this very frame was given up, not one around it
    own_signal: LinkedSignal | None
    on_commit: Callable[[], None] | None  # called when a stream inside gives its first item
    deadline: float | None
    expiry: Expiry | None
    timers: Timers  # with `timer`, only where there has been a deadline
    timer: int
    trackers: tuple[CallTracker, ...]
    # The task that runs in this frame, and its count of cancellations from before.
    task: Task[Any] | None
    cancelling: int
    # Only the root has these.
    call: Invocation | None  # until the execution ends
    calls: int
    enclosing: Signal | None  # what the caller obeys
    marks_before: int
    notes: Notes | None

    # The tree

    def nest_in(self, ambient: Ambient | None) -> None:
        """Make this root obey what its caller runs inside. Raises if that has given up."""
        while isinstance(ambient, Frame) and not ambient.is_live():
            ambient = ambient.parent
        self.parent = ambient
        self.enclosing = enclosing = None if ambient is None else ambient.obeyed()
        if enclosing is not None:
            enclosing.raise_if_aborted()
            if isinstance(enclosing, LinkedSignal):
                # A retired signal goes on following its sources only while it has a listener.
                self._make_signal()

    def branch(self) -> Frame:
        """A frame that can be given up alone. Its maker must `end` it."""
        branch = Frame()
        branch.root = self if self.root is None else self.root
        branch.parent = self
        branch.mode = self.mode
        branch.ended = False
        branch.trackers = ()
        branch.number = branch.reason = branch.own_signal = branch._obeyed = None
        branch.on_commit = branch.deadline = branch.expiry = branch.task = None
        return branch

    def new_root(self, error: BaseException, tally: object) -> Frame:
        """Put a root above this one, in which an attempt raised, for more to branch from."""
        root = self.branch()
        root.root, root.parent, root.enclosing = None, self.parent, self.enclosing
        root.call, root.calls, root.notes = self.call, self.calls, self.notes
        root.marks_before = self.marks_before
        if root.enclosing is not None:
            Frame._make_signal(root)  # takes over from this one's as a listener; see `nest_in`
        self.parent = self.root = root
        self.call = None
        root.noted().failure = error, tally
        return root

    def end(self) -> None:
        self.ended = True
        # The task's variables may lead back here, and must not keep the task alive.
        self.task = self.on_commit = None
        if self.own_signal is not None:
            self._obeyed = None
            self.own_signal.retire()

    def lineage(self) -> Iterator[Frame]:
        """This frame and those that it branched from, up to the root."""
        frame = self
        while frame.root is not None:
            yield frame
            frame = cast("Frame", frame.parent)
        yield frame

    def caller(self) -> Frame | None:
        """The frame of an enclosing execution that this one was started in."""
        node = (self.root or self).parent
        while node is not None and not isinstance(node, Frame):
            node = node.parent
        return node

    def outward(self) -> Iterator[Frame]:
        """This frame, and that of each enclosing execution."""
        frame: Frame | None = self
        while frame is not None:
            yield frame
            frame = frame.caller()

    def is_live(self) -> bool:
        """Whether tasks started here are still inside. Those of an abandoned attempt stay, and
        so stay aborted, until the whole execution is over.
        """
        return (not self.ended or self.reason is not None) and (self.root or self).call is not None

    def noted(self) -> Notes:
        root = self.root or self
        if root.notes is None:
            root.notes = Notes()
        return root.notes

    def invocation(self) -> Invocation:
        call = (self.root or self).call
        if call is None:
            raise RuntimeError("this execution is over; a strategy must finish its calls first")
        return call

    def commit(self) -> None:
        """A stream has its first item: no deadline applies now, and no other attempt may follow."""
        self.noted().committed_at = self.now()
        for frame in self.lineage():
            frame.deadline = None
            if frame.on_commit is not None:
                frame.on_commit()

    # Giving up

    @property
    def signal(self) -> LinkedSignal:
        return self.own_signal or self._make_signal()

    def known_signal(self) -> Signal | None:
        return self.signal if self.is_live() else None

    def source(self) -> Signal | None:
        """The signal that stands for everything around this frame."""
        return self.enclosing if self.root is None else cast("Frame", self.parent).signal

    def _make_signal(self) -> LinkedSignal:
        source = self.source()
        follows = self.reason is None and not self.ended
        signal = LinkedSignal(source) if source is not None and follows else LinkedSignal()
        with SET_ONCE:
            if self.own_signal is not None:
                return self.own_signal
            self.own_signal = self._obeyed = signal
        # Another thread may have given up or ended this frame before it could see the signal.
        if self.reason is not None:
            signal.give_up(self.reason)
        if self.ended:
            self._obeyed = None
        return signal

    def is_aborted(self) -> bool:
        """`signal.aborted`, without making a signal."""
        for frame in self.lineage():
            if frame.reason is not None or (frame.own_signal and frame.own_signal.aborted):
                return True
        return frame.enclosing is not None and frame.enclosing.aborted

    def raise_if_aborted(self) -> None:
        if self.is_aborted():
            self.signal.raise_if_aborted()
            # Another thread is aborting something further out, and has yet to reach that signal.
            for frame in self.lineage():
                if frame.reason is not None:
                    raise frame.reason
                for signal in filter(None, (frame.own_signal, frame.enclosing)):
                    signal.raise_if_aborted()

    def give_up(self, reason: BaseException) -> None:
        if self.reason is None:
            self.reason = reason
            if self.own_signal is not None:
                self.own_signal.give_up(reason)

    def abandon(self, why: str = "the caller was cancelled") -> None:
        """Abort the signal after a cancellation, with an enclosing reason if there is one."""
        reason = self.signal.reason if self.is_aborted() else None
        self.give_up(AbortedError(why) if reason is None else reason)

    # The rest of `ExecutionContext`

    @property
    def attempt(self) -> int:
        return (self.root or self).calls if self.number is None else self.number

    @property
    def remaining(self) -> float | None:
        nearest = math.inf
        node: Ambient | None = self
        while node is not None:
            if isinstance(node, Frame) and (node is self or node.is_live()):
                deadline = node.deadline
                if deadline is not None:
                    nearest = min(nearest, deadline - node.now())
            node = node.parent
        return None if nearest == math.inf else max(nearest, 0.0)

    @property
    def repeatable(self) -> bool:
        notes, call = self.noted(), (self.root or self).call
        if notes.bans or notes.committed_at is not None:
            return False
        if notes.reusable is None and call is not None:
            notes.reusable = not has_one_shot_argument(*call)
        return notes.vouched or notes.reusable is not False

    def set_repeatable(self, repeatable: bool, /) -> None:
        flag(repeatable, "repeatable")
        with SET_ONCE:
            if not repeatable:
                self._yield_to_another_attempt()
            self.ban(-math.inf if repeatable else math.inf)
            self.noted().vouched = repeatable

    def ban(self, count: float) -> None:
        """Add to what forbids a repeat. To repeat an enclosing execution would repeat this one."""
        with SET_ONCE:
            for frame in self.outward():
                if not (count := frame.noted().bans.change(frame.number, count)):
                    return

    def _yield_to_another_attempt(self) -> None:
        """Of attempts that run side by side, only the first may take a step that happens once."""
        passed = []
        for frame in self.outward():
            passed.append(frame.noted())
            if passed[-1].bans.by_another(frame.number):
                error = frame.refusal()
                for notes in passed:
                    notes.interruption = error
                raise error

    def refusal(self) -> NotRepeatableError:
        notes = self.noted()
        if notes.reusable is False and not notes.bans:
            why = "an argument is a one-shot iterator, which an earlier attempt may have used up"
        else:
            why = "an earlier attempt may have taken effect"
        error = NotRepeatableError(f"{why}, so no other attempt is made")
        sign(error, None, self.mode.name)
        notes.record(error, "rejection")
        return error

    def on_discard(self, callback: Discard, /) -> None:
        self.noted().on_discard = function(callback, "callback")

    # The rest of `StrategyContext`

    @property
    def fn(self) -> Callable[..., Any]:
        return self.invocation()[0]

    @property
    def args(self) -> tuple[Any, ...]:
        return self.invocation()[1]

    @property
    def kwargs(self) -> Mapping[str, Any]:
        return self.invocation()[2]

    @property
    def blocking(self) -> bool:
        return self.mode.blocking

    @property
    def streaming(self) -> bool:
        return self.mode.pump is not None

    @property
    def committed(self) -> bool:
        notes = (self.root or self).notes
        return notes is not None and notes.committed_at is not None

    @property
    def data(self) -> dict[object, Any]:
        return self.noted().data

    @property
    def clock(self) -> Clock:
        return self.mode.clock

    def now(self) -> float:
        return self.mode.clock.now()

    async def sleep(self, duration: Duration) -> None:
        await self.wait(self.gate(), to_seconds(duration, "duration"))

    def gate(self) -> Gate:
        return ThreadGate() if self.mode.blocking else LoopGate()

    async def wait(self, gate: Gate, timeout: Duration | None = None) -> None:
        seconds = math.inf if timeout is None else to_seconds(timeout, "timeout")
        own, signal = cast("LoopGate | ThreadGate", gate), self.signal
        try:
            signal.subscribe(own, own.interrupt)
            await own.wait(self.mode.clock, seconds)
            signal.raise_if_aborted()
        except BaseException:
            self.spare()
            raise
        finally:
            signal.unsubscribe(own)

    def origin(self, error: Exception) -> Origin:
        notes = (self.root or self).notes
        is_interruption = notes is not None and error is notes.interruption
        if is_interruption or isinstance(error, MisuseError) or self.is_aborted():
            return "caller"
        if notes is None or notes.origins is None or not isinstance(error, RejectedError):
            return "call"
        return notes.origins.get(error, "call")

    def track(self, on_start: Callable[[], object] | None = None) -> CallTracker:
        return CallTracker(self, on_start)

    def start_call(self) -> None:
        """Tell the trackers around this frame that the service is about to be called."""
        for frame in self.lineage():
            for tracker in frame.trackers:
                tracker.start()

    def spare(self, calls: int = 0) -> None:
        """Tell them that the call ends short of the service, or that `calls` did after all."""
        for frame in self.lineage():
            for tracker in frame.trackers:
                tracker.calls -= calls
                tracker.is_explained = True

    def take_back_call(self) -> None:
        """This frame's attempt was counted as a call, but left the service alone."""
        self.spare(1)
        if self.root is None:
            self.noted().spared = True

    def on_retry_after(self, callback: Callable[[float], object], /) -> None:
        notes = self.noted()
        if callback not in notes.on_retry_after:
            notes.on_retry_after += (callback,)

    def report_retry_after(self, outcome: Outcome[Any], seconds: float | None = None) -> None:
        seconds = asked_delay(outcome) if seconds is None else seconds
        if seconds and seconds < math.inf and is_about_the_quota(outcome):
            for frame in self.outward():
                for callback in frame.noted().on_retry_after:
                    callback(min(seconds, _LONGEST_HOLD))

    def emit(self, event: Event) -> None:
        call = (self.root or self).call
        report(event, self.mode.listener, call and call[0])

    def reject(self, strategy: Strategy, error: _E) -> _E:
        sign(error, strategy, self.mode.name)
        self.spare()
        self.noted().record(error, "rejection")
        self.emit(Event("rejection", strategy, outcome=Failure(error)))
        return error

    async def discard(self, result: object, on_discard: Discard | None = None) -> bool:
        notes = (self.root or self).notes
        shared = None if notes is None else notes.on_discard
        callbacks = [each for each in (on_discard, shared) if each is not None]
        for callback in callbacks:
            try:
                if inspect.isawaitable(closing := callback(result)):
                    if not self.mode.blocking:
                        await closing
                    elif inspect.iscoroutine(closing):
                        closing.close()
                        raise needs_a_loop(callback)
            except Exception:
                _log.exception("on_discard failed in %s", self.mode.name or name_of(self.fn))
        return bool(callbacks)


class CallTracker:
    """A strategy of the user's may call the service in a way of its own. So a call is spared only
    if the function did not start, and something has said why.
    """

    __slots__ = ("_frame", "_on_start", "_started", "calls", "is_explained")

    def __init__(self, frame: Frame, on_start: Callable[[], object] | None) -> None:
        self._frame, self._on_start = frame, on_start
        self._started = frame.mode.clock.now()
        self.calls = 0
        self.is_explained = False

    def __enter__(self) -> CallTracker:
        self._frame.trackers += (self,)
        return self

    def __exit__(self, *_: object) -> None:
        frame = self._frame
        if frame.trackers[-1] is self:
            frame.trackers = frame.trackers[:-1]
        else:
            frame.trackers = tuple(each for each in frame.trackers if each is not self)

    def start(self) -> None:
        self.calls += 1
        if self.calls == 1:
            self._started = self._frame.mode.clock.now()
        if self._on_start is not None:
            self._on_start()

    @property
    def spared(self) -> bool:
        return self.is_explained and self.calls <= 0

    @property
    def latency(self) -> float:
        notes = (self._frame.root or self._frame).notes
        first_item = None if notes is None else notes.committed_at
        return (self._frame.now() if first_item is None else first_item) - self._started
