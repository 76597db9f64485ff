"""Documents of which `columns` reads only a part. The rest must stay, and is watched unread."""

import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from carpool.migrations._model.errors import RefusedError, shown
from carpool.migrations._model.values import UNSET, Row
from carpool.migrations.stores._mongodb.values import Codec, at_path, is_plain, projected

REST = "_carpool_rest"
_LARGEST_SENT = 1024
_POSITION = re.compile(r"\.(\d+|\$\[\w*\])(?=\.|$)")

# Each top-level field: its value if that is small, or else its size and hash.
FINGERPRINTS = {
    "$map": {
        "input": {"$objectToArray": "$$ROOT"},
        "in": {
            "$cond": [
                {"$lte": [{"$bsonSize": "$$this"}, _LARGEST_SENT]},
                "$$this",
                {"k": "$$this.k", "h": [{"$bsonSize": "$$this"}, {"$toHashedIndexKey": "$$this"}]},
            ]
        },
    }
}


def watched(document: Row, patched: Collection[str]) -> list[Any]:
    """What the fingerprints that were read with a document show of these paths."""
    # A path that leads into an array by number watches the whole array.
    paths = {re.split(r"\.[\d$]", str(name))[0] for name in patched}
    fields = {path.partition(".")[0] for path in paths}
    return [
        each if "h" in each else projected({each["k"]: each.get("v")}, paths)
        for each in document.get(REST, ())
        if each["k"] in fields
    ]


def partly_read(paths: Collection[str]) -> set[str]:
    """The subdocuments and arrays that these paths lead into."""
    return {path[:at] for path in paths for at, mark in enumerate(path) if mark == "."}


def is_partial(name: object, partial: Collection[str]) -> bool:
    return isinstance(name, str) and _POSITION.sub("", name) in partial


def refusal(name: str) -> RefusedError:
    whole = _POSITION.sub("", name)
    return RefusedError(
        f"columns reads only a part of {shown(whole)}, so to replace {shown(name)} would erase the "
        f"rest. Write its fields by their paths, or name {shown(whole)} itself in columns."
    )


def by_paths(codec: Codec, read: Row, patch: Row, partial: Collection[str]) -> Row:
    """The patch, with what it changes in each partly read subdocument in place of the whole."""
    changes: Row = {}
    for name, value in patch.items():
        if not is_partial(name, partial):
            changes[name] = value
        elif name not in partial:
            raise refusal(name)
        else:
            changes.update(_changes(codec, name, at_path(read, name), value, partial))
    return changes


def _changes(
    codec: Codec, path: str, old: Any, new: Any, partial: Collection[str]
) -> Iterator[tuple[str, Any]]:
    """`old` is None where the document has no subdocument or array."""
    if old is None and isinstance(new, Mapping) and new:
        old = {}  # By paths, which the server refuses where they would replace an unread value.
    if new is UNSET or old is None:
        yield path, new
    elif isinstance(old, dict) and isinstance(new, Mapping):
        for name in old | dict(new):
            inner, value = f"{path}.{name}", new.get(name, UNSET)
            if not is_plain(name) or (name not in new and inner in partial):
                raise refusal(path)
            if inner in partial:
                yield from _changes(codec, inner, old.get(name), value, partial)
            elif name not in old or value is UNSET or not codec.same(old[name], value):
                yield inner, value
    elif not codec.same(old, new):
        # There is no telling an array's edited item from another that has taken its place.
        raise refusal(path)
