"""A fresh database for one test, as the application beside the migration would use it."""

from tests.migrations.backends.base import Backend, SqlBackend, quote
from tests.migrations.backends.mongo import Mongo
from tests.migrations.backends.mysql import Mysql
from tests.migrations.backends.postgres import Postgres
from tests.migrations.backends.sqlite import Sqlite

__all__ = ["Backend", "Mongo", "Mysql", "Postgres", "SqlBackend", "Sqlite", "quote"]
