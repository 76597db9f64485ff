"""SQLAlchemy's models and engines in migrations. `Migrations` uses this by itself."""

from carpool.contrib.sqlalchemy._adapter import SqlAlchemyAdapter

__all__ = ["SqlAlchemyAdapter"]
