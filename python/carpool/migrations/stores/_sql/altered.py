"""Refusing a value that its column would store as another, where the database would not."""

import math
from decimal import Decimal
from typing import Any

import numpy as np

from carpool.migrations._model.errors import shown
from carpool.migrations.stores._sql.schema import Column

NO_TEXT = "Write None for a missing value, or pass it through str()."


def would_alter(column: Column, value: Any, advice: str) -> str:
    """The message for the driver's `DataError`."""
    return f"column {column.name!r} is {column.type}, which would alter {shown(value)}. {advice}"


def is_missing(value: Any) -> bool:
    """NaN or pandas' NaT, which stand for no value and would be stored as their names."""
    if isinstance(value, Decimal):
        return value.is_nan()
    return math.isnan(value) if isinstance(value, float) else type(value).__name__ == "NaTType"


def from_numpy(value: Any) -> Any:
    """The Python value that a numpy scalar or array holds. Any other is left as it is."""
    if not isinstance(value, np.generic | np.ndarray):
        return value
    # In nanoseconds, numpy would give a time as a bare number.
    if value.dtype.name.endswith("64[ns]"):
        value = value.astype(f"{value.dtype.kind}8[us]")
    return value.tolist()
