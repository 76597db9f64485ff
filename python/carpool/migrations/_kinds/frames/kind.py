"""A migration whose function takes a data frame."""

import inspect
from collections.abc import Awaitable, Callable, Collection, Sequence
from typing import Any, TypeAlias

from carpool._core.options import is_kind
from carpool.migrations._kinds.frames.columns import NULL
from carpool.migrations._kinds.frames.libraries import library
from carpool.migrations._kinds.frames.page import FramePage, Shape
from carpool.migrations._kinds.rows.kind import FunctionKind
from carpool.migrations._model.values import Row
from carpool.migrations.stores._protocol import Selection, Store

_Function: TypeAlias = Callable[..., Any]


class FrameKind(FunctionKind):
    """To the rest of a batch, its function is one that takes a list of rows.

    `around` wraps that function, to convert a model's values. The table's types say nothing of the
    `retyped` columns, which it converts or adds.
    """

    def __init__(
        self,
        selection: Selection,
        fn: _Function,
        *,
        frame: str,
        around: Callable[[_Function], _Function] | None = None,
        retyped: Collection[str] = (),
        **options: Any,
    ) -> None:
        self._library, self._retyped = library(frame), retyped
        on_rows = _on_rows(fn, self._page)
        call = around(on_rows) if around else on_rows
        super().__init__(selection, call, only_reads=around is None, **options)

    async def open(self, store: Store) -> None:
        await super().open(store)
        table = self._scans[0].table
        if (types := await table.value_types()) is not None:
            types = {**types, **dict.fromkeys(self._retyped, NULL)}
        self._shape = Shape(table.name, table.key, types, self._selection.columns)

    def _page(self, rows: Sequence[Row]) -> FramePage:
        return FramePage(rows, self._shape, self._library)


def _on_rows(fn: _Function, page_of: Callable[[Sequence[Row]], FramePage]) -> _Function:
    """A plain function stays plain, as that decides where it runs."""

    async def finish(page: FramePage, returned: Awaitable[Any]) -> list[Any]:
        return page.results(await returned)

    def plain(ctx: object, rows: Sequence[Row]) -> Any:
        page = page_of(rows)
        returned = fn(ctx, page.frame)
        return finish(page, returned) if inspect.isawaitable(returned) else page.results(returned)

    async def awaiting(ctx: object, rows: Sequence[Row]) -> list[Any]:
        page = page_of(rows)
        return await finish(page, fn(ctx, page.frame))

    return awaiting if is_kind(inspect.iscoroutinefunction, fn) else plain
