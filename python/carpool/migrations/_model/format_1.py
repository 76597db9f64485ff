"""A plan as format 1 stored it. Cursors of version 1 hold a digest of this very text."""

import json
from dataclasses import replace
from typing import Any

from carpool.migrations._model.plan import Plan, Sorting


def plan_text(plan: Plan) -> str:
    if plan.table is None:
        return json.dumps({"step": True})
    stored: dict[str, Any] = {"table": plan.table, "ranges": plan.ranges, "order": plan.order}
    if any(plan.sorting):
        stored["sorting"] = [list(map(_sorting_text, each)) for each in plan.sorting]
    return json.dumps(stored, sort_keys=True)


def read_plan(text: str, current: Plan) -> Plan:
    """The plan that `text` describes. Its `where` and `set`, unrecorded, are `current`'s."""
    current = replace(current, verify=None)
    if text == plan_text(current):
        return current
    stored = json.loads(text)
    walked = {name: stored.get(name, []) for name in ("ranges", "order", "sorting")}
    return replace(current, table=stored.get("table"), **walked)


def _sorting_text(described: dict[str, Any] | str) -> str:
    if isinstance(described, str):
        return described
    column, descending, nulls_first, collation, type_ = Sorting(**described)
    if collation and not type_:  # SQLite's, which were always quoted
        collation = '"{}"'.format(collation.replace('"', '""'))
    words = "DESC" * descending, "NULLS FIRST" * nulls_first, collation and f"COLLATE {collation}"
    return " ".join(filter(None, [column, *words, type_]))
