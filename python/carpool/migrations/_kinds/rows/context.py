"""`MigrationContext`: how a migration's function reaches the rest of the database."""

from collections.abc import Iterable, Mapping
from typing import Any

from carpool.migrations._model.values import Row


class MigrationContext:
    """The `ctx` of `fn(ctx, row)`. It lasts for that one call, and each method must be awaited.

    Its writes are part of the batch's transaction, and all that it does counts toward the batch's
    limits. An error from any method fails the row, even if the function catches it. With
    `parallelize`, the calls of rows that run at once share their queries, except for `query` and
    `execute`. With `external=True` only `get`, `find` and `query` work, each in a short
    transaction of its own.

    A table is given as to `Migrations.define`: by its name, or as a framework's model.

    carpool supplies the object. In a unit test, `unittest.mock.create_autospec(MigrationContext)`
    stands in for it.
    """

    __slots__ = ()

    async def get(self, table: object, key: Any) -> Row | None:
        """Read one row by its primary key.

        Args:
            table: The table.
            key: The row's key. A composite key is a tuple.

        Returns:
            The row, which is the caller's to change, or None if there is none.
        """
        raise NotImplementedError

    async def find(self, table: object, /, **equal: Any) -> list[Row]:
        """Read the rows whose columns have these values. Give them an index.

        Args:
            table: The table.
            **equal: A value for each column. None matches NULL. On MongoDB a name may be a dotted
                path, None also matches a missing field, and a value matches an array that holds it.

        Returns:
            The rows, in key order.
        """
        raise NotImplementedError

    async def query(self, sql: Any, params: Any = None) -> list[Row]:
        """Read the rows of any query. Unlike `get` and `find`, it does not guard against a
        lost update: a row that it read may change before the batch writes it.

        Args:
            sql: One statement. On MongoDB, a collection's name.
            params: Its parameters, in the driver's style. On MongoDB, a filter or a pipeline.

        Returns:
            A dict for each row.
        """
        raise NotImplementedError

    async def insert(self, table: object, row: Mapping[str, Any]) -> Any:
        """Insert a row.

        Args:
            table: The table. A MongoDB collection must exist.
            row: Its values. The columns that are left out get their defaults, and a document with
                no `_id` gets an `ObjectId`.

        Returns:
            The new row's key, or None if the table has none.
        """
        raise NotImplementedError

    async def upsert(
        self, table: object, row: Mapping[str, Any], *, on: str | Iterable[str] | None = None
    ) -> Any:
        """Insert a row, or write these values to the one that is already there.

        Args:
            table: The table.
            row: Its values. A row that exists keeps its key and the columns that are left out.
            on: The column, or columns, of the unique index that tells whether the row exists.
                By default the primary key. `row` needs a value other than None for each.

        Returns:
            The key of the row that was inserted or changed.
        """
        raise NotImplementedError

    async def patch(self, table: object, key: Any, patch: Mapping[str, Any]) -> bool:
        """Write some columns of a row.

        Args:
            table: The table.
            key: The row's key. A composite key is a tuple.
            patch: The new values. They may not change the key.

        Returns:
            Whether there was such a row.
        """
        raise NotImplementedError

    async def delete(self, table: object, key: Any) -> bool:
        """Delete a row.

        Args:
            table: The table.
            key: The row's key. A composite key is a tuple.

        Returns:
            Whether there was such a row.
        """
        raise NotImplementedError

    async def execute(self, sql: Any, params: Any = None) -> int:
        """Run one statement that writes. Use it for a database function that writes, too, so that
        later rows see the result. A statement that would end the transaction is refused.

        Args:
            sql: The statement. On MongoDB, an `insert`, `update` or `delete` command.
            params: Its parameters, in the driver's style.

        Returns:
            How many rows it wrote.
        """
        raise NotImplementedError
