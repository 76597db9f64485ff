"""What a table, a mapped class or a select() means: its rows, and what a delete would reach."""

import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import sqlalchemy as sa
from sqlalchemy import orm

from carpool.contrib.sqlalchemy._types import Types, defaults
from carpool.migrations import RefusedError, SetupError
from carpool.migrations.adapters import Dependent, Model, Parent, filter_of


@dataclass(frozen=True)
class Describer:
    types: Types
    schemas: Mapping[str | None, str | None]  # a `schema_translate_map`

    def describe(self, given: object) -> Model:
        given = given.statement if isinstance(given, orm.Query) else given
        subject = subject_of(given)
        model = self._mapped(subject) if isinstance(subject, orm.Mapper) else self._table(subject)
        query: sa.Select[Any]
        if isinstance(given, sa.Select):
            query = given
        elif isinstance(subject, orm.Mapper) and subject.single:
            query = sa.select(subject)
        else:
            return model
        if isinstance(subject, orm.Mapper):
            query = query.options(orm.lazyload("*"))
        sql, params = self.types.compiled(query.order_by(None), self.schemas)
        where = filter_of(sql, params, table=model.table, vendor=self.types.vendor)
        return replace(model, where=where, is_query=isinstance(given, sa.Select))

    def _name(self, table: sa.TableClause) -> str:
        schema = self.schemas.get(table.schema, table.schema)
        return f"{schema}.{table.name}" if schema else str(table.name)

    def _table(self, table: object) -> Model:
        if not isinstance(table, sa.TableClause):
            raise SetupError("a class that is mapped to a join or a query has no one table to scan")
        columns = list(table.columns)
        types = {str(column.name): column.type for column in columns}
        return Model(
            label=str(table.name),
            table=self._name(table),
            key=tuple(str(column.name) for column in table.primary_key),
            columns=list(types),
            conversions=functools.partial(self.types.conversions, types),
            converted_in_sql=[c.name for c in columns if self.types.is_converted_in_sql(c)],
            defaults=functools.partial(defaults, columns, {}),
            sql_defaults=self.types.sql_defaults(columns),
        )

    def _mapped(self, mapper: orm.Mapper[Any]) -> Model:
        owners = list(_table_owners(mapper))
        tables = [self._table(each.local_table) for each in owners]
        parents = []
        for child, parent in zip(owners, tables[1:], strict=False):
            parents.append(Parent(parent, _link(child, parent)))
        columns: list[Any] = [column for each in owners for column in each.local_table.columns]
        discriminator, fixed = None, {}
        if isinstance(kind := mapper.polymorphic_on, sa.Column):
            if mapper.polymorphic_identity is not None:
                fixed[str(kind.name)] = mapper.polymorphic_identity
            if mapper.single:
                identities = [each.polymorphic_identity for each in mapper.self_and_descendants]
                discriminator = str(kind.name), identities
        elif mapper.single:
            raise SetupError(
                f"{mapper.class_.__name__} shares its table, and no column tells its rows from the "
                "others'. Give a select() of the base class."
            )
        if isinstance(mapper.version_id_col, sa.Column) and callable(mapper.version_id_generator):
            fixed[str(mapper.version_id_col.name)] = mapper.version_id_generator(None)
        return replace(
            tables[0],
            label=mapper.class_.__name__,
            key=tables[0].key or tuple(str(column.name) for column in mapper.primary_key),
            discriminator=discriminator,
            parents=tuple(parents),
            dependents=tuple(dict.fromkeys(self._dependents(mapper, set()))),
            defaults=functools.partial(defaults, columns, fixed),
            sql_defaults=self.types.sql_defaults(columns),
            instances=_Instances(mapper.class_),
        )

    def _dependents(self, mapper: orm.Mapper[Any], seen: set[object]) -> Iterator[Dependent]:
        for each in mapper.self_and_descendants:
            if each is not mapper and not (each.single or each.concrete):
                child: Any = each
                table, target = child.local_table, child.inherits.local_table
                label, has_key = f"its subclass {each.class_.__name__}", bool(table.foreign_keys)
                yield Dependent(label, self._name(table), self._name(target), has_key)
            for relation in each.relationships:
                if relation not in seen and _is_followed(relation):
                    seen.add(relation)
                    yield from self._followed(relation, seen)

    def _followed(
        self, relation: orm.RelationshipProperty[Any], seen: set[object]
    ) -> Iterator[Dependent]:
        pairs: Any = relation.synchronize_pairs
        keys = [key for ours, theirs in pairs for key in theirs.foreign_keys if key.column is ours]
        actions = {(key.ondelete or "").upper() for key in keys}
        is_child = relation.direction is orm.ONETOMANY
        # A foreign key that lets the row go must do all that the ORM would have.
        lets_go = actions & {"SET NULL", "SET DEFAULT", *([] if is_child else ["CASCADE"])}
        is_covered = bool(keys) and relation.direction is not orm.MANYTOONE
        if relation.cascade.delete and lets_go and not (is_child and relation.passive_deletes):
            is_covered = False
        table, target = (
            (self._name(c.table) for c in reversed(pairs[0])) if is_covered else ("", "")
        )
        yield Dependent(str(relation), table, target, is_covered)
        if is_child and "CASCADE" in actions and not relation.passive_deletes:
            yield from self._dependents(relation.mapper, seen)


def subject_of(given: object) -> orm.Mapper[Any] | sa.TableClause:
    """The class or the table whose rows `given` stands for."""
    if isinstance(given, orm.Query):
        return subject_of(given.statement)
    if isinstance(given, sa.CompoundSelect):
        raise SetupError("the query is a union, or the like. Give one select() that only filters.")
    if not isinstance(given, sa.Select):
        found: Any = sa.inspect(given)
        return found  # type: ignore[no-any-return]
    owners = {_owner(each["expr"]) for each in given.column_descriptions}
    if len(owners) != 1 or not isinstance(owner := owners.pop(), orm.Mapper | sa.TableClause):
        raise SetupError("the query must select one class or table, and no alias: select(Model)")
    return owner


def _owner(selected: object) -> object:
    if isinstance(selected, orm.QueryableAttribute):
        return selected.parent
    return selected.table if isinstance(selected, sa.ColumnClause) else sa.inspect(selected)


def _table_owners(mapper: orm.Mapper[Any]) -> Iterator[orm.Mapper[Any]]:
    """Those of it and its ancestors that have a table with a part of its rows."""
    for each in mapper.iterate_to_root():
        if not each.single:
            yield each
        if each.concrete:
            return


def _link(child: orm.Mapper[Any], parent: Model) -> tuple[str, ...]:
    """The child's columns that its inheritance sets equal to the parent's key."""
    pairs = {}
    for each in sa.sql.visitors.iterate(child.inherit_condition):
        if isinstance(each, sa.BinaryExpression):
            for ours, theirs in (each.left, each.right), (each.right, each.left):
                if getattr(ours, "table", None) is child.local_table:
                    pairs[getattr(theirs, "name", None)] = str(ours.name)
    if not parent.key or not pairs.keys() >= set(parent.key):
        raise SetupError(f"{child.class_.__name__} is not joined to its parent by the parent's key")
    return tuple(pairs[name] for name in parent.key)


def _is_followed(relation: orm.RelationshipProperty[Any]) -> bool:
    """Whether the ORM writes to its rows as it deletes their owner."""
    if relation.viewonly or relation.passive_deletes == "all":
        return False
    return relation.direction is not orm.MANYTOONE or relation.cascade.delete


class _Instances:
    """They are detached, so what was not read raises and is never taken for NULL."""

    def __init__(self, class_: type) -> None:
        self._class = class_

    def make(self, row: Mapping[str, Any]) -> Any:
        mapper: orm.Mapper[Any] = sa.inspect(self._class)
        if (kind := getattr(mapper.polymorphic_on, "name", "")) in row:
            mapper = mapper.polymorphic_map.get(row[kind], mapper)
        instance = mapper.class_manager.new_instance()
        for column, name in _attributes(mapper).items():
            if column in row:
                orm.attributes.set_committed_value(instance, name, row[column])
        orm.make_transient_to_detached(instance)
        mapper.class_manager.dispatch.load(sa.inspect(instance), None)  # runs its reconstructor
        return instance

    def values(self, instance: Any) -> dict[str, Any]:
        state, held = sa.inspect(instance), vars(instance)
        for relation in state.mapper.relationships:
            if relation.key in held and state.attrs[relation.key].history.has_changes():
                raise RefusedError(
                    f"the function changed {relation}, which only a session can write. Set the "
                    "foreign key's own attribute, or use ctx."
                )
        names = _attributes(state.mapper)
        return {column: held[name] for column, name in names.items() if name in held}


@functools.lru_cache(maxsize=256)
def _attributes(mapper: orm.Mapper[Any]) -> dict[str, str]:
    """By the name of their column."""
    return {
        str(column.name): each.key
        for each in mapper.column_attrs
        for column in each.columns
        if isinstance(column, sa.Column)
    }
