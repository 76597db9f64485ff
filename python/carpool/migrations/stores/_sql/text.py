"""The little that carpool needs to understand of users' SQL."""

import re
from collections.abc import Iterable, Set

from carpool.migrations._model.errors import RefusedError, SetupError

TOKENS = re.compile(
    r"""--[^\n]* | /\*.*?\*/ | [eE]'(?:[^'\\]|\\.|'')*' | '(?:[^']|'')*' | (\$\w*\$).*?\1
    | "(?:[^"]|"")*" | `[^`]*` | \w+ | \S""",
    re.VERBOSE | re.DOTALL,
)
_COMMENT_MARK = re.compile(r"/\*|\*/")
_BLANK = re.compile(r"(?:[\s;\ufeff]|--[^\n\r]*)*")
_WORD = re.compile(r"\w*")
WRITES = frozenset({"DELETE", "INSERT", "MERGE", "REPLACE", "UPDATE"})
_TRANSACTION_CONTROL = frozenset(
    {"ABORT", "BEGIN", "COMMIT", "END", "PREPARE", "RELEASE", "ROLLBACK", "SAVEPOINT", "START"}
)


def where(conditions: Iterable[str]) -> str:
    return f" WHERE {text}" if (text := " AND ".join(conditions)) else ""


def fragment(sql: object, argument: str) -> str:
    """Verbatim SQL, ending in a newline so that a trailing comment hides nothing after it."""
    if not isinstance(sql, str):
        raise SetupError(f"{argument} must be SQL text on this database, not {type(sql).__name__}")
    return sql.strip().removesuffix(";") + "\n"


def command_of(sql: object, *, nested_comments: bool) -> str:
    """A statement's first word, in capitals. One that controls the transaction is refused."""
    if not isinstance(sql, str):
        raise TypeError(f"sql must be text, not {type(sql).__name__}")
    at = 0
    while (blank := _BLANK.match(sql, at)) and sql.startswith("/*", at := blank.end()):
        depth, start, at = 1, at + 2, len(sql)
        if not nested_comments:
            at = end + 2 if (end := sql.find("*/", start)) >= 0 else at
            continue
        for mark in _COMMENT_MARK.finditer(sql, start):
            depth += 1 if mark[0] == "/*" else -1
            if depth == 0:
                at = mark.end()
                break
    command = word[0].upper() if (word := _WORD.match(sql, at)) else ""
    if command in _TRANSACTION_CONTROL:
        raise RefusedError(
            f"{command} is refused: the batch's transaction is carpool's to commit or roll back"
        )
    return command


def only_reads(sql: str, command: str) -> bool:
    """As far as its words tell. A function that it calls may still write."""
    return not has_any(sql, WRITES) if command == "WITH" else command in ("SELECT", "VALUES")


def has_any(sql: str, keywords: Set[str], tokens: re.Pattern[str] = TOKENS) -> bool:
    return not keywords.isdisjoint(match[0].upper() for match in tokens.finditer(sql))


def has_subquery(sql: str, tokens: re.Pattern[str] = TOKENS) -> bool:
    return has_any(sql, {"SELECT", "TABLE"}, tokens)


def split_assignments(assignments: str, tokens: re.Pattern[str]) -> list[tuple[str, str]]:
    """The two sides of each assignment in an UPDATE's SET clause."""
    pairs, depth, start, equals = [], 0, 0, None
    for match in tokens.finditer(assignments + "\n,"):
        token = match[0]
        if token in ("(", "[", ")", "]"):
            depth += 1 if token in "([" else -1
        elif depth == 0 and token == "=" and equals is None:
            equals = match.start()
        elif depth == 0 and token == "," and equals is not None:
            pairs.append((assignments[start:equals], assignments[equals + 1 : match.start()]))
            start, equals = match.end(), None
    return pairs


def assigned_columns(assignments: str, tokens: re.Pattern[str]) -> set[str]:
    """The names, case folded, that a SET clause assigns to. A subscript assigns to nothing."""
    names = set()
    for left, _ in split_assignments(assignments, tokens):
        depth, last = 0, "("
        for token in (match[0] for match in tokens.finditer(left)):
            # In SQLite, brackets that follow no name are quotes.
            if token == "[" and (depth or last not in "(,."):
                depth += 1
            elif token == "]" and depth:
                depth -= 1
            elif not depth:
                quoted = token[0] in "\"`'"
                name = token[1:-1].replace(token[0] * 2, token[0]) if quoted else token
                names.add(name.casefold())
            last = token
    return names
