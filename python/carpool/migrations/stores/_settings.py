"""Where a store works, and as whom: what may be said beside its URL."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from carpool.migrations._model.errors import SetupError


@dataclass(frozen=True, kw_only=True)
class StoreSettings:
    """None leaves each as the URL and the server have it."""

    state_schema: str | None = None
    schema: str | None = None  # a tenant: its tables, and its own state
    # A framework's connection has these. A database that has no such thing ignores it.
    search_path: str | None = None  # as PostgreSQL shows it
    role: str | None = None
    time_zone: str | None = None
    # SQL functions by name, for SQLite.
    functions: Mapping[str, Callable[..., Any]] = field(default_factory=dict, compare=False)

    @property
    def home(self) -> str | None:
        """The schema of carpool's own tables."""
        return self.schema or self.state_schema


def has_no_schemas(product: str) -> SetupError:
    return SetupError(f"{product} has no schemas. Give each tenant's own URL instead of a schema.")
