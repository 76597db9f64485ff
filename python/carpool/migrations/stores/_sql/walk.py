"""A range, resolved against its index: its order, its positions, and the rows between two."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from carpool.migrations._model.specs import Range, bounds_of
from carpool.migrations.stores._protocol import Position, check_fit
from carpool.migrations.stores._sql.dialect import Params
from carpool.migrations.stores._sql.keyset import Keyset, Segment, Term, from_value, to_value
from carpool.migrations.stores._sql.schema import Index, Ordered
from carpool.migrations.stores._sql.table import Rows, SqlTable

_OPERATORS = {"gt": ">", "gte": ">=", "lt": "<", "lte": "<="}
_LAST_TIE = 2**63 - 1


class Walk:
    def __init__(
        self, table: SqlTable, range_: Range | None, to_stored: Callable[[str, Any], Any] | None
    ) -> None:
        self._table = table
        index = Index(table.by_key, table.key_order, [])
        eq: dict[str, Any] = {}
        bounds: dict[str, Any] = {}
        if range_ is not None:
            index = table.index(range_.index)
            eq, bounds = dict(range_.eq or {}), bounds_of(range_)
            for name in eq:
                table.column(name)
            check_fit(range_, [each.column.name for each in index.order])
        self.source, self._free = index.source, index.order[len(eq) :]
        self.order = self._free + index.ties or table.key_order

        def term(ordered: Ordered, operator: str, value: Any) -> Term:
            if to_stored is not None and value is not None:
                value = to_stored(ordered.column.name, value)
            return Term(ordered, operator, value)

        self._fixed = [term(each, "=", eq[each.column.name]) for each in index.order[: len(eq)]]
        self._bounds = [term(self.order[0], _OPERATORS[name], v) for name, v in bounds.items()]
        self.ordered_by = tuple(each.column.name for each in index.order + index.ties)
        self.bounded_by = self.ordered_by[: len(eq) + bool(bounds)]
        self.exact = [table.exact(each.column) for each in self.order]
        # A key that may be NULL is followed by a tie-breaker, which only NULL keys need.
        self._spare_tie = range_ is None and len(self.order) > len(table.key)

    def position(self, values: Sequence[Any]) -> Position:
        """The position of the row for which `exact` selected these."""
        if self._spare_tie and None not in values:
            values = [*values[:-1], _LAST_TIE]
        pairs = zip(self.order, values, strict=True)
        return [self._table.to_json(each.column, value) for each, value in pairs]

    def _values(self, position: Position) -> list[Any]:
        pairs = zip(self.order, position, strict=True)
        return [self._table.from_json(each.column, value) for each, value in pairs]

    def conditions(self, params: Params, *, bounds: bool = True) -> list[str]:
        """What is true of the range's rows."""
        terms = self._fixed + self._bounds * bounds
        return [self._table.condition(params, term, exact=False) for term in terms]

    def _order_by(self, fixed: int = 0, *, backwards: bool = False) -> str:
        dialect = self._table.connection.dialect
        order = [term.ordered for term in self._fixed] + self.order
        # Within a run of equal index entries, naming only the ties lets the key's index serve.
        if fixed >= len(self._free) or not dialect.sorts_by_fixed_columns:
            order = self.order[fixed:] or self.order
        return dialect.order_by(order, backwards=backwards)

    def last(self) -> Position | None:
        params: Params = {}
        rows = Rows(self.source, self.conditions(params), params, self._order_by(backwards=True))
        found = self._table.seek(f"{rows.select(', '.join(self.exact))} LIMIT 1", params)
        return self.position(found[0]) if found else None

    def between(
        self, params: Params, after: Position | None, upto: Position, *, tight: bool = False
    ) -> Iterator[Rows]:
        """An interval, in pieces that an index can seek to.

        A planner that is free to choose takes a piece with an open end for much of the table, and
        reads it all. `tight` closes such ends, at the values that are there now.
        """
        # Between two rows of the range its bounds add nothing, and SQLite might seek to them.
        shared = self.conditions(params, bounds=after is None)
        start = None if after is None else self._values(after)
        for segment in Keyset(self.order, self._table.compare).segments(start, self._values(upto)):
            conditions = self._rendered(params, segment.terms) + shared
            rows = Rows(self.source, conditions, params, self._order_by(segment.fixed))
            ends = self._ends(segment, rows) if tight else []
            if ends is not None:
                yield rows._replace(conditions=conditions + self._rendered(params, ends))

    def _rendered(self, params: Params, terms: Sequence[Term]) -> list[str]:
        return [self._table.condition(params, term, exact=True) for term in terms]

    def _ends(self, segment: Segment, rows: Rows) -> list[Term] | None:
        """Bounds for the segment's open ends, or None if it has no rows."""
        terms, at = [], segment.fixed
        for is_open, bound in (segment.open_start, from_value), (segment.open_end, to_value):
            if is_open:
                ordered = rows._replace(order_by=self._order_by(at, backwards=bound is to_value))
                found = self._table.seek(f"{ordered.select(self.exact[at])} LIMIT 1", rows.params)
                if not found:
                    return None
                terms.append(bound(self.order[at], found[0][0], inclusive=True))
        return terms
