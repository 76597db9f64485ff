"""What users' SQL may write, also through the functions, triggers, views and cascades.

It goes by the text, and takes every branch for one that runs.
"""

import functools
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

from carpool.migrations.stores._protocol import Verb
from carpool.migrations.stores._sql.schema import Reference
from carpool.migrations.stores._sql.subqueries import tables_in
from carpool.migrations.stores._sql.words import Definitions, Name, Word, called, words_of

_VERBS: dict[str, tuple[Verb, ...]] = {
    "INSERT": ("INSERT",),
    "UPDATE": ("UPDATE",),
    "DELETE": ("DELETE",),
    "REPLACE": ("INSERT", "DELETE"),
    "MERGE": (),  # Its clauses have verbs of their own.
}
_BEFORE_TABLE = (
    *("INTO", "FROM", "ONLY", "LOW_PRIORITY", "HIGH_PRIORITY", "DELAYED", "QUICK", "IGNORE"),
    *("OR", "ROLLBACK", "ABORT", "FAIL", "REPLACE"),
)
# What follows the verb of a clause in a MERGE or an upsert, which names no table.
_IN_CLAUSE = "SET", "(", "VALUES", "DEFAULT", "OVERRIDING", "WHEN", "RETURNING", ")", ";"
_ENDS_ASSIGNMENTS = "WHERE", "ORDER", "RETURNING", ";"
_END = Word((";",), ";")
_BLOCK = re.compile(r"\s*DO\b.*?(\$\w*\$)(.*)\1", re.IGNORECASE | re.DOTALL)

# Gives the SQL of the triggers and rules that such a write to that table sets off.
Triggers: TypeAlias = Callable[[Name, Verb], Iterable[str]]


class NamedWrite(NamedTuple):
    """Its columns' names are case folded."""

    verb: Verb
    table: Name
    columns: frozenset[str] | None = None  # None for the whole row
    link: frozenset[str] | None = None  # the foreign key that carries it, if it is a cascade


class _Text(NamedTuple):
    writes: frozenset[NamedWrite]
    calls: frozenset[Name]


class IndirectWrites:
    """It asks the catalog about each name only once."""

    def __init__(
        self,
        tokens: re.Pattern[str],
        definitions: Definitions,
        triggers: Triggers,
        references: Callable[[Name], Iterable[Reference]],
    ) -> None:
        def behind(view: Name) -> set[Name]:
            return tables_in(words_of(";".join(definitions({view}, set())), tokens))

        read = functools.partial(_read, tokens)
        self._read = functools.lru_cache(maxsize=32)(read)
        self._function = functools.cache(lambda name: [*map(read, definitions(set(), {name}))])
        self._triggers = functools.cache(lambda *write: [*map(read, triggers(*write))])
        self._references = functools.cache(lambda table: [*references(table)])
        self._behind = functools.cache(behind)

    def of_calls(self, sql: str) -> set[NamedWrite]:
        """What the functions that it calls may write."""
        return self._following(_Text(frozenset(), self._read(sql).calls))

    def of_statement(self, sql: str) -> set[NamedWrite]:
        block = _BLOCK.match(sql)
        return self._following(self._read(block[2] if block else sql))

    def set_off_by(self, write: NamedWrite) -> set[NamedWrite]:
        return self._following(*self._next(write))

    def _following(self, *first: NamedWrite | _Text) -> set[NamedWrite]:
        pending, seen = set(first), set[NamedWrite | _Text]()
        while pending:
            seen.add(cause := pending.pop())
            pending |= set(self._next(cause)) - seen
        return {each for each in seen if isinstance(each, NamedWrite)}

    def _next(self, cause: NamedWrite | _Text) -> Iterator[NamedWrite | _Text]:
        if isinstance(cause, _Text):
            yield from itertools.chain(cause.writes, *map(self._function, cause.calls))
            return
        # A view's triggers and rules take the place of the write.
        yield from self._triggers(cause.table, cause.verb) or (
            cause._replace(table=table) for table in self._behind(cause.table)
        )
        if cause.verb != "INSERT":
            yield from _cascades(cause, self._references(cause.table))


def _cascades(write: NamedWrite, references: Iterable[Reference]) -> Iterator[NamedWrite]:
    for each in references:
        link, is_delete = frozenset(map(str.casefold, each.columns)), write.verb == "DELETE"
        if write.columns is None or not write.columns.isdisjoint(map(str.casefold, each.targets)):
            rule = each.on_delete if is_delete else each.on_update
            if is_delete and rule == "CASCADE":
                yield NamedWrite("DELETE", each.table, None, link)
            elif rule.startswith(("CASCADE", "SET")):
                yield NamedWrite("UPDATE", each.table, link, link)


def _read(tokens: re.Pattern[str], sql: str) -> _Text:
    words = words_of(sql, tokens)
    return _Text(frozenset(_writes([_END, _END, *words, _END, _END])), frozenset(called(words)))


def _writes(words: Sequence[Word]) -> Iterator[NamedWrite]:
    keywords, tables = [word.keyword for word in words], list[Name]()
    for at in (at for at, keyword in enumerate(keywords) if keyword in _VERBS):
        keyword, before, start = keywords[at], keywords[at - 1], at + 1
        if before == "KEY" and keywords[at - 2] == "DUPLICATE":
            start = at
        # Not FOR UPDATE, the event of a trigger, or a function such as REPLACE().
        elif before in ("FOR", "KEY", "ON", "OR") or keywords[start] in ("ON", "OF"):
            continue
        elif keywords[start] in _IN_CLAUSE:
            if before not in ("DO", "THEN") or keyword == "REPLACE":
                continue
        else:
            while keywords[start] in _BEFORE_TABLE:
                start += 1
            tables, start = [words[start].name], start + 1
            start += 2 * (keywords[start] == "AS")
            # MySQL updates several tables at once.
            while keyword == "UPDATE" and keywords[start] not in ("SET", ";"):
                tables += [words[start].name] * (keywords[start - 1] in ("JOIN", ","))
                start += 1
        for verb, table in itertools.product(_VERBS[keyword], tables):
            yield NamedWrite(verb, table, _columns(words, start) if verb != "DELETE" else None)


def _columns(words: Sequence[Word], start: int) -> frozenset[str] | None:
    """Those in the brackets that open there, or that the assignments after it name."""
    if words[start].keyword == "(":
        return None if words[start + 1].keyword == "SELECT" else frozenset(_named(words, start))
    if words[start].keyword not in ("SET", "UPDATE"):
        return None
    names, depth = set[str](), 0
    for at in range(start, len(words)):
        keyword = words[at].keyword
        depth += (keyword == "(") - (keyword == ")")
        if depth < 0 or (not depth and keyword in _ENDS_ASSIGNMENTS):
            break
        if at == start or (not depth and keyword in (",", "SET")):
            names.update(_named(words, at + 1))
    return frozenset(names)


def _named(words: Sequence[Word], at: int) -> Iterator[str]:
    """The name that stands there, or those in the brackets."""
    named: Iterable[Word] = [words[at]]
    if words[at].keyword == "(":
        named = itertools.takewhile(lambda word: word.keyword != ")", words[at + 1 :])
    return (part.casefold() for word in named for part in word.parts if part != ",")
