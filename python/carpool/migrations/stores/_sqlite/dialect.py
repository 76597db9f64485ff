"""SQLite's spelling."""

import re
from typing import Any

from carpool.migrations.stores._sql.dialect import Dialect, Params


def _in_backticks(token: re.Match[str]) -> str:
    if not token[0].startswith('"') or len(token[0]) < 2:
        return token[0]
    return "`" + token[0][1:-1].replace('""', '"').replace("`", "``") + "`"


class SqliteDialect(Dialect):
    def bind(self, params: Params, value: Any) -> str:
        name = f"carpool_{len(params)}"
        params[name] = value
        return f":{name}"

    def strictly(self, sql: str) -> str:
        # SQLite reads an unknown "name" as text, but refuses an unknown `name`.
        return self.tokens.sub(_in_backticks, sql)


DIALECT = SqliteDialect()
