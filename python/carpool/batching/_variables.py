"""The context variables that a batch sees: its maker's, and those that its callers carry."""

from __future__ import annotations

import contextvars
import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextvars import ContextVar
from typing import Any, Self

from carpool._core.context import RUNNING
from carpool._core.options import wrong_type
from carpool._core.signal import AMBIENT

_UNSET = object()


class BatchContexts:
    """Makes the context of each of a batcher's batches."""

    def __init__(
        self, given: contextvars.Context | None, inherited: dict[ContextVar[Any], Any]
    ) -> None:
        self._given = given
        # What batches still have of the variables of the place where the batcher was made.
        self._inherited = inherited

    @classmethod
    def here(cls, given: contextvars.Context | None, carry: Carry | None) -> Self:
        # A batch is outside any execution or scope, and a batcher should not keep one alive.
        left_out = {AMBIENT, RUNNING, *(() if carry is None else carry.variables)}
        variables = contextvars.copy_context().items() if given is None else ()
        return cls(given, {key: value for key, value in variables if key not in left_out})

    def inherited(self) -> tuple[object, ...]:
        """Each variable and then its value, for native code to compare with each caller's."""
        return tuple(itertools.chain(*self._inherited.copy().items()))

    def disinherit(self) -> None:
        """Drop, for good, each variable whose value the running code does not hold."""
        for variable, value in self._inherited.copy().items():
            held = variable.get(_UNSET)
            # Two equal dicts may still be two requests' own.
            if held is not value and not (_is_hashable(value) and _is_equal(held, value)):
                self._inherited.pop(variable, None)

    def new(self, carried: Carried | None) -> contextvars.Context:
        context = contextvars.Context() if self._given is None else self._given.copy()
        if self._inherited or carried is not None:
            for variable, value in (*self._inherited.copy().items(), *(carried or ())):
                context.run(variable.set, value)
        return context


class Carry:
    """A `partition` function that also keeps apart callers whose carried values differ."""

    def __init__(self, variables: Any, partition: Callable[[Any], Hashable] | None) -> None:
        each = tuple(variables) if isinstance(variables, Iterable) else (variables,)
        if not all(isinstance(variable, ContextVar) for variable in each):
            raise wrong_type("carry", "a list of contextvars.ContextVar", variables)
        self.variables: tuple[ContextVar[Any], ...] = each
        self._partition = partition

    def __call__(self, item: object) -> tuple[Carried, Hashable]:
        return self.here(), None if self._partition is None else self._partition(item)

    def here(self) -> Carried:
        return Carried(self.variables)


class Carried:
    """One caller's values. They are compared with their types, so that 1 and True differ."""

    __slots__ = ("_values", "_variables")

    def __init__(self, variables: tuple[ContextVar[Any], ...]) -> None:
        self._variables = variables
        self._values = tuple([variable.get(_UNSET) for variable in variables])

    def __iter__(self) -> Iterator[tuple[ContextVar[Any], Any]]:
        pairs = zip(self._variables, self._values, strict=True)
        return (pair for pair in pairs if pair[1] is not _UNSET)

    def __hash__(self) -> int:
        try:
            return hash(self._values)
        except TypeError:
            return hash(tuple(filter(_is_hashable, self._values)))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Carried) and all(map(_is_equal, self._values, other._values))


def _is_hashable(value: object) -> bool:
    try:
        hash(value)
    except TypeError:
        return False
    return True


def _is_equal(one: object, other: object) -> bool:
    try:
        return one is other or (type(one) is type(other) and bool(one == other))
    except Exception:  # as arrays raise
        return False
