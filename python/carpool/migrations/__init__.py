"""Online data migrations that size their own batches, survive crashes and batch their lookups."""

from carpool._core.exports import publish as _publish
from carpool.migrations._api.convex import ConvexDeployment
from carpool.migrations._api.migrations import Migrations, defining_only
from carpool.migrations._engine.options import Timings
from carpool.migrations._engine.run import observe_progress
from carpool.migrations._kinds.rows.context import MigrationContext
from carpool.migrations._model.definition import Definition
from carpool.migrations._model.errors import (
    LimitExceededError,
    MigrationFailedError,
    MigrationIncompleteError,
    MissingExtraError,
    MissingFileError,
    RefusedError,
    SetupError,
    UnknownNameError,
    UnreachableError,
)
from carpool.migrations._model.specs import Limits, Progress, Range
from carpool.migrations._model.status import Change, ChangeCount, SkippedRow, Status
from carpool.migrations._model.values import DELETE, JSON_NULL, UNSET
from carpool.migrations.stores._registry import DatabaseUrl

__all__ = [
    "DELETE",
    "JSON_NULL",
    "UNSET",
    "Change",
    "ChangeCount",
    "ConvexDeployment",
    "DatabaseUrl",
    "Definition",
    "LimitExceededError",
    "Limits",
    "MigrationContext",
    "MigrationFailedError",
    "MigrationIncompleteError",
    "Migrations",
    "MissingExtraError",
    "MissingFileError",
    "Progress",
    "Range",
    "RefusedError",
    "SetupError",
    "SkippedRow",
    "Status",
    "Timings",
    "UnknownNameError",
    "UnreachableError",
    "defining_only",
    "observe_progress",
]

_publish(globals())
