"""Making and reading one column in each library. narwhals' own conversions lose NULLs or digits."""

import copy
import datetime
import functools
import importlib
import importlib.util
import pickle
from abc import ABC, abstractmethod
from typing import Any, Literal, TypeAlias

import numpy as np

from carpool._core.options import wrong_type
from carpool.migrations._kinds.frames.columns import Column
from carpool.migrations._model.errors import MissingExtraError, missing_extra, shown
from carpool.migrations._model.types import ValueType
from carpool.migrations._model.values import own_copy

FrameName: TypeAlias = Literal["polars", "pandas", "pyarrow"]

_DECIMAL_128_DIGITS = 38
_PLAIN = frozenset({int, float, bool, str, bytes, type(None), dict, list})


class Library(ABC):
    most_digits = _DECIMAL_128_DIGITS  # of a decimal

    def __init__(self, module: Any) -> None:
        self._module = module

    @abstractmethod
    def series(self, column: Column) -> Any: ...

    @abstractmethod
    def frame(self, series: dict[str, Any]) -> Any:
        """No change to it reaches `series`, except one to an object that they share."""

    @abstractmethod
    def values(self, series: Any) -> list[Any]:
        """As Python's own types, with None for a missing one."""

    def nan_is_missing(self, series: Any) -> bool:
        return False

    def is_unchanged(self, given: Any, returned: Any) -> bool:
        return bool(given.equals(returned))

    def with_key(self, frame: Any, key: tuple[str, ...]) -> Any:
        """With the key among its columns, if the frame has it elsewhere."""
        return frame


def _copies(values: list[Any]) -> list[Any]:
    """The function may edit an object in place, and the edit must show as a difference."""
    return [own_copy(each) if type(each) in _PLAIN else copy.deepcopy(each) for each in values]


class _Polars(Library):
    def __init__(self, pl: Any) -> None:
        super().__init__(pl)
        self._types = {
            "int": pl.Int64,
            "uint": pl.UInt64,
            "float": pl.Float64,
            "bool": pl.Boolean,
            **dict.fromkeys(["text", "json", "label"], pl.String),
            "bytes": pl.Binary,
            "date": pl.Date,
            "time": pl.Time,
            "datetime": pl.Datetime("us"),
            "instant": pl.Datetime("us", "UTC"),
            "duration": pl.Duration("us"),
            "object": pl.Object,
            "null": pl.Null,
        }

    def _type(self, type_: ValueType) -> Any:
        if type_.item:
            return self._module.List(self._type(type_.item))
        return self._module.Decimal(*type_.digits) if type_.digits else self._types[type_.name]

    def series(self, column: Column) -> Any:
        values = _copies(column.shown) if column.type.name == "object" else column.shown
        return self._module.Series(values=values, dtype=self._type(column.type))

    def frame(self, series: dict[str, Any]) -> Any:
        return self._module.DataFrame(series)

    def values(self, series: Any) -> list[Any]:
        values: list[Any] = series.to_list()
        return values

    def is_unchanged(self, given: Any, returned: Any) -> bool:
        return bool(given.dtype == returned.dtype and given.equals(returned))


class _Pandas(Library):
    """With the types that have a mask for NULL. What pandas has no type for stays an object."""

    def __init__(self, pd: Any) -> None:
        super().__init__(pd)
        self._types = {
            "int": "Int64",
            "uint": "UInt64",
            "bool": "boolean",
            **dict.fromkeys(["text", "json", "label"], "string"),
            "datetime": "datetime64[us]",
            "instant": "datetime64[us, UTC]",
            "duration": "timedelta64[us]",
        }

    def series(self, column: Column) -> Any:
        pd, name, values = self._module, column.type.name, column.shown
        if name in ("float", "int", "uint"):
            # From Python's values, pandas takes NaN for NULL, and may pass integers through floats.
            mask = np.array([value is None for value in values])
            filled = [0 if value is None else value for value in values] if mask.any() else values
            masked = pd.arrays.FloatingArray if name == "float" else pd.arrays.IntegerArray
            return pd.Series(masked(np.array(filled, f"{name}64"), mask))
        if name == "duration":
            return pd.Series(np.array(values, self._types[name]))
        if name in self._types:
            return pd.Series(values, dtype=self._types[name])
        values = _copies(values) if name in ("list", "object") else values
        return pd.Series(np.fromiter(values, object, len(values)), dtype=object)

    def frame(self, series: dict[str, Any]) -> Any:
        return self._module.DataFrame(series, copy=True)

    def values(self, series: Any) -> list[Any]:
        values: list[Any] = series.tolist()
        return values if _PLAIN.issuperset(map(type, values)) else list(map(self._plain, values))

    def _plain(self, value: Any) -> Any:
        pd = self._module
        if value is pd.NA or value is pd.NaT:
            return None
        if isinstance(value, pd.Timestamp):
            return value.to_pydatetime(warn=False)
        if isinstance(value, pd.Timedelta):
            return datetime.timedelta(value.days, value.seconds, value.microseconds)
        return value.tolist() if isinstance(value, np.number | np.bool_ | np.ndarray) else value

    def nan_is_missing(self, series: Any) -> bool:
        return getattr(series.dtype, "na_value", None) is not self._module.NA

    def with_key(self, frame: Any, key: tuple[str, ...]) -> Any:
        indexed = [name for name in key if name in frame.index.names and name not in frame.columns]
        return frame.reset_index(indexed) if indexed else frame


class _Arrow(Library):
    most_digits = 76

    def __init__(self, pa: Any) -> None:
        super().__init__(pa)
        self._types = {
            "int": pa.int64(),
            "uint": pa.uint64(),
            "float": pa.float64(),
            "bool": pa.bool_(),
            **dict.fromkeys(["text", "json", "label"], pa.string()),
            "bytes": pa.binary(),
            "date": pa.date32(),
            "time": pa.time64("us"),
            "datetime": pa.timestamp("us"),
            "instant": pa.timestamp("us", "UTC"),
            "duration": pa.duration("us"),
            "null": pa.null(),
        }
        self._object = _object_type(pa)

    def _type(self, type_: ValueType) -> Any:
        pa = self._module
        if type_.item:
            return pa.list_(self._type(type_.item))
        if type_.digits:
            is_wide = type_.digits[0] > _DECIMAL_128_DIGITS
            return (pa.decimal256 if is_wide else pa.decimal128)(*type_.digits)
        return self._types[type_.name]

    def series(self, column: Column) -> Any:
        pa = self._module
        if column.type.name != "object":
            return pa.chunked_array([column.shown], self._type(column.type))
        pickles = [None if value is None else pickle.dumps(value) for value in column.shown]
        return self._object.wrap_array(pa.chunked_array([pickles], pa.binary()))

    def frame(self, series: dict[str, Any]) -> Any:
        return self._module.table(series)

    def values(self, series: Any) -> list[Any]:
        values: list[Any] = series.to_pylist()
        return values


def _object_type(pa: Any) -> Any:
    """Arrow has no type for Python's objects. This is not registered, so no file can name it."""

    class Scalar(pa.ExtensionScalar):  # type: ignore[misc]
        def as_py(self, **options: object) -> Any:
            return None if self.value is None else pickle.loads(self.value.as_py())

    class Object(pa.ExtensionType):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__(pa.binary(), "carpool.pickle")

        def __arrow_ext_serialize__(self) -> bytes:
            return b""

        @classmethod
        def __arrow_ext_deserialize__(cls, storage_type: object, serialized: bytes) -> "Object":
            return cls()

        def __arrow_ext_scalar_class__(self) -> type:
            return Scalar

    return Object()


LIBRARIES: dict[str, type[Library]] = {"polars": _Polars, "pandas": _Pandas, "pyarrow": _Arrow}


@functools.cache
def library(name: str) -> Library:
    return LIBRARIES[name](importlib.import_module(name))


def checked_frame(name: object) -> str:
    """The argument `frame`. Nothing is imported until a run needs it."""
    if not isinstance(name, str):
        raise wrong_type("frame", "the name of a library, such as 'polars'", name)
    if name not in LIBRARIES:
        raise ValueError(f"frame must be 'polars', 'pandas' or 'pyarrow', not {shown(name)}")
    if importlib.util.find_spec("narwhals") is None:
        raise missing_extra("frames", f"frame={name!r}")
    if importlib.util.find_spec(name) is None:
        raise MissingExtraError(f"frame={name!r} needs the package {name}, which is not installed")
    return name
