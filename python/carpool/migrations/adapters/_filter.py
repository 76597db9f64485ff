"""From the SELECT that an ORM writes to a condition on one row of the scanned table."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from carpool.migrations._model.errors import SetupError
from carpool.migrations.adapters._literals import with_literals
from carpool.migrations.stores._sql.text import TOKENS

_REFUSED = {
    **dict.fromkeys(["LIMIT", "OFFSET", "FETCH"], "is sliced"),
    **dict.fromkeys(["GROUP", "HAVING"], "groups its rows"),
    **dict.fromkeys(["UNION", "INTERSECT", "EXCEPT"], "is a union, or the like"),
}
_JOIN_WORDS = frozenset({"INNER", "CROSS", "LEFT", "RIGHT", "FULL", "OUTER"})


class _Word(NamedTuple):
    text: str  # in capitals. Empty for a part of a dotted name, or an alias
    start: int
    end: int


class _Source(NamedTuple):
    """One item of a FROM clause."""

    join: frozenset[str]
    sql: str
    on: str | None


def filter_of(sql: str, params: Sequence[Any], *, table: str, vendor: str) -> str | None:
    """For `Model.where`: the condition that is true of the rows of `table` that a query selects.

    Joins become a correlated EXISTS, so a row counts once however often it matches.

    Args:
        sql: A SELECT, with `%s` for each parameter and `%%` for a percent sign.
        params: Their values, as the driver would get them. They are quoted as literals.
        table: The table's name, as the query has it but without quotes.
        vendor: That of the `Database`.

    Returns:
        None if the query selects every row.

    Raises:
        SetupError: Whether a row is selected depends on the others, as with a slice.
    """
    sql = with_literals(sql, params, vendor)
    words = list(_outer_words(sql))
    texts = [word.text for word in words]
    for text in texts:
        if text in _REFUSED:
            raise _refusal(table, _REFUSED[text])
    select = texts.index("SELECT")
    if texts[select + 1] == "DISTINCT":
        raise _refusal(table, "is distinct, which a migration does not need")
    start = next(
        at for at, text in enumerate(texts) if text == "FROM" != texts[at - 1] != "DISTINCT"
    )
    end = next((at for at in range(start, len(texts)) if texts[at] in ("ORDER", "FOR")), len(texts))
    words = [*words[:end], _Word("", *[words[end].start if end < len(texts) else len(sql)] * 2)]
    where = texts.index("WHERE") if "WHERE" in texts[:end] else end
    sources = list(_sources(sql, words[start : where + 1]))
    condition = sql[words[where].end : words[end].start].strip()
    return _correlated(table, sql[: words[select].start], sources, condition)


def _correlated(table: str, with_: str, sources: list[_Source], condition: str) -> str | None:
    if any(source.join & {"RIGHT", "FULL"} for source in sources):
        raise _refusal(table, "has a full or right join")
    inner = [source for source in sources if "LEFT" not in source.join]
    own = next((source for source in inner if _unquoted(source.sql) == table), None)
    if own is None:
        raise _refusal(table, "reads that table through a subquery, an alias or an outer join")
    if len(sources) == 1 and not with_:
        return condition or None
    others = " CROSS JOIN ".join(source.sql for source in inner if source is not own)
    outer = (f" LEFT JOIN {each.sql} ON {each.on}" for each in sources if "LEFT" in each.join)
    conditions = [f"({text})" for text in (*(source.on for source in inner), condition) if text]
    return (
        f"EXISTS ({with_}SELECT 1 FROM {others or '(SELECT 1) AS carpool_row'}{''.join(outer)}"
        f" WHERE {' AND '.join(conditions) or '1 = 1'})"
    )


def _sources(sql: str, words: Sequence[_Word]) -> Iterator[_Source]:
    """`words` run from FROM to the one after that clause."""
    marks = [at for at, word in enumerate(words[:-1]) if at == 0 or word.text in (",", "JOIN")]
    join: frozenset[str] = frozenset()
    for first, following in itertools.pairwise([*marks, len(words) - 1]):
        end = following
        while words[following].text == "JOIN" and words[end - 1].text in _JOIN_WORDS:
            end -= 1
        on = next((at for at in range(first, end) if words[at].text == "ON"), end)
        source = sql[words[first].end : words[on].start].strip()
        yield _Source(join, source, sql[words[on].end : words[end].start].strip() or None)
        join = frozenset(word.text for word in words[end:following])


def _outer_words(sql: str) -> Iterator[_Word]:
    """Those that are in no brackets."""
    depth, before = 0, ""
    for token in TOKENS.finditer(sql):
        text = token[0].upper()
        if depth == 0:
            is_name = before in (".", "AS") or sql.startswith(".", token.end())
            yield _Word("" if is_name else text, *token.span())
        depth += (text in ("(", "[")) - (text in (")", "]"))
        before = text


def _unquoted(name: str) -> str:
    return "".join(
        part[1:-1].replace(part[0] * 2, part[0]) if part[0] in '"`' else part
        for part in (token[0] for token in TOKENS.finditer(name))
    )


def _refusal(table: str, reason: str) -> SetupError:
    return SetupError(
        f"the query on {table!r} {reason}. A migration takes the rows a batch at a time, so give "
        "it a query that only filters."
    )
