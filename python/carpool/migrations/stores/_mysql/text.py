"""Quoting, and the little that carpool needs to understand of users' SQL in this dialect."""

import re
from collections.abc import Iterator

from carpool.migrations._model.errors import RefusedError, shown

# Anything else may commit by itself, as DDL does and a procedure can, or outlive the batch.
_READS = "SELECT", "WITH", "VALUES", "TABLE", "SHOW", "EXPLAIN", "DESCRIBE", "DESC"
_WRITES = "INSERT", "REPLACE", "UPDATE", "DELETE"
_TRANSACTION_CONTROL = "BEGIN", "START", "COMMIT", "ROLLBACK", "SAVEPOINT", "RELEASE", "XA"
_BEFORE_THE_TABLE = "LOW_PRIORITY", "HIGH_PRIORITY", "DELAYED", "QUICK", "IGNORE", "INTO", "FROM"
# The server runs what is in /*! this kind of comment */, so its opening is a token like any other.
_COMMENT = r"\#[^\n]* | --(?=[\0-\ ]|\Z)[^\n]* | /\*(?!M?!).*?(?:\*/|\Z)"


def quote(name: str) -> str:
    return "`" + name.replace("`", "``") + "`"


def _quoted(mark: str, *, backslashes: bool) -> str:
    inside = rf"[^{mark}\\]+|\\." if backslashes else f"[^{mark}]+"
    return rf"{mark}(?:{inside}|{mark}{mark})*+(?:{mark}|\\?\Z)"


def _unquoted(token: str) -> str:
    return token[1:-1].replace(token[0] * 2, token[0]) if token[0] in '`"' else token


class Syntax:
    """How a session with this `sql_mode` reads text."""

    def __init__(self, mode: frozenset[str] = frozenset()) -> None:
        self.mode = mode
        self._backslashes = "NO_BACKSLASH_ESCAPES" not in mode
        strings = [
            _quoted("'", backslashes=self._backslashes),
            _quoted('"', backslashes=self._backslashes and "ANSI_QUOTES" not in mode),
            _quoted("`", backslashes=False),
        ]
        self.token = re.compile(
            rf"(?P<comment>{_COMMENT}) | {' | '.join(strings)} | [\w$]+ | \S", re.X | re.DOTALL
        )

    def string(self, text: str) -> str:
        """A string literal."""
        if self._backslashes:
            text = text.replace("\\", "\\\\")
        return "'" + text.replace("'", "''") + "'"

    def _tokens(self, sql: str) -> Iterator[str]:
        return (match[0] for match in self.token.finditer(sql) if match["comment"] is None)

    def statements(self, sql: str) -> list[str]:
        ends = [match.start() for match in self.token.finditer(sql) if match[0] == ";"]
        spans = zip([-1, *ends], [*ends, len(sql)], strict=True)
        return [each for start, end in spans if (each := sql[start + 1 : end].strip())]

    def checked_verb(self, sql: str) -> str:
        """A statement's first word, in capitals, if it is sure to stay within the transaction."""
        verb = next((token.upper() for token in self._tokens(sql) if token != "("), "")
        if verb in _TRANSACTION_CONTROL:
            raise RefusedError(
                f"{verb} is refused: the batch's transaction is carpool's to commit or roll back"
            )
        if verb not in _READS + _WRITES:
            what = verb if verb.isalpha() and len(verb) < 20 else shown(sql.strip()[:40])
            raise RefusedError(
                f"{what} is refused: in MySQL and MariaDB, a statement other than SELECT, "
                f"{', '.join(_WRITES[:-1])} or {_WRITES[-1]} may commit the batch's transaction. "
                "Run it before or after the migration."
            )
        return verb

    def only_reads(self, sql: str, verb: str) -> bool:
        """As far as its words tell. A function that it calls may still write."""
        return verb in _READS and not (verb == "WITH" and any(self.written_tables(sql)))

    def written_tables(self, sql: str) -> Iterator[tuple[str | None, str]]:
        """The database, if it is named, and the first table of each write in a body of SQL."""
        tokens = [*self._tokens(sql), "", "", ""]
        words = [token.upper() for token in tokens]
        for at, word in enumerate(words):
            # Not FOR UPDATE, ON DUPLICATE KEY UPDATE, or a function such as REPLACE().
            if word in _WRITES and words[at - 1] not in ("FOR", "KEY", "."):
                at += 1
                while words[at] in _BEFORE_THE_TABLE:
                    at += 1
                if tokens[at + 1] == "." and tokens[at + 2]:
                    yield _unquoted(tokens[at]), _unquoted(tokens[at + 2])
                elif tokens[at] not in ("(", ""):
                    yield None, _unquoted(tokens[at])
