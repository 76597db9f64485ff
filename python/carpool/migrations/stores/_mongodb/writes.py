"""From patches to as few MongoDB statements as will carry them."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import compress, repeat
from operator import is_, itemgetter
from typing import Any

from bson import Int64, ObjectId
from bson.raw_bson import RawBSONDocument

from carpool.migrations._model.errors import RefusedError, shown
from carpool.migrations._model.values import DELETE, UNSET, Row
from carpool.migrations.stores._mongodb.values import Codec, is_plain, is_within
from carpool.migrations.stores._protocol import Write

# A statement costs the server more than a document does, so alike patches share one. It searches
# a list for each document, which makes a longer list cost more than it saves.
_FEWEST_SHARING = 8
_MOST_SHARING = 128
# A shared statement has the server compare whole documents, before and after.
_LARGEST_SHARING = 2 << 10
_COMMAND_BYTES = 8 << 20
_COMMAND_STATEMENTS = 10_000
_NUMBERS = frozenset({int, float, bool, Int64})
_SYMBOL = b"\x0e"  # the deprecated type that is read as a `str`


def may_echo(raw: bytes, patch: Row) -> bool:
    """False if `without_echoes` plainly has nothing to leave out, which is far quicker to tell."""
    for name, value in patch.items():
        if (plain := is_plain(name)) and type(value) in _NUMBERS:
            continue
        kind = _SYMBOL if plain and type(value) is str else b""
        if b"%b%b\0" % (kind, str(name).encode(errors="replace")) in raw:
            return True
    return "_id" in patch


def without_echoes(codec: Codec, raw: bytes, patch: Row) -> Row:
    """The patch without the fields that are as they were read, if writing those would alter them.

    A name with a dot would turn into a path, and a deprecated type into its nearest modern one.
    """
    before = codec.decode(raw)
    exact = codec.encode(before) == raw
    changes = {
        name: value
        for name, value in patch.items()
        if (exact and is_plain(name))
        or name not in before
        or value is UNSET
        or not codec.same(value, before[name])
    }
    for name in changes:
        if name in before and not is_plain(name):
            raise RefusedError(
                f"the patch changes the field {shown(name)}, whose name MongoDB would take for a "
                "path or an operator. Use $setField, in Migrations.update or ctx.execute."
            )
    return changes


def update_of(patch: Row) -> Row:
    """A patch as update operators. Empty if it writes nothing."""
    update: Row = {}
    for name, value in patch.items():
        if not isinstance(name, str) or name.startswith("$"):
            raise RefusedError(
                f"a patch maps fields or dotted paths to their new values, and {shown(name)} "
                "is neither. For update operators, use Migrations.update or ctx.execute."
            )
        if not is_within(name, "_id"):
            operator, operand = ("$unset", True) if value is UNSET else ("$set", value)
            update.setdefault(operator, {})[name] = operand
    return update


def upsert_of(row: Row, on: Sequence[str]) -> Row:
    """The operators that make a new document into `row`, and patch one that exists with it."""
    for name in row:
        if not is_plain(name) and name not in on:
            raise RefusedError(
                f"upsert cannot write the field {shown(name)}, whose name MongoDB would take for "
                "a path or an operator. Use ctx.insert or ctx.patch."
            )
    key = row.get("_id", UNSET)
    return update_of(row) | {"$setOnInsert": {"_id": ObjectId() if key is UNSET else key}}


def commands(
    codec: Codec,
    collection: str,
    ids: Sequence[Any],
    sizes: Sequence[float],
    writes: Sequence[Write],
) -> Iterator[Row]:
    """The commands that apply each write to the document with that `_id` and size."""
    if deleted := list(compress(ids, map(is_, writes, repeat(DELETE)))):
        deletes = (
            {"q": {"_id": {"$in": some}}, "limit": 0} for some in _pieces(deleted, _MOST_SHARING)
        )
        for statements in packed(codec, deletes):
            yield {"delete": collection, "deletes": statements}
    for statements in packed(codec, _updates(codec, ids, sizes, writes)):
        yield {"update": collection, "updates": statements}


def _pieces(items: list[Any], size: int) -> Iterator[list[Any]]:
    return (items[start : start + size] for start in range(0, len(items), size))


def _updates(
    codec: Codec, ids: Sequence[Any], sizes: Sequence[float], writes: Sequence[Any]
) -> Iterator[Row | bytes]:
    alike: dict[tuple[str, ...], list[int]] = {}
    alone = []
    for at, write in enumerate(writes):
        if write is DELETE:
            continue
        if sizes[at] > _LARGEST_SHARING:
            alone.append(at)
        else:
            alike.setdefault(tuple(write), []).append(at)
    for shape, places in alike.items():
        names = [name for name in shape if name != "_id"]
        if not names or not all(map(is_plain, names)):
            alone += places
            continue
        for some in _pieces(places, _MOST_SHARING):
            if len(some) >= _FEWEST_SHARING:
                shared = _shared([ids[at] for at in some], names, [writes[at] for at in some])
                if shared and len(encoded := codec.encode(shared)) <= _COMMAND_BYTES:
                    yield encoded
                    continue
            alone += some
    for at in sorted(alone):
        if update := update_of(writes[at]):
            yield {"q": {"_id": ids[at]}, "u": update}


def _shared(ids: list[Any], names: list[str], patches: list[Row]) -> Row | None:
    """One statement that gives each document its own values, unless only some remove a field."""
    place = {"$indexOfArray": [{"$literal": ids}, "$_id"]}
    fields: Row = {}
    # Sorted, because that is how the `$set` operator appends new fields.
    for name in sorted(names):
        values = list(map(itemgetter(name), patches))
        removed = sum(map(is_, values, repeat(UNSET)))
        if 0 < removed < len(values):
            return None
        fields[name] = "$$REMOVE" if removed else {"$arrayElemAt": [{"$literal": values}, place]}
    return {"q": {"_id": {"$in": ids}}, "u": [{"$set": fields}], "multi": True, "hint": {"_id": 1}}


def packed(codec: Codec, statements: Iterable[Row | bytes]) -> Iterator[list[RawBSONDocument]]:
    """Lists that each fit in a command, which is bounded like a document."""
    some: list[RawBSONDocument] = []
    nbytes = 0
    for statement in statements:
        raw = statement if isinstance(statement, bytes) else codec.encode(statement)
        if some and (nbytes + len(raw) > _COMMAND_BYTES or len(some) == _COMMAND_STATEMENTS):
            yield some
            some, nbytes = [], 0
        some.append(RawBSONDocument(raw))
        nbytes += len(raw)
    if some:
        yield some
