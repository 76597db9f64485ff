"""How a call ended, as a value."""

from dataclasses import dataclass
from typing import Generic, NoReturn, TypeAlias, TypeVar

_T = TypeVar("_T")
_T_co = TypeVar("_T_co", covariant=True)


@dataclass(frozen=True)
class Success(Generic[_T_co]):
    """The call returned `value`."""

    value: _T_co

    def unwrap(self) -> _T_co:
        """Return the value."""
        return self.value


@dataclass(frozen=True)
class Failure:
    """The call raised `error`."""

    error: Exception

    def unwrap(self) -> NoReturn:
        """Raise the error."""
        raise self.error


Outcome: TypeAlias = Success[_T] | Failure
