"""What a command given to `ctx.execute` may write."""

from collections.abc import Iterator, Mapping
from typing import Any

from carpool.migrations._model.values import Row
from carpool.migrations.stores._protocol import IndirectWrite


def writes_to(collection: str, command: Row) -> Iterator[IndirectWrite]:
    """The server has taken the command, so it is well formed."""
    if command.get("insert") == collection:
        yield IndirectWrite("INSERT", collection, True, set().union(*command["documents"]))
    if command.get("update") == collection:
        for each in command["updates"]:
            fields = _fields(each["u"])
            yield IndirectWrite("UPDATE", collection, True, fields and fields - {"_id"})
            if each.get("upsert"):
                yield IndirectWrite("INSERT", collection, True, fields and fields | {*each["q"]})


def _fields(update: Any) -> set[str] | None:
    """Those that an update or a pipeline names. None if it may replace the whole document."""
    fields = set[str]()
    for stage in [update] if isinstance(update, Mapping) else update:
        for operator, operand in stage.items():
            if not operator.startswith("$") or operator.startswith(("$replace", "$project")):
                return None
            fields.update([operand] if isinstance(operand, str) else operand)
            fields.update(operand.values() if operator == "$rename" else ())
    return fields or None
