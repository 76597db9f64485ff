"""Documents as BSON: which fields two of them differ in, and giving one its old fields back.

Nothing is decoded, so every type and the order of the fields are kept. A path is a tuple of names.
A field's exact value is its place among its siblings, in four bytes, then its type and its bytes.
"""

from collections.abc import Iterator, Mapping
from typing import TypeAlias

Path: TypeAlias = tuple[bytes, ...]

DOCUMENT = b"\x03"
_PLACE_BYTES = 4
# By type: its size, or else what to add to the length that it starts with.
_FIXED = {1: 8, 6: 0, 7: 12, 8: 1, 9: 8, 10: 0, 16: 4, 17: 8, 18: 8, 19: 16, 127: 0, 255: 0}
_AFTER_LENGTH = {2: 4, 3: 0, 4: 0, 5: 5, 12: 16, 13: 4, 14: 4, 15: 0}


def _elements(raw: bytes) -> Iterator[tuple[bytes, bytes]]:
    at = 4
    while kind := raw[at]:
        start = raw.index(0, at + 1) + 1
        if kind in _FIXED:
            end = start + _FIXED[kind]
        elif kind in _AFTER_LENGTH:
            end = start + int.from_bytes(raw[start : start + 4], "little") + _AFTER_LENGTH[kind]
        else:  # a regular expression: its pattern and its flags
            end = raw.index(0, raw.index(0, start) + 1) + 1
        yield raw[at + 1 : start - 1], raw[at : at + 1] + raw[start:end]
        at = end


def id_of(raw: bytes) -> bytes:
    """The type and the bytes of its `_id`."""
    return next(value for name, value in _elements(raw) if name == b"_id")


def document(fields: list[tuple[bytes, bytes]]) -> bytes:
    body = b"".join(value[:1] + name + b"\0" + value[1:] for name, value in fields)
    return (len(body) + 5).to_bytes(4, "little") + body + b"\0"


def bare(exact: bytes | None) -> bytes | None:
    """Without its place."""
    return exact and exact[_PLACE_BYTES:]


def differences(old: bytes, new: bytes) -> dict[Path, tuple[bytes | None, bytes | None]]:
    """The old and the new exact value of each innermost field that differs. None is no field."""
    return dict(
        _differences((), bytes(_PLACE_BYTES) + DOCUMENT + old, bytes(_PLACE_BYTES) + DOCUMENT + new)
    )


def _differences(
    path: Path, old: bytes | None, new: bytes | None
) -> Iterator[tuple[Path, tuple[bytes | None, bytes | None]]]:
    if bare(old) == bare(new):
        return
    before, after = _fields(old), _fields(new)
    if (
        before is None
        or after is None
        or (
            [name for name in before if name in after] != [name for name in after if name in before]
        )
    ):
        yield path, (old, new)
        return
    for name in before | after:
        yield from _differences((*path, name), before.get(name), after.get(name))


def _fields(exact: bytes | None) -> dict[bytes, bytes] | None:
    """None unless it is a document whose names are distinct."""
    if not (value := bare(exact)) or value[:1] != DOCUMENT:
        return None
    listed = list(_elements(value[1:]))
    fields = {name: at.to_bytes(_PLACE_BYTES) + each for at, (name, each) in enumerate(listed)}
    return fields if len(fields) == len(listed) else None


def reverted(raw: bytes, changes: Mapping[Path, tuple[bytes | None, bytes | None]]) -> bytes | None:
    """The document with its old values. None unless it has all the new ones."""
    if () in changes:
        old, new = map(bare, changes[()])
        return old[1:] if old and new == DOCUMENT + raw else None
    listed = list(_elements(raw))
    fields, returning = dict(listed), []
    if len(fields) < len(listed):
        return None
    for name in dict.fromkeys(path[0] for path in changes):
        value = fields.get(name)
        if (name,) not in changes:
            inner = {path[1:]: pair for path, pair in changes.items() if path[0] == name}
            if not (value and value[:1] == DOCUMENT and (within := reverted(value[1:], inner))):
                return None
            fields[name] = DOCUMENT + within
            continue
        old, new = changes[name,]
        if value != bare(new):
            return None
        if old is None:
            del fields[name]
        elif new is None:
            returning.append((int.from_bytes(old[:_PLACE_BYTES]), name, old[_PLACE_BYTES:]))
        else:
            fields[name] = old[_PLACE_BYTES:]
    listed = list(fields.items())
    for place, name, field in sorted(returning):
        listed.insert(place, (name, field))
    return document(listed)
