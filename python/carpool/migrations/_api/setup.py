"""The part of `Migrations` that prepares a database ahead of any run."""

from collections.abc import Iterable

from carpool._core.options import flag, wrong_type
from carpool.migrations._api.configuration import Configuration
from carpool.migrations._engine.blocking import blocking
from carpool.migrations._model.errors import SetupError, UnreachableError
from carpool.migrations._model.specs import checked_name
from carpool.migrations.stores._protocol import ErrorClass
from carpool.migrations.stores._registry import DatabaseUrl


class Setup(Configuration):
    async def setup(
        self,
        *,
        grant: str | Iterable[str] = (),
        sql: bool = False,
        url: DatabaseUrl | None = None,
    ) -> str | None:
        """Create or upgrade carpool's own tables, which a run otherwise does for itself.

        On PostgreSQL it also takes every privilege on them from all but their owner and the roles
        that were ever named in `grant`. It can be repeated, and changes no record.

        Args:
            grant: Roles that are to run migrations or read their status, besides the owner. On
                MySQL each is `user` or `user@host`.
            sql: Return the SQL that does it, and connect to nothing.
        """
        if not isinstance(grant, Iterable):
            raise wrong_type("grant", "a role's name, or several", grant)
        given = [grant] if isinstance(grant, str) else grant
        roles = [checked_name(role, "grant") for role in given]
        address = self._address(url)
        store = address.store()
        if flag(sql, "sql"):
            return store.setup_script(roles)
        try:
            await store.connect()
            await store.set_up(roles)
        except SetupError:
            raise
        except Exception as error:
            kind = SetupError if store.classify(error) is ErrorClass.FATAL else UnreachableError
            raise kind(f"cannot set up {address}: {address.mask(str(error))}") from error
        finally:
            await store.close()
        return None

    setup_sync = blocking(setup)
