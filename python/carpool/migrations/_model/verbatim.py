"""Values that remember what Python has no place for, so that a copy keeps it too."""

from typing import Any

from carpool.migrations._model.values import same


class JsonObject(dict[str, Any]):
    text = ""  # with its spacing and its repeated keys


class JsonArray(list[Any]):
    text = ""


class JsonString(str):
    text = ""


class Numbered(list[Any]):
    """An array that is not numbered from 1, or whose dimensions could be taken for its items."""

    starts: tuple[int, ...] = ()  # for each dimension


_PLAIN: dict[type, type] = {JsonObject: dict, JsonArray: list, JsonString: str, Numbered: list}


def plain(value: Any) -> Any:
    return _PLAIN[type(value)](value)


def is_as_read(value: Any, read: Any) -> bool:
    """`same`, to which a plain copy of one of these is that value still."""
    return same(value, plain(read) if type(value) is _PLAIN.get(type(read)) else read)
