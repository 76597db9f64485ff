"""Many rows in one statement.

They travel as JSON, which JSON_TABLE makes a table of. That is several times as fast as a
statement for each row, and MariaDB cuts long text short in a table of VALUES.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from carpool._native import json_array
from carpool.migrations.stores._mysql.session import Session

_T = TypeVar("_T")

ALIAS = "carpool_rows"
PLACE = f"{ALIAS}.carpool_place"  # counted from 1


class Items:
    """Lists of equal length, side by side. Each holds either text or 64-bit integers, and None."""

    def __init__(self, session: Session, lists: Sequence[Sequence[Any]]) -> None:
        self._session, self._lists = session, lists
        self._integers = [_is_of_integers(items) for items in lists]

    def sql(self, at: int, convert: Callable[[str], str]) -> str:
        """SQL for an item of one list. `convert` is applied if it is text."""
        item = f"{ALIAS}.carpool_{at}"
        return item if self._integers[at] else convert(item)

    def statements(self, around: Callable[[str, int], str]) -> Iterator[tuple[bytes, int]]:
        """Statements that each fit in a packet, and how many rows each holds.

        `around` makes one from the table and the number of rows in earlier ones.
        """

        def statement(places: Sequence[int]) -> str:
            lists = [items[places[0] : places[-1] + 1] for items in self._lists]
            return around(self._table(lists), places[0])

        everything = range(len(self._lists[0]))
        return ((sql, len(some)) for sql, some in in_packets(self._session, everything, statement))

    def _table(self, lists: Sequence[Sequence[Any]]) -> str:
        is_flat = len(lists) == 1
        columns = "".join(
            f", carpool_{at} {'BIGINT' if integers else 'LONGTEXT CHARACTER SET utf8mb4'} "
            f"PATH '${'' if is_flat else [at]}' ERROR ON ERROR"
            for at, integers in enumerate(self._integers)
        )
        return (
            f"JSON_TABLE({self._session.syntax.string(json_array(lists))}, '$[*]' "
            f"COLUMNS (carpool_place FOR ORDINALITY{columns})) AS {ALIAS}"
        )


def _is_of_integers(items: Sequence[Any]) -> bool:
    return type(next((item for item in items if item is not None), None)) is int


def in_packets(
    session: Session, rows: Sequence[_T], statement: Callable[[Sequence[_T]], str]
) -> Iterator[tuple[bytes, Sequence[_T]]]:
    """The statement for these rows, or for halves of them until each fits, with its rows."""
    packet = statement(rows).encode()
    if len(packet) <= session.longest_statement or len(rows) == 1:
        yield packet, rows
    else:
        del packet
        yield from in_packets(session, rows[: len(rows) // 2], statement)
        yield from in_packets(session, rows[len(rows) // 2 :], statement)
