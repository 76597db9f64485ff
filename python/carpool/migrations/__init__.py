"""Online data migrations that size their own batches, survive crashes and batch their lookups."""

from carpool._errors import LimitExceededError, MigrationFailedError, MigrationIncompleteError
from carpool.migrations._api import Migrations
from carpool.migrations._context import MigrationContext
from carpool.migrations._specs import Limits, Progress, Range
from carpool.migrations._status import Change, Status
from carpool.migrations._values import DELETE, JSON_NULL, UNSET

__all__ = [
    "DELETE",
    "JSON_NULL",
    "UNSET",
    "Change",
    "LimitExceededError",
    "Limits",
    "MigrationContext",
    "MigrationFailedError",
    "MigrationIncompleteError",
    "Migrations",
    "Progress",
    "Range",
    "Status",
]
