"""All that `Migrations` asks of a framework."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from carpool._core.options import wrong_type
from carpool.migrations._model.specs import checked_name
from carpool.migrations.adapters._model import Model


@dataclass(frozen=True)
class Database:
    """The database that a migration runs on.

    Attributes:
        vendor: `"postgresql"`, `"mysql"` (for MariaDB too), `"sqlite"` or `"mongodb"`.
        host: Its first host, if it has one.
        name: Its name, or the path of its file.
    """

    vendor: str
    host: str = ""
    name: str = ""


@dataclass(frozen=True, kw_only=True)
class ConnectionSettings:
    """What a framework has set on its own connection, and carpool's must have too.

    Attributes:
        schema: The tenant, as for `Migrations.using`.
        search_path: PostgreSQL's, as `SHOW search_path` gives it.
        role: The role that was assumed after logging in.
        time_zone: The session's.
        functions: On SQLite, the SQL functions that the framework's queries rely on.
    """

    schema: str | None = None
    search_path: str | None = None
    role: str | None = None
    time_zone: str | None = None
    functions: Mapping[str, Callable[..., Any]] = field(default_factory=dict)


class Adapter:
    """Subclass it for a framework, and give it to `Migrations`. This one knows only names.

    A shard's worker unpickles it before anything else of the migration's, so `__reduce__` can set
    the framework up there.
    """

    def check(self, table: object) -> None:
        """Raise `TypeError` for what cannot be a table. It is called as a migration is defined."""
        if not isinstance(table, str):
            raise wrong_type("table", "a name, or a model of the adapter's framework", table)

    def connect(self, url: object, tables: Iterable[object]) -> "Adapter":
        """The adapter to use for one call of `Migrations`, on the `url` that the user gave.

        It may ask the framework's connection. `tables` are those of all the definitions.
        """
        return self

    def settings(self) -> ConnectionSettings:
        """What `connect` found."""
        return ConnectionSettings()

    def resolve(self, table: object, database: Database) -> Model | str:
        """What a table that is given to a definition or to `ctx` stands for. A name stays raw.

        It may raise `LookupError` for a model that is gone, which a finished migration does not
        mind, and `SetupError` for one that cannot be honoured.
        """
        Adapter.check(self, table)
        return checked_name(table, "table")

    def wrap(
        self, function: Callable[..., Any], database: Database, *, external: bool
    ) -> Callable[..., Any]:
        """What to call in place of a row's or a page's function. A plain one must stay plain."""
        return function
