"""How MySQL and MariaDB spell what all SQL databases can say."""

from collections.abc import Iterable

from carpool.migrations.stores._mysql.text import Syntax, quote
from carpool.migrations.stores._sql.dialect import Dialect, Params
from carpool.migrations.stores._sql.schema import Ordered

# Case and trailing spaces count. MariaDB runs only the second comment, and MySQL only the first.
_EXACTLY = "/*!80017 COLLATE utf8mb4_0900_bin */ /*M! COLLATE utf8mb4_nopad_bin */"


class Deciding(Ordered):
    """The last column of a unique index, in which rows can only tie by being NULL."""


class MysqlDialect(Dialect):
    tokens = Syntax().token
    # With `a IS NULL`, ORDER BY a, id sorts the whole run, where ORDER BY id reads the index.
    sorts_by_fixed_columns = False
    state_table_options = " ENGINE=InnoDB ROW_FORMAT=DYNAMIC DEFAULT CHARSET=utf8mb4"
    unless_taken = ""

    def bind(self, params: Params, value: str | bytes | int | None) -> str:
        if isinstance(value, bytes):
            return f"X'{value.hex()}'"
        if isinstance(value, str):
            return f"_utf8mb4 X'{value.encode().hex()}'"  # the same under every sql_mode
        return "NULL" if value is None else str(int(value))

    def quote(self, name: str) -> str:
        return quote(name)

    def state_type(self, type_: type, *, is_key: bool) -> str:
        if type_ is not str:
            return "LONGBLOB" if type_ is bytes else "BIGINT"
        return f"VARCHAR(255) {_EXACTLY}" if is_key else "LONGTEXT COLLATE utf8mb4_bin"

    def order_by(self, order: Iterable[Ordered], *, backwards: bool = False) -> str:
        """MariaDB sorts all that is left of a unique index if ORDER BY goes on past its columns.

        Going forwards, a column's NULLs are always read apart from its values.
        """
        first, *rest = order
        is_decided = isinstance(first, Deciding) and not backwards
        return super().order_by([first] if is_decided else [first, *rest], backwards=backwards)

    def sorted(self, ordered: Ordered, *, backwards: bool = False) -> str:
        """NULL is always the least value."""
        return ordered.column.sql + " DESC" * (ordered.descending != backwards)
