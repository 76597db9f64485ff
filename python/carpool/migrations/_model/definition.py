"""What `define`, `update` and `step` return."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Generic, ParamSpec, TypeVar

from carpool.migrations._engine.sizing import Target
from carpool.migrations._kinds.protocol import Work

_P = ParamSpec("_P")
_R = TypeVar("_R")


@dataclass(frozen=True)
class Recipe:
    """All that a runner, in this process or another, needs to know of a migration."""

    name: str
    work: Callable[[], Work]
    limits: Mapping[str, float]
    initial_batch_size: int
    target: Target


class Definition:
    """A migration, to pass to `Migrations.run` or `Migrations.status`."""

    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe

    @property
    def name(self) -> str:
        """What the database remembers it by."""
        return self._recipe.name

    def __repr__(self) -> str:
        return f"<migration {self.name!r}>"


class FunctionDefinition(Definition, Generic[_P, _R]):
    """A migration that can still be called like its function, in a unit test for instance."""

    __wrapped__: Callable[_P, _R]

    def __init__(self, recipe: Recipe, fn: Callable[_P, _R]) -> None:
        functools.update_wrapper(self, fn, updated=())
        super().__init__(recipe)

    def __call__(self, *args: _P.args, **kwargs: _P.kwargs) -> _R:
        return self.__wrapped__(*args, **kwargs)
