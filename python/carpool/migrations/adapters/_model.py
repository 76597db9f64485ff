"""A model, in terms that belong to no ORM."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol


class Conversion(NamedTuple):
    """Between what a column stores, as carpool reads and writes it, and the model's value.

    Attributes:
        load: From the stored value, which may be None. None if the two are the same.
        store: To the stored value. None if the two are the same.
        ordinary: Whether `store` can be skipped for a `str`, `int`, `float`, `bool` or None.
        json_text: Whether the two speak JSON text, for a column whose documents carpool parses.
    """

    load: Callable[[Any], Any] | None = None
    store: Callable[[Any], Any] | None = None
    ordinary: bool = False
    json_text: bool = False


class Parent(NamedTuple):
    """Another table that holds a part of each row.

    Attributes:
        model: That table, with no parents of its own.
        link: The columns, of the tables before it, that hold its key.
    """

    model: "Model"
    link: tuple[str, ...]


class Dependent(NamedTuple):
    """Rows that the ORM would delete or update, in Python, along with a model's row.

    Attributes:
        relation: What messages call it.
        table: The table that they are in.
        target: The table that they refer to.
        has_foreign_key: Whether the model says that the database looks after them, or None if it
            cannot tell. For the table of a definition, the database is asked too.
    """

    relation: str
    table: str
    target: str
    has_foreign_key: bool | None


class Instances(Protocol):
    """For `instances=True`. A row is keyed by column, and holds the model's values."""

    def make(self, row: Mapping[str, Any]) -> Any:
        """An instance, as if the ORM had loaded it. The row may lack some columns."""

    def values(self, instance: Any) -> Mapping[str, Any]:
        """The row that an instance now holds."""


@dataclass(frozen=True, kw_only=True)
class Model:
    """What a model or a query means. It is pickled for shards, so its functions must allow that.

    Attributes:
        label: What messages call it.
        table: The name of the table that is scanned.
        key: That table's primary key.
        columns: The model's columns in that table.
        conversions: Makes the `Conversion` of each column that needs one. It is called once.
        converted_in_sql: Columns that the ORM converts with SQL. They cannot be read or written.
        where: The SQL condition that its rows meet. See `filter_of`.
        is_query: Whether the user has chosen the rows, even if that is all of them.
        discriminator: For a model that shares its table: the column, and its values for this one.
        parents: Its other tables, nearest first.
        dependents: A delete is refused unless a foreign key covers each of these.
        defaults: Given a row to insert, returns values for the columns that it leaves out.
        sql_defaults: The same for defaults that are SQL expressions.
        instances: None if it has none.
    """

    label: str
    table: str
    key: tuple[str, ...] = ()
    columns: Collection[str] = ()
    conversions: Callable[[], Mapping[str, Conversion]] = dict
    converted_in_sql: Collection[str] = ()
    where: str | None = None
    is_query: bool = False
    discriminator: tuple[str, Collection[Any]] | None = None
    parents: tuple[Parent, ...] = ()
    dependents: tuple[Dependent, ...] = ()
    defaults: Callable[[Mapping[str, Any]], Mapping[str, Any]] | None = None
    sql_defaults: Mapping[str, str] = field(default_factory=dict)
    instances: Instances | None = None
