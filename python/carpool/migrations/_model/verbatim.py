"""Lists and dicts that remember what Python has no place for, so that a copy keeps it too."""

from typing import Any

from carpool.migrations._model.values import same


class JsonObject(dict[str, Any]):
    text = ""  # with its spacing and its repeated keys


class JsonArray(list[Any]):
    text = ""


class Numbered(list[Any]):
    """An array that is not numbered from 1."""

    starts: tuple[int, ...] = ()  # for each dimension


_PLAIN: dict[type, type] = {JsonObject: dict, JsonArray: list, Numbered: list}


def is_as_read(value: Any, read: Any) -> bool:
    """`same`, to which a plain copy of one of these is that value still."""
    if type(read) in _PLAIN and type(value) is _PLAIN[type(read)]:
        return same(value, read.copy())
    return same(value, read)
