"""A `Range` resolved against its MongoDB index, and the conditions that seek within it."""

from collections.abc import Iterator, Sequence
from typing import Any

from carpool.migrations._model.errors import SetupError, unknown
from carpool.migrations._model.specs import Range, bounds_of
from carpool.migrations._model.values import Row
from carpool.migrations.stores._mongodb.collection import SIMPLE_COLLATION, Collection
from carpool.migrations.stores._protocol import check_fit

_UNWALKABLE_OPTIONS = {
    "partialFilterExpression": "it is partial",
    "sparse": "it is sparse",
    "hidden": "it is hidden",
}


def all_of(*filters: Any) -> Row:
    given = [each for each in filters if each]
    return {"$and": given} if given else {}


def compared(field: str, operator: str, value: Any) -> Row:
    """A comparison in the order of an index. A plain `$gt` would skip every other type."""
    return {"$expr": {operator: [f"${field}", {"$literal": value}]}}


def indexed_value(field: str) -> Row:
    """An index has null for a missing field, which an expression would put before null."""
    return {"$ifNull": [f"${field}", None]}


class Walk:
    """The order is that of the index's free fields, then of `_id` if those can be tied."""

    def __init__(self, index: Row, range_: Range) -> None:
        self.name: str = index["name"]
        self.sort = {field: 1 if way > 0 else -1 for field, way in index["key"].items()}
        self.collation: Row = index.get("collation", SIMPLE_COLLATION)
        hint = self.sort if index.get("clustered") else self.name
        self.options: Row = {"hint": hint, "collation": self.collation}
        fields, eq, bounds = list(self.sort), dict(range_.eq or {}), bounds_of(range_)
        check_fit(range_, fields)
        self.filter: Row = {field: {"$eq": value} for field, value in eq.items()}
        if bounds:
            self.filter[fields[len(eq)]] = {f"${name}": value for name, value in bounds.items()}
        self.free = fields[len(eq) :]
        self.has_ties = not self.free or not (index.get("unique") or "_id" in fields)
        self.order = self.free + ["_id"] * self.has_ties
        self.ordered_by = tuple(dict.fromkeys([*fields, "_id"]))
        self.bounded_by = tuple(fields[: len(eq) + bool(bounds)])

    def among(self, values: Sequence[Any]) -> Row:
        """The range's documents whose leading free fields have these values."""
        return all_of(
            self.filter, *({f: {"$eq": v}} for f, v in zip(self.free, values, strict=False))
        )

    def beyond(self, values: Sequence[Any] | None) -> Iterator[Row]:
        """Filters that an index can seek to, in order, for what follows these free values."""
        if values is None:
            yield self.filter
            return
        for at in reversed(range(len(self.free))):
            field, value = self.free[at], values[at]
            later = compared(field, "$gt" if self.sort[field] > 0 else "$lt", value)
            yield all_of(self.among(values[:at]), later, value is None and {field: {"$ne": None}})

    def is_past(self, upto: Sequence[Any]) -> Row:
        """An expression that is true of the documents after this place."""
        signs = []
        ways = [self.sort[field] for field in self.free] + [1]
        for field, value, way in zip(self.order, upto, ways, strict=False):
            pair = [indexed_value(field), {"$literal": value}]
            signs.append({"$cmp": pair[::way]})
        return {"$gt": [signs, [0] * len(signs)]}


async def open_walks(collection: Collection, ranges: Sequence[Range]) -> list[Walk]:
    indexes = await collection.indexes()
    for name in dict.fromkeys(each.index for each in ranges):
        if name not in indexes:
            raise unknown("index", name, indexes, f"collection {collection.name!r}")
        if why := await _obstacle(collection, indexes[name]):
            raise unwalkable(collection, name, why)
    collection.mark_scanned(indexes[each.index] for each in ranges)
    return [Walk(indexes[each.index], each) for each in ranges]


def unwalkable(collection: Collection, index: str, why: str) -> SetupError:
    return SetupError(
        f"index {index!r} of collection {collection.name!r} cannot be walked, because {why}. "
        "Use an ordinary index on plain fields, or select with where."
    )


async def _obstacle(collection: Collection, index: Row) -> str | None:
    for field, way in index["key"].items():
        if isinstance(way, str):
            return f"it is a {way} index"
        if field.endswith("$**"):
            return "it is a wildcard index"
        if field.startswith("$") or ".$" in field:
            return f"an expression cannot name its field {field!r}"
    for option, why in _UNWALKABLE_OPTIONS.items():
        if index.get(option):
            return why
    if index.get("clustered"):
        return None
    plan = await collection.connection.ask(
        {"explain": {"find": collection.name, "hint": index["name"]}, "verbosity": "queryPlanner"}
    )
    if _is_multikey(plan["queryPlanner"]):
        return "it is multikey: one of its fields holds, or once held, an array"
    # A query has one collation, and ours compare both the index's fields and `_id`.
    if index.get("collation", SIMPLE_COLLATION) != collection.collation:
        textual = {"_id": {"$type": ["string", "symbol", "object"]}}
        if await collection.read([{"$match": textual}, {"$limit": 1}, {"$project": {"_id": 1}}]):
            return "its collation is not that of the collection, in which `_id` holds text"
    return None


def _is_multikey(plan: Any) -> bool:
    if isinstance(plan, dict):
        return plan.get("isMultiKey") is True or any(map(_is_multikey, plan.values()))
    return isinstance(plan, list) and any(map(_is_multikey, plan))
