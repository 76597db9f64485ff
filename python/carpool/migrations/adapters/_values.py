"""A table's rows and patches, between their stored form and the model's."""

import datetime
import functools
import uuid
from collections.abc import Callable, Mapping, Sequence
from decimal import Decimal
from typing import Any

from carpool._native import same_values
from carpool.migrations._model.errors import RefusedError
from carpool.migrations._model.values import JSON_NULL, UNSET, Row
from carpool.migrations.adapters._model import Conversion, Model
from carpool.migrations.stores._sql.json import JsonCodec

_ORDINARY = frozenset({str, int, float, bool, type(None)})
IMMUTABLE = _ORDINARY | {bytes, Decimal, uuid.UUID, datetime.datetime, datetime.date, datetime.time}


class Converter:
    """For a model's columns, in all of its tables."""

    def __init__(self, model: Model) -> None:
        tables = [*(parent.model for parent in reversed(model.parents)), model]
        conversions = {
            name: _on_documents(each) if each.json_text else each
            for table in tables
            for name, each in table.conversions().items()
        }
        self._label = model.label
        self._loads = {name: each.load for name, each in conversions.items() if each.load}
        self._stores = {name: each.store for name, each in conversions.items() if each.store}
        self._ordinary = {name for name, each in conversions.items() if each.ordinary}
        self.hidden = frozenset(name for table in tables for name in table.converted_in_sql)
        self._always = frozenset(self._stores.keys() - self._ordinary) | self.hidden
        self.loaded_columns = frozenset(self._loads)
        # Whether a stored row can be handed to the function itself, with no copy kept.
        self.shows_stored = not (self._loads or self._always)

    def load(self, stored: Row) -> Row:
        if self.shows_stored:
            return stored
        row = stored.copy()
        for name, load in self._loads.items():
            if name in row:
                row[name] = load(row[name])
        for name in self.hidden:
            row.pop(name, None)
        return row

    def load_value(self, column: str, value: Any) -> Any:
        return load(value) if (load := self._loads.get(column)) else value

    def store(self, values: Mapping[str, Any]) -> Row:
        if (
            type(values) is dict
            and self._always.isdisjoint(values)
            and _ORDINARY.issuperset(map(type, values.values()))
        ):
            return values
        return {name: self.store_value(name, value) for name, value in values.items()}

    def store_value(self, column: str, value: Any) -> Any:
        if column in self.hidden:
            raise RefusedError(self.cannot_convert(column))
        store = self._stores.get(column)
        if (
            not store
            or value is JSON_NULL
            or (column in self._ordinary and type(value) in _ORDINARY)
        ):
            return value
        return store(None if value is UNSET else value)

    def store_edited(self, row: Mapping[str, Any], stored: Row) -> Row:
        """A row that was returned whole. What it left alone is not converted there and back."""
        return {
            name: stored[name] if self.holds(stored, name, value) else self.store_value(name, value)
            for name, value in row.items()
        }

    def holds(self, stored: Row, column: str, value: Any) -> bool:
        """Whether this is the value that the stored row loads as."""
        if self.shows_stored and type(value) not in IMMUTABLE:
            return False  # the function may have put it into `stored` itself
        return column in stored and same(self.load_value(column, stored[column]), value)

    def load_key(self, columns: Sequence[str], key: Any) -> Any:
        if key is None or not columns:
            return key
        if len(columns) == 1:
            return self.load_value(columns[0], key)
        return tuple(map(self.load_value, columns, key))

    def store_key(self, columns: Sequence[str], key: Any) -> Any:
        """A key of the wrong shape is left for `ctx` to refuse."""
        if isinstance(key, tuple) and len(key) == len(columns):
            return tuple(map(self.store_value, columns, key))
        return self.store_value(columns[0], key) if len(columns) == 1 else key

    def cannot_convert(self, column: str) -> str:
        return (
            f"{self._label} converts {column!r} with SQL, which carpool does not run. Give the "
            "table by its name, and use update() with that SQL."
        )


def _on_documents(conversion: Conversion) -> Conversion:
    codec, load, store = JsonCodec(), conversion.load, conversion.store

    def load_document(document: Any) -> Any:
        assert load is not None
        return load(None if document is None else codec.dumps(document))

    def store_document(value: Any) -> Any:
        assert store is not None
        return codec.loads(text) if isinstance(text := store(value), str) else text

    return Conversion(load and load_document, store and store_document)


def _same_objects(old: Any, new: Any) -> bool:
    """Two of one type. A model's values may hide their content from `repr`, as secrets do."""
    if isinstance(old, Decimal | datetime.datetime | datetime.time):
        return repr(old) == repr(new)
    equals: object = type(old).__eq__
    if equals is object.__eq__ and hasattr(old, "__dict__"):
        return same(vars(old), vars(new))
    return (old == new) is True


# Stricter than `==`, for which True is 1, and 1.0 is 1.00. In doubt, they differ.
same: Callable[[Any, Any], bool] = functools.partial(same_values, _same_objects)
