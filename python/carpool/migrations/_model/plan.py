"""What a migration walks, and in which order: what its checkpoints are positions in."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Literal, NamedTuple, Self, TypeAlias

from carpool.migrations._model.specs import Range, bounds_of

Action: TypeAlias = Literal["define", "update", "delete", "step", "remote"]


class Sorting(NamedTuple):
    """How one column's order departs from that of ascending integers."""

    column: str
    descending: bool = False
    nulls_first: bool = False  # only where an index can choose
    collation: str = ""  # as the database names it
    type: str = ""


@dataclass(frozen=True)
class Plan:
    """Every field holds JSON values, so that a stored plan equals the one that it was made from."""

    action: Action
    # These four give a position its meaning.
    table: str | None = None  # as the store resolved it
    ranges: list[dict[str, Any]] = field(default_factory=list)
    order: list[list[str]] = field(default_factory=list)  # the columns, for each range
    sorting: list[list[dict[str, Any] | str]] = field(default_factory=list)
    # These say what has become of the rows behind a position.
    where: Any = None
    set: Any = None
    verify: Any = None
    # The database's own ids, if it has any, of the table and of the stored state.
    table_id: str | None = field(default=None, compare=False)
    state_id: str | None = field(default=None, compare=False)

    @classmethod
    def of_table(
        cls,
        action: Action,
        table: str,
        *,
        ranges: Sequence[Range],
        order: Sequence[Sequence[str]],
        sorting: Sequence[Sequence[Sorting | str]],
        where: object = None,
        set: object = None,
        verify: object = None,
    ) -> Self:
        """In `sorting`, text is a fact about the whole index, in the store's own words."""
        return cls(
            action,
            table,
            stored_ranges(ranges),
            [list(columns) for columns in order],
            [[s._asdict() if isinstance(s, Sorting) else s for s in each] for each in sorting],
            *map(stored_clause, (where, set, verify)),
        )

    @classmethod
    def loads(cls, text: str) -> Self:
        return cls(**json.loads(text))

    def dumps(self) -> str:
        return json.dumps({each.name: getattr(self, each.name) for each in fields(self)})

    def replaces_table_of(self, earlier: Self) -> bool:
        """Whether another table has taken the name. In a restored dump, the state is new too."""
        ids = {self.table_id, earlier.table_id}
        return None not in ids and len(ids) == 2 and self.state_id == earlier.state_id

    @property
    def scan_digest(self) -> str:
        """Equal for two plans if a position in one is a position in the other."""
        return digest(
            json.dumps([self.table, self.ranges, self.order, self.sorting], sort_keys=True)
        )


def stored_ranges(ranges: Sequence[Range]) -> list[dict[str, Any]]:
    return [_plain({"index": r.index, "eq": r.eq or {}, **bounds_of(r)}, str) for r in ranges]


def stored_clause(clause: object) -> Any:
    """A user's `where`, `set` or `verify` as a plan holds it."""
    return _plain(clause.strip() if isinstance(clause, str) else clause, repr)


def digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:8]


def _plain(value: object, as_text: Any) -> Any:
    """`value` as JSON gives it back, with `as_text` of whatever JSON has no form for."""
    return json.loads(
        json.dumps(value, default=lambda v: dict(v) if isinstance(v, Mapping) else as_text(v))
    )
