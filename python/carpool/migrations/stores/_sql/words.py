"""Users' SQL as a list of words, without its comments and strings."""

import re
from collections.abc import Callable, Iterable, Sequence, Set
from itertools import pairwise
from typing import NamedTuple, TypeAlias

_NAME = re.compile(r"[^\W\d]|$")  # of a word's keyword
_NOT_A_NAME = re.compile(r"--|/\*|#.|[eE]?'|\$\w*\$|[\[\]]")  # SQLite quotes with brackets too


class Name(NamedTuple):
    """Of a table, view or function, as it is spelled."""

    schema: str  # empty if it is not given
    name: str

    def may_be(self, other: "Name") -> bool:
        is_there = len({self.schema.casefold(), other.schema.casefold()} - {""}) < 2
        return is_there and self.name.casefold() == other.name.casefold()


# Gives the SQL behind those of the first names that are views, and of the second functions.
Definitions: TypeAlias = Callable[[Set[Name], Set[Name]], Iterable[str]]


class Word(NamedTuple):
    parts: tuple[str, ...]  # of a dotted name, without their quotes
    keyword: str = ""  # in capitals, if it is one token and has no quotes

    @property
    def name(self) -> Name:
        return Name(*("", *self.parts)[-2:])


def words_of(sql: str, tokens: re.Pattern[str]) -> list[Word]:
    words: list[Word] = []
    for token in (match[0] for match in tokens.finditer(sql) if not _NOT_A_NAME.match(match[0])):
        is_quoted = token[0] in '"`'
        text = token[1:-1].replace(token[0] * 2, token[0]) if is_quoted else token
        if len(words) > 1 and words[-1].keyword == "." and _NAME.match(words[-2].keyword):
            words[-2:] = [Word((*words[-2].parts, text))]
        else:
            words.append(Word((text,), "" if is_quoted else text.upper()))
    return words


def called(words: Sequence[Word]) -> set[Name]:
    return {word.name for word, following in pairwise(words) if following.keyword == "("}
