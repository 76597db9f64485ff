"""What the subqueries in users' SQL read, through views and functions too.

It goes by names, since no database tells a subquery's columns from those of the row at hand. A
name that could be a table's column is taken for one.
"""

import re
from collections.abc import Collection, Iterable, Iterator, Sequence, Set
from dataclasses import dataclass
from typing import NamedTuple

from carpool.migrations.stores._sql.words import Definitions, Name, Word, called, words_of

_BEGINS_QUERY = "SELECT", "TABLE", "WITH", "VALUES"
_BEGINS_TABLES = "FROM", "JOIN", "STRAIGHT_JOIN"
_ENDS_TABLES = "WHERE", "GROUP", "HAVING", "WINDOW", "ORDER", "LIMIT", ";"
_BEFORE_TABLE = *_BEGINS_TABLES, "ONLY", ",", "("


_NOTHING = Word(("",))


class _Source(NamedTuple):
    table: Name
    at: int
    alias_at: int  # where its alias is, if it has one
    is_whole: bool  # every column is selected


@dataclass
class _Select:
    lists_tables: bool = False
    has_star: bool = False


class Subqueries:
    def __init__(
        self, sql: str, tokens: re.Pattern[str], definitions: Definitions, parts: Iterable[str] = ()
    ) -> None:
        self._parts = [Name(*part.rpartition(".")[::2]) for part in parts]
        words = words_of(sql, tokens)
        self._queries = [(each, [*_sources(each)]) for each in _subqueries(words)]
        views, functions = self._tables(), called(words)
        seen: set[str] = set()
        while (views or functions) and (texts := set(definitions(views, functions)) - seen):
            seen |= texts
            bodies = [words_of(text, tokens) for text in texts]
            self._queries += [(each, [*_sources(each)]) for each in bodies]
            views, functions = self._tables(), set().union(*map(called, bodies))

    def _tables(self) -> set[Name]:
        return {source.table for _, sources in self._queries for source in sources}

    def read(
        self, names: Collection[Name], columns: Collection[str], link: Set[str] | None = None
    ) -> frozenset[str] | None:
        """Which columns they read of the table with these names. None if they do not read it.

        A single reading that names the columns of `link`, a foreign key, does not count. It is
        taken to be of each row's own children.
        """
        mentioned: list[set[str]] = [
            _mentioned(words, source, sources)
            for words, sources in self._queries
            for source in sources
            if any(map(source.table.may_be, names))
        ]
        is_part = any(part.may_be(name) for part in self._parts for name in names)
        is_own = len(mentioned) == 1 and (is_part or (link is not None and link <= mentioned[0]))
        if not mentioned or is_own:
            return None
        folded = set().union(*mentioned)
        return frozenset(each for each in columns if {"*", each.casefold()} & folded)


def tables_in(words: Sequence[Word]) -> set[Name]:
    return {source.table for source in _sources(words)}


def _subqueries(words: Sequence[Word]) -> Iterator[Sequence[Word]]:
    """The outermost ones, each from the word before its bracket."""
    depth, start, start_depth = 0, None, 0
    for at, word in enumerate(words):
        depth += (word.keyword == "(") - (word.keyword == ")")
        if start is None and word.keyword in _BEGINS_QUERY and words[at - 1].keyword == "(":
            start, start_depth = max(at - 2, 0), depth
        elif start is not None and depth < start_depth:
            yield words[start : at + 1]
            start = None


def _sources(words: Sequence[Word]) -> Iterator[_Source]:
    keywords = [*(word.keyword for word in words), "", "", ""]
    selects = [_Select()]  # one for each open bracket
    for at, word in enumerate(words):
        select, keyword, before = selects[-1], word.keyword, keywords[at - 1]
        may_be_table = select.lists_tables and before in _BEFORE_TABLE
        if keyword == "(":
            selects.append(_Select(may_be_table, select.has_star))
        elif keyword == ")":
            selects = selects[:-1] or [_Select()]
        elif keyword == "SELECT":
            selects[-1] = _Select()
        elif keyword in _BEGINS_TABLES + _ENDS_TABLES:
            select.lists_tables = keyword in _BEGINS_TABLES
        elif keyword == "*":
            is_all = before in ("SELECT", "DISTINCT", "ALL", ",") or keywords[at + 1] == "FROM"
            select.has_star |= is_all and keywords[at - 3] != "EXISTS"
        elif may_be_table or before == "TABLE":
            is_whole = select.has_star or before == "TABLE" or "NATURAL" in keywords
            yield _Source(word.name, at, at + 1 + (keywords[at + 1] == "AS"), is_whole)


def _mentioned(words: Sequence[Word], source: _Source, sources: Sequence[_Source]) -> set[str]:
    """The names, case folded, that may be of this source's columns. "*" stands for all."""
    if source.is_whole:
        return {"*"}
    names = [Name(*map(str.casefold, word.name)) for word in (*words, _NOTHING, _NOTHING)]
    own, alias = names[source.at].name, names[source.alias_at].name
    # Under an alias, the table's own name stands for the row at hand.
    has_alias = source.alias_at > source.at + 1 or any(each.schema == alias for each in names)
    label = alias if has_alias else own
    declared = {at for each in sources for at in (each.at, each.alias_at)}
    mentioned = set()
    for at, (qualifier, name) in enumerate(names):
        if qualifier == label or not (qualifier or name == "*"):
            mentioned.add(name)
        # A whole row, as in to_jsonb(alias) or alias::text.
        before, after = names[at - 1].name, names[min(at + 1, len(words))].name
        is_value = before in ("(", ",", "select") and after in (")", ",", ":", "from")
        if not qualifier and at not in declared and name in (own, alias) and is_value:
            mentioned.add("*")
    return mentioned
