"""Online data migrations that size their own batches, survive crashes and batch their lookups."""

from carpool._core.exports import publish as _publish
from carpool.migrations._api.migrations import Migrations
from carpool.migrations._kinds.rows.context import MigrationContext
from carpool.migrations._model.definition import Definition
from carpool.migrations._model.errors import (
    LimitExceededError,
    MigrationFailedError,
    MigrationIncompleteError,
    RefusedError,
    SetupError,
)
from carpool.migrations._model.specs import Limits, Progress, Range
from carpool.migrations._model.status import Change, SkippedRow, Status
from carpool.migrations._model.values import DELETE, JSON_NULL, UNSET

__all__ = [
    "DELETE",
    "JSON_NULL",
    "UNSET",
    "Change",
    "Definition",
    "LimitExceededError",
    "Limits",
    "MigrationContext",
    "MigrationFailedError",
    "MigrationIncompleteError",
    "Migrations",
    "Progress",
    "Range",
    "RefusedError",
    "SetupError",
    "SkippedRow",
    "Status",
]

_publish(globals())
