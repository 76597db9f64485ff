"""The half of a table that writes nothing: what the catalog says of it, and its values in SQL."""

import re
from abc import ABC
from collections.abc import Callable, Sequence
from typing import Any

import pymysql

from carpool.migrations._model.errors import SetupError, resolve
from carpool.migrations._model.plan import Sorting
from carpool.migrations._model.types import ValueType
from carpool.migrations.stores._mysql import catalog, errors, keys
from carpool.migrations.stores._mysql.columns import MysqlColumn
from carpool.migrations.stores._mysql.connection import MysqlConnection
from carpool.migrations.stores._mysql.dialect import Deciding
from carpool.migrations.stores._mysql.text import quote
from carpool.migrations.stores._mysql.types import value_type
from carpool.migrations.stores._mysql.values import Encoder, shortest_float32
from carpool.migrations.stores._protocol import Selection
from carpool.migrations.stores._sql.dialect import Params
from carpool.migrations.stores._sql.keyset import Term
from carpool.migrations.stores._sql.pages import Pager
from carpool.migrations.stores._sql.schema import Column, Index, Ordered
from carpool.migrations.stores._sql.table import SqlTable
from carpool.migrations.stores._sql.words import Name

# As many rows as cannot come to more than this are read at once.
_PAGE_BYTES = 16 << 20
_LONGEST_PAGE = 8192
_LONGEST_SPELLED = 4096
_SHOWN = {"float": "({} + 0e0)", "vector": "CAST({} AS BINARY)"}


class DescribedTable(SqlTable, ABC):
    connection: MysqlConnection

    def __init__(self, connection: MysqlConnection, place: catalog.Place, name: str) -> None:
        self.connection, self.name, self.sql = connection, name, place.sql
        session = connection.session
        self.encoder = Encoder(connection)
        # Once it has been read, nobody can alter it until the transaction ends.
        session.run(f"SELECT 1 FROM {self.sql} LIMIT 0")
        self.place = place = catalog.find_place(session, place.database, place.name) or place
        self.names = [Name(place.database, place.name)]
        self._definition = catalog.definition(session, place)
        self._triggers = catalog.triggers(session, place)
        columns, self._may_update = catalog.columns(session, place, self._definition)
        self._columns = {column.name: column for column in columns}
        self.columns = dict(self._columns)
        self.computed = {column.name for column in columns if column.generated or column.on_update}
        safe = int(min(_PAGE_BYTES / sum(column.widest for column in columns), _LONGEST_PAGE))
        self.pager = Pager(first=safe, most=safe) if safe else Pager()

        self._indexes = catalog.indexes(session, place, self._columns)
        whole = {name: each for name, each in self._indexes.items() if not each.flaw}
        self.unique = {frozenset(dict(each.columns)) for each in whole.values() if each.unique}
        self._key_index = next(filter(self._is_key, whole), None)
        self.key_order = self._order(self._key_index) if self._key_index else []
        self.by_key = self._using(self._key_index) if self._key_index else self.sql
        self.identity = [each.column for each in self.key_order]
        self.key_columns = list(map(self._own, self.identity))
        self.key = tuple(column.name for column in self.identity)
        self.visible = [each for each in columns if not each.invisible or each.name in self.key]

        self._cascades = catalog.cascades(session, place)
        self.has_triggers = bool(self._triggers) or not catalog.sees_triggers(session, place)
        is_view = place.engine is None
        self.has_side_effects = is_view or self.has_triggers or self._cascades.has_side_effects

    def default_of(self, column: Column) -> str | None:
        """SQL for its DEFAULT, if it has one."""
        return catalog.default_of(self.connection.session, self._definition, column.name)

    @property
    def triggers_set_key(self) -> bool:
        """As far as their words tell, and this user may see them."""
        key = rf"[`\"]?new[`\"]?\s*\.\s*[`\"]?({'|'.join(map(re.escape, self.key))})[`\"]?"
        sets = re.compile(rf"{key}\s*:?=|(into\s+|call\b[^;]*?){key}", re.IGNORECASE)
        return bool(self.key) and any(map(sets.search, self._triggers))

    def _own(self, column: Column) -> MysqlColumn:
        return self._columns[column.name]

    def _order(self, index: str) -> list[Ordered]:
        return [
            Ordered(self.columns[name], descending, nulls_first=not descending)
            for name, descending in self._indexes[index].columns
        ]

    def _is_key(self, index: str) -> bool:
        order = self._order(index)
        return self._indexes[index].unique and all(each.column.not_null for each in order)

    def _using(self, *indexes: str) -> str:
        return f"{self.sql} FORCE INDEX ({', '.join(map(quote, indexes))})"

    def is_current(self) -> bool:
        session = self.connection.session
        # A lock that had to be raised to write later would deadlock with an ALTER that waits.
        lock = " FOR UPDATE" * (self.connection.locking and self._may_update)
        try:
            session.run(f"SELECT 1 FROM {self.sql} LIMIT 0{lock}")
        except pymysql.Error as error:
            if errors.number_of(error) != errors.NO_SUCH_TABLE:
                raise
            return False
        now = catalog.definition(session, self.place), catalog.triggers(session, self.place)
        return now == (self._definition, self._triggers)

    def value_types(self) -> dict[str, ValueType]:
        return {name: value_type(self._own(column)) for name, column in self.columns.items()}

    def index(self, name: str) -> Index:
        name = resolve("index", name, self._indexes, f"table {self.name!r}")
        if flaw := self._indexes[name].flaw:
            raise self.unwalkable(name, flaw)
        order = self._order(name)
        if self._is_key(name):
            return Index(self._using(name), order, [])
        indexed = {each.column for each in order}
        ties = [each for each in self.key_order if each.column not in indexed]
        if not (self._indexes[name].unique and self._key_index):
            return Index(self._using(name), order, ties)
        *leading, last = order
        if all(each.column.not_null for each in leading):
            order = [*leading, Deciding(last.column, last.descending, last.nulls_first)]
        # A unique index cannot seek within its run of NULLs. If that is long, the key's is quicker.
        return Index(self._using(name, self._key_index), order, ties)

    def sorting(self, ordered: Ordered) -> Sorting:
        column = self._own(ordered.column)
        # A wider integer or a longer text keeps both the order and the positions.
        type_ = {"int": "", "text": "text", "binary": "binary"}.get(column.kind, column.declared)
        return Sorting(column.name, ordered.descending, collation=column.collation, type=type_)

    def check(self, selection: Selection) -> None:
        if self.place.engine is None:
            raise SetupError(
                f"{self.name!r} is a view, which has no primary key. Migrate its table instead."
            )
        if flaw := self._why_not_writable():
            raise SetupError(flaw)
        if not self.key and (primary := self._indexes.get("PRIMARY")):
            raise SetupError(
                f"index 'PRIMARY' of table {self.name!r} cannot be walked, because {primary.flaw}. "
                "Add a unique index on whole NOT NULL columns, and run again."
            )
        super().check(selection)

    def _why_not_writable(self) -> str:
        """What a rollback would not undo."""
        session = self.connection.session
        if not self.place.transactional:
            return f"cannot write to {self.place.lacks_transactions()}"
        for body in self._triggers:
            for place in catalog.written_places(session, body, self.place.database):
                if not place.transactional:
                    return f"a trigger on {self.name!r} writes to {place.lacks_transactions()}"
        return ""

    # Values.

    def shown(self, column: Column) -> str:
        return _SHOWN.get(column.kind, "{}").format(column.sql)

    def exact(self, column: Column) -> str:
        return keys.exact(self._own(column))

    def decoder(self, column: Column) -> Callable[[Any], Any] | None:
        if column.kind == "json":
            json = self.connection.json
            return json.loads if self._own(column).declared == "json" else json.loads_verbatim
        return shortest_float32 if column.kind == "float" else None

    def encode(self, column: Column, value: Any) -> Any:
        return self.encoder.comparable(self._own(column), value)

    def literal(self, params: Params, column: Column, exact: Any) -> str:
        """SQL that assigns what the encoder gave."""
        if exact is None or column.kind in ("int", "bit"):
            return "NULL" if exact is None else str(exact)
        if column.kind in ("binary", "vector"):
            return f"_binary X'{exact}'"
        return self.connection.session.syntax.string(exact)

    def user_literal(self, params: Params, column: Column, value: Any) -> str:
        return self.literal(params, column, self.encoder.text(self._own(column), value))

    def assigned(self, params: Params, column: Column, value: Any) -> str:
        self.encoder.check_moments(self._own(column), [value])
        return self.user_literal(params, column, value)

    def is_lossless(self, column: Column) -> bool:
        # The others have zero dates, the hour that comes twice, and JSON's spacing, among more.
        is_plain = column.kind in ("int", "decimal", "double", "binary", "text")
        return is_plain and not (column.generated or self._own(column).recoded)

    def version(self, columns: Sequence[Column], fingerprints: Sequence[str]) -> str:
        """The server keeps none, so it is 60 bits of a digest."""

        def part(column: Column) -> str:
            if column.kind == "int":
                return column.sql
            value = f"CAST({self.shown(column)} AS BINARY)"
            is_long = self._own(column).widest > _LONGEST_SPELLED
            return f"SHA2({value}, 256)" if is_long else f"HEX({value})"

        parts = [*map(part, columns), *(f"HEX({each})" for each in fingerprints)]
        listed = ", ".join(f"IFNULL({each}, 'x')" for each in parts)
        digest = f"SHA2(CONCAT_WS(',', {listed}), 256)"
        return f"CAST(CONV(LEFT({digest}, 15), 16, 10) AS SIGNED)"

    def fingerprint(self, column: Column) -> str:
        size, value = f"LENGTH({column.sql})", f"CAST({column.sql} AS BINARY)"
        return f"IF({size} > 256, CAST({size} AS BINARY), {value})"

    # Comparisons.

    def condition(self, params: Params, term: Term, *, exact: bool) -> str:
        session = self.connection.session
        column, symbol = self._own(term.ordered.column), term.operator
        if term.value is None:
            return self._is_null(column) if symbol == "=" else f"{column.sql} IS NOT NULL"
        if exact:
            return keys.condition(session, column, symbol, term.value)
        if column.kind in ("enum", "set") and symbol != "=":
            raise SetupError(
                f"column {column.name!r} is {column.declared}, whose index is not in the order "
                "that its values compare in. Give a Range with eq for each value, not a bound."
            )
        return keys.user_condition(session, column, symbol, self.encode(column, term.value))

    def _is_null(self, column: MysqlColumn) -> str:
        if column.not_null:
            return "FALSE"  # IS NULL would be true of its zero dates.
        if any(column.name in names for names in self.unique):
            # Given a bare IS NULL, the planner would keep to the unique index at any cost.
            return f"({column.sql} IS NULL OR {column.sql} < NULL)"
        return f"{column.sql} IS NULL"

    def compare(self, ordered: Ordered, one: Any, other: Any) -> int:
        return keys.compare(self.connection.session, self._own(ordered.column), one, other)
