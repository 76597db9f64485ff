"""What `define`, `update`, `delete`, `step` and `convex` return."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Generic, Literal, ParamSpec, TypeAlias, TypeVar

_P = ParamSpec("_P")
_R = TypeVar("_R")

Target: TypeAlias = float | Literal["auto"]


@dataclass(frozen=True, kw_only=True)
class Settings:
    """What only the engine needs of a definition."""

    # Makes the `Kind` for one run, from a `Selection` and `fn` if the definition has them.
    make_kind: Callable[..., Any]
    limits: Mapping[str, float]
    initial_batch_size: int
    target: Target
    max_skipped: int = 0
    selection: Any = None  # a `Selection`, which gets its table when a run has named that
    instances: bool = False
    bulk: bool = False  # `fn` takes a page of rows
    frames: bool = False  # and that as a data frame
    make_row_kind: Callable[..., Any] | None = None  # only a delete's, for a row in two tables
    # As a plan holds them, to compare with that of a finished migration without opening its table.
    clauses: Mapping[str, object] = field(default_factory=dict)  # `where`, `set` and `ranges`
    verify: object = None
    reversible: bool = False  # each batch keeps the old values of what it changes
    recurring: bool = False  # a run that finds it done begins a new round
    remote: bool = False  # another system says how far it has come


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Definition:
    """A migration, to pass to `Migrations.run` or `Migrations.status`.

    One that has a function can still be called like that function, in a unit test for instance.

    Attributes:
        name: What the database remembers it by.
        table: The table as it was given, or None if it walks none.
        idempotent: Whether handling a row twice does no harm.
        function: The function that was decorated, or None.
    """

    name: str
    table: object = None
    idempotent: bool = False
    function: Callable[..., Any] | None = None
    settings: Settings

    @property
    def recurring(self) -> bool:
        """Whether a run that finds it done begins a new round."""
        return self.settings.recurring

    @property
    def reversible(self) -> bool:
        """Whether it keeps what `Migrations.undo` needs."""
        return self.settings.reversible

    def __repr__(self) -> str:
        return f"<migration {self.name!r}>"


class FunctionDefinition(Definition, Generic[_P, _R]):
    __wrapped__: Callable[_P, _R]

    def __init__(self, *, function: Callable[_P, _R], **fields: Any) -> None:
        functools.update_wrapper(self, function, updated=())
        super().__init__(function=function, **fields)

    def __call__(self, *args: _P.args, **kwargs: _P.kwargs) -> _R:
        return self.__wrapped__(*args, **kwargs)
