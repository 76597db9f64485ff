"""What a reversible migration keeps of its writes, and how that is packed into records."""

import base64
import json
import math
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, Self, TypeAlias

# A list for each column, side by side. A value is None, a number, text or bytes, and is exact: it
# is in whichever form its store can write back without loss.
Columns: TypeAlias = Sequence[Sequence[Any]]
Action: TypeAlias = Literal["patch", "insert", "delete"]
# How many changes there are for each table, action and column. A column of None counts rows.
Counts: TypeAlias = Counter[tuple[str, Action, str | None]]

# An undo rewrites the record that a batch ends in, so none is large.
_RECORD_CHANGES = 2048
_RECORD_BYTES = 1 << 20


def picked(lists: Columns, places: Sequence[int]) -> Columns:
    if isinstance(places, range):
        return [each[places.start : places.stop] for each in lists]
    return [[each[at] for at in places] for each in lists]


@dataclass(frozen=True)
class Delta:
    """The same kind of change to some distinct rows. A patch has changed all of `columns`."""

    action: Action
    table: str
    key: Sequence[str]
    ids: Columns  # the values of the key
    columns: Sequence[str]
    old: Columns  # empty for an insert
    new: Columns  # empty for a delete
    numbering: int = 0  # see `ExactTable.numbering`

    def __len__(self) -> int:
        return len(self.ids[0])

    def only(self, places: Sequence[int]) -> Self:
        """`places` ascend."""
        if len(places) == len(self):
            return self
        ids, old, new = (picked(each, places) for each in (self.ids, self.old, self.new))
        return replace(self, ids=ids, old=old, new=new)

    def row_ids(self) -> list[str]:
        return [repr((self.table, *each)) for each in zip(*self.ids, strict=True)]


def split(deltas: Sequence[Delta], count: int) -> tuple[list[Delta], list[Delta]]:
    """The first `count` changes, and the rest."""
    first, rest = [], []
    for delta in deltas:
        taken = min(count, len(delta))
        count -= taken
        first += [delta.only(range(taken))] if taken else []
        rest += [delta.only(range(taken, len(delta)))] if taken < len(delta) else []
    return first, rest


def counted(deltas: Iterable[Delta]) -> Counts:
    counts: Counts = Counter()
    for delta in deltas:
        for column in (None, *delta.columns) if delta.action == "patch" else (None,):
            counts[delta.table, delta.action, column] += len(delta)
    return counts


def in_records(deltas: Sequence[Delta]) -> Iterator[tuple[int, bytes]]:
    """In order: each record's number of changes, and its bytes."""
    count = sum(map(len, deltas))
    if count <= _RECORD_CHANGES:
        text = _dumps(deltas)
        if len(text) <= _RECORD_BYTES or count == 1:
            yield count, zlib.compress(text, 1)
            return
        del text
    records = math.ceil(count / _RECORD_CHANGES)
    for some in split(deltas, records // 2 * _RECORD_CHANGES or count // 2):
        yield from in_records(some)


def packed(deltas: Sequence[Delta]) -> bytes:
    return zlib.compress(_dumps(deltas), 1)


def unpacked(record: bytes) -> list[Delta]:
    lists = json.loads(zlib.decompress(record), object_hook=lambda o: base64.b64decode(o["bytes"]))
    return [Delta(*fields) for fields in lists]


def _dumps(deltas: Sequence[Delta]) -> bytes:
    return json.dumps(
        [list(vars(delta).values()) for delta in deltas],
        separators=(",", ":"),
        check_circular=False,
        default=lambda data: {"bytes": base64.b64encode(data).decode()},
    ).encode()
