"""One call's rows as a frame, and the frame that comes back as a result for each of them."""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from carpool.migrations._kinds.frames import cells
from carpool.migrations._kinds.frames.columns import (
    EXACT_IN_FLOAT,
    NULL,
    OBJECT,
    Column,
    column_of,
)
from carpool.migrations._kinds.frames.libraries import LIBRARIES, Library, library
from carpool.migrations._model.dicts import values_in
from carpool.migrations._model.errors import RefusedError, shown, unknown
from carpool.migrations._model.types import ValueType
from carpool.migrations._model.values import DELETE, Row
from carpool.migrations._model.verbatim import is_as_read

# Of a collection whose documents make up their own names for fields, not all can be remembered.
_MOST_REMEMBERED = 256
# A library's own comparison takes -0.0 for 0.0, and cannot see an edit to a shared object.
_COMPARED_BY_VALUE = "float", "list", "object", "null"


@dataclass
class Shape:
    """What a run knows of its table's columns."""

    table: str
    key: tuple[str, ...]
    types: Mapping[str, ValueType] | None  # None if each row has fields of its own
    asked_for: tuple[str, ...] | None  # the definition's `columns`
    # The last type of each column that has none in the table, for a page with no value in it.
    seen: dict[str, ValueType] = field(default_factory=dict)

    def names(self, rows: Sequence[Row]) -> Iterable[str]:
        if self.types is not None:
            return rows[0]
        asked_for = (path.partition(".")[0] for path in self.asked_for or ())
        return dict.fromkeys(itertools.chain(self.key, asked_for, self.seen.copy(), *rows))

    def declared(self, name: str) -> ValueType:
        return NULL if self.types is None else self.types.get(name, NULL)

    def column(self, name: str, values: list[Any], most_digits: int) -> Column:
        if (declared := self.declared(name)) != NULL:
            return column_of(values, declared, most_digits)
        is_empty = all(value is None for value in values)
        column = column_of(values, self.seen.get(name, NULL) if is_empty else NULL, most_digits)
        if name in self.seen or len(self.seen) < _MOST_REMEMBERED:
            self.seen[name] = column.type
        return column


class FramePage:
    """It never changes the rows."""

    def __init__(self, rows: Sequence[Row], shape: Shape, library: Library) -> None:
        self._shape, self._library, self._count = shape, library, len(rows)
        self._columns = {
            name: shape.column(name, list(values_in(rows, name)), library.most_digits)
            for name in shape.names(rows)
        }
        self._series = {name: self._series_of(name) for name in self._columns}
        self.frame = library.frame(self._series)

    def _series_of(self, name: str) -> Any:
        column = self._columns[name]
        try:
            return self._library.series(column)
        except UnicodeError:  # text that is not valid Unicode
            self._columns[name] = Column(OBJECT, column.stored, column.stored)
            return self._library.series(self._columns[name])

    def results(self, returned: Any) -> list[Any]:
        """A patch, None, DELETE or an exception for each row."""
        if returned is DELETE:
            return [DELETE] * self._count
        if isinstance(returned, list):
            if self._places(*self._opened(self.frame)) is not None:
                raise RefusedError(
                    "the function reordered or resized its frame in place, so a list of results "
                    "cannot be matched to the rows. Work on a copy, or return a frame."
                )
            return returned
        reader, series = self._opened(returned)
        types = self._shape.types
        for name in series:
            if not isinstance(name, str) or (types is not None and name not in types):
                raise unknown("column", name, types or (), f"table {self._shape.table!r}")
        places = self._places(reader, series)
        results: list[Any] = [None] * self._count
        errors: dict[int, Exception] = {}
        for name, each in series.items():
            if name in self._shape.key or (
                places is None and self._is_as_given(reader, name, each)
            ):
                continue
            for place, value in self._changes(name, reader, each, places, errors):
                if (patch := results[place]) is None:
                    results[place] = {name: value}
                else:
                    patch[name] = value
        for place, error in errors.items():
            results[place] = error
        return results

    def _opened(self, returned: Any) -> tuple[Library, dict[Any, Any]]:
        """The library of a returned frame, which may be another, and its columns."""
        import narwhals

        try:
            frame = narwhals.from_native(returned, pass_through=True)
        except narwhals.exceptions.DuplicateError as error:
            raise RefusedError(f"the returned frame has a column twice. {error}") from error
        if isinstance(frame, narwhals.LazyFrame):
            frame = frame.collect()
        if not (isinstance(frame, narwhals.DataFrame) and frame.implementation.value in LIBRARIES):
            what = "None" if returned is None else f"a {type(returned).__name__}"
            raise RefusedError(
                f"the function returned {what}. It must return a data frame with the key's "
                "columns, or DELETE. A frame that comes back unchanged writes nothing."
            )
        reader = library(frame.implementation.value)
        native = reader.with_key(frame.to_native(), self._shape.key)
        frame = narwhals.from_native(native, eager_only=True)
        return reader, {name: frame.get_column(name).to_native() for name in frame.columns}

    def _is_as_given(self, reader: Library, name: str, series: Any) -> bool:
        return (
            reader is self._library
            and name in self._columns
            and self._columns[name].type.name not in _COMPARED_BY_VALUE
            and reader.is_unchanged(self._series[name], series)
        )

    def _places(self, reader: Library, series: Mapping[str, Any]) -> list[int] | None:
        """Where each returned row stood in the page. None if all are there, in their order."""
        key = self._shape.key
        if lacking := [name for name in key if name not in series]:
            raise RefusedError(
                f"the returned frame lacks the key's column {lacking[0]!r}, by which its rows are "
                "matched to the table's. Keep that column."
            )
        columns = [self._columns[name] for name in key]
        # SQLite lets a key be NULL, and then repeat.
        may_repeat = any(None in column.shown for column in columns)
        if not may_repeat and all(self._is_as_given(reader, name, series[name]) for name in key):
            return None
        values = [reader.values(series[name]) for name in key]
        given = dict(zip(_keys(columns, [each.shown for each in columns]), itertools.count()))
        if len(given) < self._count:
            raise RefusedError(
                f"several rows have NULL in the key ({', '.join(key)}), so a frame cannot tell "
                "them apart. Give them keys, or use define_bulk without frame."
            )
        places: list[Any] = list(map(given.get, _keys(columns, values)))
        if None in places or len(set(places)) < len(places):
            raise self._mismatch(places, values)
        return None if places == list(range(self._count)) else places

    def _mismatch(self, places: list[int | None], values: list[list[Any]]) -> RefusedError:
        met: set[int | None] = {None}
        for at, place in enumerate(places):  # noqa: B007
            if place in met:
                break
            met.add(place)
        pairs = zip(self._shape.key, values, strict=True)
        key = ", ".join(f"{name} = {shown(each[at])}" for name, each in pairs)
        if place is None:
            return RefusedError(
                f"the returned frame has a row with {key}, which the function was not given. It "
                "may leave rows out, but may not add one, or change a key or its type."
            )
        return RefusedError(
            f"the returned frame has more than one row with {key}. A join repeats a row for each "
            "of its matches, so make the other side unique."
        )

    def _changes(
        self,
        name: str,
        reader: Library,
        series: Any,
        places: list[int] | None,
        errors: dict[int, Exception],
    ) -> Iterable[tuple[int, Any]]:
        """The place and new value of each cell to write. One that cannot be goes into `errors`."""
        shape, values, column = self._shape, reader.values(series), self._columns.get(name)
        declared, nothing = shape.declared(name), [None] * len(values)
        # A column that was not read may hold anything, so all of it is written.
        is_read = column is not None or (shape.types is None and shape.asked_for is None)
        if column is None:
            column = Column(declared, nothing, nothing)
        elif places is not None:
            picked = ([each[at] for at in places] for each in (column.stored, column.shown))
            column = Column(column.type, *picked)
        if reader.nan_is_missing(series):
            values = list(map(_unless_missing, values, column.shown))
        differs = cells.differing(column, values, is_typed=declared != NULL)
        wanted = list(differs) if is_read else [True] * len(values)
        at = itertools.compress(places or itertools.count(), wanted)
        if cells.is_simple(column.type, values):
            return zip(at, itertools.compress(values, wanted), strict=False)
        pairs = itertools.compress(zip(column.stored, values, strict=True), wanted)
        sources, changes = self._sources(column.type), []
        for place, (old, value) in zip(at, pairs, strict=False):
            try:
                new = cells.copied(value, place, sources) if sources else value
                if new is value:
                    new = cells.to_store(name, column.type, old, value)
            except ValueError as error:
                errors.setdefault(place, error)
                continue
            if new is value or not (is_read and is_as_read(new, old)):
                changes.append((place, new))
        return changes

    def _sources(self, target: ValueType) -> list[Column]:
        """The columns that the frame does not show exactly, and that this one could take as is."""
        return [
            column
            for column in self._columns.values()
            if (column.shown is not column.stored or column.type.name == "duration")
            and target.name in (column.type.name, "null")
            and column.type.name not in ("json", "instant")
        ]


def _is_nan(value: Any) -> bool:
    return type(value) is float and math.isnan(value)


def _unless_missing(value: Any, old: Any) -> Any:
    return None if _is_nan(value) and not _is_nan(old) else value


def _keys(columns: Sequence[Column], values: Sequence[list[Any]]) -> Iterable[Any]:
    """Each row's key, in a form that can be hashed, and is equal only to the same key."""
    parts = list(map(_key_part, columns, values))
    return parts[0] if len(parts) == 1 else zip(*parts, strict=True)


def _key_part(column: Column, values: list[Any]) -> Iterable[Any]:
    if cells.is_simple(column.type, values):
        return values
    if column.type.name in ("object", "list", "float"):
        return map(repr, values)
    # A float this large may have been rounded to another row's key.
    return (
        repr(value)
        if isinstance(value, list | dict) or (type(value) is float and abs(value) >= EXACT_IN_FLOAT)
        else value
        for value in values
    )
