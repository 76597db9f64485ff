"""For the author of an integration: how a framework's models and connections reach a migration."""

from carpool._core.exports import publish as _publish
from carpool.migrations._model.state import STATE_TABLES
from carpool.migrations.adapters._adapter import Adapter, ConnectionSettings, Database
from carpool.migrations.adapters._filter import filter_of
from carpool.migrations.adapters._model import Conversion, Dependent, Instances, Model, Parent

__all__ = [
    "STATE_TABLES",
    "Adapter",
    "ConnectionSettings",
    "Conversion",
    "Database",
    "Dependent",
    "Instances",
    "Model",
    "Parent",
    "filter_of",
]

_publish(globals())
