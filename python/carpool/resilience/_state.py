"""What a strategy remembers between calls, and how a call is sure to give back what it took."""

import os
import weakref
from abc import abstractmethod
from collections.abc import Awaitable, Callable
from typing import Any, Generic, TypeVar

_S = TypeVar("_S")


class Stateful(Generic[_S]):
    """Keeps all that changes in `_state`. A pickled copy and a forked child start with a new one.

    A call reads `_state` once, so that it gives back to the state that it took from.
    """

    _state: _S

    @abstractmethod
    def _new_state(self) -> _S: ...

    def _start(self) -> None:
        """Call this once the options are set."""
        self._state = self._new_state()
        _LIVE[id(self)] = self

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_state"}

    def __setstate__(self, options: dict[str, Any]) -> None:
        vars(self).update(options)
        self._start()


_LIVE: weakref.WeakValueDictionary[int, Stateful[Any]] = weakref.WeakValueDictionary()


def _restart_all() -> None:
    for reference in _LIVE.valuerefs():
        if (strategy := reference()) is not None:
            strategy.__setstate__({})


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_restart_all)


async def releasing(
    release: Callable[[Any], None], ticket: object, work: Callable[..., Awaitable[Any]], *args: Any
) -> Any:
    """Await `work(ticket, *args)`, and then `release(ticket)`, wherever a Ctrl-C may land.

    `work` is what takes something in the ticket's name. `release` must be safe to call when
    nothing was taken, and again after it was interrupted.
    """
    try:
        return await work(ticket, *args)
    finally:
        try:
            release(ticket)
        except BaseException:
            release(ticket)
            raise
